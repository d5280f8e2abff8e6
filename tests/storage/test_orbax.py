import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.storage import orbax
from jaxslide.storage.trees import named_leaves
from tests.support.checks import on_two_hosts, python, same_tree

SHARDED = """
import sys, jax, numpy as np, jaxslide
source, out, count = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(count))
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["model"])
rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("model"))
model = jax.device_put(jaxslide.load(source, dtype="float32"), rows)
assert len(model.params["norm"]["weight"].devices()) == int(count)
jaxslide.save(model, out)
"""
# Often, since it is a race whether a read ends after Orbax has given up.
LOADED_OFTEN = """
import sys, jaxslide
for _ in range(8):
    try:
        jaxslide.load(sys.argv[1])
    except jaxslide.CheckpointError as error:
        print(error, file=sys.stderr)
assert sys.unraisablehook is sys.__unraisablehook__
"""


def test_a_damaged_or_newer_orbax_folder(model, tmp_path):
    jaxslide.save(model, tmp_path)
    largest = max(tmp_path.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="Cannot read .*weight: .*truncated"):
        jaxslide.load(tmp_path, dtype="float32")
    (tmp_path / "jaxslide.json").write_text('{"format": "checkpoint", "version": 3}')
    with pytest.raises(CheckpointError, match="version 3.*Upgrade"):
        jaxslide.load(tmp_path, dtype="float32")


def test_a_truncated_checkpoint_is_one_message_and_no_traceback(tmp_path):
    convert("demo", tmp_path)
    largest = max(tmp_path.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    errors = python("-c", LOADED_OFTEN, tmp_path).stderr
    assert errors.count("Cannot read") == 8 and "Traceback" not in errors, errors


def test_saved_from_eight_devices_it_opens_on_two_and_on_one(model, tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["model"])
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("model"))
    jaxslide.save(jax.device_put(model, rows), tmp_path / "eight")
    python("-c", SHARDED, tmp_path / "eight", tmp_path / "two", 2)
    for name in ("eight", "two"):
        same_tree(jaxslide.load(tmp_path / name, dtype="float32"), model)


def damage(folder, array, change):
    """Change an array's bytes where they lie on disk."""
    stored = np.asarray(array).tobytes()
    (path,) = (path for path in folder.glob("arrays/**/d/*") if stored in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(stored, change(stored)))


def flip_a_bit(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize("change", [flip_a_bit, lambda data: bytes(4096) + data[4096:]])
def test_damage_to_a_checkpoint_names_the_tensor(model, tmp_path, change):
    jaxslide.save(model, tmp_path / "in")
    damage(tmp_path / "in", model.params["layers_1"]["mlp"]["up_proj"]["weight"], change)
    for read in (jaxslide.load, lambda source: convert(source, tmp_path / "out", verify=True)):
        with pytest.raises(CheckpointError, match="layers.1.mlp.up_proj.weight in .* is damaged"):
            read(tmp_path / "in")


def test_damage_to_a_cache_a_conversation_or_a_state(model, tokenizer, tmp_path):
    chat = jaxslide.Chat(model, tokenizer, max_new_tokens=4)
    chat.send("Hello")
    state = jaxslide.TrainState.create(model, optax.sgd(0.1))
    jaxslide.save_cache(model, chat.cache, tmp_path / "cache")
    jaxslide.save_state(state, tmp_path / "state")
    chat.save(tmp_path / "chat")

    manifest = tmp_path / "chat/jaxslide.json"
    whole = manifest.read_text()
    manifest.write_text(whole.replace("Hello", "Helln"))
    with pytest.raises(CheckpointError, match="jaxslide.json is damaged"):
        jaxslide.Chat.load(model, tokenizer, tmp_path / "chat")
    manifest.write_text(json.dumps(json.loads(whole), sort_keys=True), encoding="utf-8-sig")

    def in_the_chat(model, folder):
        return jaxslide.Chat.load(model, tokenizer, folder)

    values = chat.cache.layers[1].values[0, 0, :8]
    for name, array, read, tensor in [
        ("cache", values, lambda path: jaxslide.load_cache(model, path), "layers.1.values"),
        ("chat", values, lambda path: in_the_chat(model, path), "layers.1.values"),
        (
            "state",
            state.weights["embed_tokens"]["weight"],
            lambda path: jaxslide.load_state(state, path),
            "weights.embed_tokens.weight",
        ),
    ]:
        read(tmp_path / name)
        damage(tmp_path / name, array, flip_a_bit)
        with pytest.raises(CheckpointError, match=f"{tensor} in .* is damaged"):
            read(tmp_path / name)


def with_plain_orbax(folder):
    """Run the manual's example on `folder`."""
    manual = (Path(__file__).parents[2] / "docs/how-to/storage.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n([^`]*import orbax[^`]*)```", manual)
    variables = {}
    exec(example.replace("gemma-orbax", str(folder)), variables)
    return variables["weights"]


def test_plain_orbax_restores_the_weights(model, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxslide.storage.orbax.PART_BYTES", 50_000)
    jaxslide.save(model, tmp_path)
    same_tree(with_plain_orbax(tmp_path), named_leaves(model.params))


@pytest.mark.long
def test_two_hosts_save_on_one_mesh_and_load_on_another(model, folder, tmp_path):
    on_two_hosts("tests/support/host_storage.py", folder, tmp_path, "everything")
    for host in range(2):
        assert list(tmp_path.glob(f"model/arrays/00000/ocdbt.process_{host}/d/*"))
    assert not (tmp_path / "own disk 1").exists() and not (tmp_path / "diverged").exists()
    for name in ("model", "own disk 0", "hf"):
        same_tree(jaxslide.load(tmp_path / name, dtype="float32"), model)
    same_tree(with_plain_orbax(tmp_path / "model"), named_leaves(model.params))


def test_merging_an_adapter_reads_each_part_once(model, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxslide.storage.orbax.PART_BYTES", 50_000)
    jaxslide.save(model.with_lora(rank=2, key=jax.random.key(0)), tmp_path / "in")
    restore, read = orbax._restore, []

    def recorded(path, placements):
        read.append(path.name)
        return restore(path, placements)

    monkeypatch.setattr(orbax, "_restore", recorded)
    convert(tmp_path / "in", tmp_path / "out", format="hf")
    # One part may hold both weights and factors.
    assert len(set(read)) > 2 and len(read) <= len(set(read)) + 1
