import itertools

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide import Sampler, complete, encode, stream
from tests.support import chats, tiny
from tests.support.checks import scripted
from tests.support.engines import engine_of
from tests.support.tiny import END_OF_TURN, NEWLINE

HELLO = [{"role": "user", "content": "Hello there"}]


def test_a_chat_stops_at_the_end_of_turn_and_not_at_a_newline(build, tokenizer):
    a, b, c = tokenizer.convert_tokens_to_ids(["a", "b", "c"])
    model = scripted(build, {c: a, a: NEWLINE, NEWLINE: b, b: END_OF_TURN, END_OF_TURN: c})
    assert complete(model.replace(stop_tokens=(1, 106)), tokenizer, ["c"]) == ["a\nb"]
    # Even if the checkpoint's list lacks the marker.
    assert (
        complete(model, tokenizer, [HELLO]) == [jaxslide.Chat(model, tokenizer).send("x")] == ["b"]
    )


def test_an_emoji_of_four_byte_tokens_streams_whole(build, tokenizer):
    chain = tokenizer.encode("x😀y", add_special_tokens=False)
    assert len(chain) == 6
    model = scripted(build, dict(itertools.pairwise(chain)))
    assert "".join(stream(model, tokenizer, "x")) == "😀y"
    assert "".join(stream(model, tokenizer, "x", max_new_tokens=2)) == "\ufffd\ufffd"


def test_stop_strings_end_rows_one_by_one(build, tokenizer):
    chain = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    model = scripted(build, dict(itertools.pairwise(chain)))
    assert complete(model, tokenizer, ["a", "d", "g"], stop=["de", "gX"]) == ["bc", "efgh", "h"]
    assert "".join(stream(model, tokenizer, "a", stop="de")) == "bc"
    assert "".join(stream(model, tokenizer, "a", stop="de", max_new_tokens=3)) == "bcd"


@pytest.mark.parametrize("draft", [None, jaxslide.LookupDraft(min_match=1)])
@pytest.mark.parametrize("steps", [1, 8])
def test_streamed_text_is_generates_text(model, tokenizer, monkeypatch, draft, steps):
    monkeypatch.setattr("jaxslide.ops.backend.steps_per_burst", lambda: steps)
    options = {"max_new_tokens": 40, "sampler": Sampler(top_k=20), "key": jax.random.key(2)}
    out = jaxslide.generate(model, [encode(tokenizer, "Hello")], **options)
    expected = tokenizer.decode(out.tokens[0, : out.lengths[0]].tolist(), skip_special_tokens=True)
    pieces = list(stream(model, tokenizer, "Hello", draft=draft, **options))
    assert "".join(pieces) == expected and len(pieces) > 2
    assert complete(model, tokenizer, ["Hello"], draft=draft, **options) == [expected]


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda m, t: complete(m, t, "Hello"), r"pass \[prompt\]"),
        (lambda m, t: complete(m, t, HELLO), r"pass \[prompt\]"),
        (lambda m, t: complete(m, t, [5, 6]), r"pass \[prompt\]"),
        (lambda m, t: stream(m, t, ["a", "b"]), "list of messages"),
        (lambda m, t: stream(m, t, [5, 999]), "outside the vocabulary"),
        (lambda m, t: stream(m, t, [{"role": "assistant", "content": "a"}, *HELLO]), "alternate"),
        (lambda m, t: stream(m, t, "a", stop=[""]), "non-empty"),
        (lambda m, t: stream(m, t, "a\udc80"), "UTF-8"),
        (lambda m, t: stream(m, t, "a", temperature=0.5), "sampler=Sampler"),
    ],
)
def test_bad_input_is_refused_before_the_first_piece(model, tokenizer, call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(model, tokenizer)


@pytest.mark.parametrize("kind", chats.KINDS_OF_MARKER)
def test_a_turn_ends_at_its_marker_whatever_that_is(build, kind):
    tokenizer = chats.with_markers(chats.turns(end="<fin>\n"), ["<fin>"], kind)
    chain = tokenizer.encode("\na<fin>b", add_special_tokens=False)
    model = scripted(build, dict(itertools.pairwise(chain)))
    turn, text, _ = complete(model, tokenizer, [HELLO, "\n", "a"], details=True)
    assert (turn.text, turn.finish_reason) == ("a", jaxslide.FinishReason.STOP)
    assert text.text.endswith("b") and jaxslide.Chat(model, tokenizer).send("Hi") == "a"
    assert complete(model, tokenizer, ["\n"], stop="<fin>") == ["a"]


def test_a_turn_ends_at_the_tokenizers_eos_and_a_replys_own_tokens_are_shown(build):
    tokenizer = tiny.tokenizer(special=["<plan>", "<|im_end|>"])
    tokenizer.eos_token = "<|im_end|>"
    chain = tokenizer.convert_tokens_to_ids(["\n", "<plan>", "a", "<|im_end|>", "b"])
    model = scripted(build, dict(itertools.pairwise(chain)))
    assert complete(model, tokenizer, [HELLO]) == ["<plan>a"]


def test_a_final_assistant_message_is_continued(build, tokenizer):
    chain = tokenizer.convert_tokens_to_ids(list(",xy"))
    model = scripted(build, dict(itertools.pairwise(chain)))
    assert complete(model, tokenizer, [[*HELLO, chats.A("Long ago,")]]) == ["xy"]


@pytest.mark.parametrize("length", [2047, 10**7])
def test_a_prompt_with_no_room_for_a_reply_is_named(model, tokenizer, length):
    with pytest.raises(jaxslide.CacheError, match="Prompt 1.*limit (is|of) 2048"):
        complete(model, tokenizer, ["a", "x" * length])


@pytest.mark.parametrize("largest_batch", [3, 2])
def test_prompts_of_ids_are_taken_in_a_batch_and_in_an_engine(
    model, spec, tokenizer, monkeypatch, largest_batch
):
    monkeypatch.setattr("jaxslide.ops.backend.batch_size", lambda: largest_batch)
    prompts, options = [tiny.ids(12), tiny.ids(3, 1), tiny.ids(7, 2)], {"max_new_tokens": 12}
    given = [prompts[0], tuple(prompts[1]), np.array(prompts[2])]
    replies = complete(model, tokenizer, given, details=True, stop_tokens=(), **options)
    assert [reply.tokens for reply in replies] == [spec.greedy(each, 12) for each in prompts]
    pieces = stream(model, tokenizer, prompts[0], stop_tokens=(), **options)
    assert "".join(pieces) == replies[0].text


def test_a_seed_stands_for_its_key(model, tokenizer):
    options = {"max_new_tokens": 12, "sampler": Sampler(top_k=20)}
    one, two = (
        complete(model, tokenizer, [HELLO], key=jax.random.key(seed), **options)[0]
        for seed in (1, 2)
    )
    assert one != two
    assert "".join(stream(model, tokenizer, HELLO, key=1, **options)) == one
    assert complete(model, tokenizer, [HELLO] * 3, key=[2, 1, 2], **options) == [two, one, two]

    both = [jaxslide.Chat(model, tokenizer, key=key, **options) for key in (1, jax.random.key(1))]
    assert [chat.send(HELLO) for chat in both] == [one, one]
    assert both[0].regenerate() == both[1].regenerate() != one

    engine = engine_of(model, tokenizer)
    assert [reply.text for reply in engine.run([HELLO] * 3, key=[2, 1, 2], **options)] == [
        two,
        one,
        two,
    ]
    assert engine.run([HELLO], key=2, **options)[0].text == two
