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
from jaxslide.storage import orbax
from tests.support.checks import close, python, same_tree, torch_logits, transformers_model
from tests.support.tiny import Spec, ids

SCRIPTS = Path(__file__).parents[2] / "convert"


def stored_bits(folder):
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in tensors.items()}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float16])
def test_there_and_back_is_bit_identical_in_shards(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(hf, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(orbax, "PART_BYTES", 40_000)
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
    # Without this, transformers imports the module to learn its version.
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    (tmp_path / "torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SCRIPTS.parent)])}
    done = python(SCRIPTS / "convert_hf.py", folder, tmp_path / "orbax", env=environment)
    assert "100%" in done.stderr and not done.stdout
    python(SCRIPTS / "export_hf.py", tmp_path / "orbax", tmp_path / "hf", env=environment)

    assert json.loads((tmp_path / "orbax/jaxslide.json").read_text())["version"] == 2
    same_tree(jaxslide.load(tmp_path / "orbax", dtype="float32"), model)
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
    same_tree(jaxslide.load(source, dtype="float32"), model)
