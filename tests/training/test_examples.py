import copy

import pytest

import jaxslide
from tests.support.tiny import BOS, END_OF_TURN, TURNS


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
