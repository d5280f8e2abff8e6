import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide.core.config import layer_configs
from jaxslide.model.layers import Decoder, rotate
from tests.support.checks import close, torch_logits, transformers_model
from tests.support.tiny import DEEP, GLOBAL, LOCAL, VOCAB, Spec, ids

SHAPES = {
    "Gemma's pattern, linear RoPE": {"layer_types": DEEP},
    "all local": {"layer_types": [LOCAL] * 2},
    "all global": {"layer_types": [GLOBAL] * 2},
    "global first, one KV head, plain RoPE": {
        "layer_types": [GLOBAL, LOCAL],
        "num_key_value_heads": 1,
        "rope_scaling": None,
    },
    "no grouping, window 1": {
        "num_key_value_heads": 4,
        "sliding_window": 1,
    },
}


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_logits_match_the_reference_with_and_without_a_cache(build, changes):
    model, spec = build(**changes)
    tokens = ids(37)
    logits, cache = model([tokens])
    assert cache is None and logits.dtype == jnp.float32
    close(logits[0], spec.logits(tokens))

    cache = model.init_cache(1, 64, max_rewind=0)
    for start in range(0, 36, 9):
        logits, cache = model([tokens[start : start + 9]], cache)
        close(logits[0], spec.logits(tokens)[start : start + 9])


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_logits_match_transformers(tmp_path, changes):
    spec = Spec.create(**changes)
    expected = torch_logits(transformers_model(spec.write(tmp_path)), ids(37))
    close(jaxslide.load(tmp_path, dtype="float32")([ids(37)])[0][0], expected)
    close(spec.logits(ids(37)), expected)


@pytest.mark.parametrize("window", [8, 300])
def test_sequences_longer_than_the_attention_blocks(build, window):
    model, spec = build(sliding_window=window)
    tokens = ids(1200)
    expected = spec.logits(tokens)
    close(model([tokens[:600]])[0][0], expected[:600])
    cache = model.init_cache(1, 1201)  # not a multiple of the key block
    for start in range(0, 1200, 300):
        logits, cache = model([tokens[start : start + 300]], cache)
        close(logits[0], expected[start : start + 300], atol=2e-4)  # float32 angles drift


def test_each_query_sees_exactly_its_window(build):
    model, _ = build(layer_types=[LOCAL])
    tokens = np.tile(ids(17), (18, 1))
    tokens[np.arange(17), np.arange(17)] = 0  # row k differs from the last row only at k
    cache, steps = model.init_cache(18, 32, max_rewind=0), []
    for position in range(17):
        logits, cache = model(tokens[:, position : position + 1], cache)
        steps.append(logits)
    k, q = np.arange(17)[:, None], np.arange(17)
    for logits in (np.concatenate(steps, axis=1), np.asarray(model(tokens)[0])):
        changed = np.abs(logits[:17] - logits[17]).max(axis=-1) > 1e-5
        np.testing.assert_array_equal(changed, (q - 7 <= k) & (k <= q))


def test_short_and_empty_rows_are_as_when_alone_with_finite_gradients(model, spec):
    tokens = np.array([ids(30, seed) for seed in range(4)])
    mask = np.arange(30) >= 30 - np.array([2, 9, 30, 0])[:, None]
    logits, _ = model(np.where(mask, tokens, -100), mask=mask)
    for row in range(3):
        close(logits[row][mask[row]], spec.logits(tokens[row][mask[row]]))
    assert not np.asarray(logits)[~mask].any()

    grads = jax.jit(jax.grad(lambda m: (m(tokens, mask=mask)[0] ** 2).mean()))(model)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))


def test_gradients_through_a_long_cache_equal_those_without(model):
    tokens = np.array([ids(24)])

    def cached(model):
        _, cache = model(tokens[:, :12], model.init_cache(1, 1024))
        return model(tokens[:, 12:], cache)[0].mean()

    ours = jax.jit(jax.grad(cached))(model)
    expected = jax.jit(jax.grad(lambda model: model(tokens)[0][:, 12:].mean()))(model)
    jax.tree.map(lambda a, b: close(a, b, atol=1e-6), ours, expected)


def test_the_leaves_are_the_weights(model, spec):
    assert len(jax.tree.leaves(model)) == len(spec.weights)
    with pytest.raises(AttributeError):
        model.params = {}


def test_bfloat16_is_close_even_when_the_residual_passes_float16(tmp_path):
    spec = Spec.create()
    spec.weights["model.layers.0.post_feedforward_layernorm.weight"] += 1e5
    model = jaxslide.load(spec.write(tmp_path), dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"bfloat16"}
    logits, cache = model([ids(20)], model.init_cache(1, 32))
    assert cache.dtype == jnp.bfloat16
    close(logits[0], spec.logits(ids(20)), atol=0.1)


@pytest.mark.parametrize("dtype, advice", [("float16", "overflow.*bfloat16"), ("fp8", "float32")])
def test_other_dtypes_are_refused_with_advice(folder, dtype, advice):
    with pytest.raises(ValueError, match=advice):
        jaxslide.load(folder, dtype=dtype)


@pytest.mark.parametrize("dtype, scale", [("bfloat16", 34.0), ("float32", np.float32(1152**0.5))])
def test_the_embedding_scale_is_rounded_to_the_weights(model, dtype, scale):
    config = jaxslide.Config(**vars(model.config) | {"hidden_size": 1152})
    params = {"embed_tokens": {"weight": jnp.ones((VOCAB, 1152), dtype)}}
    decoder = Decoder(config, jnp.dtype(dtype)).bind({"params": params})
    assert (decoder.embed(jnp.array([[5]])) == scale).all()


def test_far_positions_stay_distinct_in_bfloat16(model):
    x = jnp.ones((1, 2, 1, 2), jnp.bfloat16)
    local = layer_configs(model.config.replace(head_dim=2))[0]
    turned = rotate(x, jnp.array([[32000, 32001]]), local)[0, :, 0]
    expected = (1 + 1j) * np.exp(1j * np.array([32000, 32001]))
    close(turned, np.stack([expected.real, expected.imag], axis=1))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_float32_asks_accelerators_for_full_precision(model, platform):
    program = jax.jit(lambda model, tokens: model(tokens, model.init_cache(1, 16))[0])
    text = program.trace(model, np.array([[5]])).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
