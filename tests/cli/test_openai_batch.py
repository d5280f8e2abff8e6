"""`jaxslide batch` on OpenAI's Batch format. The reference is the server."""

import json
import subprocess
import sys

import pytest

from jaxslide.cli.main import main
from tests.cli.test_batch import user, write
from tests.support import chats, stand_ins
from tests.support.engines import engine_of
from tests.support.openai_forms import validated

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def call(custom_id, url=CHAT, **body):
    prompt = {"messages": user("Hi")} if url == CHAT else {"prompt": "Once"}
    body = {"model": "any", **prompt, **body}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


@pytest.fixture
def batch(folder, tmp_path, capsys):
    def batch(records, *flags, status=0):
        source, out = write(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
        shared = [f"--model={folder}", "--dtype=float32", "--batch-size=3", "--max-length=512"]
        code = main(["batch", str(source), str(out), *shared, *flags])
        err = capsys.readouterr().err
        assert code == status, err
        *finished, _ = out.read_bytes().split(b"\n") if out.exists() else [b""]
        return [json.loads(line) for line in finished], err

    return batch


def bodies(lines):
    return [line["response"]["body"] for line in lines]


def rounded(value):
    return json.loads(
        json.dumps(value), parse_float=lambda digits: pytest.approx(float(digits), 1e-3)
    )


def test_each_call_gets_the_response_of_the_server(batch, model, tokenizer):
    pytest.importorskip("openai")
    testclient = pytest.importorskip("fastapi.testclient")
    from jaxslide.server.app import create_app

    sampled = {"temperature": 1, "seed": 3, "max_tokens": 9}
    records = [
        call(0, n=4, logprobs=True, top_logprobs=2, stop="e", **sampled),
        call(1, messages=user("a" * 600)),
        call(2, TEXT, prompt=["Once", "Twice"], n=2, logprobs=1, **sampled),
        call(3, TEXT),
        call(4, best_of=2),
        call(5, max_tokens=0),
    ]
    lines, err = batch(records, status=1)
    assert "2 of 6 records failed" in err
    app = create_app(engine_of(model, tokenizer), "tiny")
    with testclient.TestClient(app, "http://127.0.0.1") as http:
        expected = [http.post(record["url"], json=record["body"]) for record in records]
    for record, line, theirs in zip(records, lines, expected, strict=True):
        assert line.keys() == {"id", "custom_id", "response", "error"} and line["error"] is None
        assert line["custom_id"] == record["custom_id"]
        assert line["response"]["status_code"] == theirs.status_code
        ours = line["response"]["body"]
        validated(ours)
        assert ours.get("choices") == rounded(theirs.json().get("choices"))
        assert ours.get("error") == theirs.json().get("error")
    assert bodies(lines)[1]["error"]["code"] == "context_length_exceeded"
    assert bodies(lines)[2]["usage"]["completion_tokens"] == 4 * 9


def test_a_run_resumes_to_the_same_choices_and_never_mixes(batch, tmp_path):
    records = [call(number, n=2, logprobs=True) for number in range(5)]
    records[1]["url"] = "/v1/embeddings"
    flags = ["--temperature=1", "--max-new-tokens=6"]
    whole, _ = batch(records, *flags, status=1)
    choices = [body.get("choices") for body in bodies(whole)]
    listed = [choice["logprobs"]["content"] for own in choices for choice in own or ()]
    assert len({tuple(token["token"] for token in tokens) for tokens in listed}) == 8

    out = tmp_path / "out.jsonl"
    cut = out.read_bytes()[: out.read_bytes().index(b'"custom_id": "3"')]
    out.write_bytes(cut)
    assert "Line 1 of" in batch([call(0, n=3), *records[1:]], *flags, status=1)[1]
    assert "Line 1 of" in batch([{"prompt": "Hi"}] * 5, *flags, status=1)[1]
    assert "a different --max-new-tokens" in batch(records, flags[0], status=1)[1]
    assert out.read_bytes() == cut
    resumed, err = batch(records, *flags, status=1)
    assert "3/5" in err and "1 of 5 records failed" in err and resumed[:3] == whole[:3]
    assert [body.get("choices") for body in bodies(resumed)] == rounded(choices)


def test_a_call_to_a_tool_is_in_openais_form(batch, tokenizer, monkeypatch):
    pytest.importorskip("openai")
    written = '{"name": "f", "parameters": {"city": "Oslo"}}'
    stand_ins.install(monkeypatch, stand_ins.reciting(tokenizer, written))
    lines, _ = batch([call(0, tools=[chats.tool("f")], n=2)], "--max-length=1024")
    for choice in validated(*bodies(lines)).choices:
        (made,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (made.function.name, made.function.arguments) == ("f", '{"city": "Oslo"}')


def test_a_bad_call_fails_alone(batch, monkeypatch):
    stand_ins.install(monkeypatch)
    causes = {
        "`stream` is not": call(0, stream=True),
        "`url` must be": call(1) | {"url": "/v1/responses"},
        "`method` must be": call(2) | {"method": "GET"},
        "must be an object": call(3) | {"body": "Hi"},
        "`max_tokens` is outside": call(4) | {"max_tokens": 3},
        "NaN is not": call(5, temperature=float("nan")),
    }
    lines, _ = batch([*causes.values(), call(6, ignore_eos=True)], status=1)
    *failed, last = bodies(lines)
    for cause, body in zip(causes, failed, strict=True):
        assert cause in body["error"]["message"]
    assert last["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    "records, flags, cause",
    [
        ([call(1), call(1)], [], "line 2 repeats a `custom_id`"),
        ([call(1), {"prompt": "Hi"}], [], "line 2 is not a call"),
        ([call(1) | {"custom_id": None}], [], "line 1 is not a call"),
        ([call(1)], ["--system=Be brief."], "--system cannot go"),
    ],
)
def test_a_file_that_cannot_be_answered_is_refused_whole(batch, records, flags, cause):
    lines, err = batch(records, *flags, status=1)
    assert not lines and cause in err


def test_a_record_with_a_prompt_keeps_fields_of_the_same_names(batch, monkeypatch):
    stand_ins.install(monkeypatch)
    ((line,), _) = batch([call(1) | {"prompt": "Hi", "max_tokens": 2}])
    assert line["reply"]["new_tokens"] == 2 and line["body"] == call(1)["body"]


@pytest.mark.long
def test_it_needs_no_fastapi():
    code = "import sys, jaxslide.cli.batch; assert not {'fastapi', 'starlette'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
