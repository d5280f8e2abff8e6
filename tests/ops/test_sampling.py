import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import jaxslide
from jaxslide import Sampler
from jaxslide.model.sampler import row_keys, stack_samplers
from jaxslide.ops.sampling import filtered_scores, sample, top_k, top_k_candidates
from tests.support.checks import close, long, rows, transformers_model
from tests.support.tiny import ids, log_softmax


def row_settings(sampler, batch_size, seed=0):
    return stack_samplers([sampler] * batch_size, row_keys(jax.random.key(seed), batch_size), 0)


def distribution(sampler, logits):
    settings, scores = row_settings(sampler, len(logits)), jnp.asarray(logits)[:, None]
    candidates = np.broadcast_to(np.arange(logits.shape[-1]), scores.shape)
    if sampler.top_k:
        scores, candidates = top_k_candidates(settings, scores)
    options = {name: jnp.reshape(values, (-1, 1, 1)) for name, values in settings.options.items()}
    scores, candidates = (
        np.asarray(filtered_scores(scores, options))[:, 0],
        np.asarray(candidates)[:, 0],
    )
    dense = np.full(logits.shape, -np.inf)
    np.put_along_axis(dense, candidates, scores, axis=-1)
    return np.exp(log_softmax(dense))


@pytest.mark.parametrize(
    "top_k, top_p, min_p",
    list(itertools.product([None, 1, 40, 5000], [None, 0.01, 0.9], [None, 0.05])),
)
def test_filters_match_transformers(top_k, top_p, min_p):
    torch = pytest.importorskip("torch")
    import transformers as hf

    logits = np.random.default_rng(0).normal(0, 2, (16, 1000)).astype(np.float32)
    expected = hf.TemperatureLogitsWarper(0.7)(None, torch.tensor(logits))
    for warper, value in (("TopK", top_k), ("TopP", top_p), ("MinP", min_p)):
        if value:
            expected = getattr(hf, f"{warper}LogitsWarper")(value)(None, expected)
    ours = distribution(Sampler(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p), logits)
    np.testing.assert_array_equal(ours > 0, expected.isfinite())
    close(ours, expected.softmax(-1), atol=1e-6)


def test_ties_with_the_kth_token_are_kept():
    logits = np.array([[3, 1, 1, 1, 0]], np.float32)
    assert (distribution(Sampler(top_k=2), logits) > 0).tolist() == [[True] * 4 + [False]]


def test_the_repetition_penalty_matches_transformers(model, folder):
    theirs = transformers_model(folder)
    import torch

    prompt = ids(12)
    options = {"max_new_tokens": 40, "repetition_penalty": 1.4, "eos_token_id": None}
    expected = theirs.generate(torch.tensor([prompt]), do_sample=False, **options)[0, 12:].tolist()
    options = {"max_new_tokens": 40, "stop_tokens": ()}
    sampler = Sampler(temperature=0, repetition_penalty=1.4)
    assert rows(jaxslide.generate(model, [prompt], sampler=sampler, **options)) == [expected]
    assert rows(jaxslide.generate(model, [prompt], **options)) != [expected]


@pytest.mark.parametrize("speculate", [False, long(True)])
def test_two_sampled_tokens_follow_the_models_joint_distribution(build, speculate):
    (model, spec), (small, _) = build(vocab_size=8), build(seed=5, vocab_size=8)
    prompt, count = ids(11, vocab=8), 4000

    def probabilities(context):
        p = np.exp(log_softmax(spec.logits(context)[-1] / 0.7))
        best = np.argsort(-p)[:5]
        kept = best[np.cumsum(p[best]) - p[best] < 0.9 * p[best].sum()]
        return np.isin(np.arange(8), kept) * p / p[kept].sum()

    joint = probabilities(prompt)[:, None] * [probabilities([*prompt, t]) for t in range(8)]
    out = jaxslide.generate(
        model,
        np.tile(prompt, (count, 1)),
        max_new_tokens=2,
        cache=model.init_cache(count, 16),
        sampler=Sampler(temperature=0.7, top_k=5, top_p=0.9),
        stop_tokens=(),
        draft=jaxslide.ModelDraft(small, 2, min_confidence=0) if speculate else None,
    )
    observed = np.zeros((8, 8))
    np.add.at(observed, tuple(np.asarray(out.tokens).T), 1)
    assert (joint > 0).sum() > 4 and not observed[joint == 0].any()
    assert chisquare(observed[joint > 0], count * joint[joint > 0]).pvalue > 0.01


def test_noise_depends_on_row_position_and_id_alone():
    logits = jnp.zeros((2, 50, 300)).at[..., 100:].set(-jnp.inf)
    positions, history = jnp.tile(jnp.arange(50), (2, 1)), jnp.zeros((2, 1), jnp.int32)

    def draw(logits, positions, key=0, **options):
        samplers = row_settings(Sampler(**options), 2, key)
        return np.array(jax.jit(sample)(samplers, logits, positions, history, history[:, 0]))

    tokens = draw(logits, positions)
    assert (draw(logits, positions, top_k=100) == tokens).all()
    assert (draw(logits[:, 20:, :200], positions[:, 20:]) == tokens[:, 20:]).all()
    assert len(set(tokens[0].tolist())) > 25
    assert (tokens[0] != tokens[1]).mean() > 0.9
    assert (draw(logits, positions, key=1) != tokens).mean() > 0.9


@pytest.mark.parametrize("vocab", [262144, 262208, 40001])
def test_top_k_by_blocks_equals_a_full_sort(vocab):
    logits = np.random.default_rng(0).normal(size=(3, vocab)).astype(np.float32)
    logits[1] = logits[1].round(1)  # ties
    logits[2, -200:] += 9  # all in the last few blocks
    values, ids = top_k(logits, 128)
    expected = np.argsort(-logits, axis=1, kind="stable")[:, :128]
    np.testing.assert_array_equal(values, np.take_along_axis(logits, expected, axis=1))
    np.testing.assert_array_equal(np.take_along_axis(logits, np.asarray(ids), axis=1), values)
    np.testing.assert_array_equal(ids[::2], expected[::2])
