"""The routes and their fields, in this process. No model runs here: see `stand_ins`."""

import contextlib
import json
import socket
from types import SimpleNamespace

import pytest
from PIL import Image

import jaxslide
from jaxslide.text.vocabulary import CALL_MARKERS
from tests.support import chats, stand_ins, tiny
from tests.support.pictures import data_url, showing

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
# The `openai` package calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
START, END, _ = CALL_MARKERS
KEY, HI = "sesame", [{"role": "user", "content": "Hi there"}]


@pytest.fixture
def serve(model, monkeypatch):
    from fastapi.testclient import TestClient

    from jaxslide.server.app import create_app

    def serve(tokenizer, choose=stand_ins.by_sum):
        stand_ins.install(monkeypatch, choose)
        engine = jaxslide.Engine(model, tokenizer, batch_size=2)
        app = create_app(engine, "tiny", api_key=KEY, max_queue=4)
        http = open_clients.enter_context(TestClient(app, "http://127.0.0.1"))
        address = "http://127.0.0.1/v1"
        client = openai.OpenAI(base_url=address, api_key=KEY, http_client=http, max_retries=0)
        return SimpleNamespace(engine=engine, http=http, client=client)

    with contextlib.ExitStack() as open_clients:
        yield serve


@pytest.fixture
def server(serve, tokenizer):
    return serve(tokenizer)


def fetch(server, path, body=None, headers=None):
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    body = json.dumps(body) if isinstance(body, dict) else body
    response = server.http.request(
        "GET" if body is None else "POST", path, content=body, headers=headers
    )
    return response.status_code, response.text


def test_a_tool_is_called_and_its_result_taken(serve):
    tokenizer = tiny.tokenizer(chats.FUNCTIONS, chats.FUNCTION_MARKERS, ["call:f"])
    asks = ["\n", "<", "!", START, "call:f", *"{x:7}", END, "<start_function_response>"]
    answers = ["<end_function_response>", "k", "<end_of_turn>"]
    script = stand_ins.along(*map(tokenizer.convert_tokens_to_ids, (asks, answers)))
    chat = serve(tokenizer, script).client.chat.completions
    options = {"model": "tiny", "tools": [chats.tool("f")]}
    question = [{"role": "user", "content": "Hi"}]
    with chat.stream(messages=question, **options) as stream:
        streamed = stream.get_final_completion()
    for response in (streamed, chat.create(messages=question, **options)):
        (choice,) = response.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "<!")
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 7})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 3}'}
    (choice,) = chat.create(messages=[*question, choice.message, result], **options).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "k")

    cut = chat.create(messages=question, max_tokens=5, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in cut) == f"<!{START}call:f{{"


def test_the_server_outlives_an_error_in_the_engine(server, tokenizer, monkeypatch):
    create, options = server.client.completions.create, {"model": "tiny", "prompt": [5]}
    with monkeypatch.context() as patch:
        patch.setattr(stand_ins.Slots, "advance", None)
        with pytest.raises(openai.InternalServerError, match="The engine failed"):
            create(**options)
        with pytest.raises(openai.APIError, match="The engine failed"):
            list(create(**options, stream=True))
    assert create(**options).choices[0].text == tokenizer.decode(stand_ins.continued([5], 16))
    assert not server.engine.busy


def test_no_path_is_opened_and_no_url_fetched(server, tmp_path):
    image = Image.new("RGB", (8, 8))
    image.save(path := tmp_path / "secret.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/a.png"
        for place in (str(path), path.as_uri(), url, data_url(image, "TIFF"), "data:;base64,a"):
            with pytest.raises(openai.BadRequestError, match="An image must be"):
                server.client.chat.completions.create(model="tiny", messages=showing(place))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    other_form = [{"role": "user", "content": [{"type": "image", "path": str(path)}]}]
    assert fetch(server, "/v1/chat/completions", {"messages": other_form})[0] == 400


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"best_of": 2}, "`best_of` is not supported"),
        ({"reasoning_effort": "low"}, "`reasoning_effort` is not supported"),
        ({"echo": True}, "`echo` is not supported"),
        ({"tool_choice": "required"}, "cannot be forced"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"temperature": [1]}, "`temperature` must be"),
        ({"temperature": -1}, "temperature must be a number 0"),
        ({"top_k": 1000}, "limit is 255"),
        ({"n": 129}, "limit is 128"),
        ({"n": 7}, "limit is 6"),
        ({"seed": 2**64}, "64 bits"),
        ({"stop": [1]}, "stop must be"),
        ({"logit_bias": {"9999": 1}}, "outside the vocabulary"),
        ({"logit_bias": {"9": None}}, "`logit_bias` must be"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "contradicts"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"response_format": {"type": "xml"}}, "`response_format` is"),
        ({"response_format": {"type": "json_object", "schema": {"title": "x" * 2**17}}}, "limit"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "limit is 2048"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": None}, "`messages` is missing"),
        (b"{", "not valid JSON"),
        (b"[]", "must be an object"),
        (b"[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_gets_a_400_in_openais_form(server, body, message):
    body = {"messages": HI} | body if isinstance(body, dict) else body
    status, text = fetch(server, "/v1/chat/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error") and message in error["message"]


def test_the_key_the_body_limit_and_the_small_routes(server):
    assert fetch(server, "/health", None, {}) == (200, '{"status": "ok"}')
    for headers in ({}, {"Authorization": "Bearer sésame".encode("latin-1")}):
        assert fetch(server, "/metrics", None, headers)[0] == 401
        assert fetch(server, "/v1/completions", {"prompt": "a"}, headers)[0] == 401
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert fetch(server, "/v1/embeddings", {})[0] == 404
    huge = {"Authorization": f"Bearer {KEY}", "Content-Length": str(2**25 + 1)}
    assert fetch(server, "/v1/completions", b"", huge)[0] == 413
    harmless = {"prompt": "a", "best_of": 1, "suffix": None, "echo": False, "stop": None}
    assert fetch(server, "/v1/completions", harmless)[0] == 200
