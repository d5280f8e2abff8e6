import jax
import numpy as np
import pytest

import jaxslide
from jaxslide import Sampler
from jaxslide.decoding import score
from tests.support.checks import close, rows
from tests.support.compilations import nothing_compiles
from tests.support.tiny import ids, log_softmax


def test_scores_match_the_reference_in_several_passes_and_chunks(model, spec, monkeypatch):
    monkeypatch.setattr("jaxslide.decoding.score._TOKENS_PER_PASS", 700)
    prompts, continuations = [ids(1), ids(20, 1), ids(9, 2)], [ids(300, 3), [], ids(2, 4)]
    scores = jaxslide.score(model, prompts, continuations)
    assert scores.shape == (3, 300)
    for row, prompt, continuation in zip(np.asarray(scores), prompts, continuations, strict=True):
        close(row[: len(continuation)], spec.logprobs(prompt, continuation))
        assert not row[len(continuation) :].any()


def test_a_rollout_scores_as_it_was_generated(model):
    prompts = np.array([ids(12, seed) for seed in range(3)])
    sampler, stops = Sampler(temperature=0.6), range(0, 384, 20)
    out = jaxslide.generate(model, prompts, max_new_tokens=30, sampler=sampler, stop_tokens=stops)
    assert len(set(out.lengths.tolist())) > 1
    close(jaxslide.score(model, prompts, rows(out)), out.logprobs[:, : out.lengths.max()])

    def total(model, tokens, mask):
        return jaxslide.score(model, prompts, tokens, continuation_mask=mask).sum()

    mask = np.arange(30) < out.lengths[:, None]
    value, grads = jax.jit(jax.value_and_grad(total))(model, out.tokens, mask)
    close(value, out.logprobs.sum(), atol=1e-3)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))


def test_scoring_choices_after_a_shared_prefix(model, spec):
    cache = jaxslide.generate(model, [ids(30)], max_new_tokens=0).cache
    choices = [ids(3, 1), ids(3, 2)]
    scores = jaxslide.score(model, [[7], [7]], choices, cache=cache)
    close(scores, [spec.logprobs([*ids(30), 7], choice) for choice in choices])


def test_details_and_empty_prompts_after_a_wrapped_cache(model, spec):
    prefix = ids(30)
    cache = jaxslide.generate(model, [prefix], max_new_tokens=0).cache
    prompts = [[], ids(3, 1)]
    replies = [[*spec.greedy(prefix, 3), 7, 8], ids(2, 2)]
    scores = jaxslide.score(model, prompts, replies, cache=cache, details=True)
    assert scores.is_greedy.tolist() == [[True] * 3 + [False] * 2, [False] * 5]
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        logprobs = log_softmax(spec.logits(prefix + prompt + reply))[-len(reply) - 1 : -1]
        padding = (0, 5 - len(reply))
        close(scores.entropy[row], np.pad(-(np.exp(logprobs) * logprobs).sum(axis=1), padding))
        close(scores.logprobs[row], np.pad(spec.logprobs(prefix + prompt, reply), padding))

    def entropy(scale):
        hooked = model.with_hooks({"final": lambda x, _: scale * x})
        return jaxslide.score(hooked, prompts, replies, cache=cache, details=True).entropy.sum()

    both = jax.jit(jax.value_and_grad(entropy))
    (value, slope), above, below = both(1.0), both(1.01)[0], both(0.99)[0]
    close(value, scores.entropy.sum())
    close(slope, (above - below) / 0.02, atol=0.02)
    with pytest.raises(ValueError, match="needs a token"):
        jaxslide.score(model, [[]], [[5]], cache=model.init_cache(1, 16))


@pytest.mark.parametrize(("budget", "most_rows"), [(2**28, 8), (1, 1)])
def test_many_choices_after_a_cache_need_few_copies_of_it(
    model, spec, monkeypatch, budget, most_rows
):
    cache = jaxslide.generate(model, [ids(30)], max_new_tokens=0).cache
    choices, sizes = [ids(3, seed) for seed in range(20)], []

    def counting(model, rows, targets, past, real=score.score_targets, **options):
        sizes.append(past.batch_size)
        return real(model, rows, targets, past, **options)

    def scores(cache):
        return jaxslide.score(model, [[], [7]] * 10, choices, cache=cache)

    monkeypatch.setattr(score, "_MAX_COPIED_BYTES", budget)
    monkeypatch.setattr(score, "score_targets", counting)
    expected = [spec.logprobs(ids(30) + [7] * (i % 2), each) for i, each in enumerate(choices)]
    close(scores(cache), expected)
    assert set(sizes) == {most_rows}
    sizes.clear()
    close(jax.jit(scores)(cache), expected)
    assert sizes == [most_rows]  # one pass in a loop, whose memory the others use too


def test_scores_at_a_temperature_are_those_of_the_divided_logits(model, spec):
    prompts, replies = [ids(9), ids(3, 1)], [ids(20, 2), ids(20, 3)]

    def expected(*temperatures):
        for prompt, reply, temperature in zip(prompts, replies, temperatures, strict=True):
            logits = spec.logits(prompt + reply)[len(prompt) - 1 : -1]
            yield log_softmax(logits / temperature)[np.arange(20), reply]

    def scores(temperature):
        return jaxslide.score(model, prompts, replies, temperature=temperature)

    close(scores(0.7), list(expected(0.7, 0.7)))
    each = list(expected(1, 2.5))
    with nothing_compiles():
        close(scores([1, 2.5]), each)
    value_and_slope = jax.jit(jax.value_and_grad(lambda temperature: scores(temperature).sum()))
    above, below = (np.sum(list(expected(near, near))) for near in (0.701, 0.699))
    np.testing.assert_allclose(value_and_slope(0.7)[1], (above - below) / 0.002, rtol=0.01)
    assert np.isnan(value_and_slope(-1.0)[0])
    for bad in (0, -1.0, float("nan"), "hot", [1.0], [[1.0, 1.0]]):
        with pytest.raises(ValueError, match="temperature"):
            scores(bad)
