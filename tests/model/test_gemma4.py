"""Gemma 4's decoder, against transformers, the NumPy reference and the faults of other ports."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import Config, Gemma, Sampler
from jaxslide.decoding.prefill import chunked_prefill
from jaxslide.model import layers, weights
from jaxslide.model.gemma import forward
from jaxslide.model.weights import abstract_params
from jaxslide.ops.backend import forced_forms
from tests.support import gemma4, tiny
from tests.support.checks import (
    close,
    is_greedy,
    large_copies,
    long,
    lowered_loop,
    rows,
    same_tree,
    torch_logits,
    transformers_model,
)
from tests.support.compilations import traced_apart
from tests.support.hlo import Module
from tests.support.machine import run_random_operations
from tests.support.tiny import ids

each_flavour = pytest.mark.parametrize("flavour", gemma4.FLAVOURS)
two_flavours = pytest.mark.parametrize("flavour", ["e2b", long("e4b"), "dense", long("moe")])
one_flavour = pytest.mark.parametrize("flavour", ["e2b", *map(long, ["e4b", "dense", "moe"])])


def feed(model, cache, tokens, chunks):
    pieces = []
    for chunk in np.split(tokens, np.cumsum(chunks)[:-1]):
        logits, cache = model(chunk[None], cache)
        pieces.append(logits[0])
    return np.concatenate(pieces), cache


@each_flavour
def test_logits_match_transformers_and_the_reference(load_gemma4, flavour):
    model, spec, folder = load_gemma4(flavour)
    expected = torch_logits(transformers_model(folder), ids(37))
    close(model([ids(37)])[0][0], expected)
    close(spec.logits(ids(37)), expected)


def changed_rope(spec):
    spec.config["rope_parameters"][tiny.GLOBAL]["partial_rotary_factor"] = 0.5


def without_soft_cap(spec):
    spec.config["final_logit_softcapping"] = None


def without_last_scalar_but_one(spec):
    spec.weights["model.layers.3.layer_scalar"][:] = 1


@pytest.mark.parametrize("fault", [changed_rope, without_soft_cap, without_last_scalar_but_one])
def test_the_tiny_model_shows_a_fault_that_others_have_shipped(load_gemma4, fault):
    """The control for the comparisons here: each part moves the logits far beyond rounding."""
    _, spec, _ = load_gemma4()
    faulty = copy.deepcopy(spec)
    fault(faulty)
    assert abs(faulty.logits(ids(37)) - spec.logits(ids(37))).max() > 0.01


@two_flavours
def test_uneven_chunks_and_then_three_windows_of_steps_equal_one_pass(load_gemma4, flavour):
    model, spec, _ = load_gemma4(flavour)
    chunks = [9, 1, 9, 9, *[1] * 25]
    tokens = np.array(ids(sum(chunks)))
    logits, _ = feed(model, model.init_cache(1, 64, max_rewind=0), tokens, chunks)
    close(logits, spec.logits(tokens))


@one_flavour
def test_random_sequences_of_operations(load_gemma4, flavour):
    model, spec, _ = load_gemma4(flavour)
    run_random_operations(model, spec, examples=20, roomy=601)


@pytest.mark.long
@each_flavour
@pytest.mark.parametrize("forms", ["cpu", "gpu", "tpu"])
def test_each_back_ends_forms_past_the_blocks_of_attention(load_gemma4, flavour, forms):
    model, spec, _ = load_gemma4(flavour)
    prompts = [ids(700), ids(3)]
    with forced_forms(forms):
        out = jaxslide.generate(model, prompts, max_new_tokens=20, stop_tokens=())
    for row, prompt in enumerate(prompts):
        reply = rows(out)[row]
        close(out.logprobs[row], spec.logprobs(prompt, reply), atol=2e-4)  # float32 angles drift


def test_sharing_layers_own_no_keys_and_no_cache(load_gemma4):
    model, _, _ = load_gemma4()
    assert set(model.params["layers_3"]["self_attn"]) == {"q_proj", "q_norm", "o_proj"}
    cache = model.init_cache(1, 64, max_rewind=0)
    shapes = [layer.keys.shape for layer in cache.layers]
    assert shapes == [(1, 1, 8, 16), (1, 1, 8, 16), (1, 1, 64, 32)]


@two_flavours
def test_an_int8_cache_is_the_same_for_the_layers_that_read_it(load_gemma4, flavour):
    model, spec, _ = load_gemma4(flavour)
    cache = model.init_cache(1, 64, max_rewind=0, quantize="int8")
    logits, _ = feed(model, cache, np.array(ids(27)), [9, 9, 9])
    # A value on the edge between two steps may round either way, and moves the later logits.
    errors = abs(logits - spec.logits(ids(27), tiny.rounded))
    assert errors.mean() < 0.1 * abs(logits - spec.logits(ids(27))).mean()


@pytest.mark.parametrize(
    ("flavour", "quantize"),
    [
        ("e2b", "int8"),
        ("e2b", "int4"),
        long("dense", "int8"),
        long("dense", "int4"),
        long("moe", "int8"),
        ("moe", "int4"),
    ],
)
def test_quantized_weights_give_the_logits_of_their_values(load_gemma4, flavour, quantize):
    _, spec, folder = load_gemma4(flavour)
    model = jaxslide.load(folder, dtype="float32", quantize=quantize)
    values = tiny.matrices(model)
    matrices = {name for name, weight in spec.weights.items() if weight.ndim > 1}
    assert values.keys() == {name for name in matrices if "router" not in name}
    rounded = gemma4.Spec(spec.config, spec.weights | values)
    # A CPU rounds the activations that meet int4 to 16 bits.
    close(model([ids(37)])[0][0], rounded.logits(ids(37)), 1e-4 if quantize == "int8" else 1e-2)


def test_activations_beyond_float16_stay_finite_in_bfloat16(load_gemma4, tmp_path):
    spec = copy.deepcopy(load_gemma4()[1])
    for name in ("gate_proj", "up_proj"):
        spec.weights[f"model.layers.3.mlp.{name}.weight"] *= 1000
    model = jaxslide.load(spec.write(tmp_path), dtype="bfloat16")
    assert abs(model([ids(37)])[0][0] - spec.logits(ids(37))).mean() < 0.1
    with pytest.raises(ValueError, match="overflow float16"):
        model.astype("float16")


def test_the_last_logits_alone_run_the_sharing_layers_on_one_token(load_gemma4):
    model, spec, _ = load_gemma4()
    prompts, cache = [ids(21), ids(1), []], model.init_cache(3, 64, max_rewind=0)
    logits, after = model(prompts, cache, last_only=True)
    close(logits[:2, 0], [spec.logits(prompt)[-1] for prompt in prompts[:2]])
    assert not logits[2].any() and after.lengths.tolist() == [21, 1, 0]
    assert after.tokens[0, :21].tolist() == ids(21)

    call = jax.jit(lambda model, tokens, cache: model(tokens, cache, last_only=True))
    program = call.lower(model, np.ones((3, 21), int), cache).compile()
    assert {np.prod(shape) for shape in wide_products(program)} <= {3 * 128, 4 * 128}


def wide_products(compiled):
    """The shapes of the products in the double-width MLP of the tiny E2B's sharing layers."""
    made = Module(compiled.as_text()).results("dot", "fusion")
    shapes = {result.shape for result in made if 128 in result.shape and 32 not in result.shape}
    return shapes


@one_flavour
def test_the_rings_are_updated_in_place_and_prefill_skips_sharing_layers(load_gemma4, flavour):
    # Wide rings, so that a ring is larger than any weight or activation.
    model, _, _ = load_gemma4(flavour)
    model = model.replace(config=model.config.replace(sliding_window=1500))
    cache = model.init_cache(1, 2048)

    def call(model, cache):
        return model([[5, 6]], cache, donate=True, last_only=True)

    by_hand = jax.jit(call, donate_argnums=1).lower(model, cache).compile()
    prefill = chunked_prefill.lower(model, cache, cache.lengths, chunk=2).compile()
    decode = lowered_loop(model, [[5]], cache=cache).compile()
    for compiled in (by_hand, prefill, decode):
        assert not large_copies(compiled, 1500 * 16)
    if flavour == "e2b":
        assert wide_products(decode) and not wide_products(prefill)


def test_a_layer_reads_the_values_of_the_last_one_of_its_type(load_gemma4):
    model, _, _ = load_gemma4()
    found = jaxslide.activations(model, [ids(5)], ["layers.3.attention", "layers.3.heads"])
    values = jax.jit(forward)(model, jnp.array([ids(5)]), None).chunks[1].values
    heads = found["layers.3.attention"] @ values
    close(found["layers.3.heads"], heads.swapaxes(1, 2).reshape(1, 5, -1))


def test_a_layers_sites_add_up_to_its_residual_stream(load_gemma4, model):
    small, spec, _ = load_gemma4()
    seen = jaxslide.activations(small, [ids(5)], ["layers.[23].residual", "layers.3.*_out"])
    branches = (seen[f"layers.3.{name}_out"] for name in ("attn", "mlp", "per_layer"))
    scalar = spec.weights["model.layers.3.layer_scalar"]
    close(seen["layers.3.residual"], (seen["layers.2.residual"] + sum(branches)) * scalar)
    with pytest.raises(ValueError, match="no site 'layers.0.per_layer_out'"):
        jaxslide.activations(model, [ids(5)], "layers.0.per_layer_out")


def test_a_hook_steers_generation_past_the_window(load_gemma4):
    model, spec, _ = load_gemma4()
    direction = np.linspace(-1, 1, 32, dtype=np.float32)
    hooked = model.with_hooks(
        {
            "layers.3.residual": lambda x, positions: x + direction,
            "layers.2.heads": lambda x, positions: x * jnp.ones(4 * 32),  # a global layer's width
        }
    )
    steered = gemma4.Spec(spec.config, spec.weights, lambda i, x: x + direction * (i == 3))
    out = jaxslide.generate(hooked, [ids(21)], max_new_tokens=12, stop_tokens=())
    is_greedy(steered, ids(21), out)


def test_suppressed_tokens_are_never_chosen_and_keep_their_probability(load_gemma4):
    model, spec, _ = load_gemma4()
    logits = spec.logits(ids(21))[-1]
    best, second, third = np.argsort(-logits)[:3].tolist()
    model = model.replace(suppress_tokens=(best, second))
    sampler = Sampler(temperature=0, logit_bias={second: 100})
    out = jaxslide.generate(model, [ids(21)], max_new_tokens=12, sampler=sampler, stop_tokens=())
    (reply,) = rows(out)
    assert reply[0] == third and not {best, second} & set(reply)
    close(out.logprobs[0], spec.logprobs(ids(21), reply))


def test_a_random_model_begins_as_transformers_does(load_gemma4):
    model, _, _ = load_gemma4("dense")
    random = Gemma.random(model.config, 0, dtype="float32")
    assert jax.tree.map(np.shape, random.params) == jax.tree.map(np.shape, model.params)
    assert all((leaf == 1).all() for leaf in jax.tree.leaves(random.params) if leaf.ndim == 1)


def test_a_huge_table_is_drawn_and_rounded_in_blocks(load_gemma4, monkeypatch):
    model, _, _ = load_gemma4()
    params = {"embed_tokens_per_layer": model.params["embed_tokens_per_layer"]}
    expected = weights.quantized(params, "int8", model.dtype)
    monkeypatch.setattr(weights, "_HUGE", 1)
    with traced_apart(__name__):
        same_tree(weights.quantized(params, "int8", model.dtype), expected)
    drawn = np.array(weights.draw_in_blocks(jax.random.normal, jax.random.key(0), (384, 60)))
    assert len(np.unique(drawn, axis=0)) == 384 and abs(drawn.std() - 1) < 0.05


def test_rounding_the_real_table_needs_no_copy_of_it():
    params = abstract_params(Config.preset("e2b"), jnp.dtype("bfloat16"))
    table = {"embed_tokens_per_layer": params["embed_tokens_per_layer"]}
    rounding = jax.jit(lambda table: weights.quantized(table, "int8", jnp.dtype("bfloat16")))
    assert rounding.lower(table).compile().memory_analysis().temp_size_in_bytes < 2e8


def test_shapes_are_traced_once_for_each_kind_of_layer(monkeypatch):
    calls = []
    monkeypatch.setattr(layers, "rotate", lambda x, *rest: calls.append(rest) or x)
    shapes = abstract_params.__wrapped__(Config.preset("e2b"), jnp.dtype("float32"))
    assert "layers_34" in shapes
    assert len(calls) == 2 * (2 + 1)  # local and global: queries and keys, or queries alone
