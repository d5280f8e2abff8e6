"""Gemma 4's gradients, which flow through shared keys and the per-layer embeddings."""

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import TrainState, train_step
from jaxslide.core.config import SourceSettings
from jaxslide.storage.trees import named_leaves
from tests.support import gemma4, gemma4_text
from tests.support.checks import close, long, transformers_model
from tests.support.tiny import ids

SGD = optax.sgd(1.0)


@pytest.mark.parametrize(
    ("flavour", "remat"),
    [("e2b", True), long("e2b", False), long("dense", True), ("moe", True), long("moe", False)],
)
@pytest.mark.torch
def test_the_loss_and_every_gradient_are_those_of_transformers(load_gemma4, flavour, remat):
    torch = pytest.importorskip("torch")
    model, _, folder = load_gemma4(flavour)
    tokens = np.array([ids(21)])
    theirs = transformers_model(folder)
    for layer in theirs.model.layers:  # buffers there, and weights here
        layer.layer_scalar.requires_grad_()
    expected = theirs(torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False).loss
    expected.backward()

    state = TrainState.create(model, SGD)
    stepped, loss = train_step(state, jaxslide.Batch(tokens, tokens > 0), remat=remat)
    close(loss, expected.item())
    tensors = theirs.model.state_dict(keep_vars=True)
    for name, gradient in named_leaves(optax.tree.sub(state.weights, stepped.weights)).items():
        expected = tensors[gemma4.stored_name(name)].grad.numpy()
        close(gradient, expected, atol=1e-4 * max(abs(gradient).max(), 1))


def test_lora_goes_beside_the_projections_that_each_layer_has(load_gemma4):
    small, large = (load_gemma4(flavour)[0] for flavour in ("e2b", "dense"))

    def adapted(model, **targets):
        return {path[-1] for path in model.with_lora(2, **targets).adapter.factors()}

    of_every_layer = {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert adapted(small) == of_every_layer | {"k_proj", "v_proj"}
    assert adapted(small, layers=[-1]) == of_every_layer
    assert adapted(large, layers=[-1]) == of_every_layer | {"k_proj"}
    assert adapted(small, projections=["per_layer_projection"]) == {"per_layer_projection"}
    with pytest.raises(ValueError, match="some of q_proj, o_proj.*these layers have.*v_proj"):
        small.with_lora(2, layers=[-1], projections=["q_proj", "v_proj"])


@pytest.mark.parametrize("quantize", [None, long("int8"), long("int4")])
def test_dpo_with_lora_follows_the_reference_and_its_gradient(load_gemma4, quantize):
    model, spec, _ = load_gemma4()
    pair = {"prompt": "Is the river cold?", "chosen": "Yes, very.", "rejected": "No."}
    batch = jaxslide.make_batch(gemma4_text.tokenizer(), [pair])
    state = TrainState.create(model.quantized(quantize).with_lora(2), optax.sgd(0.003))
    state, first = train_step(state, batch)
    _, second = train_step(state, batch)
    close(first, np.log(2))
    assert second < first - 0.005
    if quantize:
        return

    def margin(spec):
        def logprob(side):
            tokens, targets = np.asarray(side.tokens[0]), np.asarray(side.targets[0])
            return spec.logprobs(tokens[:1], tokens[1:])[targets[1:]].sum()

        return logprob(batch) - logprob(batch.rejected)

    merged = named_leaves(jax.device_get(state.model.merged().params))
    tuned = gemma4.Spec(spec.config, {f"model.{name}": w for name, w in merged.items()})
    close(second, np.log1p(np.exp(-0.1 * (margin(tuned) - margin(spec)))))


def test_image_tokens_are_refused(load_gemma4):
    settings = SourceSettings({"model_type": "gemma4", "image_token_id": 9})
    model = load_gemma4()[0].replace(source_settings=settings)
    tokens = np.array([[2, 9, 9, 5]])
    with pytest.raises(ValueError, match="image tokens"):
        jaxslide.loss(model, jaxslide.Batch(tokens, tokens > 2))
