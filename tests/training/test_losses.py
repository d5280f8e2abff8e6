"""Losses of the caller's own, DPO, and LoRA on chosen modules."""

import jax
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide import TrainState, train_step
from tests.support import tiny
from tests.support.checks import close, same_tree, transformers_model
from tests.support.compilations import nothing_compiles
from tests.support.tiny import ids

SGD = optax.sgd(1.0)
PAIRS = [
    {"prompt": "Is the river cold in winter?", "chosen": "Yes, very.", "rejected": "No."},
    {"prompt": "Two?", "chosen": "2", "rejected": "That is a longer and worse reply."},
]


def weighted(scale, model, batch):
    logprobs = jaxslide.score(model, batch["prompts"], batch["replies"])
    return -scale * logprobs * batch["weights"], batch["weights"]


def test_microbatches_weigh_a_loss_as_the_whole_batch_does_and_nan_changes_nothing(model, spec):
    weights = np.random.default_rng(0).uniform(size=(4, 5)) * np.array([[9], [0], [1], [0]])
    batch = {
        "prompts": np.reshape(ids(48), (4, 12)),
        "replies": np.reshape(ids(20, 1), (4, 5)),
        "weights": weights.astype(np.float32),
    }
    state = TrainState.create(model.with_lora(2), SGD)
    logprobs = map(spec.logprobs, batch["prompts"], batch["replies"])
    expected = -2 * (np.array(list(logprobs)) * weights).sum() / weights.sum()

    def whole(adapter):
        model = state.replace(weights=adapter).model
        return weighted(2.0, model, batch)[0].sum() / weights.sum()

    grads = jax.jit(jax.grad(whole))(state.weights)
    stepped, loss = train_step(state, batch, loss_fn=Partial(weighted, 2.0), microbatches=2)
    close(loss, expected)
    jax.tree.map(close, stepped.weights, optax.tree.sub(state.weights, grads))
    assert optax.tree.norm(grads) > 0.1

    with nothing_compiles():
        kept, loss = train_step(state, batch, loss_fn=Partial(weighted, np.nan), microbatches=2)
    assert np.isnan(loss)
    same_tree(kept, state)


def test_a_mistake_in_a_loss_or_its_batch_is_named(model):
    state, rows = TrainState.create(model.with_lora(2), SGD), np.ones((2, 3))
    for batch, options, cause in [
        (rows, {"loss_fn": lambda model, batch: batch.mean()}, "a total and a weight"),
        ({"a": rows, "b": rows[:1]}, {"loss_fn": weighted}, "same number of rows"),
        ({"a": rows, "beta": 0.1}, {"loss_fn": weighted}, "Partial"),
        (rows, {"loss_fn": weighted, "remat": False}, "remat"),
        (rows, {}, "needs a loss_fn"),
        (jaxslide.Batch(rows.astype(int), rows > 0), {"loss_fn": jaxslide.dpo_loss}, "pairs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            train_step(state, batch, **options)


def test_dpo_has_the_loss_and_gradient_of_a_computation_in_torch(
    model, folder, tokenizer, tmp_path
):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    model = model.with_lora(2, layers=[-1], projections=["q_proj", "down_proj"])
    noisy = optax.tree.random_like(jax.random.key(0), model.adapter.params)
    model = model.replace(adapter=model.adapter.replace(params=optax.tree.scale(0.1, noisy)))
    jaxslide.save(model, tmp_path, format="peft")
    base = transformers_model(folder)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)

    def logprob(prompt, reply):
        start = f"<bos><start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model\n"
        before, after = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (start, f"{reply}<end_of_turn>")
        )
        logprobs = theirs(torch.tensor([before + after])).logits[0].log_softmax(-1)
        return logprobs[len(before) - 1 : -1][range(len(after)), after].sum()

    def margin(pair):
        return logprob(pair["prompt"], pair["chosen"]) - logprob(pair["prompt"], pair["rejected"])

    with theirs.disable_adapter(), torch.no_grad():
        reference = torch.stack([margin(pair) for pair in PAIRS])
    gain = torch.stack([margin(pair) for pair in PAIRS]) - reference
    expected = torch.log1p(torch.exp(-0.1 * gain)).mean()
    expected.backward()
    assert abs(expected.item() - np.log(2)) > 0.01

    batch, state = jaxslide.make_batch(tokenizer, PAIRS), TrainState.create(model, SGD)
    stepped, loss = train_step(state, batch, microbatches=2)
    close(loss, expected.item())
    grads = optax.tree.sub(state.weights, stepped.weights)["layers_1"]["mlp"]["down_proj"]
    close(grads["lora_B"], base.model.layers[1].mlp.down_proj.lora_B["default"].weight.grad.numpy())
    sharper = jaxslide.loss(model, batch, loss_fn=Partial(jaxslide.dpo_loss, beta=0.5))
    close(sharper, torch.log1p(torch.exp(-0.5 * gain)).mean().item())
    with pytest.raises(ValueError, match="with_lora"):
        jaxslide.loss(model.without_lora(), batch)


def say(role, content):
    return {"role": role, "content": content}


ASK, GOOD, BAD = say("user", "Two?"), say("assistant", "2"), say("assistant", "3")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Two?", "chosen": "2", "rejected": "3"},
        {"question": "Two?", "system": "", "chosen": "2", "rejected": "3"},
        {"instruction": "Two?", "input": "", "chosen": "2", "rejected": "3"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Two?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": '[{"role": "user", "content": "Two?"}]', "chosen": GOOD, "rejected": BAD},
        {
            "conversations": [{"from": "human", "value": "Two?"}],
            "chosen": {"from": "gpt", "value": "2"},
            "rejected": {"from": "gpt", "value": "3"},
        },
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_usual_form_of_a_pair_gives_its_two_conversations(tokenizer, record):
    chosen, rejected = (
        jaxslide.make_batch(tokenizer, [{"messages": [ASK, reply]}]) for reply in (GOOD, BAD)
    )
    same_tree(jaxslide.make_batch(tokenizer, [record]), chosen.replace(rejected=rejected))


def test_pairs_are_never_mixed_with_or_mistaken_for_other_records(tokenizer):
    both = {"messages": [ASK, GOOD], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
    with pytest.warns(UserWarning, match="--dpo-beta"):  # as it was before there were pairs
        assert jaxslide.make_batch(tokenizer, [both]).rejected is None
    assert jaxslide.make_batch(tokenizer, [both], pairs=True).rejected is not None
    with pytest.warns(UserWarning, match="1 with the same `chosen` and `rejected`, left out"):
        batch = jaxslide.make_batch(tokenizer, [*PAIRS, {"chosen": "a", "rejected": "a"}])
    assert len(batch.tokens) == len(batch.rejected.tokens) == 2
    with pytest.raises(ValueError, match="Record 2: Some records have `chosen`"):
        jaxslide.make_batch(tokenizer, [*PAIRS, "plain text"])


def test_lora_takes_chosen_layers_and_projections(model):
    adapted = model.with_lora(2, layers=range(1, 2), projections=["v_proj", "up_proj"])
    assert adapted.adapter.factors().keys() == {
        ("layers_1", "self_attn", "v_proj"),
        ("layers_1", "mlp", "up_proj"),
    }
    for targets, cause in [
        ({"layers": [2]}, "0 to 1"),
        ({"layers": []}, "0 to 1"),
        ({"projections": ["query"]}, "q_proj, k_proj"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.with_lora(**targets)


@pytest.mark.parametrize("vision", [True, False])
def test_image_tokens_without_pixels_are_refused(seeing, vision):
    model = jaxslide.load(seeing.folder, vision=vision)
    tokens = np.array([[2, tiny.BOI, *[tiny.SOFT] * 4, tiny.EOI, 9]])
    text = jaxslide.Batch(np.minimum(tokens, 9), tokens > 2)
    for batch in (text.replace(tokens=tokens), text.replace(rejected=text.replace(tokens=tokens))):
        with pytest.raises(ValueError, match="image tokens"):
            jaxslide.loss(model.with_lora(), batch)
