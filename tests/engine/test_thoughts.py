"""A reply's thought is kept apart from its answer, to which grammars and stop strings apply."""

import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxslide
from jaxslide import FinishReason, Grammar, Sampler
from jaxslide.text.matcher import Matcher
from jaxslide.text.thoughts import ReplyReader, ThoughtState
from jaxslide.text.vocabulary import vocabulary_of
from tests.support import gemma4_text, stand_ins, tiny
from tests.support.chats import A, U, call, tool
from tests.support.checks import long
from tests.support.engines import engine_of
from tests.support.gemma4_text import ids_of
from tests.support.thinking import AFTER_A_RESULT, CALL, END, OPEN, START, THINK, writing

HI = [U("Hi")]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "brave": {"type": "boolean"}},
    "required": ["name", "brave"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return gemma4_text.tokenizer()


@pytest.fixture(params=[1, 8], ids=lambda steps: f"{steps} at a time")
def answer(request, model, tokenizer, monkeypatch):
    """The reply of a model that writes these ids or this text, checked against its events."""
    monkeypatch.setattr("jaxslide.ops.backend.steps_per_burst", lambda: request.param)

    def answer(written, prompt=HI, **options):
        ids = ids_of(tokenizer, written) if isinstance(written, str) else written
        stand_ins.install(monkeypatch, writing(ids))
        engine = engine_of(model, tokenizer)
        engine.submit(prompt, **options)
        events = []
        while engine.busy:
            events += engine.step()
        reply = events[-1].reply
        assert "".join(event.text for event in events) == reply.text
        assert "".join(event.reasoning for event in events) == (reply.reasoning or "")
        assert [token.id for event in events for token in event.tokens] == reply.tokens
        assert reply.tokens == [*ids, tiny.EOS][: len(reply.logprobs)]
        return reply

    return answer


@pytest.mark.parametrize(
    "written, reasoning, text",
    [
        (f"{OPEN}Hm.\n{END}Yes", "Hm.", "Yes"),
        (f"{OPEN}Hm.{END}Yes", "Hm.", "Yes"),
        (f"{OPEN}\nHm.\n\n{END}\nYes", "\nHm.\n", "\nYes"),
        (f"{OPEN}thought\n\n{END}", "thought\n", ""),
        (f"{OPEN}{END}Yes", None, "Yes"),
        (f"{OPEN}\n{END}Yes", None, "Yes"),
        ("thought\nYes", None, "thought\nYes"),
        (f"{START}though not\n{END}Yes", "though not", "Yes"),
        (f"{START}th{END}Yes", "th", "Yes"),
        (f"{OPEN}One\n{END}Yes{OPEN}{END}{OPEN}Two\n{END}, sir", "One\n\nTwo", "Yes, sir"),
        (f"{OPEN}One\n{OPEN}Two\n{END}Yes", "One\n\nTwo", "Yes"),
        (f"Yes{END}, sir", None, "Yes, sir"),
        (f"{OPEN}No answer\n", "No answer\n", ""),
    ],
    ids=repr,
)
def test_a_thought_is_apart_from_the_answer_even_if_none_was_asked_for(
    answer, written, reasoning, text
):
    reply = answer(written)
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert reply.finish_reason is FinishReason.STOP and reply.tokens[-1] == tiny.EOS


def test_text_that_only_spells_a_marker_is_text(answer, tokenizer):
    written = ids_of(tokenizer, OPEN, "a<chan", "nel|>b", END, "<|chan", "nel>thought\nc")
    reply = answer(written, [U(f"Hi {OPEN}")])
    assert (reply.reasoning, reply.text) == (f"a{END}b", f"{OPEN}c")
    assert answer("Yes", [U(f"Hi {OPEN}")]).text == answer("Yes", f"Hi {OPEN}").text == "Yes"


def test_no_character_is_made_of_a_thoughts_bytes_and_the_answers(answer, tokenizer):
    first, *rest = euro = ids_of(tokenizer, "€")
    reply = answer([*ids_of(tokenizer, OPEN), *euro, *ids_of(tokenizer, END), *euro])
    assert (reply.reasoning, reply.text) == ("€", "€")
    reply = answer([*ids_of(tokenizer, OPEN), first, *ids_of(tokenizer, END), *rest])
    assert (reply.reasoning, reply.text) == ("\ufffd", "\ufffd\ufffd")


@pytest.mark.parametrize(
    "kept, reasoning", [(START, None), (f"{START}thou", None), (OPEN, None), (f"{OPEN}H\n", "H\n")]
)
def test_a_reply_can_be_cut_inside_its_thought(answer, tokenizer, kept, reasoning):
    limit = len(ids_of(tokenizer, kept))
    reply = answer(f"{OPEN}H\nm\n{END}Yes", max_new_tokens=limit)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == (reasoning, "", limit)
    assert reply.finish_reason is FinishReason.LENGTH


@pytest.mark.parametrize(
    "ending, written, reasoning, text",
    [
        (OPEN, f"thought\nHm.\n{END}Yes", "thought\nHm.", "Yes"),
        (START, f"thought\nHm.\n{END}Yes", "Hm.", "Yes"),
        (f"{START}thought", f"\nHm.\n{END}Yes", "Hm.", "Yes"),
        (f"{OPEN}Let me", f" see.\n{END}Yes", " see.", "Yes"),
        (f"{OPEN}{END}", "Yes", None, "Yes"),
        (f"{OPEN}Hm<turn|>\n<|turn>model\n", "Yes", None, "Yes"),
    ],
    ids=repr,
)
def test_a_prompt_of_text_or_ids_may_end_inside_a_thought(
    answer, tokenizer, ending, written, reasoning, text
):
    rendered = f"<bos><|turn>model\n{ending}"
    for prompt in (rendered, ids_of(tokenizer, rendered)):
        reply = answer(written, prompt)
        assert (reply.reasoning, reply.text) == (reasoning, text)


def test_after_a_tools_result_the_thought_is_open_only_with_thinking_on(answer):
    reply = answer(f"Cold.\n{END}Wear a hat", AFTER_A_RESULT, tools=[tool("f")], **THINK)
    assert (reply.reasoning, reply.text) == ("Cold.", "Wear a hat")
    assert answer("Wear a hat", AFTER_A_RESULT, tools=[tool("f")]).text == "Wear a hat"


def test_a_reply_renders_to_the_tokens_that_it_was_read_from(answer, tokenizer):
    reply = answer(f"{OPEN}One\n\nTwo\n\n{END}Yes", **THINK)
    again = [*HI, A(reply.text, reasoning=reply.reasoning)]
    expected = jaxslide.encode(tokenizer, HI, **THINK) + reply.tokens[:-1]
    assert jaxslide.encode(tokenizer, again, **THINK) == expected


def test_a_stop_string_applies_to_the_answer_alone(answer, tokenizer):
    thought = f"{OPEN}a. b\n{END}"
    reply = answer(f"{thought}cd. e", stop=["\n", ". ", "bc", "thought"])
    assert (reply.reasoning, reply.text) == ("a. b", "cd")
    assert reply.tokens == ids_of(tokenizer, f"{thought}cd. ")
    assert reply.reasoning_tokens == len(ids_of(tokenizer, thought))
    # Like the limit, the minimum counts the thought's tokens.
    least = reply.reasoning_tokens + 2
    assert answer(f"{thought}c.d.e", stop=".", min_new_tokens=least).text == "c.d"


def test_a_stop_token_is_in_neither_text(answer, tokenizer):
    reply = answer(f"{OPEN}Hm.\n{END}Yes", stop_tokens=ids_of(tokenizer, END))
    assert (reply.reasoning, reply.text) == ("Hm.", "")
    assert answer(f"{OPEN}Hm.\n{END}Yes", stop_tokens=ids_of(tokenizer, ".")).reasoning == "Hm"
    reply = answer(CALL, stop_tokens=ids_of(tokenizer, "<tool_call|>"))
    assert reply.tool_calls == [call("f", city="Oslo")]


def test_a_call_inside_a_thought_is_no_call(answer):
    considered = CALL.replace("Oslo", "Rome")
    reply = answer(f"{OPEN}{considered}\n{END}{CALL}<|tool_response>", tools=[tool("f")], **THINK)
    assert (reply.reasoning, reply.tool_calls) == (considered, [call("f", city="Oslo")])


def test_the_default_limit_leaves_room_for_a_thought(answer):
    written = f"{OPEN}{'m' * 300}{END}Yes"
    assert answer(written, **THINK).text == "Yes"
    assert len(answer(written).tokens) == 256
    assert len(answer(written, max_new_tokens=256, **THINK).tokens) == 256


def split_by_pattern(tokenizer, ids):
    """The reasoning and the answer of a whole reply, in which no text spells a marker."""
    runs = itertools.groupby(ids, ids_of(tokenizer, START, END).__contains__)
    text = "".join(tokenizer.decode(list(run)) for _, run in runs)
    pattern = rf"(?s){re.escape(START)}(.*?)({re.escape(END)}|(?={re.escape(START)}))"
    thoughts = [found.removeprefix("thought\n") for found, _ in re.findall(pattern, text)]
    reasoning = "\n\n".join(filter(None, (each.removesuffix("\n") for each in thoughts)))
    return reasoning, re.sub(pattern, "", text).replace(END, "")


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from([START, OPEN, END, "thought", "\n", "a", " ", "€"]))))
def test_any_reply_in_any_pieces_is_read_as_a_pattern_reads_the_whole(tokenizer, groups):
    groups = [ids_of(tokenizer, *group) for group in [*groups, [END]]]
    vocabulary = vocabulary_of(tokenizer)
    reader = ReplyReader(vocabulary, ThoughtState.after_prompt(vocabulary, [tiny.BOS]), (), (), 0)
    pieces = [*map(reader.add, groups), reader.add([], final=True)]
    expected = split_by_pattern(tokenizer, list(itertools.chain(*groups)))
    assert tuple(map("".join, zip(*pieces, strict=True))) == expected


# From here on a random model runs. It knows no JSON, and biases make it write the markers often.


def restless(tokenizer, **biases):
    biases = {START: 2.0, END: 3.0, "<eos>": 4.0, "<turn|>": 4.0} | biases
    by_id = {tokenizer.convert_tokens_to_ids(text): bias for text, bias in biases.items()}
    return Sampler(temperature=2.0, logit_bias=by_id)


def with_grammars(model, tokenizer, seed, **options):
    """Replies with thinking on, inside an open thought, and with thinking off."""
    pytest.importorskip("llguidance")
    turn = "<|turn>system\n<|think|>\n<turn|>\n<|turn>model\n"
    prompts = [f"<bos>{turn}", f"<bos>{turn}{OPEN}", "<bos><|turn>model\n"]
    options |= {"grammar": Grammar.json(SCHEMA), "sampler": restless(tokenizer), "key": seed}
    return jaxslide.complete(model, tokenizer, prompts, max_new_tokens=400, details=True, **options)


def test_a_grammar_holds_the_answer_and_leaves_the_thought_free(model, tokenizer):
    jsonschema = pytest.importorskip("jsonschema")
    start, end = ids_of(tokenizer, START, END)
    began_with_thought = set()
    num_complete = 0
    for seed in range(20):
        on, inside, off = replies = with_grammars(model, tokenizer, seed)
        for reply in replies:
            if reply.finish_reason is FinishReason.STOP:
                jsonschema.validate(json.loads(reply.text), SCHEMA)
                answer = reply.tokens[reply.reasoning_tokens : -1]
                assert tokenizer.decode(answer) == reply.text and {start, end}.isdisjoint(answer)
                num_complete += 1
            else:
                assert len(reply.tokens) == 400
        assert inside.reasoning_tokens and not off.reasoning_tokens
        began_with_thought.add(on.tokens[0] == start)
    assert began_with_thought == {True, False} and num_complete > 50


@pytest.mark.parametrize("kind", ["lookup", long("model")])
def test_a_draft_changes_neither_thought_nor_answer(model, tokenizer, kind):
    drafts = {
        "lookup": jaxslide.LookupDraft(min_match=1),
        "model": jaxslide.ModelDraft(model, min_confidence=0),
    }
    accepted = 0
    for seed in range(4):
        plain = with_grammars(model, tokenizer, seed)
        drafted = with_grammars(model, tokenizer, seed, draft=drafts[kind])
        for ours, expected in zip(drafted, plain, strict=True):
            assert (ours.tokens, ours.text) == (expected.tokens, expected.text)
            assert ours.reasoning == expected.reasoning
            accepted += ours.accepted
    assert accepted > 0


@pytest.mark.parametrize("kind", ["tiny", long("real")])
def test_masks_follow_guesses_across_the_end_of_a_thought(tokenizer, kind):
    pytest.importorskip("llguidance")
    tokenizer = tokenizer if kind == "tiny" else gemma4_text.real_tokenizer()
    vocabulary = vocabulary_of(tokenizer)
    stops = set(vocabulary.stop_tokens)
    controls = set(vocabulary.controls.values())
    state = ThoughtState.after_prompt(vocabulary, jaxslide.encode(tokenizer, HI, **THINK))
    thought = ids_of(tokenizer, f"{OPEN}Hm.\n{END}")
    ids = thought + ids_of(tokenizer, '"Yes"')

    def masks_after(num_taken, matcher):
        found = matcher.masks(ids[num_taken:])
        return [np.flatnonzero(np.unpackbits(each, bitorder="little")) for each in found]

    grammar = Grammar.json({"type": "string"})
    matcher = Matcher([grammar], vocabulary, list(stops), vocabulary.size, state)
    allowed = masks_after(0, matcher)
    assert len(allowed) == len(ids) + 1
    first, *later = (controls.intersection(each) for each in allowed)
    assert first == {thought[0]} and later[-1] == stops
    assert later[: len(thought) - 1] == [controls - stops] * (len(thought) - 1)
    assert not any(later[len(thought) - 1 : -1])
    assert set(allowed[len(thought)]) == set(allowed[0]) - first

    for count, token in enumerate(ids, 1):  # guessing has left no trace
        matcher.take([token])
        np.testing.assert_equal(masks_after(count, matcher), allowed[count:])


@pytest.mark.parametrize(
    "prompt, is_due",
    [
        ("<|think|><turn|>", True),
        (f"<|think|>{OPEN}Hm{END}{CALL}<|tool_response><tool_response|>", True),
        (f"<|think|>{OPEN}Hm{END}", False),
        (f"{OPEN}Hm{END}<turn|>", False),
    ],
)
def test_a_grammar_admits_a_new_thought_only_where_the_prompt_asks(tokenizer, prompt, is_due):
    state = ThoughtState.after_prompt(vocabulary_of(tokenizer), ids_of(tokenizer, prompt))
    assert (state.is_due, state.is_open) == (is_due, False)


def test_a_stop_token_cannot_skip_the_grammar(model, tokenizer):
    pytest.importorskip("llguidance")
    options = {"grammar": Grammar.choice(["yes"]), "stop_tokens": ids_of(tokenizer, END)}
    with pytest.raises(ValueError, match="marker of a thought"):
        jaxslide.complete(model, tokenizer, [HI], **options, **THINK)


def test_a_stream_gives_the_answer_and_with_details_the_thought_too(model, tokenizer):
    sampler = restless(tokenizer, **{END: 8.0, "<eos>": -99.0, "<turn|>": -99.0})
    prompt = f"<bos>{OPEN}"
    options = {"sampler": sampler, "key": 0, "max_new_tokens": 60}
    (reply,) = jaxslide.complete(model, tokenizer, [prompt], details=True, **options)
    assert reply.reasoning and reply.text
    assert "".join(jaxslide.stream(model, tokenizer, prompt, **options)) == reply.text
    *events, last = jaxslide.stream(model, tokenizer, prompt, details=True, **options)
    assert last.reply == reply and not any(event.reply for event in events)
    assert "".join(event.reasoning for event in [*events, last]) == reply.reasoning

    options["sampler"] = restless(tokenizer, **{END: -99.0, "<eos>": -99.0, "<turn|>": -99.0})
    with pytest.warns(UserWarning, match="no answer.*Raise max_new_tokens"):
        assert jaxslide.complete(model, tokenizer, [prompt], **options) == [""]
    with pytest.warns(UserWarning, match="no answer"):
        assert not list(jaxslide.stream(model, tokenizer, prompt, **options))
