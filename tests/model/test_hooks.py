"""Activations and hooks, against transformers' own and against the NumPy reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide import activations
from tests.support import tiny
from tests.support.checks import close, is_greedy, transformers_model
from tests.support.compilations import nothing_compiles
from tests.support.tiny import VOCAB, ids

SITE = "layers.0.residual"
VECTOR = np.random.default_rng(0).normal(0, 1, 32).astype(np.float32)
# transformers' module for each site, and whether the site is its input. Gemma Scope 2 names these.
MODULES = {
    "heads": ("self_attn.o_proj", True),
    "attn_out": ("post_attention_layernorm", False),
    "mlp_in": ("pre_feedforward_layernorm", False),
    "mlp_out": ("post_feedforward_layernorm", False),
    "residual": ("", False),
}


def steer(vector, x, positions):
    return x + vector * (positions % 3)[..., None]


@pytest.fixture(scope="module")
def steered(model, spec):
    """A hooked model and its reference."""

    def after_layer(layer, x):
        return x + (layer == 0) * VECTOR * (np.arange(len(x)) % 3)[:, None]

    model = model.with_hooks({SITE: Partial(steer, jnp.asarray(VECTOR))})
    return model, dataclasses.replace(spec, after_layer=after_layer)


def torch_hook(theirs, layer, site, function):
    name, is_input = MODULES[site]
    module = theirs.model.layers[layer].get_submodule(name)
    if is_input:
        module.register_forward_pre_hook(lambda _, inputs: (function(inputs[0]),))
    else:
        module.register_forward_hook(lambda _, inputs, output: function(output))


def test_every_site_equals_transformers_with_a_hook_at_each(model, folder):
    torch = pytest.importorskip("torch")
    theirs = transformers_model(folder, attn_implementation="eager")
    tokens, expected, hooks = [ids(21), ids(21, 1)], {}, {}
    for layer in range(2):
        for number, site in enumerate(MODULES):
            name, shift = f"layers.{layer}.{site}", 0.1 * (1 + number + layer)
            hooks[name] = Partial(lambda shift, x, _: 0.9 * x + shift, shift)

            def keep(x, name=name, shift=shift):
                expected[name] = 0.9 * x + shift
                return expected[name]

            torch_hook(theirs, layer, site, keep)
    with torch.no_grad():
        out = theirs(torch.tensor(tokens), output_hidden_states=True, output_attentions=True)
    expected |= {"embed": out.hidden_states[0], "final": out.hidden_states[-1]}
    expected |= {f"layers.{i}.attention": each for i, each in enumerate(out.attentions)}

    model = model.with_hooks(hooks)
    seen = activations(model, tokens, "*")
    assert seen.keys() == expected.keys()
    for name, value in seen.items():
        close(value, expected[name].numpy())
    close(model.unembed(seen["layers.1.residual"]), out.logits.numpy())


def test_a_padded_chunk_after_a_wrapped_cache_sees_what_one_pass_sees(model):
    whole = np.array([ids(45), ids(45, 1)])
    sites = ["layers.*.attention", "layers.1.heads"]
    expected = activations(model, whole, sites)
    assert list(expected) == ["layers.0.attention", "layers.1.attention", "layers.1.heads"]
    local = np.asarray(expected["layers.0.attention"])
    assert ((local[0, 0, 30] > 0) == (abs(np.arange(45) - 26.5) < 4)).all()

    lengths = [40, 19]
    _, cache = model([whole[0, :40], whole[1, :19]], model.init_cache(2, 48))
    mask = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 1, 1]], bool)
    chunk = np.zeros((2, 5), int)
    for row, length in enumerate(lengths):
        chunk[row, mask[row]] = whole[row, length : length + mask[row].sum()]
    seen = activations(model, chunk, sites, mask, cache)
    for row, length in enumerate(lengths):
        columns = np.flatnonzero(mask[row])
        places = length + np.arange(len(columns))
        for name, value in seen.items():
            wanted = np.zeros(value.shape[1:])
            if name.endswith("heads"):
                wanted[columns] = expected[name][row, places]
            else:
                source = np.asarray(expected[name])[row][:, places]
                wanted[:, columns, :length] = source[..., :length]
                wanted[:, columns[:, None], 40 + columns] = source[..., places]
            close(value[row], wanted)


def test_capture_makes_no_logits_and_stops_at_its_last_site(model):
    def compiled(site):
        program = jax.jit(lambda model, tokens: activations(model, tokens, [site]))
        return program.lower(model, np.ones((1, 7), np.int32)).compile()

    early, late = compiled(SITE), compiled("final")
    assert f"7,{VOCAB}]" not in late.as_text()
    assert early.cost_analysis()["flops"] < 0.6 * late.cost_analysis()["flops"]


def test_hooks_are_exact_past_the_window_and_new_values_compile_nothing(model, spec, steered):
    hooked, reference = steered
    prompts = [ids(20), ids(3, 1)]
    out = jaxslide.generate(hooked, prompts, max_new_tokens=30, stop_tokens=())
    for row, prompt in enumerate(prompts):
        is_greedy(reference, prompt, out, row)
    assert out.tokens[0].tolist() != spec.greedy(prompts[0], 30)
    close(jaxslide.score(hooked, prompts, out.tokens), out.logprobs)

    unsteered = model.with_hooks({SITE: Partial(steer, jnp.asarray(0 * VECTOR))})
    with nothing_compiles():
        out = jaxslide.generate(unsteered, prompts, max_new_tokens=30, stop_tokens=())
    is_greedy(spec, prompts[0], out)
    assert jax.tree.structure(hooked.without_hooks()) == jax.tree.structure(model)


@pytest.mark.long
def test_hooks_hold_with_a_draft_on_a_mesh_and_in_training(folder, steered):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    plain = jaxslide.load(folder, dtype="float32", mesh=mesh)
    model, reference = plain.with_hooks({SITE: Partial(steer, VECTOR)}), steered[1]
    prompts, draft = [ids(20), ids(20, 1)], jaxslide.ModelDraft(plain, min_confidence=0)
    out = jaxslide.generate(model, prompts, max_new_tokens=30, stop_tokens=(), draft=draft)
    is_greedy(reference, prompts[1], out, 1)
    seen = activations(model, prompts, ["layers.1.residual", "layers.0.attention"])
    close(model.unembed(seen["layers.1.residual"])[0], reference.logits(prompts[0]))

    batch = jaxslide.Batch(np.array(prompts), np.ones((2, 20), bool))
    state = jaxslide.TrainState.create(model.with_lora(2), optax.sgd(0.1))
    _, loss = jaxslide.train_step(state, batch)
    close(loss, -np.mean([reference.logprobs(each[:1], each[1:]) for each in prompts]))


@pytest.mark.parametrize("form", ["closure", "pytree"])
def test_the_gradient_of_a_steering_vector_is_the_references_slope(model, spec, form):
    prompt, reply = ids(12), ids(5, 1)

    def logprob(vector):
        hook = Partial(steer, vector) if form == "pytree" else lambda x, p: steer(vector, x, p)
        return jaxslide.score(model.with_hooks({SITE: hook}), [prompt], [reply]).sum()

    def reference(size):
        def after_layer(layer, x):
            return x + (layer == 0) * size * VECTOR * (np.arange(len(x)) % 3)[:, None]

        return dataclasses.replace(spec, after_layer=after_layer).logprobs(prompt, reply).sum()

    slope = jax.jit(jax.grad(logprob))(jnp.zeros(32)) @ VECTOR
    close(slope, (reference(1e-5) - reference(-1e-5)) / 2e-5, atol=2e-3)
    assert abs(slope) > 0.1


def test_hooks_at_the_two_ends_apply_in_the_order_in_which_they_were_added(model, spec):
    table = model.params["embed_tokens"]["weight"]
    soft_prompt = {"embed": lambda x, p: jnp.where(p[..., None] == 0, table[9] * 32**0.5, x)}
    model = model.with_hooks({"final": lambda x, _: x + 1} | soft_prompt)
    logits, _ = model.with_hooks({"final": lambda x, _: 2 * x})([[5, 6, 7]])
    close(logits[0], 2 * (spec.logits([9, 6, 7]) + np.asarray(table).sum(axis=1)))


def test_a_saved_cache_opens_only_under_the_same_hooks(model, tmp_path):
    def closing_over(vector, site=SITE, scale=1.0):
        inner = jax.jit(lambda x, p: x + scale * jnp.asarray(vector))
        return model.with_hooks({site: lambda x, p: inner(x, p)})

    def as_pytree(vector):
        return model.with_hooks({SITE: Partial(steer, vector)})

    cache, nudged = model.init_cache(1, 16), VECTOR + 1e-3 * (np.arange(32) == 31)
    others = [closing_over(VECTOR, "layers.1.residual"), closing_over(VECTOR, scale=1.0001)]
    for make in (closing_over, as_pytree):
        jaxslide.save_cache(make(VECTOR), cache, tmp_path / "hooked", overwrite=True)
        jaxslide.load_cache(make(VECTOR.copy()), tmp_path / "hooked")
        for other in [make(nudged.astype(np.float32)), model, *others]:
            with pytest.raises(jaxslide.CacheError, match="hooks differ"):
                jaxslide.load_cache(other, tmp_path / "hooked")
    jaxslide.save_cache(model, cache, tmp_path / "plain")
    with pytest.raises(jaxslide.CacheError, match="hooks differ"):
        jaxslide.load_cache(as_pytree(VECTOR), tmp_path / "plain")
    with pytest.raises(jaxslide.CheckpointError, match="without_hooks"):
        jaxslide.save(as_pytree(VECTOR), tmp_path / "model")


def test_a_saved_cache_knows_hooks_by_what_they_do(model, tmp_path):
    def at(place, threshold=500):
        return lambda x, p: jnp.minimum(x, threshold) + VECTOR * (p == place)[..., None]

    def rewritten(x, positions):
        x = jnp.where(x > 500, 500, x)
        return jnp.where(positions[..., None] == 300, VECTOR + x, x)

    jaxslide.save_cache(model.with_hooks({SITE: at(300)}), model.init_cache(1, 512), tmp_path)
    jaxslide.load_cache(model.with_hooks({SITE: rewritten}), tmp_path)
    for other in (at(301), at(300 - 256), at(300, threshold=600)):
        with pytest.raises(jaxslide.CacheError, match="hooks differ"):
            jaxslide.load_cache(model.with_hooks({SITE: other}), tmp_path)


def test_mistakes_say_what_is_allowed(model):
    for site in ("layers.2.residual", "layers.0.resid", "logits", 3):
        with pytest.raises(ValueError, match="embed, layers.N.attention, .* final.*0 to 1"):
            activations(model, [[5]], [site])
    with pytest.raises(ValueError, match="only be read.*embed, layers.N.heads"):
        model.with_hooks({"layers.0.attention": steer})
    with pytest.raises(ValueError, match="must be a function"):
        model.with_hooks({SITE: VECTOR})
    with pytest.raises(ValueError, match="width, 32"):
        model.unembed(jnp.zeros(5))
    cache = model.init_cache(1, 16)
    for hook in (lambda x, _: x[:, :, :4], lambda x, _: None):
        hooked = model.with_hooks({"layers.1.heads": hook})
        with pytest.raises(ValueError, match=r"layers.1.heads returned .*\[1, \d+, 64\]"):
            hooked([[5]], cache, donate=True)
        with pytest.raises(ValueError, match="layers.1.heads returned"):
            jaxslide.generate(hooked, [[5]], cache=cache, donate=True)
    assert not cache.tokens.is_deleted()


def test_attention_inside_an_image_looks_ahead_as_in_transformers(seeing):
    import torch

    tokens = [[2, 9, tiny.BOI, *[tiny.SOFT] * 4, tiny.EOI, *ids(6, vocab=300)]]
    pixels = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)
    theirs = type(seeing.theirs).from_pretrained(seeing.folder, attn_implementation="eager")
    with torch.no_grad():
        out = theirs(
            input_ids=torch.tensor(tokens),
            pixel_values=torch.tensor(pixels),
            token_type_ids=(torch.tensor(tokens) == tiny.SOFT).long(),
            output_attentions=True,
        )
    seen = activations(seeing.model, tokens, "*.attention", images=pixels)
    for ours, expected in zip(seen.values(), out.attentions, strict=True):
        close(ours, expected.numpy())
        assert ours[0, 0, 3, 6] > 0


def test_activations_have_the_same_slopes_in_both_modes(model):
    def total(vector):
        steered = model.with_hooks({"embed": lambda x, _: x + vector})
        seen = activations(steered, [ids(20)], ["layers.0.attention", "layers.1.mlp_out"])
        return sum(jnp.sin(3 * each).sum() for each in seen.values())

    forward = jax.jit(lambda vector: jax.jvp(total, (vector,), (VECTOR[::-1],))[1])(VECTOR)
    backward = jax.jit(jax.grad(total))(VECTOR) @ VECTOR[::-1]
    np.testing.assert_allclose(forward, backward, rtol=1e-3)


@pytest.mark.long
def test_a_reward_models_gradient_takes_no_more_memory_than_the_language_models(build):
    model = build(layer_types=tiny.DEEP, vocab_size=4096, intermediate_size=256)[0].with_lora(2)
    tokens = np.ones((4, 256), np.int32)

    def temporaries(function):
        gradient = jax.grad(lambda adapter, model, x: function(model.replace(adapter=adapter), x))
        compiled = jax.jit(gradient).lower(model.adapter, model, tokens).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    reward = temporaries(lambda m, x: (activations(m, x, "final")["final"][:, -1] @ VECTOR).sum())
    language = temporaries(lambda m, x: jaxslide.loss(m, jaxslide.Batch(x, x > 0)))
    without_recomputing = temporaries(lambda m, x: m(x, last_only=True)[0].sum())
    assert reward <= language < without_recomputing / 2, (reward, language, without_recomputing)
