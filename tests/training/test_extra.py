"""Weights of the caller's own beside the model's, and further results of a loss."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide import TrainState, train_step
from tests.support.checks import close, long, same_tree, transformers_model
from tests.training.test_step import ADAM, BATCH, SGD

RANDOM = np.random.default_rng(0)
HEAD = {"head": RANDOM.normal(0, 0.2, (32, 8)).astype(np.float32)}
LABELLED = {"tokens": BATCH.tokens, "labels": np.array([1, 0, 7, 3]), "counts": np.arange(4.0)}
PROMPT = RANDOM.normal(0, 1, (3, 32)).astype(np.float32)


def classify(model, batch, extra):
    final = jaxslide.activations(model, batch["tokens"], ["final"])["final"]
    logits = jnp.einsum("bh,hc->bc", final[:, -1], extra["head"])
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["labels"], 8)).sum(axis=1)
    is_right = logits.argmax(axis=1) == batch["labels"]
    counts = batch["counts"]
    return losses * counts, counts, {"accuracy": is_right * counts, "label": batch["labels"]}


def insert(prompt, x, positions):
    is_soft = (positions >= 1) & (positions <= len(prompt))
    return jnp.where(is_soft[..., None], prompt[positions - 1], x)


def with_soft_prompt(model, batch, prompt):
    prompted = model.with_hooks({"embed": Partial(insert, prompt)})
    count = batch.targets.sum()
    return jaxslide.loss(prompted, batch) * count, count


def test_a_head_trains_with_the_model_as_in_transformers(model, folder):
    theirs = transformers_model(folder).model
    import torch

    head = torch.tensor(HEAD["head"], requires_grad=True)
    logits = theirs(input_ids=torch.tensor(BATCH.tokens)).last_hidden_state[:, -1] @ head
    labels, counts = torch.tensor(LABELLED["labels"]), torch.tensor(LABELLED["counts"])
    expected = (torch.nn.functional.cross_entropy(logits, labels, reduction="none") * counts).sum()
    (expected / 6).backward()
    norm = sum((each.grad**2).sum() for each in [head, *theirs.parameters()]) ** 0.5

    state = TrainState.create(model, SGD, extra=HEAD)
    after, value, aux = train_step(state, LABELLED, loss_fn=classify, microbatches=2, has_aux=True)
    close(value, expected.item() / 6)
    close(HEAD["head"] - after.extra["head"], head.grad)
    close(model.params["norm"]["weight"] - after.weights["norm"]["weight"], theirs.norm.weight.grad)
    np.testing.assert_allclose(aux.pop("grad_norm"), norm, rtol=1e-4)
    accuracy = ((logits.argmax(1) == labels) * counts).sum().item() / 6
    jax.tree.map(close, aux, {"accuracy": accuracy, "label": 11 / 6})
    without_a_step = jaxslide.loss(model, LABELLED, loss_fn=classify, extra=HEAD, has_aux=True)
    jax.tree.map(close, without_a_step, (value, aux))


@pytest.mark.parametrize("flavour", [None, long("e2b")])
def test_a_soft_prompt_trains_alone_and_resumes(model, load_gemma4, tmp_path, flavour):
    model = load_gemma4(flavour)[0] if flavour else model
    first = TrainState.create(model, optax.adam(0.1), extra=PROMPT, freeze_model=True)
    state, losses = first, []
    for _ in range(10):
        state, value = train_step(state, BATCH, loss_fn=with_soft_prompt)
        losses.append(value)
    assert losses[-1] < losses[0] - 0.05 and state.model is model
    assert sum(leaf.size for leaf in jax.tree.leaves(state.opt_state)) == 2 * PROMPT.size + 1

    jaxslide.save_state(state, tmp_path / "state")
    same_tree(jaxslide.load_state(first, tmp_path / "state"), state)
    other = TrainState.create(model, optax.adam(0.1), extra=PROMPT[:2], freeze_model=True)
    with pytest.raises(jaxslide.CheckpointError, match="for extra"):
        jaxslide.load_state(other, tmp_path / "state")


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("is_explicit", [long(False), long(True)])
def test_a_head_trains_on_a_mesh_as_on_one_device(model, folder, tmp_path, is_explicit):
    def stepped(model):
        state = TrainState.create(model.with_lora(2), SGD, extra=HEAD)
        return train_step(state, LABELLED, loss_fn=classify, microbatches=2)[0]

    expected = stepped(model)
    types = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=types)
    with jax.set_mesh(mesh) if is_explicit else contextlib.nullcontext():
        state = stepped(jaxslide.load(folder, dtype="float32", mesh=mesh))
        assert state.extra["head"].addressable_shards[0].data.size == 32
        jaxslide.save_state(state, tmp_path)
        value = jaxslide.loss(state.model, LABELLED, loss_fn=classify, extra=state.extra)
    jax.tree.map(close, jaxslide.load_state(expected, tmp_path).trained, expected.trained)
    alone = jaxslide.loss(expected.model, LABELLED, loss_fn=classify, extra=expected.extra)
    assert float(value) == pytest.approx(float(alone), rel=1e-5)  # the loss is about 30


def test_an_optimizer_that_starts_from_the_weights_can_be_donated(model):
    remembering = optax.GradientTransformation(lambda weights: weights, lambda *given: given[:2])
    state = TrainState.create(model.with_lora(2), remembering)
    first, second = (jax.tree.leaves(each)[0] for each in (state.weights, state.opt_state))
    assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()


def test_an_optimizers_random_key_is_saved(model, tmp_path):
    first, second = (
        TrainState.create(model, optax.add_noise(1, 0, jax.random.key(seed))) for seed in (1, 2)
    )
    jaxslide.save_state(first, tmp_path)
    assert jaxslide.load_state(second, tmp_path).opt_state.rng_key == jax.random.key(1)


def results(*values):
    return lambda model, batch: values


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: TrainState.create(m, ADAM, freeze_model=True), "nothing to train"),
        (lambda m: TrainState.create(m, ADAM, extra={"n": np.arange(2)}), r"extra\['n'\] must"),
        (lambda m: TrainState.create(m, ADAM, extra={"n": "two"}), r"extra\['n'\] must"),
        (lambda m: train_step(TrainState.create(m, ADAM, extra=HEAD), BATCH), "Give a loss_fn"),
        (lambda m: jaxslide.loss(m, BATCH, loss_fn=results(1, 1, 1)), "only a dict"),
        (lambda m: jaxslide.loss(m, BATCH, loss_fn=results(1, 1, {"grad_norm": 1})), "grad_norm"),
    ],
)
def test_bad_input_names_the_cause(model, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(model)
