import json
import signal
import subprocess
import sys

import jax
import pytest

import jaxslide
from jaxslide import Sampler
from jaxslide.text.batch_files import open_output
from tests.support import stand_ins
from tests.support.checks import with_our_devices
from tests.support.servers import wait_until

FLAGS = ["--temperature=1", "--batch-size=3", "--max-length=512"]


def write(path, records, encoding="utf-8", newline="\n"):
    text = "".join(json.dumps(record) + newline for record in records)
    path.write_bytes(text.encode(encoding))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def batch(cli, folder, tmp_path):
    def batch(*flags, out="out.jsonl", **options):
        files = (tmp_path / "in.jsonl", tmp_path / out)
        return cli("batch", *files, *FLAGS, *flags, model=folder, **options).err

    return batch


def test_records_keep_their_fields_and_get_the_replies_of_complete(
    batch, model, tokenizer, tmp_path
):
    records = [
        {"id": 10**20, "prompt": "Hi", "note": ["\ud800\u2028", None]},
        {"messages": user("Other"), "max_tokens": 30, "temperature": 0},
        {"prompt": "a" * 600},
        {"prompt": "Hi", "seed": 5, "system": "Be brief."},
        {"prompt": "Hi", "temperature": "hot"},
        {"question": "Hi"},
        {"prompt": "Hi"},
    ]
    write(tmp_path / "in.jsonl", records, "utf-16", "\r\n")
    err = batch(status=1)
    assert "7/7" in err and "3 of 7 records failed" in err
    lines = read(tmp_path / "out.jsonl")
    replies = [line.pop("reply") for line in lines]
    assert lines == records

    def complete(prompts, **options):
        options = {"sampler": Sampler(), "max_new_tokens": 12} | options
        return jaxslide.complete(model, tokenizer, prompts, **options)

    assert [replies[0]["text"], replies[6]["text"]] == complete([user("Hi")] * 7)[::6]
    assert [replies[1]["text"]] == complete([user("Other")], sampler=None, max_new_tokens=30)
    briefly = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    assert [replies[3]["text"]] == complete([briefly], key=jax.random.key(5))
    for row, cause in ((2, "limit is 512"), (4, "`temperature` must be"), (5, "needs either")):
        assert cause in replies[row]["error"] and replies[row]["finish_reason"] == "invalid"


@pytest.mark.long
def test_a_killed_run_resumes_to_the_same_file(batch, folder, tmp_path):
    records = [{"prompt": f"Question {n}", "max_tokens": 5 + n % 40} for n in range(40)]
    source, killed = write(tmp_path / "in.jsonl", records), tmp_path / "killed.jsonl"
    batch()
    command = ["-m", "jaxslide", "batch", source, killed, f"--model={folder}", *FLAGS]
    command += ["--max-new-tokens=12", "--mesh=1,1"]
    with subprocess.Popen([sys.executable, *command], env=with_our_devices()) as process:
        try:
            wait_until(lambda: killed.exists() and killed.read_bytes().count(b"\n") > 2)
            process.send_signal(signal.SIGSTOP)  # it keeps its lock, and gets no further
            assert "Another process" in batch(out=killed.name, status=1)
        finally:
            process.kill()
    assert 2 < len(read(killed)) < len(records)
    killed.write_bytes(killed.read_bytes()[:-9])  # as if in the middle of a line
    batch(out=killed.name)
    assert killed.read_bytes() == (tmp_path / "out.jsonl").read_bytes()


def test_a_run_resumes_from_half_a_line_unless_another_holds_the_file(batch, tmp_path):
    records = [{"prompt": f"Question {n}", "max_tokens": 5 + n} for n in range(7)]
    write(tmp_path / "in.jsonl", records)
    batch()
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    out.write_bytes(whole[: whole.index(b"Question 4")])
    with open_output(out, records, overwrite=False):
        assert "Another process" in batch(status=1)
    assert "4/7" in batch() and out.read_bytes() == whole


def test_nothing_is_overwritten_or_mixed(batch, tmp_path, monkeypatch):
    stand_ins.install(monkeypatch)
    records = [{"prompt": "a"}, {"prompt": "b"}]
    source, out = write(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
    out.write_text("mine")
    assert "is no run to resume" in batch(status=1) and out.read_text() == "mine"
    assert "replace the input" in batch("--overwrite", out="in.jsonl", status=1)
    batch("--overwrite")
    finished = out.read_bytes()
    assert "a different --seed" in batch("--seed=1", status=1)
    assert "a different --model" in batch("--quantize=int8", status=1)
    for changed, message in (
        (records[::-1], "Line 1 of"),
        (records[:1], "Line 2 of"),
        ([{"prompt": "a", "reply": "b"}], "line 1 has a field `reply`"),
        ([{"text": "a"}], "no record with a `prompt`"),
    ):
        write(source, changed)
        assert message in batch(status=1)
    assert out.read_bytes() == finished

    write(source, [*records, {"prompt": "c"}])
    batch("--batch-size=2")
    assert out.read_bytes().startswith(finished) and len(read(out)) == 3
