import contextlib
import itertools
import json
import os
import shutil

import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.storage import folders
from jaxslide.storage.hosts import Hosts
from tests.support.checks import python, same_tree
from tests.support.gcs import run_isolated

FORMATS = pytest.mark.parametrize("format", ["orbax", "hf"])
KILLED = """
import os, signal, sys, jaxslide
from jaxslide.storage import folders
source, out = sys.argv[1:]
folders._write_journal = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
jaxslide.save(jaxslide.load(source, dtype="float32"), out, overwrite=True)
"""
ON_A_SMALL_DISK = """
import os, subprocess, sys, jaxslide
from jaxslide.cli.main import main
source, out = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", out], check=True)
for _ in range(2):
    assert main(["convert", source, out, "--overwrite"]) == 0
before = sorted(os.listdir(out))
for format in 4 * ["orbax"] + ["hf"]:  # often, since Orbax's tracebacks come of a race
    assert main(["convert", "demo", out, "--to", format, "--overwrite"]) == 1
assert sorted(os.listdir(out)) == before and jaxslide.load(out).config.sliding_window == 8
"""


def for_files_only(rename):
    """As on gcsfuse."""

    def limited(source, target, **options):
        assert os.path.isfile(source)  # noqa: PTH113
        rename(source, target, **options)

    return limited


@FORMATS
def test_overwrite_replaces_the_checkpoint_and_keeps_the_rest(
    model, other, tokenizer, tmp_path, monkeypatch, format
):
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, for_files_only(getattr(os, name)))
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
    assert (out / "arrays").exists() == (format == "orbax")
    assert list(out.parent.iterdir()) == [out] and not list(out.glob(".*"))


def test_a_kill_before_the_commit_leaves_the_old_checkpoint(folder, model, other, tmp_path):
    jaxslide.save(other, tmp_path)
    assert python("-c", KILLED, folder, tmp_path, check=False).returncode == -9
    same_tree(jaxslide.load(tmp_path, dtype="float32"), other)
    jaxslide.save(model, tmp_path, overwrite=True)
    assert not list(tmp_path.glob(".*"))


def test_a_mount_point_works_and_a_full_disk_is_one_message(folder, tmp_path):
    errors = run_isolated("-c", ON_A_SMALL_DISK, folder, tmp_path, kind="--mount").stderr
    said = [line for line in errors.splitlines() if line and not line.startswith(("Conv", "Wrote"))]
    assert len(said) == 5, errors
    assert all("so it is unchanged" in line and "No space left" in line for line in said)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".partial" not in str(path))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_commit_that_is_cut_off_anywhere_is_all_or_nothing(tmp_path, monkeypatch):
    old = {"config": "old", "arrays/0/a": "old", "arrays/1/b": "old", "notes/mine": "mine"}
    new = {"config": "new", "arrays/0/a": "new", "arrays/0/c": "new", "extra": "new"}
    out, cuts = tmp_path / "out", itertools.count()
    fill(out, old)

    def after_a_snapshot(action):
        def act(*arguments, **options):
            shutil.copytree(out, tmp_path / f"cut {next(cuts):02}")
            action(*arguments, **options)

        return act

    with folders.claim(out, lambda folder: None, Hosts()) as destination:
        destination.add(lambda staged: fill(staged, new))
        with monkeypatch.context() as patch:
            for name in ("move_file", "remove_file"):
                patch.setattr(folders, name, after_a_snapshot(getattr(folders, name)))
            destination.commit(["arrays"], last="config")

    new["notes/mine"], outcomes = "mine", []
    for cut in sorted(tmp_path.glob("cut *")):
        found = contents(cut)
        assert found in (old, new) or "config" not in found  # what another program would see
        folders.finish_writing(cut)
        outcomes.append(contents(cut))
    assert outcomes == [old] + [new] * 7 and contents(out) == new
    assert not (out / "arrays/1").exists()


@pytest.mark.parametrize("name", ["../victim", "link/victim", "{root}/victim"])
def test_a_strangers_journal_touches_nothing_outside(tmp_path, name):
    planted = {"version": 1, "drop": [name.format(root=tmp_path)], "last": "config.json"}
    fill(tmp_path, {"victim": "kept", f"model/{folders.JOURNAL}": json.dumps(planted)})
    (tmp_path / "model/link").symlink_to(tmp_path)
    with pytest.raises(CheckpointError, match="leads out of"):
        jaxslide.load(tmp_path / "model")
    assert (tmp_path / "victim").exists()


@pytest.mark.parametrize("place", [folders.WORK, folders.STAGED, "arrays", "arrays/00000"])
def test_a_write_follows_no_link(tmp_path, place):
    fill(tmp_path, {"outside/victim": "kept"})
    link = tmp_path / "out" / place
    link.parent.mkdir(parents=True)
    link.symlink_to(tmp_path / "outside")
    with (
        contextlib.suppress(CheckpointError),
        folders.claim(tmp_path / "out", lambda folder: None, Hosts()) as destination,
    ):
        destination.commit(["arrays"], last="config")
    assert contents(tmp_path / "outside") == {"victim": "kept"}


def test_a_folder_with_a_file_at_any_depth_is_not_empty(tmp_path):
    folder = tmp_path / "above.partial" / "out"
    fill(folder, {f"{folders.STAGED}/left": "by a kill"})
    (folder / "lost+found").mkdir()
    folders.check_replaceable(folder, "thing", overwrite=True, is_kind=lambda folder: False)
    fill(folder, {"a/b/notes": "mine"})
    with pytest.raises(CheckpointError, match="never overwritten"):
        folders.check_replaceable(folder, "thing", overwrite=True, is_kind=lambda folder: False)


def test_a_folder_in_which_nothing_can_be_renamed_is_refused_at_once(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("Function not implemented")

    monkeypatch.setattr(folders, "move_file", refuse)
    with pytest.raises(CheckpointError, match="Cannot write.*not implemented"):
        folders.claim(tmp_path / "out", lambda folder: None, Hosts()).__enter__()
    assert not list(tmp_path.iterdir())
