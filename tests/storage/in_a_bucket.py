"""The tests of gs://. `test_gcs.py` runs them beside an emulator, in a network of their own."""

import json
from pathlib import Path

import optax
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.cli.main import main
from jaxslide.storage import folders, locks
from jaxslide.storage.hosts import Hosts
from tests.support import gcs
from tests.support.checks import on_two_hosts, same_tree


@pytest.fixture(autouse=True)
def nothing_is_written_locally(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    assert not list(Path().iterdir())


def names(prefix):
    return {name.removeprefix(prefix) for _, name in gcs.objects if name.startswith(prefix)}


@pytest.mark.parametrize("format", ["orbax", "hf", "peft"])
def test_checkpoints_go_in_come_out_and_are_replaced(model, folder, tokenizer, format):
    url, model = f"gs://bucket/my models/{format}", model.with_lora(2)
    model = model.replace(stop_tokens=(1, 106))
    jaxslide.save(model.without_lora().with_lora(3), url, format=format, base=folder)
    gcs.objects["bucket", f"my models/{format}/notes.txt"] = b"mine", 1
    with pytest.raises(CheckpointError, match="--overwrite"):
        jaxslide.save(model, url, format=format)
    options = {"format": format, "tokenizer": tokenizer, "base": folder}
    jaxslide.save(model, url, **options, overwrite=True)
    for source in (url, url + "/", Path(url)):  # which has lost a slash
        loaded = jaxslide.load(source, dtype="float32")
        same_tree(loaded, model.merged() if format == "hf" else model)
    assert jaxslide.load_tokenizer(url).chat_template == tokenizer.chat_template
    stored = names(f"my models/{format}/")
    assert "notes.txt" in stored and not [name for name in stored if ".partial" in name]


def test_a_name_is_never_a_pattern_and_a_strangers_folder_is_refused(model):
    gcs.objects["bucket", "run1/arrays/mine"] = b"mine", 1
    gcs.objects["bucket", "run[1]/"] = b"", 1  # as the console makes a folder
    jaxslide.save(model, "gs://bucket/run[1]", format="hf")
    jaxslide.save(model.with_lora(2), "gs://bucket/run[1]", format="hf", overwrite=True)
    assert jaxslide.load("gs://bucket/run[1]").config == model.config
    with pytest.raises(CheckpointError, match="never overwritten"):
        jaxslide.save(model, "gs://bucket/run1", overwrite=True)
    assert names("run1/") == {"arrays/mine"}


def test_caches_conversations_and_states(model, tokenizer):
    chat = jaxslide.Chat(model, tokenizer, max_new_tokens=4)
    chat.send("Hi")
    chat.save("gs://bucket/chat")
    assert jaxslide.Chat.load(model, tokenizer, "gs://bucket/chat").messages == chat.messages
    jaxslide.save_cache(model, chat.cache, "gs://bucket/cache")
    same_tree(jaxslide.load_cache(model, "gs://bucket/cache").lengths, chat.cache.lengths)
    state = jaxslide.TrainState.create(model.with_lora(2), optax.adam(0.1))
    jaxslide.save_state(state.replace(step=state.step + 7), "gs://bucket/state")
    assert jaxslide.load_state(state, "gs://bucket/state").step == 7


def test_the_commands(folder, capsys):
    records = "\n".join(json.dumps({"prompt": f"{i}?", "completion": "Yes."}) for i in range(4))
    gcs.objects["bucket", "data.jsonl"] = records.encode(), 1
    assert main(["convert", str(folder), "gs://bucket/base", "--verify"]) == 0
    flags = ["--model=gs://bucket/base", "--data=gs://bucket/data.jsonl", "--out=gs://bucket/run"]
    for _ in range(2):
        assert main(["finetune", *flags, "--steps=2", "--dtype=float32"]) == 0
    assert "Resuming at step 2" in capsys.readouterr().err
    assert main(["convert", "gs://bucket/run", "gs://bucket/export", "--to=hf", "--verify"]) == 0
    assert main(["convert", "gs://bucket/run", "gs://bucket/run", "--overwrite"]) == 1
    assert "holds the source" in capsys.readouterr().err
    assert main(["generate", "Hi", "--model=gs://bucket/export", "--max-new-tokens=2"]) == 0


def test_a_killed_commit_is_finished_by_the_next_reader(model, monkeypatch):
    newer = model.with_lora(2)
    jaxslide.save(model, "gs://bucket/killed")
    move = folders.move_file

    def move_until_the_config(source, target):
        if target.name == "config.json":
            raise KeyboardInterrupt
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "move_file", move_until_the_config)
        jaxslide.save(newer, "gs://bucket/killed", overwrite=True)
    assert "config.json" not in names("killed/")
    same_tree(jaxslide.load("gs://bucket/killed", dtype="float32"), newer)


def test_a_lease_excludes_others_expires_and_is_missed_when_lost(model, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    lock = ("bucket", f"held/{folders.LOCK}")
    with folders.claim("gs://bucket/held", lambda folder: None, Hosts()) as destination:
        with pytest.raises(CheckpointError, match="Another process is writing"):
            jaxslide.save(model, "gs://bucket/held")
        with gcs.turn:
            gcs.objects[lock] = b"taken over by a process that is then killed", 10**9
        with pytest.raises(CheckpointError, match="Another process is writing"):
            destination.commit((), last="config.json")
    assert lock in gcs.objects
    jaxslide.save(model, "gs://bucket/held")
    assert lock not in gcs.objects


@pytest.mark.parametrize(
    "url, cause",
    [
        ("gs://typo/out", "no such bucket"),
        ("gs://read-only/out", "Cannot write gs://read-only/out.*denied"),
        ("gs://", "name of a bucket"),
    ],
)
def test_a_bucket_that_cannot_be_written(model, url, cause):
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.save(model, url)


def test_two_hosts_write_their_own_shards(model, folder):
    on_two_hosts("tests/support/host_storage.py", folder, "gs://bucket/hosts", "round trip")
    assert any("ocdbt.process_1" in name for name in names("hosts/"))
    same_tree(jaxslide.load("gs://bucket/hosts/model", dtype="float32"), model)
