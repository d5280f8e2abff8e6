"""On eight virtual CPU devices, and on two processes, against one device and the reference."""

import json
from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxslide
from jaxslide.cli.main import main
from jaxslide.cli.setup import choose_mesh
from jaxslide.core.sharding import suggested_shape
from jaxslide.decoding.loop import decode
from jaxslide.decoding.prefill import chunked_prefill
from jaxslide.model.weights import expanded
from jaxslide.ops.backend import forced_forms
from tests.support import engines, gemma4, tiny
from tests.support.checks import close, is_greedy, long, on_two_hosts, rows
from tests.support.compilations import compilations, nothing_compiles
from tests.support.hlo import Module
from tests.support.programs import Target, cache_of, two_layers

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def mesh(data, model):
    return jax.make_mesh((data, model), ("data", "model"), devices=jax.devices()[: data * model])


def shard(array):
    return array.addressable_shards[0].data.shape


@pytest.fixture(scope="module")
def spread(folder):
    return jaxslide.load(folder, dtype="float32", mesh=mesh(2, 2))


def test_weights_go_straight_to_their_shards(folder, monkeypatch):
    monkeypatch.setattr(jax, "device_put", None)  # which would put a whole tensor somewhere
    model = jaxslide.load(folder, mesh=mesh(2, 4), quantize="int8")
    mlp = model.params["layers_0"]["mlp"]
    assert shard(mlp["up_proj"]["weight"]) == (12, 32) and shard(mlp["up_proj"]["scale"]) == (12,)
    assert shard(mlp["down_proj"]["weight"]) == (32, 12)
    assert shard(model.params["embed_tokens"]["weight"]) == (96, 32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "kv_heads", "batch", "expected"),
    [
        ((2, 4), 4, 2, (1, 1)),
        ((2, 4), 4, 3, (3, 1)),
        ((1, 8), 1, 1, (1, 1)),
        ((1, 3), 2, 1, (1, 2)),
    ],
)
def test_heads_and_rows_need_not_divide(shape, kv_heads, batch, expected, tmp_path):
    spec = tiny.Spec.create(num_key_value_heads=kv_heads)
    model = jaxslide.load(spec.write(tmp_path), mesh=mesh(*shape))
    prompts = [tiny.ids(20 - 7 * row, seed=row) for row in range(batch)]
    out = jaxslide.generate(model, prompts, max_new_tokens=12, stop_tokens=())
    for row, prompt in enumerate(prompts):
        is_greedy(spec, prompt, out, row)
    assert {shard(layer.keys)[:2] for layer in out.cache.layers} == {expected}


@pytest.mark.parametrize(
    ("flavour", "shape", "quantize"),
    [
        ("e2b", (2, 2), None),
        long("e4b", (1, 4), "int8"),
        long("dense", (2, 2), "int4"),
        long("moe", (2, 4), "int4"),
        long("moe", (2, 3), "int8"),
    ],
)
def test_gemma_4_generates_and_trains_as_on_one_device(load_gemma4, flavour, shape, quantize):
    folder = load_gemma4(flavour)[2]
    spread = jaxslide.load(folder, dtype="float32", quantize=quantize, mesh=mesh(*shape))
    spec = load_gemma4(flavour)[1]
    spec = gemma4.Spec(spec.config, spec.weights | tiny.matrices(spread))
    prompts = [tiny.ids(20), tiny.ids(6)]
    out = jaxslide.generate(spread, prompts, max_new_tokens=12, stop_tokens=())
    for row, prompt in enumerate(prompts):
        expected = spec.logprobs(prompt, rows(out)[row])
        # For a few rows, a CPU rounds the activations that meet int8 to 16 bits.
        close(out.logprobs[row], expected, atol=2e-3 if quantize else 1e-4)
    if flavour == "dense":  # its local layers have two KV heads to split, and its global ones one
        assert [shard(layer.keys)[:2] for layer in out.cache.layers] == [(1, 1)] * 4
    elif flavour == "moe":  # three devices do not divide its eight experts, so each has them all
        stacks = jax.tree.leaves(spread.params["layers_1"]["experts"])
        assert {shard(stack)[0] for stack in stacks} == {{4: 2, 3: 8}[shape[1]]}
    else:
        table = spread.params["embed_tokens_per_layer"]["weight"]
        assert shard(table) == (tiny.VOCAB // shape[1], table.shape[1])
    if quantize:
        batch = jaxslide.Batch(np.array([prompts[0]] * 2), np.ones((2, 20), bool))
        floats = jaxslide.load(spec.write(folder.with_name(f"{flavour}-rounded")), dtype="float32")
        ours, theirs = (
            jaxslide.train_step(jaxslide.TrainState.create(m.with_lora(2), optax.sgd(1.0)), batch)
            for m in (spread, floats)
        )
        jax.tree.map(partial(close, atol=1e-3), ours[0].weights, theirs[0].weights)


def test_the_default_mesh_splits_the_weights_of_a_model_with_few_global_heads():
    chosen = choose_mesh(None, jaxslide.Config.preset("gemma-4-12b"), rows=8)
    assert dict(chosen.shape) == {"data": 1, "model": 8}


def test_a_cache_by_hand_stays_sharded(spread, spec):
    ids = tiny.ids(21)
    _, cache = spread([ids], spread.init_cache(1, 32))
    cache = cache.rewind(4).take([0, 0]).grow(600)
    assert shard(cache.layers[1].values) == (1, 1, 600, 16)
    logits, _ = jax.jit(lambda model, cache: model([ids[-4:]] * 2, cache))(spread, cache)
    close(logits[1], spec.logits(ids)[-4:])
    close(jaxslide.score(spread, [ids[:5]], [ids[5:]])[0], spec.logprobs(ids[:5], ids[5:]))


@pytest.mark.long
def test_speculation_with_settings_per_row_and_an_int8_draft(spread, model, folder):
    options = {
        "max_new_tokens": 16,
        "stop_tokens": (),
        "sampler": [jaxslide.Sampler(top_k=5), None],
    }
    options["key"] = jax.random.split(jax.random.key(0))
    prompts = [tiny.ids(4) * 3, tiny.ids(3)]
    expected = rows(jaxslide.generate(model, prompts, **options))
    small = jaxslide.load(folder, mesh=spread.mesh, quantize="int8")
    for draft in (jaxslide.LookupDraft(3), jaxslide.ModelDraft(small, 3)):
        out = jaxslide.generate(spread, prompts, draft=draft, **options)
        assert rows(out) == expected
    assert out.accepted.sum() > 4


@pytest.mark.long
def test_the_engine_with_random_traffic(spread, model, tokenizer):
    draft = jaxslide.ModelDraft(spread.quantized("int8"), 2)
    engine = engines.engine_of(spread, tokenizer, batch_size=4, draft=draft)
    engine.warm_up()
    with nothing_compiles():
        finished = engines.play(engine, seed=2, count=16)
    assert any(reply.cached_tokens > 16 for _, _, reply in finished)
    engines.check_each_alone(model, tokenizer, finished)


@pytest.mark.parametrize("program", ["fill_slot", "take_slot"])
def test_a_slot_is_filled_and_copied_without_gathering_the_cache(program):
    target = Target(jax.devices(), (2, 2))
    model = target.model(two_layers("4b"), dtype="float32")
    cache = cache_of(model, 8, 4096)
    module = Module(getattr(target, program)(model, cache).lower().compile().as_text())
    moved = module.results("all-gather", "all-reduce", "all-to-all", "collective-permute")
    assert all(each.size <= cache.layers[1].keys.size // 8 for each in moved)
    assert bool(moved) == (program == "take_slot")


@pytest.mark.long
def test_a_conversation_moves_between_meshes(spread, model, folder, tmp_path):
    tokenizer = jaxslide.load_tokenizer(folder)
    options = {"max_new_tokens": 6, "quantize_cache": "int8"}
    ours, theirs = (jaxslide.Chat(m, tokenizer, **options) for m in (spread, model))
    loops = {f"jit({loop.__name__})" for loop in (decode, chunked_prefill)}
    with compilations() as compiled:
        replies = [ours.send("Hi"), ours.send("Go")]
    assert replies == [theirs.send("Hi"), theirs.send("Go")] and loops <= set(compiled)
    with compilations() as compiled:
        assert ours.send("On") and not loops & set(compiled)
    theirs.save(tmp_path / "chat")
    resumed = jaxslide.Chat.load(spread, tokenizer, tmp_path / "chat", **options)
    assert shard(resumed.cache.layers[0].key_scales)[1] == 1
    assert resumed.send("On") == ours.messages[-1]["content"]


@pytest.mark.parametrize(
    ("forms", "quantize"),
    [("gpu", "int8"), long("gpu", "int4"), long("tpu", "int8"), long("cpu", "int4")],
)
def test_each_back_ends_gradients_through_quantized_weights(spread, forms, quantize):
    """Against the expanded weights with nothing recomputed, and with no weight gathered."""
    batch = jaxslide.Batch(np.reshape(tiny.ids(2 * 20), (2, 20)), np.ones((2, 20), bool))
    model = spread.quantized(quantize).with_lora(2)
    weights = flatten_dict(jax.device_get(model.params))
    for *module, name in list(weights):
        if name == "scale":
            matrix = (*module, "weight")
            weights[matrix] = expanded(weights[matrix], weights.pop((*module, name)))
    floats = jax.device_get(model).replace(params=unflatten_dict(weights), mesh=None)
    states = [jaxslide.TrainState.create(each, optax.sgd(1.0)) for each in (model, floats)]
    with forced_forms(forms):
        step = jax.jit(jaxslide.train_step)
        actual, text = step(states[0], batch)[0], step.lower(states[0], batch).compile().as_text()
    expected, _ = jaxslide.train_step(states[1], batch, remat=False)
    jax.tree.map(partial(close, atol=1e-3), actual.weights, expected.weights)
    gathered = Module(text).results("all-gather")
    assert not [each for each in gathered if each.dtype in ("s8", "s4")]


def test_a_checkpoint_saved_on_one_mesh_loads_on_any(spread, model, tmp_path):
    jaxslide.save(spread, tmp_path / "saved")
    for other in (None, mesh(1, 2), mesh(1, 8)):
        params = jaxslide.load(tmp_path / "saved", mesh=other).params
        jax.tree.map(np.testing.assert_array_equal, params, model.params)


def test_saving_leaves_no_copy_on_the_host(folder, tmp_path):
    def has_copy(array):
        return array._npy_value is not None

    model = jaxslide.load(folder, mesh=mesh(1, 2))
    cache = model.init_cache(1, 128)
    jaxslide.save(model, tmp_path / "orbax")
    jaxslide.save(model, tmp_path / "hf", format="hf")
    jaxslide.save_cache(model, cache, tmp_path / "cache")
    arrays = jax.tree.leaves((model, cache.layers))
    assert not any(map(has_copy, arrays))
    jax.device_get(arrays)
    assert any(map(has_copy, arrays))


def test_the_default_mesh_suits_a_slice_that_it_has_to_split(monkeypatch):
    class Chip:
        platform, device_kind, core_on_chip, process_index = "tpu", "TPU v6 lite", 0, 0

        def __init__(self, index):
            self.id, self.coords = index, (index % 4, index // 4, 0)

    chips = list(map(Chip, range(16)))
    with pytest.raises(NotImplementedError):
        jax.make_mesh((2, 8), ("data", "model"), devices=chips)
    monkeypatch.setattr(jax, "devices", lambda: chips)
    chosen = choose_mesh(None, jaxslide.Config.preset("12b"), rows=4)
    assert dict(chosen.shape) == {"data": 2, "model": 8} and set(chosen.devices.flat) == set(chips)


def test_the_command_line_picks_a_mesh(folder, capsys):
    command = ["generate", "Hi", "--model", str(folder), "--max-new-tokens=6", "--json"]
    assert main([*command, "--mesh=1,1"]) == 0
    expected = json.loads(capsys.readouterr().out)["tokens"]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["tokens"] == expected and "--mesh 1,8" in err
    assert main([*command, "--mesh=4,4"]) == 1 and "needs 16 devices" in capsys.readouterr().err
    shapes = [suggested_shape(8, kv_heads, rows=4) for kv_heads in (1, 4, 16)]
    assert shapes == [(4, 2), (2, 4), (1, 8)]


@pytest.mark.long
def test_finetune_on_the_mesh_that_it_picks(folder, tmp_path, capsys):
    (tmp_path / "data.txt").write_text("one two\n\nthree four five")
    flags = {"model": folder, "data": tmp_path / "data.txt", "out": tmp_path / "out"}
    assert main(["finetune", "--steps=2", *(f"--{k}={v}" for k, v in flags.items())]) == 0
    assert "--mesh 4,2" in capsys.readouterr().err
    adapter = jaxslide.load(tmp_path / "out").adapter
    assert adapter.params["layers_0"]["mlp"]["up_proj"]["lora_B"].any()


def test_misuse_is_explained(spread, model, folder):
    with pytest.raises(ValueError, match="axes 'data' and 'model'"):
        jaxslide.load(folder, mesh=jax.make_mesh((8,), ("x",)))
    with pytest.raises(jaxslide.CacheError, match="its mesh is None"):
        spread([[2]], model.init_cache(1, 8))
    with pytest.raises(ValueError, match="mesh=model.mesh"):
        jaxslide.generate(spread, [[2]], draft=jaxslide.ModelDraft(model))


@pytest.mark.long
def test_two_hosts(model, spec, folder, tmp_path):
    on_two_hosts("tests/support/host.py", folder, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first["refused"]
    assert first["tokens"] == [spec.greedy(prompt, 12) for prompt in first["prompts"]]
    tokenizer = jaxslide.load_tokenizer(folder)
    chat = jaxslide.Chat(model, tokenizer, max_new_tokens=6)
    assert first["replies"] == [chat.send("Hi"), chat.send("On")]
    batch = jaxslide.Batch(np.array(first["tokens"]), np.ones((2, 12), bool))
    close(first["loss"], jaxslide.loss(model, batch))
    assert jaxslide.loss(jaxslide.load(tmp_path / "tuned"), batch) < first["loss"] - 0.01


@pytest.mark.long
def test_the_command_line_on_two_hosts(folder, tmp_path, capsys):
    def on_both(command, *flags):
        def start(address, rank):
            return ["-m", "jaxslide", command, f"--hosts={address},2,{rank}"]

        return on_two_hosts(start, *flags, "--dtype=float32", "--mesh=1,2")

    (tmp_path / "data.txt").write_text("Once upon a time\n")
    training = [f"--model={folder}", f"--data={tmp_path}/data.txt", "--steps=3"]
    first, second = on_both("finetune", *training, f"--out={tmp_path}/two")
    assert main(["finetune", *training, f"--out={tmp_path}/one", "--mesh=1,1"]) == 0
    assert first.endswith(capsys.readouterr().out) and "Validation" not in second
    assert list(tmp_path.glob("two/training-state/arrays/*/ocdbt.process_1"))

    asking = ["Hi", f"--model={tmp_path}/two", "--max-new-tokens=8", "--temperature=2", "--json"]
    reply = json.loads(on_both("generate", *asking)[0].splitlines()[-1])
    assert main(["generate", *asking, f"--seed={reply['seed']}", "--mesh=1,1"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == reply["tokens"]
