import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import Batch, CheckpointError, TrainState, train_step
from jaxslide.storage.trees import named_leaves
from tests.support.checks import close, long, same_tree, transformers_model
from tests.support.programs import Target
from tests.support.tiny import ids

SGD, ADAM = optax.sgd(1.0), optax.adam(1e-2)
BATCH = Batch(
    tokens=np.array([ids(30, seed) for seed in range(4)]),
    targets=np.arange(30) >= 30 - np.array([[1], [3], [9], [27]]),
)


def test_loss_and_gradients_match_transformers(model, folder):
    theirs = transformers_model(folder)
    import torch

    labels = torch.tensor(np.where(BATCH.targets, BATCH.tokens, -100))
    expected = theirs(input_ids=torch.tensor(BATCH.tokens), labels=labels).loss
    expected.backward()
    state, value = train_step(TrainState.create(model, SGD), BATCH)
    close([value, jaxslide.loss(model, BATCH)], expected.item(), atol=1e-5)
    grads = named_leaves(jax.tree.map(jnp.subtract, model.params, state.weights))
    for name, weight in theirs.model.named_parameters():
        close(grads[name], weight.grad, atol=1e-5)


@pytest.mark.parametrize("options", [{"microbatches": 4}, {"remat": False}], ids=str)
def test_saving_memory_does_not_change_the_update(model, options):
    state = TrainState.create(model, SGD)
    expected = train_step(state, BATCH)
    jax.tree.map(lambda a, b: close(a, b, atol=1e-5), train_step(state, BATCH, **options), expected)


def test_padding_anywhere_and_an_empty_row_change_nothing(model):
    mask = np.stack([np.random.default_rng(row).permutation(40) < 30 for row in range(4)])
    tokens, targets = np.zeros((5, 40), int), np.ones((5, 40), bool)
    tokens[:4][mask], targets[:4][mask] = BATCH.tokens.ravel(), BATCH.targets.ravel()
    padded = Batch(tokens, targets, np.vstack([mask, np.zeros(40, bool)]))
    state = TrainState.create(model, SGD)
    jax.tree.map(
        lambda a, b: close(a, b, atol=1e-5), train_step(state, padded), train_step(state, BATCH)
    )


def test_lora_learns_and_leaves_the_callers_model_alone(model):
    start = model.with_lora(4)
    before = jax.tree.map(np.array, start)
    state, losses = TrainState.create(start, ADAM), []
    for _ in range(30):
        state, value = train_step(state, BATCH, donate=True)
        losses.append(value)
    assert losses[-1] < losses[0] / 2 and state.step == 30
    same_tree(start, before)
    same_tree(state.model.params, model.params)
    close(jaxslide.loss(state.model.merged(), BATCH), jaxslide.loss(state.model, BATCH))


def test_float32_masters_keep_updates_that_bfloat16_would_round_away(folder):
    model = jaxslide.load(folder, dtype="bfloat16")
    state, _ = train_step(TrainState.create(model, optax.adam(1e-6)), BATCH)
    original = model.params["norm"]["weight"]
    assert (state.weights["norm"]["weight"] != original).all()
    assert state.model.dtype == jnp.bfloat16


def test_a_step_that_is_not_finite_changes_nothing(model):
    broken = model.replace(params=model.params | {"norm": {"weight": jnp.full(32, jnp.inf)}})
    state = TrainState.create(broken, SGD)
    after, value = train_step(state, BATCH)
    assert np.isnan(value)
    same_tree(after, state)


def test_saved_state_resumes_exactly_and_only_where_it_fits(model, tmp_path):
    fresh = TrainState.create(model.with_lora(4), ADAM)
    state, _ = train_step(fresh, BATCH)
    jaxslide.save_state(state, tmp_path)
    same_tree(train_step(jaxslide.load_state(fresh, tmp_path), BATCH), train_step(state, BATCH))
    for adapted, optimizer, cause in [
        (model.with_lora(2, alpha=8), ADAM, "lora_A"),
        (model.with_lora(4), SGD, "opt_state"),
        (jax.tree.map(jnp.negative, model).with_lora(4), ADAM, "other frozen weights"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            jaxslide.load_state(TrainState.create(adapted, optimizer), tmp_path)


def test_the_logits_of_a_whole_batch_never_exist(build):
    model, _ = build(vocab_size=50_000)
    batch = Batch(np.zeros((2, 2048), np.int32), np.ones((2, 2048), bool))
    step = jax.jit(train_step).lower(TrainState.create(model, SGD), batch).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2 * 2048 * 50_000 * 4 / 3


@pytest.mark.parametrize("weights", ["int8", long("int4"), long("bfloat16")])
def test_a_deeper_model_holds_no_more_widened_weights(model, weights):
    def temporaries(depth):
        config = model.config.replace(layer_types=model.config.layer_types[:1] * depth, **wide)
        target = Target(jax.devices("cpu"))
        narrow = {"dtype": weights} if weights == "bfloat16" else {"quantize": weights}
        program = target.train(target.model(config, **{"dtype": "float32"} | narrow), 2, 80)
        return program.lower().compile().memory_analysis().temp_size_in_bytes

    wide = {"hidden_size": 1024, "intermediate_size": 4096}
    assert temporaries(4) - temporaries(2) < 1024 * 4096 * 4  # one of a layer's matrices


def test_only_the_loss_has_no_forward_mode(model):
    def slope(function):
        return jax.eval_shape(lambda: jax.jvp(function, (model,), (model,))[1])

    assert slope(lambda model: model(BATCH.tokens)[0]).ndim == 3
    assert slope(jax.grad(lambda model: jaxslide.loss(model, BATCH))).config == model.config
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda model: jaxslide.loss(model, BATCH), (model,), (model,))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda m: jaxslide.score(m, [[]], [[5]]), "BOS"),
        (lambda m: jaxslide.score(m, [[5]], [[5], [6]]), "1 prompts for 2"),
        (lambda m: jaxslide.score(m, [[5]], [ids(2048)]), "limit"),
        (lambda m: jaxslide.loss(m, BATCH.tokens), "make_batch"),
        (lambda m: jaxslide.loss(m, BATCH.replace(targets=BATCH.tokens)), "boolean"),
        (lambda m: train_step(TrainState.create(m, SGD), BATCH, microbatches=3), "divide"),
        (lambda m: m.with_lora(0), "rank"),
        (lambda m: m.with_lora().with_lora(), "already"),
    ],
)
def test_bad_input_names_the_cause(model, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(model)
