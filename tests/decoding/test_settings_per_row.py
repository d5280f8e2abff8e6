"""`sampler`, `key`, `max_new_tokens` and `stop_tokens`, with one value for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide import FinishReason, LookupDraft, ModelDraft, Sampler, generate
from tests.support.checks import (
    close,
    is_greedy,
    long,
    lowered_loop,
    rows,
    scripted,
)
from tests.support.compilations import nothing_compiles
from tests.support.tiny import ids

PROMPTS = [ids(5, 1) * 2, ids(3, 2), ids(14, 3), ids(9, 4)]
SAMPLERS = [
    Sampler(temperature=0.8, top_k=7, top_p=0.9),
    None,
    Sampler(temperature=1.5, min_p=0.02, repetition_penalty=1.3),
    Sampler(top_k=200),
]
LIMITS = [20, 14, 17, 3]
KEYS = jax.random.split(jax.random.key(7), 4)


@pytest.fixture(scope="module")
def alone(model):
    """Each row's `Generation` in a call of its own, with plain values."""
    return [
        generate(model, [prompt], sampler=sampler, key=key, max_new_tokens=limit)
        for prompt, sampler, key, limit in zip(PROMPTS, SAMPLERS, KEYS, LIMITS, strict=True)
    ]


def together(model, order, **options):
    return generate(
        model,
        [PROMPTS[i] for i in order],
        sampler=[SAMPLERS[i] for i in order],
        key=KEYS[np.array(order)],
        max_new_tokens=[LIMITS[i] for i in order],
        **options,
    )


@pytest.mark.parametrize("draft", [None, long("lookup"), long("model")])
def test_a_row_with_its_own_key_is_the_same_at_any_index(model, alone, draft):
    drafts = {"lookup": LookupDraft(min_match=1), "model": ModelDraft(model, min_confidence=0)}
    for order in ([0, 1, 2, 3], [3, 2, 0, 1], [2, 0, 2, 3]):
        out = together(model, order, draft=drafts.get(draft))
        assert rows(out) == [rows(alone[i])[0] for i in order]
        for row, i in enumerate(order):
            close(out.logprobs[row, : LIMITS[i]], alone[i].logprobs[0])
    assert draft != "model" or out.acceptance_rate == 1


def test_each_row_obeys_its_own_settings(model, spec):
    out = together(model, [0, 1, 2, 3])
    assert out.lengths.tolist() == LIMITS and out.tokens.shape == (4, max(LIMITS))
    assert out.finish_reason.tolist() == [FinishReason.LENGTH] * 4
    is_greedy(spec, PROMPTS[1], out, row=1)
    assert rows(out)[0] != spec.greedy(PROMPTS[0], LIMITS[0])
    logits = spec.logits(PROMPTS[0] + rows(out)[0])[len(PROMPTS[0]) - 1 : -1]
    assert all(
        (row > row[token]).sum() < 7 for row, token in zip(logits, rows(out)[0], strict=True)
    )


def test_one_key_gives_each_row_other_noise_however_the_sampler_is_given(model):
    sampler, options = Sampler(top_k=200), {"key": KEYS[0], "max_new_tokens": 12}
    shared = rows(generate(model, [PROMPTS[0]] * 4, sampler=sampler, **options))
    assert len({tuple(row) for row in shared}) == 4
    assert rows(generate(model, [PROMPTS[0]] * 4, sampler=[sampler] * 4, **options)) == shared


@pytest.mark.parametrize(
    "make_key, join",
    [
        (jax.random.key, list),
        (jax.random.PRNGKey, jnp.stack),
        (lambda seed: jax.random.key(seed, impl="rbg"), jnp.stack),
    ],
    ids=["list", "raw", "rbg"],
)
def test_keys_of_every_kind(model, make_key, join):
    keys, options = [make_key(seed) for seed in range(4)], {"sampler": SAMPLERS[3]}
    out = generate(model, PROMPTS, key=join(keys), max_new_tokens=np.full(4, 9), **options)
    last = generate(model, PROMPTS[3:], key=keys[3], max_new_tokens=9, **options)
    assert rows(out)[3] == rows(last)[0]


def test_ties_do_not_depend_on_the_top_k_of_another_row(build):
    model = scripted(build, {})  # every token but one has the same logit
    options = {"max_new_tokens": 30, "stop_tokens": ()}
    narrow, wide = (Sampler(temperature=100, top_k=k) for k in (2, 300))
    out = generate(model, [[5], [5]], sampler=[narrow, wide], key=KEYS[:2], **options)
    assert rows(out)[0] == rows(generate(model, [[5]], sampler=narrow, key=KEYS[0], **options))[0]


def test_a_row_may_only_prefill_and_stop_tokens_may_differ(model, spec):
    first, second = spec.greedy(PROMPTS[1], 2)
    out = generate(
        model,
        [PROMPTS[1], [], PROMPTS[1], PROMPTS[1]],
        max_new_tokens=[0, 0, 5, 2],
        stop_tokens=[[first], [], [first, second], []],
    )
    assert rows(out) == [[], [], [first], [first, second]]
    assert out.cache.lengths.tolist() == [3, 0, 4, 5]
    assert out.finish_reason.tolist()[2:] == [FinishReason.STOP, FinishReason.LENGTH]


@pytest.mark.long
def test_inside_a_callers_jit(model, alone):
    def run(model, prompts, samplers, keys):
        return generate(model, prompts, sampler=samplers, key=keys, max_new_tokens=LIMITS[:2])

    prompts = [np.array(prompt) for prompt in PROMPTS[:2]]
    out = jax.jit(run)(model, prompts, SAMPLERS[:2], KEYS[:2])
    assert rows(out) == [rows(each)[0] for each in alone[:2]]


def test_other_values_in_other_rows_compile_nothing(model):
    together(model, [0, 1, 2, 3])
    with nothing_compiles():
        together(model, [2, 3, 1, 0])


def test_greedy_rows_pay_nothing_for_sampling(model):
    def program(**settings):
        return lowered_loop(model, PROMPTS, **settings).as_text()

    greedy = [None, Sampler(temperature=0), Sampler(temperature=0, top_k=5, top_p=0.5), None]
    plain, sampling = program(), program(sampler=SAMPLERS, key=KEYS)
    assert program(sampler=greedy, key=KEYS, max_new_tokens=LIMITS) == plain
    for word in ("threefry", "top_k"):
        assert word in sampling and word not in plain


@pytest.mark.parametrize(
    "setting, cause",
    [
        ({"sampler": SAMPLERS[:3]}, "sampler has 3 values, and the batch size is 4"),
        ({"sampler": [None]}, "sampler has 1 values"),
        ({"key": KEYS[:2]}, "key has 2 values"),
        ({"key": KEYS.reshape(2, 2)}, "one key or one for each prompt"),
        ({"key": [0, 1, 2, 0.5]}, "a seed or a jax.random.key"),
        ({"max_new_tokens": [1] * 5}, "max_new_tokens has 5 values"),
        ({"max_new_tokens": []}, "max_new_tokens has 0 values"),
        ({"max_new_tokens": [1, 2, -3, 4]}, "max_new_tokens must be"),
        ({"stop_tokens": [[1], [2]]}, "stop_tokens has 2 values"),
        ({"stop_tokens": [[1], 2, [3], [4]]}, "stop_tokens must be a list of token ids"),
        ({"sampler": [None, None, 0.7, None]}, "Sampler or None"),
        ({"sampler": Sampler(temperature=np.ones(4))}, "list of samplers"),
    ],
)
def test_a_wrong_count_or_value_is_named(model, setting, cause):
    with pytest.raises(ValueError, match=cause):
        generate(model, PROMPTS, **setting)
