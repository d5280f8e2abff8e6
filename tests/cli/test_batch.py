import json
import shutil
import signal
import subprocess
import sys

import jax
import pytest

import jaxslide
from jaxslide import Sampler
from jaxslide.engine.batch import has_failed
from jaxslide.engine.batch_output import open_output
from tests.support import pictures, stand_ins, tiny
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
    with open_output(out, records, has_failed, overwrite=False):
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


def test_a_resumed_run_compares_contents_and_not_paths(cli, folder, tmp_path, monkeypatch):
    stand_ins.install(monkeypatch)
    model, template = shutil.copytree(folder, tmp_path / "model"), tmp_path / "a.jinja"
    template.write_text(tiny.TEMPLATE)
    source, out = write(tmp_path / "in.jsonl", [{"prompt": "a"}]), tmp_path / "out.jsonl"

    def batch(model=model, template=template, status=0):
        flags = [f"--chat-template={template}", "--max-length=512", "--batch-size=3"]
        return cli("batch", source, out, *flags, model=model, status=status).err

    batch()
    write(source, [{"prompt": "a"}, {"prompt": "b"}])
    config = json.loads((model / "config.json").read_text())
    for path, text, name in [
        (template, tiny.TEMPLATE + " ", "chat template"),
        (model / "generation_config.json", '{"do_sample": true}', "temperature"),
        (model / "generation_config.json", '{"eos_token_id": [1, 9]}', "list of stop tokens"),
        (model / "config.json", json.dumps(config | {"rope_theta": 5e5}), "rope_theta"),
    ]:
        before = path.read_text() if path.exists() else "{}"
        path.write_text(text)
        assert f"a different {name}" in batch(status=1) and len(read(out)) == 1
        path.write_text(before)
    batch(model.rename(tmp_path / "moved"), template.rename(tmp_path / "b.jinja"))
    assert len(read(out)) == 2


def test_an_image_that_a_finished_record_names_must_stay_the_same(
    cli, seeing, tmp_path, monkeypatch
):
    stand_ins.install(monkeypatch)
    source = write(tmp_path / "in.jsonl", [{"prompt": "a", "image": str(tmp_path / "a.png")}])
    for picture, status in ((pictures.A, 0), (pictures.A, 0), (pictures.B, 1)):
        picture.save(tmp_path / "a.png")
        err = cli("batch", source, tmp_path / "out", *FLAGS, model=seeing.folder, status=status).err
    assert "a different image in record 1" in err


def test_overwrite_resumes_this_run_and_replaces_any_other(batch, tmp_path, monkeypatch):
    def texts_after(*flags, letter):
        stand_ins.install(monkeypatch, lambda context: 69 + "abc".index(letter))
        batch("--overwrite", *flags)
        return [line["reply"]["text"][0] for line in read(out)]

    def cut_short():
        out.write_bytes(out.read_bytes()[:-9])

    source, out = write(tmp_path / "in.jsonl", [{"prompt": "x"}] * 2), tmp_path / "out.jsonl"
    assert texts_after(letter="a") == ["a", "a"]
    assert texts_after(letter="b") == ["b", "b"]  # it was finished
    cut_short()
    assert texts_after(letter="c") == ["b", "c"]
    cut_short()
    assert texts_after("--seed=1", letter="a") == ["a", "a"]
    write(source, [{"prompt": "x"}] * 3)
    assert texts_after("--seed=1", letter="b") == ["b", "b", "b"]


def test_a_setting_is_honoured_or_named_and_other_fields_pass(batch, tmp_path, monkeypatch):
    stand_ins.install(monkeypatch)
    named = [{"n": 3}, {"logprobs": True}, {"max_token": 2}, {"Temperature": 0}, {"topP": 0.5}]
    fine = [{"max_tokens": 8.0}, {"n": 1, "logprobs": False, "speed": 3, "n_tokens": 9}]
    write(tmp_path / "in.jsonl", [{"prompt": "a", **each} for each in named + fine])
    assert "`speed`, `n_tokens`" in batch(status=1)
    *failed, short, plain = (line["reply"] for line in read(tmp_path / "out.jsonl"))
    for (name,), reply in zip(named, failed, strict=True):
        assert f"`{name}`" in reply["error"]
    assert (short["new_tokens"], plain["new_tokens"]) == (8, 12)


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("in.txt", "One, two\r\nThree\r\n", [12, 12]),
        ("in.txt", "One, two\n\nThree", [12, 12]),
        ("in.csv", 'id,prompt\n1,"One, two"\n2,Three', [12, 12]),
        ("in.tsv", "prompt\tmax_tokens\tignore_eos\nOne, two\t3\tTRUE\nThree\t\t", [3, 12]),
    ],
)
def test_lines_of_text_and_tables_are_read(cli, tmp_path, monkeypatch, name, text, counts):
    stand_ins.install(monkeypatch)
    (tmp_path / name).write_text(text)
    cli("batch", tmp_path / name, tmp_path / "out", *FLAGS)
    found = [(line["prompt"], line["reply"]["new_tokens"]) for line in read(tmp_path / "out")]
    assert found == list(zip(["One, two", "Three"], counts, strict=True))


def test_lines_among_paragraphs_are_ambiguous(cli, tmp_path):
    (tmp_path / "in.txt").write_text("One\ntwo\n\nThree")
    assert (
        "line 2: This may be" in cli("batch", tmp_path / "in.txt", tmp_path / "out", status=1).err
    )
