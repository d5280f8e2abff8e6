"""Layers that differ in more than Gemma 3's do: in their widths, and in whose keys they read."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import Gemma
from jaxslide.core import config as config_module
from jaxslide.core.config import SIZES
from jaxslide.decoding.prefill import chunked_prefill
from jaxslide.model import layers
from jaxslide.model.gemma import forward
from jaxslide.model.weights import abstract_params
from tests.support.checks import close, large_copies, lowered_loop, rows
from tests.support.hlo import Module
from tests.support.tiny import GLOBAL, LOCAL, ids

CONTEXT = 2047  # no other test's config has this, so no cache of programs mixes the two kinds up
CHANGES = [{}, {"head_dim": 32}, {"keys_from": 0, "intermediate_size": 96}]


@pytest.fixture(scope="module")
def uneven(model):
    """A local layer, a global one with wider heads, and a local one that reads the first's keys."""
    plain = config_module._layer_config

    def changed(config, index):
        changes = CHANGES[index] if config.max_position_embeddings == CONTEXT else {}
        return dataclasses.replace(plain(config, index), **changes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_module, "_layer_config", changed)
        kinds = (LOCAL, GLOBAL, LOCAL)
        config = model.config.replace(layer_types=kinds, max_position_embeddings=CONTEXT)
        rng = np.random.default_rng(0)
        shapes = abstract_params(config, jnp.dtype("float32"))
        params = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype("f"), shapes)
        yield Gemma(params, config)


def test_each_layer_has_weights_of_its_own_shapes(uneven):
    blocks = [uneven.params[f"layers_{i}"] for i in range(3)]
    assert [len(block["self_attn"]["q_proj"]["weight"]) for block in blocks] == [64, 128, 64]
    assert [len(block["mlp"]["up_proj"]["weight"]) for block in blocks] == [48, 48, 96]
    assert set(blocks[2]["self_attn"]) == {"q_proj", "q_norm", "o_proj"}
    random = jax.eval_shape(lambda: Gemma.random(uneven.config, 0, dtype="float32"))
    assert jax.tree.map(np.shape, random.params) == jax.tree.map(np.shape, uneven.params)


def test_shapes_are_traced_once_for_each_kind_of_layer(monkeypatch):
    calls = []
    monkeypatch.setattr(layers, "rotate", lambda x, *rest: calls.append(rest) or x)
    shapes = abstract_params.__wrapped__(SIZES["27b"], jnp.dtype("float32"))
    assert "layers_61" in shapes
    assert len(calls) == 4  # the queries and the keys, of a local and of a global layer


def test_the_cache_holds_only_the_layers_that_own_keys(uneven):
    cache = uneven.init_cache(1, 32, max_rewind=0)
    assert [layer.keys.shape for layer in cache.layers] == [(1, 2, 8, 16), (1, 2, 32, 32)]
    assert [layer.capacity for layer in cache.grow(64).layers] == [8, 64]


def test_cached_logits_equal_cache_free_ones_past_the_window(uneven):
    tokens = ids(30)
    expected = uneven([tokens])[0][0]
    cache = uneven.init_cache(1, 32, max_rewind=0)
    for start in range(0, 30, 5):
        logits, cache = uneven([tokens[start : start + 5]], cache)
        close(logits[0], expected[start : start + 5])

    out = jaxslide.generate(uneven, [tokens[:18]], max_new_tokens=12)
    (reply,) = rows(out)
    logprobs = jax.nn.log_softmax(uneven([tokens[:18] + reply])[0][0, 17:-1])
    close(out.logprobs[0], logprobs[np.arange(12), np.array(reply)])


def test_a_layer_reads_the_keys_and_values_of_the_layer_that_it_names(uneven):
    sites = ["layers.2.attention", "layers.2.heads"]
    found = jaxslide.activations(uneven, [ids(5)], sites)
    values = forward(uneven, jnp.array([ids(5)]), None).chunks[0].values
    heads = found["layers.2.attention"] @ jnp.repeat(values, 2, axis=1)
    close(found["layers.2.heads"], heads.swapaxes(1, 2).reshape(1, 5, -1))


def test_gradients_reach_shared_keys_through_a_recomputed_layer(uneven):
    def gradients(remat):
        def loss(model):
            return forward(model, jnp.array([ids(5)]), None, remat=remat).hidden.sum()

        return jax.jit(jax.grad(loss))(uneven)

    jax.tree.map(close, gradients(True), gradients(False))


def test_a_hook_on_the_heads_is_tried_at_its_own_layers_width(uneven):
    hooked = uneven.with_hooks({"layers.1.heads": lambda x, positions: x + jnp.ones(128)})
    jax.eval_shape(lambda: jaxslide.generate(hooked, [[5]], max_new_tokens=1).tokens)


def test_a_ring_that_the_last_layer_reads_is_updated_in_place(uneven):
    # Wide rings, so that a ring is larger than any weight or activation.
    model = uneven.replace(config=uneven.config.replace(sliding_window=1500))
    cache = model.init_cache(1, CONTEXT)
    call = jax.jit(lambda model, cache: model([[5]], cache, donate=True), donate_argnums=1)
    prefill = chunked_prefill.lower(model, cache, cache.lengths, chunk=4).compile()
    decode = lowered_loop(model, [[5]], cache=cache).compile()
    for compiled in (call.lower(model, cache).compile(), prefill, decode):
        assert not large_copies(compiled, cache.layers[0].keys.size)

    # Prefill ends at the last keys that are made, and so never runs the last layer's wide MLP.
    assert has_wide_mlp(decode) and not has_wide_mlp(prefill)


def has_wide_mlp(compiled):
    return any(96 in result.shape for result in Module(compiled.as_text()).results("dot", "fusion"))
