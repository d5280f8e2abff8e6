"""Inside a caller's JAX code: a batch on their mesh, `jax.set_mesh` and `shard_map`."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from PIL import Image

import jaxslide
from jaxslide.ops.backend import forced_forms
from tests.support import tiny
from tests.support.checks import close, long, rows
from tests.support.compilations import nothing_compiles

pytestmark = [
    pytest.mark.colab,
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
]
IDS = np.reshape(tiny.ids(4 * 20), (4, 20)).astype(np.int32)  # past the window
EXPLICIT, AUTO = (AxisType.Explicit,) * 2, (AxisType.Auto,) * 2
SGD = optax.sgd(0.1)


def mesh_of(types, names=("data", "model")):
    return jax.make_mesh((2, 2), names, axis_types=types, devices=jax.devices()[:4])


def by_rows(mesh):
    return jax.device_put(IDS, NamedSharding(mesh, P(mesh.axis_names[0])))


@pytest.fixture(
    params=[
        pytest.param((EXPLICIT, "never"), id="Explicit"),
        pytest.param((EXPLICIT, "before"), id="Explicit, set before loading"),
        pytest.param((EXPLICIT, "after"), id="Explicit, set after loading"),
        pytest.param((AUTO, "before"), id="Auto, set"),
        pytest.param((AUTO, "never"), id="Auto", marks=pytest.mark.long),
        pytest.param((EXPLICIT[:1] + AUTO[:1], "before"), id="mixed", marks=pytest.mark.long),
    ]
)
def setting(request, folder):
    """A context that gives a model on a mesh, and a batch that is split over that mesh."""
    types, when_set = request.param
    mesh = mesh_of(types)

    @contextlib.contextmanager
    def setting():
        model = jaxslide.load(folder, mesh=mesh)
        with contextlib.nullcontext() if when_set == "never" else jax.set_mesh(mesh):
            yield jaxslide.load(folder, mesh=mesh) if when_set == "before" else model, by_rows(mesh)

    return setting


def test_logits_are_split_as_the_batch_is_and_mix_with_it(setting, spec):
    @jax.jit
    def read(model, tokens):
        logits, _ = model(tokens, model.init_cache(4, 32))
        assert jax.typeof(logits).sharding.spec[0] == jax.typeof(tokens).sharding.spec[0]
        return logits, logits.argmax(-1) == tokens

    with setting() as (model, tokens):
        logits, _ = read(model, tokens)
    close(np.asarray(logits), [spec.logits(row) for row in IDS])


def test_generate(setting, spec):
    with setting() as (model, tokens):
        out = jaxslide.generate(model, tokens, max_new_tokens=6, stop_tokens=())
        assert rows(out) == [spec.greedy(row.tolist(), 6) for row in IDS]
    assert out.cache.layers[0].keys.addressable_shards[0].data.shape[:2] == (2, 1)


def test_train_step_compiles_once(setting, model):
    def two_steps(model, tokens):
        batch = jaxslide.Batch(tokens, tokens >= 0)
        state, _ = jaxslide.train_step(jaxslide.TrainState.create(model.with_lora(2), SGD), batch)
        with nothing_compiles():
            state, loss = jaxslide.train_step(state, batch)
        return jax.device_get((state.weights, loss))

    with setting() as given:
        actual = two_steps(*given)
    jax.tree.map(close, actual, two_steps(model, IDS))


@pytest.mark.long
def test_the_callers_functions_may_close_over_arrays_of_the_mesh(setting, model):
    def steered(model, tokens):
        vector = jaxslide.activations(model, tokens, "final")["final"].mean((0, 1))
        hooked = model.with_hooks({"layers.0.residual": lambda x, positions: x + vector})

        def loss_fn(model, tokens):
            logits = model(tokens)[0] * vector[0]
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens), 1.0

        def process(logits, tokens, length):
            return logits.at[5].add(9 * vector[0])

        state = jaxslide.TrainState.create(hooked, SGD)
        state, loss = jaxslide.train_step(state, tokens, loss_fn=loss_fn, microbatches=2)
        out = jaxslide.generate(hooked, tokens, max_new_tokens=3, process=process)
        return jax.device_get((loss / 100, out.logprobs))

    with setting() as given:
        actual = steered(*given)
    jax.tree.map(close, actual, steered(model, IDS))


@pytest.mark.long
def test_text_and_storage(setting, model, tokenizer, tmp_path):
    def converse(model, folder):
        chat = jaxslide.Chat(model.quantized("int8"), tokenizer, max_new_tokens=4)
        chat.send("Hi")
        chat.save(folder / "chat")
        jaxslide.save(chat.model.with_lora(2).merged(), folder / "model")
        resumed = jaxslide.Chat.load(chat.model, tokenizer, folder / "chat", max_new_tokens=4)
        engine = jaxslide.Engine(model, tokenizer, batch_size=2, max_length=64)
        (reply,) = engine.run(["a"], max_new_tokens=3, grammar=jaxslide.Grammar.regex("[a-f]+"))
        return resumed.send("On"), reply.tokens

    with setting() as (spread, _):
        actual = converse(spread, tmp_path / "spread")
    assert actual == converse(model, tmp_path / "alone")


@pytest.mark.long
@pytest.mark.torch
def test_what_was_made_outside_set_mesh_goes_on_inside_and_back(seeing, tokenizer):
    def converse(model, *contexts):
        chat = jaxslide.Chat(model, tokenizer, max_new_tokens=3)
        state = jaxslide.TrainState.create(model.astype("bfloat16"), SGD)
        for context in contexts:
            with context():
                chat.send("Hi", images=[Image.new("RGB", (8, 8), "teal")])
                assert state.model.dtype == jnp.bfloat16
        return [message["content"] for message in chat.messages[1::2]]

    mesh, outside = mesh_of(EXPLICIT), contextlib.nullcontext
    spread = jaxslide.load(seeing.folder, mesh=mesh, vision=True)
    actual = converse(spread, outside, partial(jax.set_mesh, mesh), outside)
    assert actual == converse(seeing.model, outside, outside, outside)


def surprise(model, tokens):
    return -jaxslide.score(model, tokens[:, :5], tokens[:, 5:]).sum()


def descend(model, tokens):
    return optax.apply_updates(model, optax.tree.scale(-0.01, jax.grad(surprise)(model, tokens)))


@pytest.mark.parametrize("names", [("data", "model"), long(("x", "y"))], ids=str)
def test_the_callers_own_step_under_set_mesh(folder, model, names):
    """On a mesh with other names, the model is loaded whole, and only the batch is split."""
    mesh = mesh_of(EXPLICIT, names)
    with jax.set_mesh(mesh):
        spread = jaxslide.load(folder, mesh=mesh if "data" in names else None)
        stepped = jax.device_get(jax.jit(descend)(spread, by_rows(mesh)).params)
    jax.tree.map(close, stepped, jax.jit(descend)(model, IDS).params)


def mapped(function, mesh, **options):
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs | options))


@pytest.mark.parametrize(
    ("types", "is_spread", "options"),
    [(EXPLICIT, False, {}), (AUTO, True, {}), long(AUTO, True, {"axis_names": {"data"}})],
    ids=["Explicit", "Auto, with a spread model", "over the rows only"],
)
def test_generate_in_shard_map(folder, spec, types, is_spread, options):
    def sample(model, tokens):
        return jaxslide.generate(model, tokens, max_new_tokens=6, stop_tokens=()).tokens

    mesh = mesh_of(types)
    model = jaxslide.load(folder, mesh=mesh if is_spread else None)
    tokens = mapped(sample, mesh, **options)(model, by_rows(mesh))
    assert tokens.tolist() == [spec.greedy(row.tolist(), 6) for row in IDS]


@pytest.mark.parametrize("forms", ["cpu", long("gpu"), long("tpu")])
def test_gradients_in_shard_map_are_summed_over_the_devices(model, forms):
    mesh = mesh_of(EXPLICIT)
    with forced_forms(forms):
        grads = mapped(jax.grad(surprise), mesh, out_specs=P())(model, by_rows(mesh))
    expected = jax.jit(jax.grad(surprise))(model, IDS)
    jax.tree.map(partial(close, atol=1e-3), jax.device_get(grads.params), expected.params)


@pytest.mark.long
def test_train_step_in_shard_map_steps_on_each_devices_own_rows(model):
    def step(model, tokens):
        state = jaxslide.TrainState.create(model.with_lora(2), SGD)
        state, _ = jaxslide.train_step(state, jaxslide.Batch(tokens, tokens >= 0), microbatches=2)
        return state.weights["layers_0"]["mlp"]["up_proj"]["lora_B"][None]

    mesh = mesh_of(AUTO)
    expected = jnp.concatenate([step(model, half) for half in np.split(IDS, 2)])
    close(np.asarray(mapped(step, mesh)(model, by_rows(mesh))), expected)
