"""What needs a scripted model or a broken engine, and so runs in this process."""

import itertools
import json

import pytest

import jaxslide
from jaxslide.text.vocabulary import CALL_MARKERS
from tests.support import chats, tiny
from tests.support.checks import scripted

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
# The `openai` package calls /v1/completions deprecated.
pytestmark = [pytest.mark.medium, pytest.mark.filterwarnings("ignore:deprecated")]
START, END, _ = CALL_MARKERS


@pytest.fixture
def served(build):
    from fastapi.testclient import TestClient

    from jaxslide.server.app import create_app

    tokenizer = tiny.tokenizer(chats.FUNCTIONS, chats.FUNCTION_MARKERS, ["call:f"])
    asks = ["\n", "<", "!", START, "call:f", *"{x:7}", END, "<start_function_response>"]
    answers = ["<end_function_response>", "k", "<end_of_turn>"]
    chains = (tokenizer.convert_tokens_to_ids(chain) for chain in (asks, answers))
    model = scripted(build, dict(pair for ids in chains for pair in itertools.pairwise(ids)))
    engine = jaxslide.Engine(model, tokenizer, batch_size=2)
    with TestClient(create_app(engine, "m"), "http://127.0.0.1") as http:
        address = "http://127.0.0.1/v1"
        yield engine, openai.OpenAI(base_url=address, api_key="a", http_client=http, max_retries=0)


def test_a_tool_is_called_and_its_result_taken(served):
    chat = served[1].chat.completions
    options = {"model": "m", "tools": [chats.tool("f")]}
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


def test_the_server_outlives_an_error_in_the_engine(served, monkeypatch):
    engine, client = served
    with monkeypatch.context() as patch:
        patch.setattr("jaxslide.decoding.slots.advance", None)
        with pytest.raises(openai.InternalServerError, match="The engine failed"):
            client.completions.create(model="m", prompt="\n")
        with pytest.raises(openai.APIError, match="The engine failed"):
            list(client.completions.create(model="m", prompt="\n", stream=True))
    assert client.completions.create(model="m", prompt="\n", max_tokens=2).choices[0].text == "<!"
    assert not engine.busy
