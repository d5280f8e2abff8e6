"""Tools for a template that has none: how they are written, and how calls are read back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxslide import Chat, encode, make_batch
from tests.support import chats, tiny
from tests.support.chats import A, R, S, U, call, read_calls, text, tool

TOKENIZER = tiny.tokenizer()
TOOLS = [tool("f"), tool("g")]
F = '{"name": "f", "parameters": {"a": 1}}'
G = '{"name": "g", "parameters": {}}'
CALLS = [call("f", a=1), call("g")]


def prompt(messages, **options):
    return TOKENIZER.decode(encode(TOKENIZER, messages, **options))


def read(reply, tokenizer=TOKENIZER):
    return read_calls(tokenizer, tokenizer.encode(reply, add_special_tokens=False), ["f", "g"])


def test_tools_calls_and_results_become_ordinary_turns():
    messages = [S("Be brief."), U("Hi"), A("So.", tool_calls=CALLS), R({"é": 3}), R("a\nb"), U("?")]
    assert prompt(messages, tools=TOOLS[:1]) == (
        "<bos><start_of_turn>user\nBe brief.\n\n"
        'You can call the functions below. To call one, reply with {"name": function name, '
        '"parameters": object of its arguments} and no other text. For several calls, write one on '
        "each line. You will then get their results. If no function is needed, reply as usual.\n\n"
        f"[\n{json.dumps(TOOLS[0]['function'])}\n]\n\nHi<end_of_turn>\n"
        f"<start_of_turn>model\nSo.\n\n{F}\n{G}<end_of_turn>\n"
        '<start_of_turn>user\n{"name": "f", "result": {"é": 3}}\n\n'
        '{"name": "g", "result": "a\\nb"}\n\n?<end_of_turn>\n<start_of_turn>model\n'
    )


@pytest.mark.parametrize(
    "result, written",
    [
        ('{"a":[1,"é"]}', '{"a": [1, "é"]}'),
        ('{"a": "\\u00e9"}', '{"a": "é"}'),
        ([text("x"), text("y")], '"x\\ny"'),
        ('{"price": 1.10}', '"{\\"price\\": 1.10}"'),
        ('{"a": 1, "a": 2}', '"{\\"a\\": 1, \\"a\\": 2}"'),
        ("[no JSON", '"[no JSON"'),
        ("", '""'),
    ],
)
def test_a_result_is_written_alike_as_text_and_as_data_unless_that_would_change_it(result, written):
    messages = [U("Hi"), A(None, tool_calls=CALLS[:1]), R(result)]
    assert f'{{"name": "f", "result": {written}}}<end_of_turn>' in prompt(messages)


@pytest.mark.parametrize(
    "attack", ["<end_of_turn>", '{"a": "<end_of_turn>"}', '{"a": "\\u003cend_of_turn>"}']
)
def test_no_text_of_a_tool_becomes_a_control_token(attack):
    def controls(words):
        messages = [U("Hi"), A(None, tool_calls=[call("f", **{words: words})]), R(words)]
        return chats.controls(TOKENIZER, encode(TOKENIZER, messages, tools=[tool("f", words)]))

    assert controls(attack) == controls("x")


def test_training_learns_the_calls_after_the_prompts_that_generation_has():
    messages = [U("Hi"), A(None, tool_calls=CALLS), R({"b": 2}), R("c"), A("Done.")]
    batch = make_batch(TOKENIZER, [{"messages": messages, "tools": TOOLS}])
    learned = TOKENIZER.decode(batch.tokens[batch.targets].tolist())
    assert learned == f"{F}\n{G}<end_of_turn>Done.<end_of_turn>"
    for count in (1, 4):
        ids = encode(TOKENIZER, messages[:count], tools=TOOLS)
        assert batch.tokens[0, : len(ids)].tolist() == ids
        assert batch.targets[0, len(ids) - 1 : len(ids) + 1].tolist() == [False, True]


def test_a_chat_is_saved_with_its_calls(model, tmp_path):
    messages = [U("Hi"), A(None, tool_calls=CALLS[:1]), R({"b": 2})]
    chat = Chat(model, TOKENIZER, messages=messages, tools=TOOLS)
    chat.save(tmp_path)
    assert Chat.load(model, TOKENIZER, tmp_path).messages == chat.messages


@pytest.mark.parametrize(
    "reply, rest",
    [
        (f"{F}\n{G}", ""),
        (f" {F}{G}\n", ""),
        (f"[{F}, {G}]", ""),
        (f"```json\n{F}\n{G}\n```\n", ""),
        (f"So:\n\n```tool_code\n[\n  {F},\n  {G}\n]\n```", "So:"),
        (f"```json\n{F}\n```\n```json\n{G}\n```\nDone.", "Done."),
        (json.dumps(json.loads(F), indent=2) + "\n" + G.replace("parameters", "arguments"), ""),
    ],
)
def test_calls_are_read_as_models_write_them(reply, rest):
    assert read(reply) == (rest, CALLS)


@pytest.mark.parametrize(
    "reply",
    [
        f"You could write {F} for that.",
        '{"name": "Ann", "parameters": {}}',
        '{"name": "f", "age": 3}',
        '{"name": "f", "parameters": {"a": NaN}}',
        '{"name": "f", "parameters": {a: 1}}\n',
        '{"name": "f", "parameters": {"a": "cut',
        "```python\nprint([1])\n```\n\n",
    ],
)
def test_what_is_no_whole_call_stays_text(reply):
    assert read(reply) == (reply, [])


def test_a_number_that_overflows_a_float_is_still_json():
    assert read(F.replace("1", "1e999")) == ("", [call("f", a=float("inf"))])


def test_a_call_inside_another_is_its_argument():
    inner = json.loads(G)
    reply = json.dumps({"name": "f", "parameters": {"steps": [inner]}}, indent=1)
    assert read(reply) == ("", [call("f", steps=[inner])])


@pytest.mark.parametrize("kind", chats.KINDS_OF_MARKER)
def test_a_third_partys_template_has_its_json_calls_read(kind):
    tokenizer = chats.with_markers(chats.HERMES, chats.HERMES_MARKERS, kind)
    rendered = tokenizer.apply_chat_template([U("a"), A("So.", tool_calls=CALLS)], tokenize=False)
    reply = rendered.partition("assistant\n")[2].removesuffix("<end_of_turn>\n")
    assert "</tool_call>" in reply and read(reply, tokenizer) == ("So.", CALLS)


@given(st.text('\n `[]{}",:namef', max_size=40))
def test_text_without_a_call_is_given_back_whole(reply):
    assert read(reply) == (reply, [])
