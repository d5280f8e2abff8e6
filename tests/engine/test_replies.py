"""`Reply`, from `complete(details=True)` and from `chat.reply`."""

import dataclasses
import itertools
import json

import jax
import pytest

from jaxslide import Chat, FinishReason, ModelDraft, Sampler, complete, encode
from jaxslide.engine.options import Keywords, Options
from tests.support.checks import close, rows, scripted
from tests.support.tiny import END_OF_TURN, EOS, NEWLINE

HELLO = [{"role": "user", "content": "Hello there"}]


@pytest.fixture
def alphabet(build, tokenizer):
    """A model that goes on to "h" and then ends, and the ids of its letters."""
    letters = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    return scripted(build, dict(itertools.pairwise([NEWLINE, *letters]))), letters


def test_details_are_the_references_tokens_and_logprobs(model, spec, tokenizer):
    prompts, options = ["Hello", HELLO, "Hi"], {"max_new_tokens": [12, 5, 9], "stop_tokens": ()}
    replies = complete(model, tokenizer, prompts, details=True, **options)
    assert [reply.text for reply in replies] == complete(model, tokenizer, prompts, **options)
    for reply, prompt, limit in zip(replies, prompts, [12, 5, 9], strict=True):
        context = encode(tokenizer, prompt)
        assert reply.tokens == spec.greedy(context, limit)
        close(reply.logprobs, spec.logprobs(context, reply.tokens))
        assert (reply.prompt_tokens, reply.cached_tokens) == (len(context), 0)
        assert reply.finish_reason is FinishReason.LENGTH
        assert json.loads(json.dumps(dataclasses.asdict(reply)))["text"] == reply.text


@pytest.mark.parametrize("steps, speculate", [(1, False), (8, False), (1, True)])
def test_a_reply_ends_with_the_token_that_stopped_it(
    alphabet, tokenizer, monkeypatch, steps, speculate
):
    monkeypatch.setattr("jaxslide.ops.backend.steps_per_burst", lambda: steps)
    model, letters = alphabet
    draft = ModelDraft(model, min_confidence=0) if speculate else None
    options = {"stop": "cd", "max_new_tokens": [4, 10**12, 1], "draft": draft}
    replies = complete(model, tokenizer, ["a", "f", "a"], details=True, **options)
    assert [(reply.text, reply.tokens, reply.finish_reason) for reply in replies] == [
        ("b", letters[1:4], FinishReason.STOP),
        ("gh", [*letters[6:], EOS], FinishReason.STOP),
        ("b", letters[1:2], FinishReason.LENGTH),
    ]
    assert [len(reply.logprobs) for reply in replies] == [3, 3, 1]
    assert (replies[0].accepted > 0) == speculate


def test_a_prompt_with_its_own_key_has_the_same_reply_in_any_batch(model, tokenizer):
    prompts, keys = ["Once", HELLO, "Twice"], jax.random.split(jax.random.key(3), 3)
    options = {"sampler": Sampler(top_k=20), "max_new_tokens": 12, "stop": "e"}
    together = complete(model, tokenizer, prompts, key=keys, details=True, **options)
    for prompt, key, reply in zip(prompts, keys, together, strict=True):
        (alone,) = complete(model, tokenizer, [prompt], key=key, details=True, **options)
        assert (alone.text, alone.tokens) == (reply.text, reply.tokens)


def test_the_end_of_a_turn_stops_messages_and_not_the_plain_text_beside_them(build, tokenizer):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    model = scripted(build, {NEWLINE: a, a: END_OF_TURN, END_OF_TURN: b})
    assert complete(model, tokenizer, ["\n"]) == ["ab"]
    assert complete(model, tokenizer, ["\n", HELLO, "a"]) == ["ab", "a", "b"]


def test_a_chats_reply_follows_the_conversation(alphabet, tokenizer):
    chat = Chat(alphabet[0], tokenizer, system="Be brief.", max_new_tokens=3)
    assert chat.reply is None
    assert chat.send("One") == chat.reply.text == "abc"
    first = chat.reply
    assert first.tokens == rows(chat.last)[0] and first.finish_reason is FinishReason.LENGTH
    assert (first.prompt_tokens, first.cached_tokens) == (
        len(encode(tokenizer, chat.messages[:2])),
        0,
    )

    chat.send("Two", stop="b")
    assert (chat.reply.text, chat.reply.finish_reason) == ("a", FinishReason.STOP)
    assert chat.reply.cached_tokens == first.prompt_tokens + 3
    assert "".join(chat.stream_again()) == "abc"
    assert chat.reply.cached_tokens == chat.reply.prompt_tokens - 1  # the loop reads the last

    chat.undo()
    assert chat.reply is first
    with pytest.raises(ValueError, match="Sampler"):
        chat.send("Bad", sampler=0.7)
    assert chat.reply is first
    next(chat.stream("Unfinished"))
    assert chat.reply is None


def test_the_keywords_that_editors_show_are_the_options_and_what_a_batch_shares():
    fields = {each.name for each in dataclasses.fields(Options)} - {"row"}
    assert set(Keywords.__annotations__) == fields | {"draft", "quantize_cache"}
