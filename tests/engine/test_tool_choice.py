"""Forced and strict calls. A random model knows no format, so a valid call is the grammar's."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide import FinishReason, Grammar, Sampler
from jaxslide.decoding.state import Progress
from jaxslide.engine.options import Options, read_keywords
from jaxslide.engine.prompts import EncodedPrompt, encode_prompt
from jaxslide.engine.request import Request
from tests.support import chats, gemma4_text, schemas, tiny
from tests.support.chats import A, R, U, call
from tests.support.checks import long
from tests.support.engines import drained, engine_of
from tests.support.thinking import THINK

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

FORMATS = ["Gemma 3", "FunctionGemma", "Gemma 4", "Hermes"]
HI = [U("Hi")]


@functools.cache
def tokenizer_for(name):
    if name == "FunctionGemma":
        return tiny.tokenizer(chats.FUNCTIONS, chats.FUNCTION_MARKERS, ["},{", ":[", '":', "x,y"])
    if name == "Hermes":
        return tiny.tokenizer(chats.HERMES, ordinary=chats.HERMES_MARKERS)
    return gemma4_text.tokenizer() if name == "Gemma 4" else tiny.tokenizer(ordinary=["<b>"])


def tool(name, properties, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


WEATHER = tool(
    "weather",
    {"days": {"type": "integer", "minimum": 1, "maximum": 9}, "city": {"enum": ["Oslo", 'a"b']}},
    required=["city", "days"],
)
CLOCK = tool("clock", {})


class Reply:
    """A request, whose tokens the test chooses. Its grammar is asked as the loop asks it."""

    def __init__(self, model, tokenizer, **keywords):
        options = Options(**read_keywords(keywords))
        prompt = encode_prompt(model, tokenizer, HI, (), options)
        self.request = Request(model, tokenizer, prompt, options)
        self.tokenizer = tokenizer
        self.events = []

    def allowed(self):
        if self.request.matcher is None:
            return np.ones(tiny.VOCAB, bool)
        (mask,) = self.request.matcher.masks([])
        return np.unpackbits(mask, bitorder="little", count=tiny.VOCAB).astype(bool)

    def add(self, token, is_last=False):
        if self.request.matcher is not None:
            self.request.matcher.take([token])
        is_stop = token in self.request.options.stop_tokens
        progress = Progress(
            counts=np.array([1]),
            tokens=np.array([[token]]),
            logprobs=np.zeros((1, 1)),
            top=None,
            has_ended=np.array([is_stop or is_last]),
            finish_reasons=np.array([FinishReason.STOP if is_stop else FinishReason.LENGTH]),
            drafted=np.array([0]),
            accepted=np.array([0]),
        )
        self.events.append(self.request.add(progress, 0))

    def write(self, text):
        """Whether the grammar allows all of `text`."""
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if self.request.reply is not None:
                break
            if not self.allowed()[token]:
                return False
            self.add(token)
        return True

    def end_at_random(self, rng, limit=600):
        """Any allowed token can come next, and one that ends something is likelier."""
        endings = [*'"}],:', "<escape>", '<|"|>', *chats.HERMES_MARKERS, "},{", ":[", '":', "x,y"]
        weights = np.ones(tiny.VOCAB)
        weights[self.tokenizer.convert_tokens_to_ids(endings)] = 40
        weights[self.request.options.stop_tokens] = 10
        while self.request.reply is None:
            chances = weights * self.allowed()
            assert chances.any(), f"A dead end after {''.join(e.text for e in self.events)!r}"
            token = int(rng.choice(tiny.VOCAB, p=chances / chances.sum()))
            self.add(token, is_last=len(self.events) >= limit)
        return self.request.reply


def check_calls(reply, tools):
    declared = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for each in reply.tool_calls:
        function = each["function"]
        jsonschema.validate(function["arguments"], declared[function["name"]])


def joined_deltas(events):
    names, arguments = [], []
    for delta in (delta for event in events for delta in event.call_deltas):
        if delta.name is not None:
            names.append(delta.name)
            arguments.append("")
        assert delta.number == len(names) - 1
        arguments[-1] += delta.arguments
    functions = [
        {"name": name, "arguments": json.loads(text)}
        for name, text in zip(names, arguments, strict=True)
    ]
    return [{"type": "function", "function": function} for function in functions]


def opening(name):
    """What a model writes to begin a call to `get`, in its own style."""
    return {
        "Gemma 3": 'So.\n```json\n{\n  "name" : "get"',
        "Hermes": 'So.<tool_call>\n{"name":"get"',
        "FunctionGemma": "So.<start_function_call>",
        "Gemma 4": "So.<|tool_call>",
    }[name]


@pytest.mark.parametrize("seeds", [range(12), long(range(12, 150))], ids=["few", "many"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_or_strict_call_has_a_declared_name_and_valid_arguments(model, name, seeds):
    tokenizer, num_whole = tokenizer_for(name), 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        choice = ["required", "get_all", "auto"][seed % 3]
        tools = schemas.random_tools(rng, strict=choice == "auto")
        for parallel in (True, False, True):
            options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
            written = Reply(model, tokenizer, **options)
            assert choice != "auto" or written.write(opening(name))
            reply = written.end_at_random(rng)
            check_calls(reply, tools)
            if reply.finish_reason == FinishReason.LENGTH:
                continue
            num_whole += 1
            names = [each["function"]["name"] for each in reply.tool_calls]
            assert len(names) == 1 or (names and parallel and choice != "get_all"), reply.text
            assert choice != "get_all" or names == ["get_all"]
            assert choice == "auto" or reply.text_without_calls == ""
            assert joined_deltas(written.events) == reply.tool_calls
    assert num_whole > 2.5 * len(seeds)


@pytest.mark.parametrize("name", FORMATS)
def test_every_call_that_the_template_writes_is_allowed_and_streams_as_it_grows(model, name):
    text = 'a "quoted"\nline\\ {x:1}, é😀<b>'
    arguments = {"Zed": None, "all": [{"New York": -1.5, "b": {}}, {}], "first name": text}
    properties = {"Zed": {"type": "null"}, "all": {"type": "array"}, "first name": {}}
    tools = [CLOCK, tool("f", properties)]
    calls = [call("f", **arguments), call("clock")]
    tokenizer = tokenizer_for(name)
    as_text = [{"function": {"name": "f", "arguments": json.dumps(arguments)}}, calls[1]]
    record = {"messages": [*HI, A("", tool_calls=as_text)], "tools": tools}
    batch = jaxslide.make_batch(tokenizer, [record])
    text = tokenizer.decode(batch.tokens[batch.targets].tolist())

    written = Reply(model, tokenizer, tools=tools, tool_choice="required")
    assert written.write(text)
    assert written.request.reply.tool_calls == joined_deltas(written.events) == calls
    assert sum(bool(event.call_deltas) for event in written.events) > 20


@pytest.mark.parametrize(
    "text",
    [
        "<|tool_call>call:rain",
        "<|tool_call>call:clock{x",
        "<|tool_call>call:weather{days",
        "<|tool_call>call:weather{city:Oslo",
        '<|tool_call>call:weather{city:"',
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}',
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:0',
        "<|tool_call>call:clock{}<turn|>",
        "<turn|>",
        "Hi",
    ],
)
def test_a_wrong_call_is_ruled_out_at_its_first_wrong_token(model, text):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": "required"}
    assert not Reply(model, tokenizer_for("Gemma 4"), **options).write(text)


@pytest.mark.parametrize(
    "key, text, is_allowed",
    [
        ("a", "b c:1", True),
        ("a", " a:1", False),  # which would be read as `a`, and escape its schema
        ("a", "a :1", False),
        ("dc:a", "dc", False),
        ("dc:a", '<|"|>dc:a<|"|>:null', True),
    ],
)
def test_a_key_is_bare_only_where_it_would_be_read_as_it_was_matched(model, key, text, is_allowed):
    tools = [tool("f", {key: {"type": "null"}}, additionalProperties=True)]
    written = Reply(model, tokenizer_for("Gemma 4"), tools=tools, tool_choice="f")
    assert written.write(f"<|tool_call>call:f{{{text}") == is_allowed


@pytest.mark.parametrize("name", FORMATS)
def test_auto_needs_no_grammar_and_strict_allows_any_text(model, name):
    tokenizer = tokenizer_for(name)
    for parallel in (True, False):
        loose = Reply(model, tokenizer, tools=[WEATHER], parallel_tool_calls=parallel)
        assert loose.request.matcher is None
    strict = Reply(model, tokenizer, tools=[CLOCK, tool("f", {}, strict=True)])
    text = 'It is "5".\n{"name": "Ann", "parameters": 3}'
    assert strict.write(f"{text}<eos>")
    assert (strict.request.reply.text_without_calls, strict.request.reply.tool_calls) == (text, [])


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_grammar_a_reply_is_calls_or_else_an_answer(model, name):
    tokenizer, rng, kinds = tokenizer_for(name), np.random.default_rng(0), set()
    answer = {"type": "object", "properties": {"nation": {"type": "boolean"}}}
    answer |= {"required": ["nation"], "additionalProperties": False}
    tools = [tool("weather", WEATHER["function"]["parameters"]["properties"], strict=True)]
    for _ in range(20):
        reply = Reply(model, tokenizer, tools=tools, grammar=Grammar.json(answer)).end_at_random(
            rng
        )
        check_calls(reply, tools)
        kinds.add(bool(reply.tool_calls))
        if not reply.tool_calls:
            jsonschema.validate(json.loads(reply.text), answer)
    assert kinds == {True, False}


def test_strict_counts_beside_the_function_too(model):
    written = Reply(model, tokenizer_for("Gemma 3"), tools=[CLOCK | {"strict": True}])
    assert not written.write('{"name": "clock", "parameters": {"x"')


def test_an_answer_that_only_looks_like_a_call_is_an_answer(model):
    options = {"tools": [tool("f", {}, strict=True)], "grammar": Grammar.json()}
    written = Reply(model, tokenizer_for("Gemma 3"), **options)
    text = '{"name": "f", "parameters": {"undeclared": 1}}'
    assert written.write(f"{text}<eos>")
    assert (written.request.reply.text_without_calls, written.request.reply.tool_calls) == (
        text,
        [],
    )


def test_a_held_call_that_the_limit_cuts_is_no_call(model):
    written = Reply(model, tokenizer_for("Gemma 3"), tools=[WEATHER], tool_choice="weather")
    assert written.write('{"name": "weather", "parameters": {"days": ')
    written.add(written.tokenizer.convert_tokens_to_ids("3"), is_last=True)
    reply = written.request.reply
    assert (reply.tool_calls, reply.text_without_calls) == ([], "")
    assert reply.text.endswith('"days": 3')


@pytest.mark.parametrize("name", ["Gemma 3", "FunctionGemma"])
def test_without_parallel_calls_the_first_one_ends_the_reply(model, name):
    one = {"Gemma 3": '{"name": "clock", "parameters": {}}'}.get(
        name, "<start_function_call>call:clock{}<end_function_call>"
    )
    written = Reply(model, tokenizer_for(name), tools=[CLOCK], parallel_tool_calls=False)
    written.write(f"{one}\n{one}")
    reply = written.request.reply
    assert (reply.text, reply.tool_calls) == (one, [call("clock")])
    assert reply.finish_reason == FinishReason.STOP


def test_none_and_allowed_tools_leave_the_others_out_of_the_prompt(model):
    tokenizer = tokenizer_for("Gemma 3")
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    only_clock = {"type": "allowed_tools", "allowed_tools": allowed}
    for choice, tools in [("none", None), (only_clock, [CLOCK])]:
        written = Reply(model, tokenizer, tools=[WEATHER, CLOCK], tool_choice=choice)
        assert written.request.prompt.ids == jaxslide.encode(tokenizer, HI, tools=tools)
        assert written.write('{"name": "clock", "parameters": {}}<eos>')
        assert bool(written.request.reply.tool_calls) == bool(tools)


UNIQUE = tool("f", {"tags": {"type": "array", "uniqueItems": True}})
IMPOSSIBLE = tool("g", {"n": {"type": "integer", "minimum": 2, "maximum": 1}}, required=["n"])


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"tool_choice": "rain"}, "not 'rain'. The tools are: `weather`"),
        ({"tool_choice": {"type": "function"}}, "tool_choice is"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"tool_choice": "required", "stop": "}"}, "stop could cut"),
        ({"tool_choice": "required", "stop_tokens": [1, 366]}, "marker of a tool call"),
        ({"tools": [WEATHER, tool("weather", {})]}, "Two tools are named 'weather'"),
        ({"tools": [tool("a b", {})]}, "without spaces"),
        ({"tools": [UNIQUE], "tool_choice": "f"}, "`f`.*properties/tags.*uniqueItems"),
        ({"tools": [WEATHER, IMPOSSIBLE], "tool_choice": "required"}, "the tool `g`"),
    ],
)
def test_what_cannot_be_promised_is_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        Reply(model, tokenizer_for("FunctionGemma"), **{"tools": [WEATHER]} | options)


def test_a_template_whose_calls_cannot_be_read_is_refused(model):
    tokenizer = tiny.tokenizer(chats.PYTHONIC)
    with pytest.raises(ValueError, match=r"writes a call as .*f\(.*--chat-template gemma3"):
        jaxslide.complete(model, tokenizer, [HI], tools=[CLOCK])
    ids = jaxslide.encode(tokenizer, HI, tools=[CLOCK])
    assert Request(model, tokenizer, EncodedPrompt.create(model, ids), Options()).reply is None


@pytest.mark.parametrize("name", FORMATS[:3])
def test_a_random_model_calls_alike_in_complete_chat_and_engine(model, name):
    tokenizer = tokenizer_for(name)
    options = {"tools": [WEATHER, CLOCK], "tool_choice": "weather", "max_new_tokens": 90}
    options |= {"sampler": Sampler(top_k=20), "key": jax.random.key(1)}
    engine = engine_of(model, tokenizer, max_length=1024)
    engine.submit(HI, **options)
    (reply,) = drained(engine).values()
    check_calls(reply, [WEATHER])
    assert len(reply.tool_calls) == 1

    chat = jaxslide.Chat(model, tokenizer, **options)
    chat.send("Hi")
    assert chat.messages[-1]["tool_calls"] == reply.tool_calls
    chat.send(R({"celsius": 3}), tool_choice="clock")
    assert chat.reply.tool_calls == [call("clock")]
    assert chat.reply.cached_tokens >= reply.prompt_tokens


def test_a_thought_comes_before_a_forced_call_and_a_draft_changes_nothing(model):
    tokenizer = tokenizer_for("Gemma 4")
    start, end = tokenizer.convert_tokens_to_ids(["<|channel>", "<channel|>"])
    sampler = Sampler(top_k=20, logit_bias={start: 30.0, end: 28.0}, frequency_penalty=1.0)
    options = {"tools": [WEATHER], "tool_choice": "required", "max_new_tokens": 200, **THINK}
    options |= {"sampler": sampler, "key": jax.random.key(0), "details": True}
    (plain,) = jaxslide.complete(model, tokenizer, [HI], **options)
    assert plain.reasoning_tokens > 0 and plain.tool_calls
    check_calls(plain, [WEATHER])
    draft = jaxslide.LookupDraft(min_match=1)
    (drafted,) = jaxslide.complete(model, tokenizer, [HI], draft=draft, **options)
    assert drafted.tokens == plain.tokens and drafted.accepted > 0
