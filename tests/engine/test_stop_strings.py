"""Where a reply ends, and what of it is shown. No model runs here: see `stand_ins`."""

import pytest

from jaxslide import FinishReason
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.vocabulary import vocabulary_of
from tests.support import chats, stand_ins
from tests.support.engines import engine_of

PIECES = [*"abcd", "<end_of_turn>", *"efg"]


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize(
    "options, text, num_tokens, reason",
    [
        ({"stop": "cd"}, "b", 3, "STOP"),
        ({"stop": ["fg", "c"]}, "b", 2, "STOP"),
        ({"stop": ["c", "bc"]}, "", 2, "STOP"),  # the earlier of two that end together
        ({"stop": "cX"}, "bcdefg", 8, "STOP"),  # at EOS
        ({"stop": "cd", "max_new_tokens": 2}, "bc", 2, "LENGTH"),
        ({"stop": ["c", "f"], "min_new_tokens": 2}, "bcde", 6, "STOP"),
        ({"stop": "de"}, "bc", 5, "STOP"),  # across a marker, which has no text
        ({"stop": "<end_of_turn>"}, "bcd", 4, "STOP"),
        ({"stop": "d<end_of_turn>e"}, "bc", 5, "STOP"),
        ({"stop": "<end_of_turn>x"}, "bcdefg", 8, "STOP"),
    ],
    ids=str,
)
def test_a_reply_ends_before_its_first_stop_string(
    model, tokenizer, monkeypatch, steps, options, text, num_tokens, reason
):
    stand_ins.install(monkeypatch, stand_ins.along(tokenizer.convert_tokens_to_ids(PIECES)))
    monkeypatch.setattr("jaxslide.ops.backend.steps_per_burst", lambda: steps)
    engine, events = engine_of(model, tokenizer), []
    engine.submit("a", **options)
    while engine.busy:
        events += engine.step()
    reply = events[-1].reply
    assert "".join(event.text for event in events) == reply.text == text
    assert (len(reply.tokens), reply.finish_reason) == (num_tokens, FinishReason[reason])
    assert engine.stats.running == 0


def test_strings_that_name_many_markers_stay_as_few(model, tokenizer, monkeypatch):
    markers = "".join(vocabulary_of(tokenizer).markers)
    stop = [f"{markers}{number}" for number in range(1023)] + ["d<end_of_turn>e"]
    assert len(Detokenizer(vocabulary_of(tokenizer), stop)._stop._strings) == 2 * len(stop)
    stand_ins.install(monkeypatch, stand_ins.along(tokenizer.convert_tokens_to_ids(PIECES)))
    assert engine_of(model, tokenizer).run(["a"], stop=stop)[0].text == "bc"


def test_a_marker_that_is_not_flagged_as_special_is_hidden_too(model, monkeypatch):
    tokenizer = chats.with_markers(chats.CHATML, chats.CHATML_MARKERS, "ordinary")
    chain = tokenizer.convert_tokens_to_ids(["a", "b", "<|im_end|>", "c"])
    stand_ins.install(monkeypatch, stand_ins.along(chain))
    assert engine_of(model, tokenizer).run(["a"])[0].text == "bc"


def test_text_ends_at_the_tokenizers_eos_if_the_model_lists_none(model, tokenizer, monkeypatch):
    stand_ins.install(monkeypatch, stand_ins.along(tokenizer.convert_tokens_to_ids([*"ab"])))
    for listed, length in (((), 2), ((0,), 9)):  # a list of its own is final
        engine = engine_of(model.replace(stop_tokens=listed), tokenizer)
        assert len(engine.run(["a"], max_new_tokens=9)[0].tokens) == length
