"""Prompts in Gemma 4's format, under the tests' own templates and under Google's."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxslide
from jaxslide import encode
from jaxslide.text.vocabulary import vocabulary_of
from tests.support import chats, gemma4_text
from tests.support.chats import A, R, S, U, call, read_calls, text, theirs, tool
from tests.support.gemma4_text import CURRENT_TEMPLATES, MARKERS, REAL_TEMPLATES, ids_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

THINK = {"enable_thinking": True}
QUOTE = '<|"|>'
TINY = gemma4_text.tokenizer()
TOOLS = [tool("f"), tool("g")]
ASKS = A(None, reasoning="Ask f.", tool_calls=[call("f", city="Oslo", days=[1, 2])])
BOTH = A(None, tool_calls=[call("f"), call("g")])
CONVERSATIONS = [
    [U("Hi")],
    [S("Be brief."), U([text("One"), text("two")])],
    [U("a"), A("b", reasoning="Old."), U("c")],
    [U("a"), A("<|channel>thought\nOld.<channel|>b"), U("c")],
    [U("a"), A("Long ago")],
    [U("a"), ASKS, R("Cold")],
    [U("a"), ASKS, R([text("Co"), text("ld")]), ASKS, R("")],
    [U("a"), ASKS, R("Cold"), A("b", reasoning_content="Old."), U("c")],
    [U("a"), ASKS | {"content": "Wait."}, R("Cold"), A("b"), U("c")],
]


@pytest.fixture(scope="module", params=CURRENT_TEMPLATES)
def current(request):
    return gemma4_text.tokenizer(gemma4_text.template_named(request.param))


@pytest.fixture(scope="module", params=[*CURRENT_TEMPLATES, "older 31B"])
def any_age(request):
    return gemma4_text.tokenizer(gemma4_text.template_named(request.param))


def prompt(tokenizer, messages, tools=None, **arguments):
    return tokenizer.decode(
        encode(tokenizer, messages, tools=tools, chat_template_kwargs=arguments)
    )


def check_ids_are_transformers(tokenizer):
    for messages in CONVERSATIONS:
        for tools, arguments in [(None, {}), (None, THINK), (TOOLS, {}), (TOOLS, THINK)]:
            expected = ids_of(tokenizer, theirs(tokenizer, messages, tools=tools, **arguments))
            ids = encode(tokenizer, messages, tools=tools, chat_template_kwargs=arguments)
            assert ids == expected and ids.count(tokenizer.bos_token_id) == 1


def test_the_ids_are_those_of_transformers(any_age):
    check_ids_are_transformers(any_age)


@pytest.mark.long
@pytest.mark.parametrize("template", REAL_TEMPLATES)
def test_the_real_vocabulary(template):
    tokenizer = gemma4_text.real_tokenizer(template)
    check_ids_are_transformers(tokenizer)
    assert set(vocabulary_of(tokenizer).stop_tokens) == {1, 106, 50}
    assert set(vocabulary_of(tokenizer).controls) == set(MARKERS)
    typed = encode(tokenizer, "Say " + "".join(MARKERS))
    assert chats.controls(tokenizer, typed) == ["<bos>"]

    folder = gemma4_text.CONFIGS / "tokenizer"
    texts = (folder / "vectors.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = (folder / "vectors.out").read_text().splitlines()
    for each, line in zip(texts, lines, strict=True):
        assert encode(tokenizer, each) == [2, *map(int, line.split())]


def test_there_is_one_bos_although_the_tokenizer_adds_none():
    assert TINY.encode("Hi") == ids_of(TINY, "Hi")
    for each in ("Hi", "<bos>Hi", "<bos><bos>Hi"):
        assert encode(TINY, each) == ids_of(TINY, "<bos>Hi")
    without_bos = gemma4_text.tokenizer(gemma4_text.TEMPLATE.replace("{{- bos_token -}}", ""))
    assert encode(without_bos, [U("Hi")]) == encode(TINY, [U("Hi")])
    stops = set(vocabulary_of(TINY).stop_tokens.values())
    assert stops == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize("arguments", [{}, THINK])
def test_typed_markers_stay_text_everywhere(any_age, arguments):
    def encoded(typed):
        calls = [call("f", city=typed, **{typed: [typed]})]
        messages = [
            S(typed),
            U(typed),
            A("<|channel>thought\nOld.<channel|>b"),
            U(typed),
            A(None, reasoning=typed, tool_calls=calls),
            R({typed: typed}),
            A(None, tool_calls=calls),
            R(typed),
        ]
        tools = [tool("f", typed)]
        return encode(any_age, messages, tools=tools, chat_template_kwargs=arguments)

    structure = chats.controls(any_age, encoded("a"))
    for typed in [*MARKERS, "".join(MARKERS), "<|chan<channel|>nel>", "<|", "turn"]:
        ids = encoded(typed)
        assert chats.controls(any_age, ids) == structure, typed
        assert any_age.decode(ids).count(typed) >= 12


def test_an_answer_that_mentions_a_channel_does_not_end_the_conversation(any_age):
    messages = [U("What is <|channel>?"), A("Well, <|channel> opens one."), U("And <channel|>?")]
    ids = encode(any_age, messages)
    assert any_age.decode(ids) == theirs(any_age, messages)
    plain = encode(any_age, [U("a"), A("b"), U("c")])
    assert chats.controls(any_age, ids) == chats.controls(any_age, plain)


@pytest.mark.parametrize(
    "fields", [["reasoning"], ["reasoning_content"], ["thinking"], ["reasoning", "thinking"]]
)
def test_a_thought_is_kept_until_the_next_question(current, fields):
    thought = dict.fromkeys(fields, "Hm.")
    loop = [U("a"), A(None, tool_calls=[call("f")], **thought), R("x")]
    assert "model\n<|channel>thought\nHm.\n<channel|><|tool_call>" in prompt(current, loop, **THINK)
    assert prompt(current, loop, **THINK).endswith("<tool_response|><|channel>thought\n")
    later = [*loop, A("b", **thought), U("c")]
    assert "Hm." not in prompt(current, later, **THINK)
    assert prompt(current, later, preserve_thinking=True, **THINK).count("Hm.") == 1

    continued = prompt(current, [U("a"), A("So", **thought)], **THINK)
    assert continued.endswith("model\n<|channel>thought\nHm.\n<channel|>So")
    cut_in_its_thought = [U("a"), A(None, **thought), U("c")]
    assert prompt(current, cut_in_its_thought) == theirs(current, [U("a"), A(""), U("c")])


def test_a_thought_that_the_template_drops_from_the_last_message_is_an_error():
    older = gemma4_text.TEMPLATE.replace("if thought and", "if thought and m.tool_calls and")
    with pytest.raises(ValueError, match="leaves out the thought of message 2"):
        encode(gemma4_text.tokenizer(older), [U("a"), A("So", reasoning="Hm.")])


def with_id(each, id):
    arguments = json.dumps(each["function"]["arguments"])
    return {"id": id, "type": "function", "function": each["function"] | {"arguments": arguments}}


@pytest.mark.parametrize(
    "calls, results, names",
    [
        (BOTH, [R("1"), R("2")], "fg"),
        (BOTH, [R("1", name="g"), R("2", name="f")], "gf"),
        (BOTH, [R("1", name="f")], "f"),
        (
            A("", tool_calls=[with_id(call("f", n=1), "x"), with_id(call("g"), "y")]),
            [R("1", tool_call_id="y"), R("2", tool_call_id="x")],
            "gf",
        ),
    ],
)
def test_each_result_has_the_name_of_its_own_tool(any_age, calls, results, names):
    found = re.findall(
        r'response:(\w)\{value:<\|"\|>(\d)', prompt(any_age, [U("a"), calls, *results])
    )
    assert found == list(zip(names, "12", strict=False))


def test_a_result_that_could_be_either_tools_is_refused(any_age):
    with pytest.raises(ValueError, match="Message 3 does not say which tool"):
        encode(any_age, [U("a"), BOTH, R("1")])


@pytest.mark.parametrize("result", [{"sky": "grey", "celsius": [3]}, {}, [{"a": 1}, {"a": 2}]])
def test_a_structured_result_is_written_as_in_googles_own_form(any_age, result):
    googles = ASKS | {"tool_responses": [{"name": "f", "response": result}]}
    expected = any_age.apply_chat_template(
        [U("a"), googles, R("unused")], tokenize=False, add_generation_prompt=True
    )
    assert prompt(any_age, [U("a"), ASKS, R(result)]) == expected
    assert prompt(any_age, [U("a"), googles]) == expected
    answered = prompt(any_age, [U("a"), googles | {"content": "Cold."}, U("b")])
    assert "}<tool_response|>Cold.<turn|>\n<|turn>user\nb" in answered


def test_text_before_a_call_stays_there_and_leaves_the_turn_open(current):
    messages = [U("a"), A("Wait.", reasoning="Hm.", tool_calls=[call("f")]), R({"n": 1})]
    assert prompt(current, messages, **THINK).endswith(
        "<|turn>model\n<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:f{}<tool_call|>"
        "<|tool_response>response:f{n:1}<tool_response|><|channel>thought\n"
    )


def test_images_audio_and_video_are_refused_by_name(model):
    picture = Image.new("RGB", (8, 8))
    attempts = [
        lambda: encode(TINY, [U([{"type": "image"}, text("What?")])]),
        lambda: encode(TINY, [U([{"type": "image", "image": picture}])]),
        lambda: jaxslide.complete(model, TINY, [[U([{"type": "image", "image": picture}])]]),
        lambda: jaxslide.encode_with_images(model, TINY, "What?", picture),
        lambda: jaxslide.Chat(model, TINY).send("What?", images=[picture]),
        lambda: encode(TINY, "<bos><|image|>"),
        lambda: encode(TINY, "<bos><|audio|>"),
        lambda: encode(TINY, "<bos><|video|>"),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match="Gemma 4 only text, with no images, audio or video"):
            attempt()
    for kind in ("audio", "input_audio", "video"):
        with pytest.raises(ValueError, match=f"type '{kind}'"):
            encode(TINY, [U([{"type": kind, kind: "clip"}])])


def parsed(written):
    return read_calls(TINY, ids_of(TINY, written))


def test_the_calls_that_the_template_writes_are_read_back(any_age):
    calls = [call("a.b-c", s='x, "y": {z}\n', n=[1, -2.5, None], o={"k": True}), call("g")]
    written = any_age.apply_chat_template([U("a"), A("", tool_calls=calls)], tokenize=False)
    assert parsed(written.partition("model\n")[2]) == ("", calls)


PIECES = ["<|tool_call>", "call:", "W", "{", "W", ":", QUOTE, "W", QUOTE, ",", "W", ":", "[", QUOTE]
PIECES += ["W", QUOTE, "]", "}", "<tool_call|>", "W"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 39), st.sampled_from(["", QUOTE, *PIECES])), max_size=4))
def test_stray_and_missing_marks_lose_nothing(edits):
    pieces = PIECES * 2
    for position, piece in edits:  # it deletes what is there, or else comes before it
        pieces[position] = piece + pieces[position] if piece else ""
    first, *rest = "".join(pieces).split("W")
    words = [f"w{number}w" for number in range(len(rest))]
    around_calls, calls = parsed(first + "".join(map(str.__add__, words, rest)))
    assert all(word in around_calls + json.dumps(calls) for word in words)
    assert edits or len(calls) == 2


def test_thousands_of_unclosed_calls_and_quotes_stay_text():
    written = f"<|tool_call>call:f{{a:{QUOTE}" * 1001
    assert parsed(written) == (written, [])
