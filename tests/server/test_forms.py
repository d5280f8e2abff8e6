"""What OpenAI's clients may send, and what they may expect back. No model runs: see `stand_ins`."""

import json

import pytest

from tests.support import chats
from tests.support.openai_forms import chunks_in, validated
from tests.support.servers import fetch
from tests.support.stand_ins import reciting

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi there"}], "max_tokens": 4}
ONCE = {"prompt": "Once", "max_tokens": 4}
# For each parameter in the `openai` package, a value that changes nothing.
IDLE = {
    **dict.fromkeys(["audio", "moderation", "web_search_options", "max_completion_tokens"]),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "temperature", "top_logprobs"], 0),
    **dict.fromkeys(["model", "prompt_cache_key", "safety_identifier", "user"], "mine"),
    **dict.fromkeys(["n", "best_of", "seed", "top_p"], 1),
    **dict.fromkeys(["echo", "logprobs", "stream"], False),
    **{"functions": [], "function_call": "none", "tools": [], "tool_choice": "auto"},
    **{"parallel_tool_calls": True, "reasoning_effort": "none", "verbosity": "medium"},
    **{"logit_bias": {}, "metadata": {"a": "b"}, "modalities": ["text"], "stop": [], "suffix": ""},
    **{"prompt_cache_options": {"mode": "implicit"}, "prompt_cache_retention": "24h"},
    **{"response_format": {"type": "text"}, "service_tier": "auto", "store": False},
    **{"prediction": {"type": "content", "content": "a"}},
    **{"stream_options": {"include_obfuscation": False}},
}


def answer(server, path, body, status=200):
    found, text = fetch(server, path, body)
    assert found == status, text
    return validated(json.loads(text))


@pytest.mark.parametrize("path, body", [(CHAT, HI), (TEXT, ONCE)])
def test_every_parameter_is_accepted_at_a_value_that_changes_nothing(server, path, body):
    types = openai.types.chat if path == CHAT else openai.types
    names = types.completion_create_params.CompletionCreateParamsNonStreaming.__annotations__
    idle = {name: IDLE.get(name) for name in names}  # a later package may have more
    others = {"num_beams": 1, "use_beam_search": False, "stop_token_ids": [], "echo": False}
    plain = answer(server, path, body)
    for more in (idle, others, {"function_call": "auto", "top_p": 0}):
        assert answer(server, path, more | body).choices == plain.choices


@pytest.mark.parametrize(
    "field",
    [
        {"num_beams": 2},
        {"functions": [{"name": "f"}]},
        {"function_call": {"name": "f"}},
        {"web_search_options": {}},
        {"modalities": ["text", "audio"]},
        {"moderation": {"model": "m"}},
    ],
    ids=str,
)
def test_any_other_value_is_refused_by_name(server, field):
    assert f"`{next(iter(field))}`" in answer(server, CHAT, HI | field, 400).message


def test_a_cache_breakpoint_in_a_message_changes_nothing(server):
    part = {"type": "text", "text": "Hi there", "prompt_cache_breakpoint": {"mode": "explicit"}}
    marked = HI | {"messages": [{"role": "user", "content": [part]}]}
    assert answer(server, CHAT, marked).choices == answer(server, CHAT, HI).choices


def test_whole_responses_validate(server):
    chat = answer(server, CHAT, HI | {"n": 2, "logprobs": True, "top_logprobs": 1})
    assert [len(choice.logprobs.content) for choice in chat.choices] == [4, 4]
    assert len(answer(server, TEXT, ONCE | {"logprobs": 1}).choices[0].logprobs.tokens) == 4
    openai.types.Model.model_validate_json(fetch(server, "/v1/models/tiny")[1], strict=True)


@pytest.mark.parametrize("has_usage", [False, True])
def test_a_stream_opens_with_each_role_alone_and_validates(server, has_usage):
    body = HI | {"n": 3, "logprobs": True, "stream": True}
    body["stream_options"] = {"include_usage": has_usage}
    sent = chunks_in(fetch(server, CHAT, body)[1])
    choices = [choice for chunk in sent for choice in validated(chunk).choices]
    assert [choice.index for choice in choices[:3]] == [0, 1, 2]
    assert [choice.delta.role for choice in choices] == ["assistant"] * 3 + [None] * 12
    assert not any(choice.delta.content or choice.logprobs.content for choice in choices[:3])
    *before, last = (chunk.get("usage", "absent") for chunk in sent)
    assert set(before) == {None if has_usage else "absent"}
    assert last["completion_tokens"] == 12 if has_usage else last == "absent"


def test_openais_stream_helper_lists_each_token_once(server):
    options = {"model": "tiny", "n": 3, "logprobs": True, **HI}
    with server.client.chat.completions.stream(**options) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")
    whole = server.client.chat.completions.create(**options)
    assert [each.logprobs for each in last.choices] == [each.logprobs for each in whole.choices]


@pytest.mark.parametrize(
    "path, body, code",
    [
        (CHAT, {"messages": [{"role": "user", "content": "a" * 3000}]}, "context_length_exceeded"),
        (TEXT, {"prompt": "a" * 70_000}, "context_length_exceeded"),
        (TEXT, {"prompt": [5] * 2048}, "context_length_exceeded"),
        (TEXT, ONCE | {"n": 0}, None),
    ],
    ids=["messages", "text", "ids", "another error"],
)
def test_a_prompt_that_is_too_long_has_openais_code(server, path, body, code):
    assert answer(server, path, body, 400).code == code


def test_a_forced_call_streams_as_deltas_and_is_whole_otherwise(serve, tokenizer):
    pytest.importorskip("llguidance")
    written = '{"name": "f", "parameters": {"city": "Oslo"}}'
    server = serve(tokenizer, reciting(tokenizer, written))
    body = HI | {"tools": [chats.tool("f")], "tool_choice": "required", "max_tokens": 99}
    (whole,) = answer(server, CHAT, body).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.arguments) == ("f", '{"city": "Oslo"}')

    sent = chunks_in(fetch(server, CHAT, body | {"stream": True})[1])
    choices = [validated(chunk).choices[0] for chunk in sent]
    first, *others = deltas = [each for choice in choices for each in choice.delta.tool_calls or ()]
    assert first.id and (first.type, first.function.name) == ("function", "f")
    assert len(others) > 5 and not any(each.id or each.function.name for each in others)
    assert {each.index for each in deltas} == {0}
    assert "".join(each.function.arguments for each in deltas) == call.function.arguments
    assert choices[-1].finish_reason == "tool_calls"
    assert not any(choice.delta.content for choice in choices)
