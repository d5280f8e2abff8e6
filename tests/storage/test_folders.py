import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.storage import folders
from tests.support.checks import python, same_tree

FORMATS = pytest.mark.parametrize("format", ["orbax", "hf"])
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
    same_tree(jaxslide.load(out, dtype="float32"), other)
    assert (out / "notes/today.txt").read_text() == "mine" and jaxslide.load_tokenizer(out)
    assert (out / "model.safetensors").exists() == (format == "hf")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.medium
def test_a_full_disk_or_a_kill_leaves_the_old_checkpoint_whole(folder, model, other, tmp_path):
    out = tmp_path / "out"
    jaxslide.save(other, out)
    done = python("-c", INTERRUPTED, folder, out, check=False)
    assert done.returncode == -9 and done.stdout.count("so it is unchanged") == 2, done.stderr
    same_tree(jaxslide.load(out, dtype="float32"), other)
    with pytest.raises(CheckpointError):
        jaxslide.load(tmp_path / ".out.partial/new", dtype="float32")
    jaxslide.save(model, out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out]
