"""Conversations with a model that thinks: what their history keeps, and what they reuse.

The window is 8 tokens and there is no room to rewind, so every thought is beyond a ring's reach.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import Chat
from jaxslide.engine.engine import enqueue, request_for
from jaxslide.engine.options import Options
from jaxslide.engine.prefixes import Owner
from jaxslide.engine.prompts import encode_for_sharing
from tests.support import gemma4_text, stand_ins
from tests.support.chats import A, R, S, U, call
from tests.support.checks import close
from tests.support.engines import LENGTH, drained, engine_of
from tests.support.gemma4_text import ids_of

PLAIN = gemma4_text.tokenizer()
EMPTY_THOUGHT = gemma4_text.tokenizer(gemma4_text.EMPTY_THOUGHT)
THINK = {"enable_thinking": True}
OPENING = "<|channel>thought\n"
THOUGHT = "A thought that wraps a ring."
THINKS = f"{OPENING}{THOUGHT}\n<channel|>"
THINKS_ON = THINKS.removeprefix(OPENING)  # after a result, the prompt has opened it
CALLS = "<|tool_call>call:f{n:1}<tool_call|><|tool_response>"
ANSWERS = "An answer beyond reach.<turn|>"
QUESTION = "A question that is worth a snapshot?"
LOOP = [
    (U(QUESTION), THINKS + CALLS),
    (R("1"), f"{THINKS_ON}So{CALLS}"),
    (R({"n": 2}), THINKS_ON + CALLS),
    (R("3", name="f"), THINKS_ON + ANSWERS),
]


def follow(script, logits, tokens, length):
    return jnp.where(jnp.arange(len(logits)) == script[length], 0.0, -jnp.inf)


def saying(chat, message, written):
    """Options with which the random model writes this. Its log-probabilities are still its own."""
    arguments = chat._keywords.get("chat_template_kwargs")
    prompt = jaxslide.encode(
        chat.tokenizer, [*chat.messages, message], chat_template_kwargs=arguments
    )
    ids = prompt + ids_of(chat.tokenizer, written)
    script = np.zeros(LENGTH, np.int32)
    script[: len(ids)] = ids
    return {
        "process": jax.tree_util.Partial(follow, script),
        "max_new_tokens": len(ids) - len(prompt),
    }


def reply_to(chat, spec, message, written):
    """The chat's reply, once its log-probabilities are seen to be those of a fresh reading."""
    chat.send(message, **saying(chat, message, written))
    reply = chat.reply
    assert reply.tokens == ids_of(chat.tokenizer, written)
    prompt = chat.cache.tokens[0, : reply.prompt_tokens].tolist()
    close(reply.logprobs, spec.logprobs(prompt, reply.tokens))
    return reply


@pytest.fixture
def thinker(model):
    return Chat(model, PLAIN, chat_template_kwargs=THINK, max_rewind=0)


def test_a_next_turn_reuses_all_that_is_before_a_dropped_thought(thinker, spec):
    first = reply_to(thinker, spec, U(QUESTION), THINKS + ANSWERS)
    assert thinker.messages[-1] == A("An answer beyond reach.", reasoning=THOUGHT)
    second = reply_to(thinker, spec, U("And?"), THINKS + ANSWERS)
    assert second.cached_tokens == first.prompt_tokens - 1
    assert THOUGHT not in PLAIN.decode(thinker.cache.tokens[0, : second.prompt_tokens].tolist())
    assert len(thinker._caches.snapshots) == 2


def test_a_next_turn_reuses_all_that_is_before_an_empty_thought(model, spec):
    chat = Chat(model, EMPTY_THOUGHT, max_rewind=0)
    replies = [reply_to(chat, spec, U(QUESTION), ANSWERS) for _ in range(3)]
    empty = len(ids_of(PLAIN, f"{OPENING}<channel|>"))
    expected = [0, *(reply.prompt_tokens - empty for reply in replies[:2])]
    assert [reply.cached_tokens for reply in replies] == expected


def check_reuse_in_and_after_a_loop(steps, after):
    for before, step in itertools.pairwise(steps):
        assert step.cached_tokens >= before.prompt_tokens + len(before.tokens) - 1
    assert after.cached_tokens == steps[0].prompt_tokens - 1


def test_a_loop_reuses_each_step_and_the_next_turn_what_came_before_it(thinker, spec):
    steps = [reply_to(thinker, spec, *step) for step in LOOP]
    assert thinker.messages[3] == A("So", reasoning=THOUGHT, tool_calls=[call("f", n=1)])
    check_reuse_in_and_after_a_loop(steps, reply_to(thinker, spec, U("And?"), "k<turn|>"))


def test_a_chat_that_is_restored_inside_a_loop_keeps_what_came_before_it(thinker, model, spec):
    first = reply_to(thinker, spec, *LOOP[0])
    chat = Chat(model, PLAIN, messages=thinker.messages, chat_template_kwargs=THINK, max_rewind=0)
    assert reply_to(chat, spec, *LOOP[-1]).cached_tokens == 0
    assert reply_to(chat, spec, U("And?"), "k<turn|>").cached_tokens == first.prompt_tokens


def test_a_saved_chat_has_its_thoughts_and_the_cache_that_it_needs(thinker, model, spec, tmp_path):
    first = reply_to(thinker, spec, *LOOP[0])
    thinker.save(tmp_path / "inside")
    reply_to(thinker, spec, *LOOP[-1])
    thinker.save(tmp_path / "after")

    inside = Chat.load(model, PLAIN, tmp_path / "inside")
    assert reply_to(inside, spec, *LOOP[-1]).cached_tokens == thinker.reply.cached_tokens
    after = Chat.load(model, PLAIN, tmp_path / "after")
    assert after.messages == inside.messages == thinker.messages
    assert reply_to(after, spec, U("And?"), "k<turn|>").cached_tokens == first.prompt_tokens - 1


def test_a_stream_shows_the_thought_only_in_its_details(thinker):
    options = saying(thinker, U("Hi"), THINKS + ANSWERS)
    assert "".join(thinker.stream("Hi", **options)) == "An answer beyond reach."
    events = list(thinker.stream_again(details=True, **options))
    assert "".join(event.reasoning for event in events) == THOUGHT
    assert "".join(event.text for event in events) == "An answer beyond reach."
    assert events[-1].reply is thinker.reply


def test_a_thought_that_is_interrupted_or_cut_is_kept(thinker, spec):
    events = thinker.stream("Hi", details=True, **saying(thinker, U("Hi"), THINKS + ANSWERS))
    read = next(event.reasoning for event in events if event.reasoning)
    assert thinker.messages[-1] == A("", reasoning=read) and len(read) < len(THOUGHT)

    with pytest.warns(UserWarning, match="a thought and no answer"):
        reply_to(thinker, spec, U("Go on"), f"{OPENING}Maybe {CALLS.partition('<|tool_r')[0]}")
    assert thinker.messages[-1] == A("", reasoning="Maybe <|tool_call>call:f{n:1}<tool_call|>")
    assert reply_to(thinker, spec, U("Well?"), "k<turn|>").text == "k"


@pytest.fixture(params=["an engine", "a server"])
def converse(request, model, monkeypatch):
    """Plays a conversation through an engine with room for four snapshots, and no model."""
    unwritten = []
    stand_ins.install(monkeypatch, lambda context: unwritten.pop(0))

    def converse(tokenizer, steps, **arguments):
        size = model.init_cache(1, LENGTH, max_rewind=0).nbytes
        engine = engine_of(model, tokenizer, max_rewind=0, prefix_bytes=4 * size)
        messages = [S("Be brief, and use the tools.")]
        replies = []
        for number, (message, written) in enumerate(steps):
            messages.append(message)
            unwritten.extend(ids_of(tokenizer, written))
            options = Options(max_new_tokens=len(unwritten), chat_template_kwargs=arguments)
            owner = Owner("client", number) if request.param == "a server" else None
            prompt = encode_for_sharing(model, tokenizer, messages, (), options, owner)
            enqueue(engine, request_for(engine, prompt, options))
            (reply,) = drained(engine).values()
            text = reply.text.partition("<|tool_call>")[0]
            messages.append(A(text, reasoning_content=reply.reasoning, tool_calls=reply.tool_calls))
            replies.append(reply)
        return replies

    return converse


def test_an_engine_reuses_each_step_of_a_loop_and_then_what_came_before_it(converse):
    *steps, after = converse(PLAIN, [*LOOP, (U("And?"), ANSWERS)], **THINK)
    check_reuse_in_and_after_a_loop(steps, after)


def test_an_engine_keeps_that_snapshot_when_each_call_is_written_back_in_another_order(converse):
    unsorted = CALLS.replace("n:1", "z:1,a:[1,2,3,4,5,6,7,8]")
    loop = [(message, written.replace(CALLS, unsorted)) for message, written in LOOP]
    *steps, after = converse(PLAIN, [*loop, (U("And?"), ANSWERS)], **THINK)
    for before, step in itertools.pairwise(steps):
        assert step.cached_tokens == before.prompt_tokens - 1
    assert after.cached_tokens == steps[0].prompt_tokens - 1


def test_an_engine_reuses_all_that_is_before_an_empty_thought(converse):
    first, second = converse(EMPTY_THOUGHT, [(U(QUESTION), ANSWERS)] * 2)
    assert second.cached_tokens == first.prompt_tokens - len(ids_of(PLAIN, f"{OPENING}<channel|>"))
