"""The 26B-A4B's router and experts. What it shares with the other sizes is in test_gemma4.py."""

import copy

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxslide
from jaxslide import Batch, TrainState, train_step
from tests.support import gemma4, tiny
from tests.support.checks import close, is_greedy, same_tree
from tests.support.engines import drained, engine_of
from tests.support.tiny import ids

ROUTER = "model.layers.0.router"


@pytest.fixture
def moe(load_gemma4):
    return load_gemma4("moe")[0]


@pytest.fixture
def spec(load_gemma4):
    return copy.deepcopy(load_gemma4("moe")[1])


def load(spec, folder, **options):
    return jaxslide.load(spec.write(folder), dtype="float32", **options)


@pytest.mark.parametrize("name", ["scale", "per_expert_scale"])
def test_the_tiny_model_shows_a_scale_that_is_applied_twice(spec, name):
    expected = spec.logits(ids(37))
    spec.weights[f"{ROUTER}.{name}"] **= 2
    assert abs(spec.logits(ids(37)) - expected).max() > 0.01


def test_when_all_scores_tie_every_token_takes_the_first_experts(spec, tmp_path):
    spec.weights[f"{ROUTER}.proj.weight"][:] = 0
    close(load(spec, tmp_path)([ids(37)])[0][0], spec.logits(ids(37)))


def test_the_router_stays_in_floats_and_quantizing_later_gives_the_same(moe, spec, tmp_path):
    model = load(spec, tmp_path, quantize="int4")
    same_tree(model.params["layers_0"]["router"], moe.params["layers_0"]["router"])
    same_tree(moe.quantized("int4"), model)
    narrow = jax.eval_shape(lambda: model.astype("bfloat16")).params["layers_0"]
    assert narrow["router"]["scale"].dtype == jnp.bfloat16
    assert narrow["experts"]["down_proj"]["scale"].dtype == jnp.float16


def test_lora_goes_on_the_dense_parts_only(moe):
    adapted = jax.eval_shape(moe.with_lora).adapter.params["layers_0"]
    assert set(adapted) == {"self_attn", "mlp"}
    with pytest.raises(ValueError, match="some of q_proj.*not.*gate_up_proj"):
        moe.with_lora(projections=["gate_up_proj"])


@pytest.mark.long
def test_the_routers_scores_can_be_read_and_changed(moe, spec):
    seen = jaxslide.activations(moe, [ids(5)], ["embed", "layers.0.attn_out", "layers.0.router"])
    x = np.array(seen["embed"] + seen["layers.0.attn_out"])
    x = x / np.linalg.norm(x, axis=-1, keepdims=True) * spec.weights[f"{ROUTER}.scale"]
    close(seen["layers.0.router"], x @ spec.weights[f"{ROUTER}.proj.weight"].T)

    # Masking the last expert gives the model that never had it.
    masked = moe.with_hooks({"layers.*.router": lambda x, positions: x.at[..., 7].set(-jnp.inf)})
    of_each_expert = ("router.proj.weight", "per_expert_scale", "gate_up_proj", "down_proj")
    fewer = {name: w[:7] for name, w in spec.weights.items() if name.endswith(of_each_expert)}
    out = jaxslide.generate(masked, [ids(21)], max_new_tokens=12, stop_tokens=())
    is_greedy(gemma4.Spec(spec.config, spec.weights | fewer), ids(21), out)


@pytest.mark.long
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_reply_is_the_same_beside_any_neighbours(moe, quantize):
    model = moe.quantized(quantize)
    table = model.params["embed_tokens"]
    broken = "scale" if quantize else "weight"
    params = model.params | {
        "lm_head": table,
        "embed_tokens": table | {broken: table[broken].at[2].set(jnp.nan)},
    }
    model = model.replace(params=params, config=model.config.replace(tie_word_embeddings=False))

    def beside(*others):
        return jaxslide.generate(model, [ids(21), *others], max_new_tokens=12, stop_tokens=())

    expected = beside(ids(21, 1), ids(21, 2))
    for out in (beside([9] * 21, [9]), beside(ids(21), ids(21)), beside([2] * 21, ids(3))):
        same_tree((out.tokens[0], out.logprobs[0]), (expected.tokens[0], expected.logprobs[0]))
    assert out.cache.valid.tolist() == [True, False, True]


@pytest.mark.long
def test_under_vmap_shard_map_and_export(moe, spec):
    tokens = np.array([ids(21), ids(21, 1)])
    expected = [spec.logits(row) for row in tokens]

    def logits(model, tokens):
        return model(tokens)[0]

    close(jax.vmap(logits, (None, 0))(moe, tokens[:, None])[:, 0], expected)
    close(jax.export.export(jax.jit(logits))(moe, tokens).call(moe, tokens), expected)

    def gradient(model, tokens):
        return jax.grad(jaxslide.loss)(model, Batch(tokens, tokens > 0)).params

    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": (P(), P("rows")), "out_specs": P("rows")}
    close(jax.jit(jax.shard_map(logits, **specs))(moe, tokens), expected)
    summed = jax.jit(jax.shard_map(gradient, **specs | {"out_specs": P()}))(moe, tokens)
    for ours, mean in zip(*map(jax.tree.leaves, (summed, gradient(moe, tokens))), strict=True):
        close(ours / 2, mean, atol=1e-4 * max(abs(mean).max(), 1))


@pytest.mark.long
def test_in_an_engine_with_a_draft(load_gemma4):
    model, spec, folder = load_gemma4("moe")
    draft = jaxslide.LookupDraft(min_match=1)
    engine = engine_of(model, jaxslide.load_tokenizer(folder), draft=draft)
    prompts = [ids(4) * 3, ids(5), ids(15), ids(9, 1)]
    requests = [engine.submit(prompt, max_new_tokens=12) for prompt in prompts]
    replies = drained(engine)
    for request, prompt in zip(requests, prompts, strict=True):
        tokens = list(replies[request].tokens)
        assert tokens and tokens == spec.greedy(prompt, len(tokens), ())


def update(model, rows=1):
    """What one step of plain gradient descent makes of the trained weights."""
    tokens = np.array([ids(21, seed) for seed in range(rows)])
    state = TrainState.create(model, optax.sgd(1.0))
    return jax.tree.leaves(train_step(state, Batch(tokens, tokens > 0))[0].weights)


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_gradients_pass_through_quantized_experts(moe, spec, quantize, tmp_path):
    model = moe.quantized(quantize)
    floats = load(gemma4.Spec(spec.config, spec.weights | tiny.matrices(model)), tmp_path)
    for ours, expected in zip(update(model.with_lora(2)), update(floats.with_lora(2)), strict=True):
        close(ours, expected, atol=3e-3 * abs(expected).max())


@pytest.mark.long
def test_every_weight_trains_on_a_mesh_as_on_one_device(moe, spec, tmp_path):
    spread = load(spec, tmp_path, mesh=jax.make_mesh((2, 4), ("data", "model")))
    for ours, expected in zip(update(spread, rows=2), update(moe, rows=2), strict=True):
        close(ours, expected)
