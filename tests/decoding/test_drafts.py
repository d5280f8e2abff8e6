from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxslide
from jaxslide import LookupDraft, ModelDraft, Sampler, generate
from jaxslide.core import ring
from jaxslide.decoding.drafts import Guess
from jaxslide.model.gemma import forward, to_logits
from tests.support.checks import close, is_greedy, long, rows, started
from tests.support.compilations import nothing_compiles
from tests.support.engines import engine_of
from tests.support.tiny import LOCAL, VOCAB, Spec, ids

PROMPTS = [ids(3, 1), ids(8, 2), ids(19, 3)]


def same_as_plain(model, prompts, draft, **options):
    """Check everything that a draft must leave alone, down to the cache's slots."""
    options = {"max_new_tokens": 30, "stop_tokens": ()} | options
    plain = generate(model, prompts, **options)
    out = generate(model, prompts, draft=draft, **options)
    assert rows(out) == rows(plain)
    assert out.finish_reason.tolist() == plain.finish_reason.tolist()
    jax.tree.map(close, (out.logprobs, out.cache), (plain.logprobs, plain.cache))
    return out


@pytest.fixture(scope="module")
def guessers(model):
    """Draft models that are always right, always wrong, and sometimes right."""
    norm = model.params["norm"]["weight"]
    noise = 4 * jax.random.normal(jax.random.key(0), norm.shape)
    weights = {"right": norm, "wrong": -2 - norm, "mixed": norm + noise}
    return {
        k: model.replace(params=model.params | {"norm": {"weight": w}}) for k, w in weights.items()
    }


@pytest.mark.parametrize("quality", ["right", "wrong", "mixed"])
@pytest.mark.parametrize("num_tokens", [long(1), 4, 12])
def test_rollback_after_a_wrap_without_any_slack(model, guessers, num_tokens, quality):
    draft = ModelDraft(guessers[quality], num_tokens, min_confidence=0)
    out = same_as_plain(model, PROMPTS, draft, cache=model.init_cache(3, 64, max_rewind=0))
    rate = float(out.acceptance_rate)
    assert {"right": rate == 1, "wrong": rate == 0, "mixed": 0.05 < rate < 0.95}[quality]
    assert (out.draft.cache.lengths <= out.cache.lengths).all()  # it forgot its wrong guesses


@pytest.mark.parametrize("place", range(6))
def test_a_stop_token_anywhere_in_an_accepted_block(model, spec, place):
    stop = spec.greedy(PROMPTS[1], 6)[place]
    options = {"stop_tokens": [stop], "cache": model.init_cache(3, 64, max_rewind=0)}
    out = same_as_plain(model, PROMPTS, ModelDraft(model, min_confidence=0), **options)
    assert out.lengths[1] <= place + 1 and out.lengths.max() == 30


@pytest.mark.parametrize("limit", [0, 1, 2, 6, 50])
def test_limits_and_a_full_cache_shorten_the_draft(model, limit):
    options = {"max_new_tokens": limit, "cache": model.init_cache(3, 64, max_rewind=0)}
    out = same_as_plain(model, PROMPTS, ModelDraft(model, min_confidence=0), **options)
    assert out.lengths.tolist() == [limit, limit, min(limit, 45)]


def test_sampling_is_unchanged_and_the_draft_shares_its_noise(build):
    (model, _), (unrelated, _) = build(vocab_size=12), build(seed=1, vocab_size=12)
    prompts = [ids(n, n, vocab=12) for n in (3, 8, 19)]
    samplers = [
        Sampler(temperature=0, repetition_penalty=1.5),
        Sampler(temperature=0.3),
        Sampler(temperature=0.7, top_k=5, top_p=0.9, min_p=0.05, repetition_penalty=1.3),
    ]
    for shift in range(3):  # each sampler with each prompt, in one program
        options = {"sampler": samplers[shift:] + samplers[:shift], "key": jax.random.key(4)}
        right = same_as_plain(model, prompts, ModelDraft(model, min_confidence=0), **options)
        assert right.acceptance_rate == 1
        for draft in (ModelDraft(unrelated, min_confidence=0), LookupDraft(min_match=1)):
            assert 0 < same_as_plain(model, prompts, draft, **options).acceptance_rate < 1


def test_an_unsure_draft_ends_its_burst(model):
    options = {"cache": model.init_cache(3, 64, max_rewind=0)}
    unsure = same_as_plain(model, PROMPTS, ModelDraft(model, min_confidence=1), **options)
    with nothing_compiles():
        bold = same_as_plain(model, PROMPTS, ModelDraft(model, min_confidence=0.0), **options)
    assert unsure.drafted.tolist() == [15] * 3 and bold.drafted.tolist() == [24] * 3


@pytest.mark.parametrize("target_width, draft_width", [(262208, 262144), (262144, 262208)])
def test_vocabulary_widths_and_windows_may_differ(tmp_path, target_width, draft_width):
    def load(width, window):
        spec = Spec.create(layer_types=[LOCAL], vocab_size=262208, hidden_size=8)
        table = spec.weights["model.embed_tokens.weight"]
        table[262144:] *= 1.7  # so that the extra rows do get chosen
        spec.weights["model.embed_tokens.weight"] = table[:width]
        spec.config |= {"vocab_size": width, "sliding_window": window}
        return jaxslide.load(spec.write(tmp_path / str(width)), dtype="float32"), spec

    draft = ModelDraft(load(draft_width, 7)[0], min_confidence=0)
    target, spec = load(target_width, 8)
    prompt = [*ids(9), target_width - 1]
    out = generate(target, [prompt], draft=draft, max_new_tokens=16, stop_tokens=())
    is_greedy(spec, prompt, out)
    assert 0 < out.acceptance_rate < 1 and out.draft.cache.valid.all()


def test_fresh_stale_and_foreign_drafts_catch_up(model):
    fresh, empty = ModelDraft(model, min_confidence=0), model.init_cache(3, 64, max_rewind=0)
    first = same_as_plain(model, PROMPTS, fresh, cache=empty, max_new_tokens=10)
    second = same_as_plain(
        model, [[5], [6, 7], []], first.draft, cache=first.cache, max_new_tokens=10
    )
    foreign = same_as_plain(model, PROMPTS[::-1], fresh, cache=empty).draft
    assert (second.cache.lengths - second.draft.cache.lengths).max() <= 2
    for cache in (second.cache, first.cache):
        for draft in (fresh, first.draft, second.draft, foreign):
            out = same_as_plain(model, [[9]] * 3, draft, cache=cache, max_new_tokens=10)
            assert out.acceptance_rate == 1


def test_a_draft_with_broken_weights_changes_nothing(model):
    broken = jax.tree.map(lambda weight: weight * jnp.nan, model)
    cache = model.init_cache(3, 64, max_rewind=0)
    assert same_as_plain(model, PROMPTS, ModelDraft(broken), cache=cache).acceptance_rate == 0


@pytest.mark.long
def test_speculation_inside_a_callers_jit(model, spec):
    run = jax.jit(
        lambda m, p, draft: generate(m, p, max_new_tokens=20, stop_tokens=(), draft=draft)
    )
    out = run(model, np.array([ids(12)]), ModelDraft(model, min_confidence=0))
    assert rows(out) == [spec.greedy(ids(12), 20)] and out.acceptance_rate == 1


@pytest.mark.parametrize(
    "history, expected",
    [
        ([1, 2, 3, 4, 5, 6, 7, 9, 1, 2, 3], [4, 5, 6, 7]),
        ([8, 1, 2, 3, 4, 0, 1, 2, 3, 5, 8, 1, 2, 3], [4, 0, 1, 2]),  # the longest match
        ([1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], [5, 1, 2, 3]),  # then the latest
        ([7, 1, 2, 1, 2, 1], [2, 1, 2, 1]),  # a cycle goes round
        ([1, 2, 3, 4, 2, 3], []),
        ([0, 0], []),
    ],
)
def test_lookup_guesses(model, history, expected):
    state = started(model, [history])
    guess, _ = LookupDraft().guess(None, model, state.cache, jnp.array([4]), state.settings)
    assert guess.tokens[0, : guess.counts[0]].tolist() == expected


def test_lookup_on_a_wrapped_ring_with_more_guesses_than_the_window(model, spec):
    prompts = [ids(5) * 4, ids(8), [VOCAB - 1]]
    out = same_as_plain(model, prompts, LookupDraft(12, min_match=1), max_new_tokens=60)
    assert out.accepted.sum() > 0 and rows(out)[0] == spec.greedy(prompts[0], 60)


class Oracle(struct.PyTreeNode):
    """A draft of one's own, which guesses from a known text."""

    text: jax.Array
    num_tokens = 3
    always_guesses = True

    def check(self, model):
        pass

    def start(self, model, cache, prompt_length, donate):
        return self, None

    def guess(self, state, model, cache, room, choose):
        following = cache.lengths[:, None] + 1 + jnp.arange(self.num_tokens)
        return Guess(self.text[following], room), None

    def update(self, state, cache, hidden):
        return None

    def finish(self, state):
        return self


def test_any_pytree_with_the_protocol_is_a_draft(model, spec):
    prompt = ids(9)
    text = jnp.array(prompt + spec.greedy(prompt, 30))
    assert same_as_plain(model, [prompt], Oracle(text)).acceptance_rate == 1
    assert same_as_plain(model, [prompt], Oracle(text[::-1])).acceptance_rate < 0.5


class FromHidden(struct.PyTreeNode):
    """A draft with a state of its own kind, which it makes from the model's last hidden state.

    It checks that this state predicts the pending token, and only then guesses from the model.
    """

    num_tokens = 1
    always_guesses = True

    def check(self, model):
        pass

    def start(self, model, cache, prompt_length, donate):
        hidden = jnp.zeros((cache.batch_size, model.config.hidden_size))
        return self, {"hidden": hidden, "is_known": jnp.zeros(cache.batch_size, bool)}

    def guess(self, state, model, cache, room, choose):
        pending = ring.read(cache.tokens, cache.lengths, 1)
        predicted = to_logits(model, state["hidden"]).argmax(-1)
        following = to_logits(model, forward(model, pending, cache).hidden).argmax(-1)
        tokens = jnp.where(predicted[:, None] == pending, following, following + 1)
        return Guess(tokens, room * state["is_known"]), state

    def update(self, state, cache, hidden):
        return {"hidden": hidden, "is_known": jnp.ones_like(state["is_known"])}

    def finish(self, state):
        return self


def test_a_draft_has_its_own_state_and_is_given_the_models_last_hidden_state(model, tokenizer):
    out = same_as_plain(model, PROMPTS, FromHidden())
    assert out.drafted.tolist() == out.accepted.tolist() == [15] * 3

    # The second three take over the slots, and must not inherit their states.
    engine = engine_of(model, tokenizer, draft=FromHidden())
    replies = engine.run(PROMPTS * 2, max_new_tokens=30, stop_tokens=())
    assert [reply.tokens for reply in replies] == rows(out) * 2
    assert {(reply.drafted, reply.accepted) for reply in replies} == {(15, 15)}


def test_a_draft_that_lacks_a_member_is_told_which(model):
    members = dict.fromkeys(("num_tokens", "always_guesses", "check", "start", "guess"))
    with pytest.raises(ValueError, match="has no `update`"):
        generate(model, PROMPTS, draft=SimpleNamespace(**members, finish=None))


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda model: ModelDraft(model, 0), "num_tokens"),
        (lambda model: ModelDraft(model, min_confidence=2), "min_confidence"),
        (lambda model: ModelDraft("google/gemma-3-1b-it"), "jaxslide.load"),
        (lambda model: LookupDraft(0), "num_tokens"),
        (lambda model: LookupDraft(min_match=9), "max_match"),
    ],
)
def test_bad_settings_are_named(model, make, cause):
    with pytest.raises(ValueError, match=cause):
        make(model)


@pytest.mark.parametrize("vocab_size", [VOCAB - 64, long(VOCAB + 64)])
def test_process_is_given_the_models_vocabulary_whatever_the_drafts(model, build, vocab_size):
    biases = np.random.default_rng(0).normal(0, 3, VOCAB).astype(np.float32)
    process = jax.tree_util.Partial(lambda biases, logits, *_: logits + biases, biases)
    draft = ModelDraft(build(vocab_size=vocab_size)[0], min_confidence=0)
    assert same_as_plain(model, PROMPTS, draft, process=process).accepted.sum() > 0
