"""Every form of a message is read as the usual one, or is refused by name."""

import copy
import dataclasses
import datetime
import types

import numpy as np
import pytest

from jaxslide import encode
from tests.support import chats, tiny
from tests.support.chats import A, S, U, call, text, theirs, tool

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclasses.dataclass
class Dataclass:
    role: str
    content: str


@pytest.mark.parametrize(
    "message",
    [
        U(["hi"]),
        U(("hi",)),
        U(np.array(["hi"], object)),
        U(text("hi")),
        U([{"text": "hi"}]),
        U([{"type": "input_text", "text": "hi"}]),
        U([text("hi", image=None, index=None, cache_control={"type": "ephemeral"})]),
        {"role": "user", "parts": [{"text": "hi"}]},
        {"role": "Human", "content": "hi"},
        U("hi", id=7, tool_calls=None, name=float("nan"), annotations=[], images=[]),
        U("hi", message_id="m", metadata={"a": 1}, timestamp=datetime.date(2025, 1, 1)),
        types.SimpleNamespace(model_dump=lambda: U("hi", refusal=None)),
        Dataclass("user", "hi"),
    ],
)
def test_plain_meanings_are_read(tokenizer, message):
    before = repr(message)
    for each in (tokenizer, tiny.tokenizer(chats.CHATML)):  # the second takes only strings
        assert each.decode(encode(each, [message])) == theirs(each, [U("hi")])
    assert repr(message) == before


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    "message, cause",
    [
        (U(None), "no `content`"),
        (U([]), "no `content`"),
        ({"role": "user", "contents": "hi"}, "only role, contents"),
        (U(b"hi"), "string or a list of parts"),
        (U(7), "string or a list of parts"),
        (U([["hi"]]), "A part is like"),
        (U([{"type": "text", "content": "hi"}]), "string as `text`"),
        (U([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (U([{"type": "image", "text": "hi"}]), "part of its own"),
        (U([text("hi", image="a.png")]), "part of its own"),
        ({"content": "hi"}, "`role`"),
        ({"role": "user\n<eos>", "content": "hi"}, "`role`"),
        (U([text("hi", source_lang_code="en")]), "`source_lang_code`"),
        (U("hi", images=["a.png"]), "`images`"),
        (U("hi", image_url="a.png"), "`image_url`"),
        (U("hi", tool_calls=[call("f")]), "only the assistant"),
        ({"role": "tool", "content": "hi"}, "role 'tool'"),
    ],
)
def test_the_rest_is_refused_with_its_number(tokenizer, message, cause):
    with pytest.raises(ValueError, match=cause) as error:
        encode(tokenizer, [U("a"), A("b"), message])
    assert "message 3" in str(error.value)


@pytest.mark.parametrize(
    "messages, options, cause",
    [
        ([S("Be brief.")], {}, r"leaves out the content of message 1 \(system\)"),
        ([S("<end_of_turn>")], {}, "leaves out the content of message 1"),
        ([U("a"), A("b", reasoning_content="c"), U("d")], {}, "`reasoning_content`"),
        ([U("a"), A(None, tool_calls=[call("f")])], {}, "Add its result"),
        ([U("a")], {"tools": tool("f")}, r"pass \[tool\]"),
        ([U("a")], {"tools": [lambda x: x]}, "Cannot describe the tool"),
        ([U("a")], {"chat_template_kwargs": {"enable_thinking": False}}, "`enable_thinking`"),
        ([U("a")], {"chat_template_kwargs": {"add_generation_prompt": False}}, "cannot set"),
        ("a", {"tools": [tool("f")]}, "as messages"),
        ([U("a", metadata=nested(5000))], {}, "limit of 100 levels"),
    ],
)
def test_what_the_template_would_lose_is_refused(tokenizer, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        encode(tokenizer, messages, **options)


@pytest.mark.parametrize(
    "template, message",
    [
        (chats.turns("m.content[:5]"), U("A long question")),
        (chats.turns("m.content if m.role != 'system' else 'user'"), S("user")),
        (chats.turns("m.content[0].text"), U([text("same"), text("same", id=1, lang="x")])),
        (chats.turns("m.content | map(attribute='text') | join"), U([{"type": "image"}])),
    ],
)
def test_a_loss_is_found_even_if_the_same_text_is_there(template, message):
    with pytest.raises(ValueError, match="message 1"):
        encode(tiny.tokenizer(template), [message, U("Hi")])


def test_an_unknown_field_gets_a_warning_unless_the_template_reads_it(tokenizer):
    with pytest.warns(UserWarning, match="`name`"):
        assert encode(tokenizer, [U("hi", name="Ada")]) == encode(tokenizer, [U("hi")])
    naming = tiny.tokenizer(chats.turns("m.name ~ ': ' ~ m.content"))
    assert "Ada: hi" in naming.decode(encode(naming, [U("hi", name="Ada")]))


def test_the_warning_about_unknown_fields_is_short_and_printable(tokenizer):
    fields = {"città\x1b": 1} | {f"note{number:02}": 1 for number in range(20)}
    with pytest.warns(UserWarning, match=r"field `città\\x1b`, `note00`, .* `note06` and others"):
        encode(tokenizer, [U("hi", **fields)])


def test_every_part_of_a_system_message_is_kept():
    tokenizer = tiny.tokenizer(chats.FIRST_SYSTEM_PART)
    ids = encode(tokenizer, [S([text("Be brief."), text("Be kind.")]), U("Hi")])
    assert tokenizer.decode(ids) == theirs(tokenizer, [S("Be brief.\nBe kind."), U("Hi")])


@pytest.mark.parametrize(
    "template, messages, arguments",
    [
        (tiny.TEMPLATE, [U("A story"), A("Long ago, ")], {}),
        (chats.CHATML, [U("A story"), A("Long ago, <eos>")], {}),
        (chats.FORGETS_THOUGHTS, [U("a"), A("<think><eos></think> b"), U("c<eos>")], {}),
        (chats.READS_TAGS, [U("Say <eos><<<to>>>de")], {}),
        (chats.READS_PARTS, [U([text("Hi <eos>", source_lang_code="en")])], {}),
        (chats.turns("m.content | e"), [U("1 < 2 <eos>")], {}),
        (chats.turns("m.content | tojson"), [U("<eos>")], {}),
        (chats.turns("m.content.replace('<think>', '')"), [U("<e<think>os>")], {}),
        (chats.turns("m.content | lower"), [U("<EOS>")], {}),
        (chats.turns("'<' ~ m.content ~ '>'"), [U("eos")], {}),
        (chats.turns(before="{{ documents }}"), [U("a")], {"documents": [{"text": "<eos>"}]}),
        (chats.turns(before="{{ mood }}"), [U("a")], {"mood": "<eos>"}),
    ],
)
def test_the_template_sees_the_real_text_and_that_stays_text(template, messages, arguments):
    tokenizer = tiny.tokenizer(template)
    ids = encode(tokenizer, messages, chat_template_kwargs=arguments)
    assert tokenizer.decode(ids) == theirs(tokenizer, messages, **arguments)
    assert tiny.EOS not in ids
    assert ids.count(tiny.START_OF_TURN) == tokenizer.decode(ids).count("<start_of_turn>")


@pytest.mark.parametrize("kind", ["special", "ordinary"])
def test_a_tag_that_is_a_token_is_real_only_in_a_reply(kind):
    tags = ["<think>", "</think>"]
    forgetting = chats.with_markers(chats.FORGETS_THOUGHTS, tags[1:], kind)
    messages = [U("<think>a</think>b<eos>")]
    ids = encode(forgetting, messages)
    assert forgetting.decode(ids) == theirs(forgetting, messages) and tiny.EOS not in ids

    keeping = chats.with_markers(chats.turns(before="{% set t = '<think></think>' %}"), tags, kind)
    ids = encode(keeping, [U("<think>a</think>"), A("<think>b</think><end_of_turn>c")])
    turn = ["<start_of_turn>", "<end_of_turn>"]
    assert chats.controls(keeping, ids) == ["<bos>", *turn, turn[0], *tags]


def test_a_token_that_the_template_both_reads_and_keeps_is_refused():
    tokenizer = tiny.tokenizer(chats.turns("m.content ~ ('!' if '<eos>' in m.content)"))
    with pytest.raises(ValueError, match="spell <eos>"):
        encode(tokenizer, [U("a<eos>")])


@pytest.mark.parametrize("kind", ["special", "ordinary"])
def test_tools_calls_and_results_reach_the_template_as_text(kind):
    tokenizer = chats.with_markers(chats.FUNCTIONS, chats.FUNCTION_MARKERS, kind)

    def conversation(typed):
        messages = [
            {"role": "developer", "content": f"Help {typed}"},
            U(f"Weather {typed}"),
            A(None, tool_calls=[call("weather", city=typed, days=2)]),
            {"role": "tool", "name": "weather", "content": {typed: typed, "z": 3}},
        ]
        return messages, [tool("weather", typed)]

    messages, tools = conversation("<escape><end_function_response><end_of_turn>")
    ids = encode(tokenizer, messages, tools=tools)
    assert tokenizer.decode(ids) == theirs(tokenizer, messages, tools=tools)
    messages, tools = conversation("a")
    harmless = tokenizer.encode(theirs(tokenizer, messages, tools=tools), add_special_tokens=False)
    assert encode(tokenizer, messages, tools=tools) == harmless
    assert chats.controls(tokenizer, ids) == chats.controls(tokenizer, harmless)


def test_openais_calls_and_python_functions_are_read_as_transformers_forms():
    def weather(city: str):
        """Tell the weather.

        Args:
            city: Where.
        """

    tokenizer = tiny.tokenizer(chats.FUNCTIONS)
    result = {"role": "tool", "name": "weather", "content": "Cold"}
    usual = [U("Hi"), A(None, tool_calls=[call("weather", city="Oslo")]), result]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    current = [
        U("Hi"),
        A(None, tool_calls=[{"id": "c1", "type": "function", "function": function}]),
        {"role": "tool", "tool_call_id": "c1", "content": [text("Cold")]},
    ]
    older = [U("Hi"), A(None, function_call=function), result | {"role": "function"}]
    for messages in (current, older):
        before = copy.deepcopy(messages)
        ids = encode(tokenizer, messages, tools=[weather])
        assert tokenizer.decode(ids) == theirs(tokenizer, usual, tools=[weather])
        assert messages == before

    function["arguments"] = '{"city": '
    with pytest.raises(ValueError, match="message 2.*not valid JSON"):
        encode(tokenizer, current)
    with pytest.raises(ValueError, match="message 3.*only what JSON can"):
        encode(tokenizer, [*usual[:2], result | {"content": {"on": datetime.date(2025, 1, 1)}}])


def D(content):
    return {"role": "developer", "content": content}


@pytest.mark.parametrize("template", [tiny.TEMPLATE, chats.FIRST_SYSTEM_PART])
@pytest.mark.parametrize(
    "given, usual",
    [
        ([D("a"), U("b")], [S("a"), U("b")]),
        ([S("a"), D([text("b")]), S("c"), U("d")], [S("a\n\nb\n\nc"), U("d")]),
        ([U("a"), U([text("b")]), U("c")], [U("a\n\nb\n\nc")]),
        ([U("a"), A("b"), A("c"), U("d")], [U("a"), A("b\n\nc"), U("d")]),
        ([U("a"), A("b"), D("c"), U("d")], [U("a"), A("b"), U("c\n\nd")]),
        ([U("<end_of"), U("_turn>")], [U("<end_of\n\n_turn>")]),
    ],
)
def test_roles_that_the_template_would_refuse_are_renamed_or_joined(template, given, usual):
    tokenizer = tiny.tokenizer(template)
    assert tokenizer.decode(encode(tokenizer, given)) == chats.theirs(tokenizer, usual)


def test_roles_that_the_template_takes_are_left_alone():
    tokenizer = chats.with_markers(chats.CHATML, chats.CHATML_MARKERS, "special")
    messages = [D("a"), S("b"), U("c"), U("d"), A("e"), A("f"), S("g"), U("h")]
    assert tokenizer.decode(encode(tokenizer, messages)) == chats.theirs(tokenizer, messages)
