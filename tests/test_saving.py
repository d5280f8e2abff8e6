"""Writing checkpoints: faithfully, and without ever losing anything."""

import json
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.formats import hf
from jaxslide.storage import folders, orbax
from tests.support.checks import close, python, same_tree, torch_logits, transformers_model
from tests.support.tiny import Spec, ids

SCRIPTS = Path(__file__).parents[1] / "convert"
FORMATS = pytest.mark.parametrize("format", ["orbax", "hf"])


def load(source):
    return jaxslide.load(source, dtype="float32")


def stored_bits(folder):
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in tensors.items()}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float16])
def test_there_and_back_is_bit_identical_in_shards(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(hf, "SHARD_BYTES", 50_000)
    monkeypatch.setattr(orbax, "PART_BYTES", 80_000)
    spec = Spec.create()
    spec.weights = {name: weight.astype(dtype) for name, weight in spec.weights.items()}
    convert(spec.write(tmp_path / "a"), tmp_path / "b", verify=True)
    convert(tmp_path / "b", tmp_path / "c", format="hf", verify=True)
    assert (
        len(list((tmp_path / "b/arrays").iterdir()))
        > 1
        < len(list(tmp_path.glob("c/*.safetensors")))
    )
    assert stored_bits(tmp_path / "c") == stored_bits(tmp_path / "a")
    close(torch_logits(transformers_model(tmp_path / "c"), ids(20)), spec.logits(ids(20)))


def test_the_scripts_convert_each_way_without_torch(folder, model, tokenizer, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SCRIPTS.parent)])}
    done = python(SCRIPTS / "convert_hf.py", folder, tmp_path / "orbax", env=environment)
    assert "100%" in done.stderr and not done.stdout
    python(SCRIPTS / "export_hf.py", tmp_path / "orbax", tmp_path / "hf", env=environment)

    assert json.loads((tmp_path / "orbax/jaxslide.json").read_text())["version"] == 1
    same_tree(load(tmp_path / "orbax"), model)
    assert jaxslide.load_tokenizer(tmp_path / "orbax").chat_template == tokenizer.chat_template
    assert stored_bits(tmp_path / "hf") == stored_bits(folder)


def test_verify_notices_a_bad_write(folder, tmp_path, monkeypatch):
    save_file = hf.save_file

    def flip(arrays, *rest, **options):
        save_file(arrays | {"model.norm.weight": -arrays["model.norm.weight"]}, *rest, **options)

    monkeypatch.setattr(hf, "save_file", flip)
    with pytest.raises(CheckpointError, match="norm.weight changed"):
        convert(folder, tmp_path / "out", format="hf", verify=True)
    assert not list(tmp_path.iterdir())


@FORMATS
@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwrite_replaces_the_checkpoint_and_keeps_the_rest(
    model, other, tokenizer, tmp_path, monkeypatch, format, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(folders.ctypes, "CDLL", lambda name: None)
    out = tmp_path / "new" / "out"
    jaxslide.save(model, out, format="hf", tokenizer=tokenizer)
    (out / "notes").mkdir()
    (out / "notes/today.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="--overwrite"):
        jaxslide.save(other, out)
    jaxslide.save(other, out, format=format, overwrite=True)
    same_tree(load(out), other)
    assert (out / "notes/today.txt").read_text() == "mine" and jaxslide.load_tokenizer(out)
    assert (out / "model.safetensors").exists() == (format == "hf")
    assert list(out.parent.iterdir()) == [out]


def test_overwrite_spares_the_source_and_whatever_is_no_checkpoint(folder, model, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text("{}")
    for destination, cause in [
        (source, "holds the source"),
        (tmp_path / "link", "holds the source"),
        (tmp_path, "never overwritten"),
        (tmp_path / "project", "never overwritten"),
        (source / "config.json", "never overwritten"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            convert(source, destination, overwrite=True)
    same_tree(load(source), model)


INTERRUPTED = """
import os, resource, signal, sys, jaxslide
from jaxslide.checkpoints.formats import hf_config
source, out = sys.argv[1:]
model = jaxslide.load(source, dtype="float32")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))  # the disk fills up
for format in ("orbax", "hf"):
    try:
        jaxslide.save(model, out, format=format, overwrite=True)
    except jaxslide.CheckpointError as error:
        print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
hf_config.config_json = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
jaxslide.save(model, out, overwrite=True)
"""


def test_a_full_disk_or_a_kill_leaves_the_old_checkpoint_whole(folder, model, other, tmp_path):
    out = tmp_path / "out"
    jaxslide.save(other, out)
    done = python("-c", INTERRUPTED, folder, out, check=False)
    assert done.returncode == -9 and done.stdout.count("so it is unchanged") == 2, done.stderr
    same_tree(load(out), other)
    with pytest.raises(CheckpointError):
        load(tmp_path / ".out.partial/new")
    jaxslide.save(model, out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out]


def test_a_damaged_or_newer_orbax_folder(model, tmp_path):
    jaxslide.save(model, tmp_path)
    largest = max(tmp_path.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="truncated"):
        load(tmp_path)
    (tmp_path / "jaxslide.json").write_text('{"format": "checkpoint", "version": 2}')
    with pytest.raises(CheckpointError, match="version 2.*Upgrade"):
        load(tmp_path)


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


def test_saved_from_eight_devices_it_opens_on_two_and_on_one(folder, model, tmp_path):
    python("-c", SHARDED, folder, tmp_path / "eight", 8)
    python("-c", SHARDED, tmp_path / "eight", tmp_path / "two", 2)
    for name in ("eight", "two"):
        same_tree(load(tmp_path / name), model)
