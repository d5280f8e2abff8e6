"""The engine against the NumPy reference, and against each request run alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxslide
from jaxslide import FinishReason, Grammar, Sampler
from jaxslide.decoding import slots
from jaxslide.ops import backend
from tests.support import engines, tiny
from tests.support.checks import close, compilations
from tests.support.engines import LENGTH, drained, engine_of, same_reply
from tests.support.tiny import ids

pytestmark = pytest.mark.medium
NEVER = {"stop_tokens": ()}


def user(text, system=None):
    before = [{"role": "system", "content": system}] if system else []
    return [*before, {"role": "user", "content": text}]


def test_replies_are_the_references_past_the_window_in_reused_slots(shallow, tokenizer):
    prompts = [ids(length, seed) for seed, length in enumerate([1, 300, 21, 2, 70, 9, 130])]
    counts = [40, 3, 0, 25, 1, 12, 30]
    replies = engine_of(shallow.model, tokenizer).run(prompts, max_new_tokens=counts, **NEVER)
    for prompt, count, reply in zip(prompts, counts, replies, strict=True):
        assert reply.tokens == shallow.spec.greedy(prompt, count)
        close(reply.logprobs, shallow.spec.logprobs(prompt, reply.tokens))
        assert (reply.finish_reason, reply.prompt_tokens) == (FinishReason.LENGTH, len(prompt))


@pytest.mark.parametrize("draft", [None, "model"])
def test_random_arrivals_and_cancellations(shallow, tokenizer, draft):
    draft = draft and jaxslide.ModelDraft(shallow.model.quantized("int8"), 3)
    engine = engine_of(shallow.model, tokenizer, draft=draft)
    engine.warm_up()
    with compilations() as compiled:
        finished = engines.play(engine, seed=0, count=40)
    assert compiled == []
    engines.check_each_alone(shallow.model, tokenizer, finished)
    replies = [reply for _, _, reply in finished]
    assert 20 < len(replies) < 40 and sum(reply.cached_tokens > 16 for reply in replies) > 5
    assert not draft or 0 < sum(r.accepted for r in replies) < sum(r.drafted for r in replies)


def test_a_lookup_draft_in_bursts_of_several_steps_as_on_an_accelerator(
    shallow, tokenizer, monkeypatch
):
    monkeypatch.setattr(backend, "steps_per_piece", lambda: 8)
    engine = engine_of(shallow.model, tokenizer, draft=jaxslide.LookupDraft(3, min_match=1))
    finished = engines.play(engine, seed=1, count=20)
    assert any(reply.accepted for _, _, reply in finished)
    engines.check_each_alone(shallow.model, tokenizer, finished)


@pytest.mark.parametrize(
    ("weights", "cache", "tolerance"), [("int8", "int8", 0.05), ("bfloat16", None, 0.1)]
)
def test_narrow_forms_within_their_tolerance(shallow, tokenizer, weights, cache, tolerance):
    model = shallow.model.quantized(weights) if cache else shallow.model.astype(weights)
    engine = engine_of(model, tokenizer, quantize_cache=cache)
    prompts = [ids(60) + ids(length, length) for length in (1, 30, 5, 90, 44)]
    replies = engine.run(prompts, max_new_tokens=20, **NEVER)
    assert [reply.cached_tokens for reply in replies] == [0, 60, 60, 60, 60]
    empty = model.init_cache(1, LENGTH, quantize=cache)
    expected = jaxslide.score(model, prompts, [reply.tokens for reply in replies], cache=empty)
    close([reply.logprobs for reply in replies], expected, tolerance)


def test_a_next_turn_reads_only_what_is_new(shallow, tokenizer):
    engine, prompt = engine_of(shallow.model, tokenizer), ids(100)
    (first,) = engine.run([prompt], max_new_tokens=40, **NEVER)
    # The second has a reply that was encoded to other ids, far beyond a rewind.
    turns = [prompt + first.tokens + ids(5, 1), prompt + ids(45, 2)]
    replies = engine.run(turns, max_new_tokens=9, **NEVER)
    assert [reply.cached_tokens for reply in replies] == [139, 99]
    assert [reply.tokens for reply in replies] == [shallow.spec.greedy(each, 9) for each in turns]


def test_a_shared_prefix_is_read_once_if_it_can_be_foreseen_and_else_twice(shallow, tokenizer):
    prompts = [ids(100) + ids(40, seed) for seed in range(1, 5)]
    together = engine_of(shallow.model, tokenizer).run(prompts, max_new_tokens=9, **NEVER)
    engine = engine_of(shallow.model, tokenizer)
    apart = [engine.run([prompt], max_new_tokens=9, **NEVER)[0] for prompt in prompts]
    assert [reply.cached_tokens for reply in together] == [0, 100, 100, 100]
    assert [reply.cached_tokens for reply in apart] == [0, 0, 100, 100]
    for prompt, *replies in zip(prompts, together, apart, strict=True):
        assert replies[0].tokens == replies[1].tokens == shallow.spec.greedy(prompt, 9)

    system = "Be brief. " * 10
    _, second = (engine.run([user(text * 40, system)], max_new_tokens=1)[0] for text in "ab")
    assert second.cached_tokens > len(system)


def test_the_store_keeps_to_its_bytes_and_drops_the_least_recently_used(shallow, tokenizer):
    size = shallow.model.init_cache(1, LENGTH, max_rewind=8).nbytes
    engine = engine_of(shallow.model, tokenizer, prefix_bytes=3 * size + 1)

    def cached(seed):
        (reply,) = engine.run([ids(12, seed)], max_new_tokens=1)
        assert engine.stats.prefix_bytes <= 3 * size
        return reply.cached_tokens

    assert [cached(seed) for seed in (1, 2, 3, 1, 4, 1, 3, 2)] == [0, 0, 0, 11, 0, 11, 11, 0]
    engine = engine_of(shallow.model, tokenizer, prefix_bytes=0)
    assert [cached(1), cached(1)] == [0, 0]
    with pytest.raises(ValueError, match="one snapshot takes"):
        engine_of(shallow.model, tokenizer, prefix_bytes=size - 1)


def test_images_are_told_apart_and_reused(seeing, tokenizer, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)) for _ in range(2))
    images = [[a], [b], [a], [a, b, a], []]
    prompts, options = [user("What is in it, then?")] * 5, {"max_new_tokens": 12, **NEVER}
    engine = engine_of(seeing.model, tokenizer)
    engine.warm_up()
    with compilations() as compiled:
        replies = engine.run(prompts, images=images, **options)
    assert compiled == []
    alone = jaxslide.complete(
        seeing.model, tokenizer, prompts, images=images, details=True, **options
    )
    for reply, expected in zip(replies, alone, strict=True):
        same_reply(reply, expected)
    before_image = jaxslide.encode_with_images(seeing.model, tokenizer, prompts[0], a)[0]
    assert replies[1].cached_tokens == before_image.index(tiny.SOFT)
    assert replies[2].cached_tokens == len(before_image) - 1
    assert replies[0].logprobs != replies[1].logprobs


def test_a_long_prompt_holds_no_reply_up_and_a_slot_is_refilled_at_once(shallow, tokenizer):
    engine = engine_of(shallow.model, tokenizer)
    running = engine.submit(ids(3), max_new_tokens=9, **NEVER)
    late = engine.submit(ids(500, 1), max_new_tokens=1)
    assert [[event.request for event in engine.step()] for _ in range(2)] == [
        [running],
        [running, late],
    ]
    drained(engine)
    engine = engine_of(shallow.model, tokenizer)
    engine.run([ids(9, seed) for seed in range(20)], max_new_tokens=list(range(5, 25)), **NEVER)
    assert engine.stats.slots_used == engine.stats.slots_offered > 100
    assert engine.stats.generated_tokens == sum(range(5, 25))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (ids(LENGTH), {}, f"{LENGTH} tokens, and the limit is {LENGTH}"),
        ([], {}, "empty"),
        ([3, 999], {}, "outside the vocabulary"),
        ([1.5], {}, "must be integers"),
        ([{"role": "user"}], {}, "no `content`"),
        ("a", {"sampler": Sampler(top_k=256)}, "top_k is 256, and the limit is 255"),
        ("a", {"sampler": Sampler(logit_bias=dict.fromkeys(range(301), 1))}, "limit is 300"),
        ("a", {"top_logprobs": 21}, "limit is 20"),
        ("a", {"stop_tokens": range(17)}, "limit is 16"),
        ([3], {"tools": [{"name": "f"}]}, "ids takes no"),
    ],
)
def test_a_bad_request_is_refused(shallow, tokenizer, prompt, options, message):
    engine = engine_of(shallow.model, tokenizer)
    with pytest.raises(ValueError, match=message):
        engine.submit(prompt, **options)
    assert not engine.busy


def test_a_request_fails_alone(shallow, tokenizer):
    engine = engine_of(shallow.model, tokenizer)
    options = {"max_new_tokens": 6, "grammar": [None, None, Grammar.choice(["a"]), None, None]}
    no_a = Sampler(
        temperature=0,
        logit_bias=dict.fromkeys(tokenizer.convert_tokens_to_ids(["a", "<0x61>"]), -np.inf),
    )
    prompts = [ids(9), ids(600), ids(50), ids(LENGTH - 2, 1), ids(9, 2)]
    with pytest.warns(UserWarning, match="2 of 5 prompts failed. Prompt 1: The prompt is 600"):
        replies = engine.run(prompts, sampler=no_a, **options)
    reasons = [reply.finish_reason.name for reply in replies]
    assert reasons == ["LENGTH", "INVALID", "INVALID", "CACHE_FULL", "LENGTH"]
    assert "no token left" in replies[2].error
    assert replies[4].tokens == shallow.spec.greedy(ids(9, 2), 6)

    poisoned = shallow.model.with_hooks({"embed": lambda x, at: x / (at != 40)[:, :, None]})
    engine = engine_of(poisoned, tokenizer)
    with pytest.warns(UserWarning, match="not finite"):
        replies = engine.run([ids(50), ids(38), ids(9), ids(30)], max_new_tokens=6, **NEVER)
    assert [bool(reply.error) for reply in replies] == [True, True, False, False]
    assert replies[3].tokens == shallow.spec.greedy(ids(30), 6)


def test_misuse_is_explained(shallow, tokenizer):
    engine = engine_of(shallow.model, tokenizer)
    with pytest.raises(TypeError, match="Pass it to Engine"):
        engine.submit("a", draft=jaxslide.LookupDraft())
    with pytest.raises(ValueError, match="run takes a list"):
        engine.run("a")
    request = engine.submit("a")
    with pytest.raises(ValueError, match="other requests"):
        engine.run(["b"])
    engine.cancel(request)
    engine.cancel(request)
    assert not engine.busy and engine.step() == [] and engine.run([]) == []


def test_after_an_interruption_those_who_waited_go_on(shallow, tokenizer, monkeypatch):
    def interrupted(*arguments):
        advance(*arguments)
        raise KeyboardInterrupt

    engine, advance = engine_of(shallow.model, tokenizer), slots.advance
    requests = [engine.submit(ids(9, seed), max_new_tokens=5, **NEVER) for seed in range(6)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(slots, "advance", interrupted)
        engine.step()
    replies = drained(engine)
    assert all("interrupted" in replies[request].error for request in requests[:4])
    assert replies[requests[5]].tokens == shallow.spec.greedy(ids(9, 5), 5)


def ban(token, logits, tokens, length):
    return logits.at[token].set(-jnp.inf)


@pytest.mark.parametrize("own_keys", [False, True])
def test_a_long_list_has_the_texts_of_one_batch(shallow, tokenizer, monkeypatch, own_keys):
    prompts = [user("Hi " * n) if n % 3 else "the end " * n for n in range(1, 8)]
    wide = Sampler(top_k=300, logit_bias=dict.fromkeys(range(20, 340), 0.5))
    options = {
        "sampler": [wide, None, *[Sampler()] * 5],
        "key": jax.random.split(jax.random.key(1), 7) if own_keys else jax.random.key(1),
        "max_new_tokens": np.arange(7) * 5,
        "top_logprobs": [30, 0, 2, 0, 0, 0, 0],
        "process": jax.tree_util.Partial(ban, 7),
        "stop": "e",
        "details": True,
    }
    expected = jaxslide.complete(shallow.model, tokenizer, prompts, **options)
    monkeypatch.setattr(backend, "batch_size", lambda: 3)
    monkeypatch.setattr("jaxslide.text.completion.start_replies", None)
    replies = jaxslide.complete(shallow.model, tokenizer, prompts, **options)
    for pair in zip(replies, expected, strict=True):
        same_reply(*pair)
    with pytest.raises(jaxslide.CacheError, match="Prompt 4 is 3001 tokens"):
        jaxslide.complete(shallow.model, tokenizer, ["a"] * 4 + ["a" * 3000])
