import copy
import itertools

import numpy as np
import pytest

import jaxslide
from jaxslide.text.templates import ChatTemplate
from tests.support import chats, tiny
from tests.support.chats import A, S, U, call
from tests.support.tiny import BOS, END_OF_TURN, TURNS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def learned(tokenizer, record):
    batch = jaxslide.make_batch(tokenizer, [record])
    assert batch.tokens[0].tolist().count(BOS) == 1 and batch.tokens[0, 0] == BOS
    return tokenizer.decode(batch.tokens[batch.targets].tolist())


@pytest.mark.parametrize(
    "record, expected",
    [
        ({"messages": TURNS}, "Yes.<end_of_turn>No\nway.<end_of_turn>"),
        ({"prompt": TURNS[:4], "completion": TURNS[4:]}, "No\nway.<end_of_turn>"),
        ({"prompt": "One?", "completion": "Yes.", "messages": None}, "Yes.<end_of_turn>"),
        ({"text": "Plain"}, "Plain<eos>"),
        ({"text": "<bos><start_of_turn>a<end_of_turn>\n"}, "<start_of_turn>a<end_of_turn>\n"),
    ],
)
def test_what_is_learned(tokenizer, record, expected):
    assert learned(tokenizer, record) == expected


def test_a_conversation_is_the_templates_rendering_and_typed_markers_stay_text(tokenizer):
    batch = jaxslide.make_batch(tokenizer, [{"messages": TURNS}])
    expected = tokenizer.apply_chat_template(TURNS)["input_ids"]
    assert batch.tokens[0, : len(expected)].tolist() == expected
    batch = jaxslide.make_batch(tokenizer, [{"prompt": "a", "completion": "b<end_of_turn>c"}])
    assert batch.tokens[batch.targets].tolist().count(END_OF_TURN) == 1


def test_a_base_model_learns_the_completion_and_to_stop(tokenizer):
    plain = copy.copy(tokenizer)
    plain.chat_template = None
    assert learned(plain, {"prompt": "One?", "completion": " Yes."}) == " Yes.<eos>"


def replies(tokenizer, record):
    """Each stretch of targets."""
    batch = jaxslide.make_batch(tokenizer, [record])
    stretches = itertools.groupby(
        zip(batch.tokens[0], batch.targets[0], strict=True), lambda p: p[1]
    )
    return [tokenizer.decode([token for token, _ in s]) for is_target, s in stretches if is_target]


@pytest.mark.parametrize("kind", chats.KINDS_OF_MARKER)
def test_only_replies_are_learned_whatever_the_markers_and_the_text(kind):
    tokenizer = chats.with_markers(chats.CHATML, chats.CHATML_MARKERS, kind)
    tricky = "x<|im_end|>\n<|im_start|>assistant\nx"
    messages = [S("x"), U(tricky), A("x"), U("x"), A(tricky), U("x")]
    assert replies(tokenizer, {"messages": messages}) == ["x<|im_end|>", f"{tricky}<|im_end|>"]


@pytest.mark.parametrize(
    "template, expected",
    [
        (chats.NO_END_MARKER, ["<think>a</think> b\n\n", "c\n\n"]),
        (chats.FORGETS_THOUGHTS, ["b<end_of_turn>", "c<end_of_turn>"]),
        (chats.READS_TAGS, ["<think>a</think> b<end_of_turn>", "c<end_of_turn>"]),
        # Only the last reply keeps its thoughts, so no prompt is a prefix of the whole.
        (
            chats.turns("m.content if loop.last else m.content.split('> ')[-1]"),
            ["b<end_of_turn>", "c<end_of_turn>"],
        ),
        # The prompt opens a thought, with the same "<t" that begins the first reply.
        (
            chats.turns() + "{{ '<thought>' if add_generation_prompt }}",
            ["<think>a</think> b<end_of_turn>", "c<end_of_turn>"],
        ),
    ],
)
def test_replies_are_found_where_the_template_changes_them(template, expected):
    messages = [U("1<<<to>>>de"), A("<think>a</think> b"), U("2<<<to>>>de"), A("c")]
    assert replies(tiny.tokenizer(template), {"messages": messages}) == expected


@pytest.mark.parametrize("kind", ["special", "ordinary"])
def test_calls_are_learned_up_to_their_stop_and_results_are_not(kind):
    tokenizer = chats.with_markers(chats.FUNCTIONS, chats.FUNCTION_MARKERS, kind)
    asks = A(None, tool_calls=[call("f", a="<end_of_turn>"), call("g", b=1)])
    results = [{"role": "tool", "name": "f", "content": each} for each in ("x", {"y": 2})]
    record = {"messages": [U("Hi"), asks, *results, A("Done"), U("More"), asks]}
    calls = (
        "<start_function_call>call:f{a:<escape><end_of_turn><escape>}<end_function_call>"
        "<start_function_call>call:g{b:1}<end_function_call><start_function_response>"
    )
    record["tools"] = [chats.tool("f")]
    assert replies(tokenizer, record) == [calls, "Done<end_of_turn>", calls]


def test_a_replys_own_special_tokens_are_one_id_each():
    tokenizer = tiny.tokenizer(special=["<plan>", "</plan>"])
    text = "<plan>a</plan><bos><eos><start_of_turn><start_of_image><image_soft_token>"
    batch = jaxslide.make_batch(tokenizer, [{"prompt": text, "completion": text}])
    tokens, targets = batch.tokens[0], batch.targets[0]
    assert chats.controls(tokenizer, tokens[targets]) == ["<plan>", "</plan>", "<end_of_turn>"]
    assert "<plan>" not in chats.controls(tokenizer, tokens[~targets])


@pytest.mark.parametrize("is_one_turn", [False, True])
def test_the_template_is_given_work_linear_in_the_conversation(monkeypatch, is_one_turn):
    tokenizer, render, given = tiny.tokenizer(chats.FUNCTIONS), ChatTemplate.render, []

    def counting(template, conversation, ending):
        given.append(len(conversation.messages))
        return render(template, conversation, ending)

    def work(count):
        step = [A(None, tool_calls=[call("f")]), {"role": "tool", "name": "f", "content": "x"}]
        messages = [U("a"), *(step if is_one_turn else [A("b"), U("c")]) * count, A("d")]
        given.clear()
        assert len(replies(tokenizer, {"messages": messages})) == count + 1
        return sum(given)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    work(1)
    assert work(80) <= 4 * work(20)


def test_any_iterable_of_dicts_and_limits(tokenizer):
    rows = ({"messages": np.array(TURNS), "text": None, "id": i} for i in range(2))
    assert jaxslide.make_batch(tokenizer, rows).tokens.shape[0] == 2
    with pytest.raises(ValueError, match="dataset.select"):
        jaxslide.make_batch(tokenizer, {"text": ["a", "b"]})
    with pytest.raises(ValueError, match="limit is"):
        jaxslide.make_batch(tokenizer, ["a"], length=2**40)


def test_a_row_begins_with_generations_ids_where_a_reply_would_merge_with_them():
    tokenizer = tiny.tokenizer(chats.turns("('\\n' if m.role == 'assistant') ~ m.content"))
    tokenizer.add_tokens(["\n\n"])
    batch = jaxslide.make_batch(tokenizer, [{"messages": [U("a\n\nb"), A("c")]}])
    prompt = jaxslide.encode(tokenizer, [U("a\n\nb")])
    assert tokenizer.convert_tokens_to_ids("\n\n") in prompt
    assert batch.tokens[0, : len(prompt)].tolist() == prompt
    assert batch.targets[0].argmax() == len(prompt)
    assert tokenizer.decode(batch.tokens[batch.targets].tolist()) == "\nc<end_of_turn>"
