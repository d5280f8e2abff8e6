"""Gemma 4's thoughts and calls over HTTP. No model runs here: see `stand_ins`."""

import json

import pytest

import jaxslide
from tests.support import gemma4_text
from tests.support.chats import U, tool
from tests.support.gemma4_text import ids_of
from tests.support.servers import fetch
from tests.support.thinking import CALL, END, OPEN, THINK, writing

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HI = [U("Hi")]
THOUGHT = f"{OPEN}Hm é.\n{END}"


@pytest.fixture(scope="module")
def gemma4():
    return gemma4_text.tokenizer()


@pytest.fixture
def saying(serve, gemma4):
    """A server whose model answers every prompt with this text, and the prompts that it got."""

    def saying(text, **options):
        prompts = []
        return serve(gemma4, writing(ids_of(gemma4, text), prompts), **options), prompts

    return saying


def test_a_thought_is_the_reasoning_content_whole_or_streamed(saying, gemma4):
    server, _ = saying(f"{THOUGHT}Yes. No")
    body = {"messages": HI, "logprobs": True, "stop": ".", **THINK}
    _, text = fetch(server, "/v1/chat/completions", body)
    whole = openai.types.chat.ChatCompletion.model_validate_json(text)
    (choice,) = whole.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm é.", "Yes")
    assert [each.token for each in choice.logprobs.content] == [*"Yes"]
    num_thought = len(ids_of(gemma4, THOUGHT))
    assert whole.usage.completion_tokens_details.reasoning_tokens == num_thought
    assert whole.usage.completion_tokens == num_thought + 4

    _, text = fetch(server, "/v1/chat/completions", body | {"stream": True})
    *lines, _ = (line.removeprefix("data: ") for line in text.strip().split("\n\n"))
    parts = [openai.types.chat.ChatCompletionChunk.model_validate_json(x).choices[0] for x in lines]
    thoughts = [getattr(part.delta, "reasoning_content", "") for part in parts]
    assert "".join(thoughts) == "Hm é." and "H" in thoughts
    assert "".join(part.delta.content for part in parts) == "Yes"
    assert [each for part in parts for each in part.logprobs.content] == choice.logprobs.content


def test_a_reply_without_a_thought_has_no_such_field(saying):
    server, _ = saying(f"{OPEN}{END}Yes")
    (choice,) = json.loads(fetch(server, "/v1/chat/completions", {"messages": HI})[1])["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes", "refusal": None}


@pytest.mark.parametrize(
    "by_default, fields, thinks",
    [
        (False, {}, False),
        (False, THINK, True),
        (False, {"reasoning_effort": "low"}, True),
        (True, {}, True),
        (True, {"reasoning_effort": "none"}, False),
        (True, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (True, {"chat_template_kwargs": {"preserve_thinking": True}}, True),
    ],
    ids=str,
)
def test_a_call_turns_thinking_on_or_off(saying, gemma4, by_default, fields, thinks):
    server, prompts = saying("Yes", think=by_default)
    assert fetch(server, "/v1/chat/completions", {"messages": HI} | fields)[0] == 200
    assert prompts == [jaxslide.encode(gemma4, HI, **THINK if thinks else {})]
    assert fetch(server, "/v1/completions", {"prompt": "Hi"})[0] == 200


def test_an_effort_that_cannot_be_honoured_is_refused(saying, serve, tokenizer):
    server, _ = saying("Yes")
    for route, body, cause in (
        ("chat/completions", {"messages": HI, "reasoning_effort": "lots"}, "is one of none,"),
        ("chat/completions", {"messages": HI, "reasoning_effort": "none", **THINK}, "contradicts"),
        ("completions", {"prompt": "Hi", "reasoning_effort": "low"}, "needs messages"),
    ):
        status, text = fetch(server, f"/v1/{route}", body)
        assert status == 400 and cause in text
    body = {"messages": HI, "reasoning_effort": "none", "max_tokens": 1}
    assert fetch(serve(tokenizer), "/v1/chat/completions", body)[0] == 200


def test_a_call_follows_a_thought_and_both_can_be_sent_back(saying, gemma4):
    written = f"{THOUGHT}{CALL}<|tool_response>"
    server, prompts = saying(written, think=True)
    chat = server.client.chat.completions
    options = {"model": "tiny", "tools": [tool("f")]}
    with chat.stream(messages=HI, **options) as stream:
        streamed = stream.get_final_completion()
    for response in (streamed, chat.create(messages=HI, **options)):
        (choice,) = response.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm é.")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert not choice.message.content

        result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
        chat.create(messages=[*HI, choice.message, result], max_tokens=1, **options)
        repeated = prompts[0] + ids_of(gemma4, written)
        assert prompts[-1][: len(repeated)] == repeated
        assert gemma4.decode(prompts[-1]).endswith(f"<tool_response|>{OPEN}")

    (choice,) = chat.create(messages=HI, tool_choice="none", **options).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


def test_a_call_inside_a_thought_is_neither_a_call_nor_content(saying):
    considered = CALL.replace("Oslo", "Rome")
    server, _ = saying(f"{OPEN}So: {considered}\n{END}Well{CALL}<|tool_response>")
    response = server.client.chat.completions.create(model="tiny", messages=HI, tools=[tool("f")])
    message = response.choices[0].message
    assert (message.reasoning_content, message.content) == (f"So: {considered}", "Well")
    assert [call.function.arguments for call in message.tool_calls] == ['{"city":"Oslo"}']


@pytest.mark.parametrize("echo", [False, True])
def test_a_completion_has_its_thought_beside_its_text(saying, gemma4, echo):
    server, _ = saying(f"a{THOUGHT}bc")
    create = server.client.completions.create
    options = {"model": "tiny", "prompt": ids_of(gemma4, "x"), "max_tokens": 50, "echo": echo}
    (choice,) = create(logprobs=0, **options).choices
    assert (choice.reasoning_content, choice.text) == ("Hm é.", "xabc" if echo else "abc")
    listed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    if echo:  # every token is listed, and the thought takes no room in the text
        assert listed[:3] == [("x", 0), ("a", 1), ("<|channel>", 2)]
        assert listed[-4:] == [(END, 2), ("b", 2), ("c", 3), ("<eos>", 4)]
    else:
        assert listed == [("a", 0), ("b", 1), ("c", 2)]

    parts = [chunk.choices[0] for chunk in create(stream=True, **options)]
    assert "".join(getattr(part, "reasoning_content", "") for part in parts) == "Hm é."
    assert "".join(part.text for part in parts) == choice.text
