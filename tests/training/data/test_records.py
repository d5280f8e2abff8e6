"""Every form of a record gives the batch of the same `messages`, or says what it lost."""

import copy
import json

import pytest

from jaxslide import make_batch
from tests.support import chats, tiny
from tests.support.chats import A, S, U, call
from tests.support.checks import same_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PAIR = [U("Add.\n\n1, 2"), A("3")]
SHAREGPT = [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]


def learned(tokenizer, record):
    batch = make_batch(tokenizer, [record])
    return tokenizer.decode(batch.tokens[batch.targets].tolist())


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize(
    "record",
    [
        {"conversations": SHAREGPT, "id": "x", "source": "y"},
        {"conversations": [SHAREGPT[0] | {"weight": None}, SHAREGPT[1] | {"weight": 1.0}]},
        {"conversations": PAIR, "text": "<start_of_turn>user\nAdd.\n\n1, 2<end_of_turn>\n... 3"},
        {"messages": json.dumps(PAIR)},
        {"messages": PAIR, "prompt": "Add.\n\n1, 2", "label": True, "tools": None},
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "### Add. 1, 2 ### 3"},
        {"instruction": "Add.\n\n1, 2", "input": "", "output": "3", "history": []},
        {"prompt": PAIR[:1], "completion": "3"},
        {"prompt": "Add.\n\n1, 2", "text": "3"},
    ],
)
def test_forms_of_a_conversation(tokenizer, record, system):
    before = copy.deepcopy(record)
    expected = make_batch(tokenizer, [{"messages": [S(system), *PAIR] if system else PAIR}])
    same_tree(make_batch(tokenizer, [record | {"system": system}]), expected)
    assert record == before


def test_forms_of_tool_use():
    tokenizer = tiny.tokenizer(chats.FUNCTIONS)
    result = {"role": "tool", "name": "f", "content": "Cold"}
    usual = {
        "messages": [U("Hi"), A(None, tool_calls=[call("f", city="Oslo")]), result, A("Cold.")],
        "tools": [chats.tool("f")],
    }
    from_arrow = copy.deepcopy(usual)
    from_arrow["messages"][1]["tool_calls"][0]["function"]["arguments"]["days"] = None
    from_arrow["tools"][0]["function"]["parameters"]["properties"]["days"] = None
    turns = {
        "human": "Hi",
        "function_call": '{"name": "f", "arguments": {"city": "Oslo"}}',
        "observation": "Cold",
        "gpt": "Cold.",
    }
    sharegpt = {
        "conversations": [{"from": role, "value": value} for role, value in turns.items()],
        "tools": json.dumps([chats.tool("f")["function"]]),
    }
    for record in (from_arrow, sharegpt):
        same_tree(make_batch(tokenizer, [record]), make_batch(tokenizer, [usual]))
    usual["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city": null}'
    assert "{city:null}" in learned(tokenizer, usual)


def test_a_record_gives_the_template_its_arguments():
    tokenizer = tiny.tokenizer(chats.turns(before="{{ mood }}"))
    batch = make_batch(tokenizer, [{"messages": PAIR, "chat_template_kwargs": {"mood": "glad"}}])
    assert tokenizer.decode(batch.tokens[0]).startswith("<bos>glad<start_of_turn>")


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_reply_that_is_not_to_be_learned_is_context(tokenizer, flag):
    messages = [U("a"), A("Wrong", **flag), U("b"), A("Right", weight=1)]
    assert learned(tokenizer, {"messages": messages}) == "Right<end_of_turn>"
    assert "Wrong" in tokenizer.decode(make_batch(tokenizer, [{"messages": messages}]).tokens[0])


@pytest.mark.parametrize(
    "record, reason",
    [
        ({"prompt": "a", "completion": "b", "label": False}, "a false `label`"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "a false `label`"),
        ({"messages": PAIR, "weight": 0}, "a `weight` of 0"),
        ({"messages": [U("a"), A("b", weight=0)]}, "a `weight` of 0 on every reply"),
        ({"instruction": "a", "output": ""}, "an empty `output`"),
        ({"instruction": "a", "output": None, "text": "a"}, "an empty `output`"),
        ({"instruction": "a", "output": float("nan")}, "an empty `output`"),
        ({"input_ids": [2, 5], "labels": [2, -100]}, "no label to learn"),
    ],
)
def test_what_is_left_out_is_counted(tokenizer, record, reason):
    with pytest.warns(UserWarning, match=f"2 with {reason}, left out"):
        batch = make_batch(tokenizer, [record, "kept", record])
    same_tree(batch, make_batch(tokenizer, ["kept"]))
    with pytest.raises(ValueError, match=reason):
        make_batch(tokenizer, [record])


@pytest.mark.parametrize(
    "record, field",
    [
        ({"messages": PAIR, "rejected": [U("a"), A("b")]}, "rejected"),
        ({"messages": PAIR, "text": "Something else"}, "text"),
        ({"prompt": "a", "completion": "b", "context": "A document"}, "context"),
        ({"text": "A review", "label": 0}, "label"),
        ({"messages": [U("a", name="Ada"), A("b")]}, "name"),
    ],
)
def test_a_field_that_plays_no_part_is_named(tokenizer, record, field):
    with pytest.warns(UserWarning, match=f"1 with a field `{field}`"):
        assert make_batch(tokenizer, [record]).targets.any()


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"messages": [U("a"), A("b", weight=0.5)]}, "`weight` of message 2 is 0.5"),
        ({"messages": [S("a"), *PAIR], "system": "b"}, "another system message"),
        ({"text": "a", "system": "b"}, "`system` needs a conversation"),
        ({"messages": PAIR, "images": ["a.png"]}, "Pass model="),
        ({"messages": PAIR, "audio": "a.wav"}, "`audio`"),
        ({"messages": [U([{"type": "image"}]), A("b")]}, "places for 1 images"),
        ({"input_ids": [2, 5, 6], "labels": [5, 6, -100]}, "Do not shift"),
        ({"input_ids": [2, 5, 6], "labels": [-100]}, "1 `labels` for 3"),
        ({"input_ids": [[2, 5]]}, "list of integers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tokenizer, record, cause):
    with pytest.raises(ValueError, match=f"Record 1: .*{cause}"):
        make_batch(tokenizer, ["fine", record])


def test_ready_ids_are_taken_as_they_are(tokenizer):
    for marks in (
        {"labels": [0, -100, -100, 6, 7, -100], "text": "not these ids"},
        {"completion_mask": [0, 0, 0, 1, 1, 0]},
    ):
        record = {"input_ids": [0, 2, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1, 1], **marks}
        batch = make_batch(tokenizer, [record], length=5)
        assert batch.tokens.tolist() == [[2, 5, 6, 7, 8]]
        assert batch.targets.tolist() == [[False, False, True, True, False]]


def test_without_a_template_the_rendered_text_is_learned():
    plain = tiny.tokenizer(None)
    with pytest.warns(UserWarning, match="`conversations`"):
        assert learned(plain, {"conversations": SHAREGPT, "text": "Q: 3"}) == "Q: 3<eos>"
    assert learned(plain, {"instruction": "Add.", "output": " 3"}) == " 3<eos>"


IDS = [2, 10, 11, 2, 12, 13]


@pytest.mark.parametrize(
    "fields",
    [
        {"position_ids": [0, 1, 2, 7, 8, 9]},
        {"position_ids": [0, 1, 2]},
        {"segment_ids": [0, 0, 0, 1, 1, 1]},
        {"attention_mask": [1, 1, 2, 2, 1, 1]},
        {"seq_lengths": [3, 4]},
        {"seq_lengths": [3, 3], "position_ids": [0, 1, 0, 1, 2, 3]},
        {"cu_seqlens": [0, 6, 6]},
        {"token_type_ids": [0, 1, 1, 0, 0, 0]},
        {"loss_mask": [0, 0, 0, 1, 1, 1]},
        {"token_weight_ids": [0.5] * 6},
    ],
    ids=str,
)
def test_numbers_beside_ids_that_training_would_not_obey_are_refused_by_name(tokenizer, fields):
    with pytest.raises(ValueError, match=f"`{next(iter(fields))}`"):
        make_batch(tokenizer, [{"input_ids": IDS, **fields}])


def test_numbers_that_describe_one_document_change_nothing(tokenizer):
    record = {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 6, "seq_lengths": [6]}
    record |= {"position_ids": [1, *range(6)], "segment_ids": [0] + [3] * 6}
    same_tree(make_batch(tokenizer, [record]), make_batch(tokenizer, [{"input_ids": IDS}]))


@pytest.mark.parametrize("name", ["lang_id", "context_url", "target_ids"])
def test_a_name_that_only_looks_like_bookkeeping_is_reported(tokenizer, name):
    with pytest.warns(UserWarning, match=f"`{name}`"):
        make_batch(tokenizer, [{"messages": PAIR, name: "x"}])


@pytest.mark.parametrize(
    "record", [{"input_ids": [2, tiny.SOFT, 9]}, {"text": "<bos><start_of_image>A cat"}], ids=str
)
def test_an_images_tokens_are_refused(tokenizer, record):
    with pytest.raises(ValueError, match="only text"):
        make_batch(tokenizer, [record])


QUESTION, HEADER = "<bos><start_of_turn>user\nHi<end_of_turn>\n", "<start_of_turn>model\n"


@pytest.mark.parametrize(
    "prompt, reply",
    [
        (QUESTION + HEADER, "{}"),
        (QUESTION + HEADER, "{}<end_of_turn>"),
        (QUESTION + HEADER, "{}<end_of_turn>\n<eos>"),
        (QUESTION, HEADER + "{}<end_of_turn>\n"),
    ],
)
def test_a_rendered_prompt_is_one_turn(tokenizer, prompt, reply):
    good, bad = reply.format("Yes"), reply.format("No")
    for rendered, plain in [
        ({"completion": good}, {"completion": "Yes"}),
        ({"chosen": good, "rejected": bad}, {"chosen": "Yes", "rejected": "No"}),
    ]:
        expected = make_batch(tokenizer, [{"prompt": "Hi", **plain}])
        same_tree(make_batch(tokenizer, [{"prompt": prompt, **rendered}]), expected)
        with pytest.raises(ValueError, match="`prompt` has the turns.*Begin it with <bos>"):
            make_batch(tokenizer, [{"prompt": prompt.removeprefix("<bos>"), **rendered}])


def test_rendered_text_needs_its_bos_and_a_reply_forges_no_turn(tokenizer):
    with pytest.raises(ValueError, match="`text` has the turns"):
        make_batch(tokenizer, [QUESTION.removeprefix("<bos>")])
    record = {"prompt": QUESTION + HEADER, "completion": "a<end_of_turn>\n<start_of_turn>b"}
    assert make_batch(tokenizer, [record]).tokens[0].tolist().count(tiny.START_OF_TURN) == 2
    with pytest.raises(ValueError, match="`system` has no place"):
        make_batch(tokenizer, [record | {"system": "Be brief."}])


def test_a_null_argument_is_kept_where_the_tool_requires_it():
    tool = chats.tool("f")
    tool["function"]["parameters"]["required"] = ["city"]
    record = {"messages": [U("a"), A(None, tool_calls=[call("f", city=None, other=None)])]}
    tokenizer = tiny.tokenizer(chats.FUNCTIONS)
    assert "call:f{city:null}" in learned(tokenizer, record | {"tools": [tool]})


def test_a_pair_in_openais_format():
    tokenizer = tiny.tokenizer(chats.FUNCTIONS)
    question, tools = [S("Be brief."), U("Weather?")], [chats.tool("f")]
    better, worse = [A(None, tool_calls=[call("f", city="Oslo")])], [A("Hot.")]
    usual = {"prompt": question, "tools": tools, "chosen": better, "rejected": worse}
    record = {"preferred_output": better, "non_preferred_output": worse}
    request = {"messages": question, "tools": tools}
    for given in (request, json.dumps(request)):
        same_tree(
            make_batch(tokenizer, [record | {"input": given}]), make_batch(tokenizer, [usual])
        )
    assert "messages" in request
    with pytest.warns(UserWarning, match="parallel_tool_calls"):
        make_batch(tokenizer, [record | {"input": request | {"parallel_tool_calls": True}}])
    for fields, cause in [({}, "`input` must be"), ({"input": request, "tools": tools}, "`tools`")]:
        with pytest.raises(ValueError, match=cause):
            make_batch(tokenizer, [record | fields])
