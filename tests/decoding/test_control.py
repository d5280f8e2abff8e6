"""What changes or reports the logits inside the loop, against a plain loop over the reference."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxslide
from jaxslide import FinishReason, Sampler
from tests.support.checks import close, long, lowered_loop, rows
from tests.support.compilations import nothing_compiles
from tests.support.tiny import VOCAB, ids, log_softmax

PROMPTS = [ids(20), ids(3, 1), ids(11, 2)]


def favour_sum(weight, logits, tokens, length):
    """Depends on all of the buffer and on the length, so a leaked guess would show."""
    return logits + weight * (jnp.arange(VOCAB) % 7 == (tokens.sum() + length) % 7)


def plain_loop(spec, prompt, count, stop, fewest=0, weight=0, bias=(), presence=0, frequency=0):
    reply = []
    while len(reply) < count and not (reply and reply[-1] in stop):
        context = prompt + reply
        logits = spec.logits(context)[-1]
        logits += weight * (np.arange(VOCAB) % 7 == (sum(context) + len(context)) % 7)
        for token, value in dict(bias).items():
            logits[token] += value
        for token, times in collections.Counter(reply).items():
            logits[token] -= presence + frequency * times
        if len(reply) < fewest:
            logits[list(stop)] = -np.inf
        reply.append(int(logits.argmax()))
    return reply


@pytest.mark.parametrize("setup", ["plain", long("draft"), long("mesh")])
def test_each_row_obeys_its_own_settings(model, spec, folder, setup):
    draft = None
    if setup == "mesh":
        mesh = jax.make_mesh((3, 2), ("data", "model"), devices=jax.devices()[:6])
        model = jaxslide.load(folder, dtype="float32", mesh=mesh)
        draft = jaxslide.LookupDraft(min_match=1)
    elif setup == "draft":
        draft = jaxslide.ModelDraft(model, min_confidence=0)

    def run(weight, presence, frequency, fewest, num_top):
        bias = {PROMPTS[0][0]: 9.0, 40: 8.0, spec.greedy(PROMPTS[0], 1)[0]: -np.inf}
        penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
        process = Partial(favour_sum, jnp.float32(weight))
        out = jaxslide.generate(
            model,
            PROMPTS,
            max_new_tokens=30,
            min_new_tokens=[0, 0, fewest],
            stop_tokens=[[], [], [50]],
            sampler=[
                Sampler(temperature=0, logit_bias=bias, **penalties),
                None,
                Sampler(temperature=0, logit_bias={"50": 100}),
            ],
            process=[None, process, None],
            top_logprobs=[num_top, 0, 2],
            draft=draft,
        )
        assert process.args[0] == weight  # which was not donated
        expected = [
            plain_loop(spec, PROMPTS[0], 30, (), bias=bias, presence=presence, frequency=frequency),
            plain_loop(spec, PROMPTS[1], 30, (), weight=weight),
            plain_loop(spec, PROMPTS[2], 30, [50], fewest=fewest, bias={50: 100}),
        ]
        assert rows(out) == expected and len(expected[2]) == fewest + 1
        assert out.top_tokens.shape == out.top_logprobs.shape == (3, 30, num_top)
        for row, count in enumerate([num_top, 0, 2]):
            prompt, reply = PROMPTS[row], expected[row]
            logprobs = log_softmax(spec.logits(prompt + reply))[len(prompt) - 1 : -1]
            tokens, values = np.zeros((2, 30, num_top))
            tokens[: len(reply), :count] = np.argsort(-logprobs)[:, :count]
            values[: len(reply), :count] = -np.sort(-logprobs)[:, :count]
            assert (np.asarray(out.top_tokens)[row] == tokens).all()
            close(np.asarray(out.top_logprobs)[row], values)
            close(np.asarray(out.logprobs)[row, : len(reply)], spec.logprobs(prompt, reply))
        if setup == "draft":  # it follows the same settings, so it is never wrong
            assert out.acceptance_rate > 0.9

    run(weight=5, presence=2, frequency=0.75, fewest=12, num_top=5)
    with nothing_compiles():
        run(weight=2, presence=-1, frequency=1.5, fewest=3, num_top=3)


def nothing_from(limit, logits, tokens, length):
    forced = jnp.where(jnp.arange(VOCAB) == 7, jnp.inf, logits)
    return jnp.where(length >= limit, -jnp.inf, forced)


@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": Sampler(top_k=5, top_p=0.9), "draft": jaxslide.LookupDraft(min_match=1)}],
    ids=["greedy", "sampled with a draft"],
)
def test_a_row_with_nothing_to_choose_is_invalid_and_the_others_go_on(model, options):
    # The second row ends just before that length, although its guesses reach past it.
    process, prompts = Partial(nothing_from, 24), [ids(20), ids(16, 1), ids(3)]
    out = jaxslide.generate(model, prompts, max_new_tokens=8, process=process, **options)
    assert out.finish_reason.tolist() == [FinishReason.INVALID, *[FinishReason.LENGTH] * 2]
    assert rows(out) == [[], [7] * 8, [7] * 8]


def test_text_functions_report_an_invalid_row_and_delay_stop_strings(model, tokenizer):
    shared = {"max_new_tokens": 9, "min_new_tokens": [0, 5, 0], "top_logprobs": [0, 2, 0]}

    def complete(**options):
        return jaxslide.complete(model, tokenizer, ["a", "b", "c"], **shared | options)

    bias = dict.fromkeys(range(VOCAB), 0) | {tokenizer.convert_tokens_to_ids("x"): 99}
    only_x = Sampler(temperature=0, logit_bias=bias)
    early, late, _ = complete(sampler=only_x, details=True, stop="xx")
    assert (early.text, len(early.tokens), early.top_tokens) == ("", 2, None)
    assert (late.text, len(late.tokens), np.shape(late.top_logprobs)) == ("xxxx", 6, (6, 2))

    nothing = Sampler(temperature=0, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    samplers = [only_x, nothing, only_x]
    good, bad, _ = complete(sampler=samplers, details=True)
    assert (good.text, bad.text, bad.finish_reason) == ("x" * 9, "", FinishReason.INVALID)
    with pytest.raises(ValueError, match="Prompt 1: The reply has no token left"):
        complete(sampler=samplers)


def test_settings_that_nobody_uses_leave_the_program_as_it_is(model):
    def program(**settings):
        return lowered_loop(model, PROMPTS, **settings).as_text()

    off = Sampler(temperature=0, logit_bias={}, presence_penalty=0, frequency_penalty=0.0)
    unused = {"process": [None] * 3, "min_new_tokens": [0] * 3}
    assert program(sampler=off, top_logprobs=0, **unused) == program()
    assert "callback" not in program(process=Partial(favour_sum, 1.0), top_logprobs=2)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "above max_new_tokens"),
        ({"min_new_tokens": [1]}, "1 values, and the batch size is 3"),
        ({"top_logprobs": 257}, "the limit is 256"),
        ({"top_logprobs": -1}, "top_logprobs"),
        ({"sampler": Sampler(logit_bias={VOCAB: 1})}, "outside the vocabulary"),
        ({"process": "ban"}, "must be a function"),
        ({"process": lambda logits, *_: logits[:5]}, rf"shape \[5\].*\[{VOCAB}\]"),
    ],
)
def test_mistakes_are_raised_before_the_cache_is_donated(model, settings, cause):
    cache = model.init_cache(3, 512)
    with pytest.raises(ValueError, match=cause):
        jaxslide.generate(model, PROMPTS, cache=cache, donate=True, **settings)
    assert not cache.tokens.is_deleted()


def test_a_loop_written_by_hand_draws_the_tokens_of_generate(model, spec):
    key = jax.random.key(3)
    sampler = Sampler(top_k=20, frequency_penalty=1, repetition_penalty=1.2, logit_bias={9: 4})
    cache = model.init_cache(3, 64)
    logits, cache = model(PROMPTS, cache, last_only=True)
    for row, prompt in enumerate(PROMPTS):
        close(logits[row], spec.logits(prompt)[-1:])
    start, columns = np.array(cache.lengths), []
    for _ in range(25):
        columns.append(sampler(logits, key, cache=cache, reply_start=start))
        old = cache
        logits, cache = model(columns[-1], cache, donate=True, last_only=True)
    assert old.layers[0].keys.is_deleted()
    options = {"sampler": sampler, "key": key, "max_new_tokens": 25, "stop_tokens": ()}
    assert np.hstack(columns).tolist() == rows(jaxslide.generate(model, PROMPTS, **options))


def test_a_sampler_alone_takes_a_key_and_says_what_else_it_needs():
    logits = jnp.log(jnp.array([0.7, 0.3, 0.0]))
    assert Sampler(temperature=0)(logits) == 0
    assert Sampler(temperature=0)(jnp.full((2, 3), -jnp.inf)).tolist() == [-1, -1]
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.jit(lambda sampler: sampler(jnp.tile(logits, (2000, 1)), keys))(Sampler())
    close(np.bincount(drawn, minlength=3) / 2000, [0.7, 0.3, 0], atol=0.03)
    for sampler, given, cause in [
        (Sampler(), logits, "new key"),
        (Sampler(temperature=0, repetition_penalty=2), logits, "cache="),
        (Sampler(temperature=0), jnp.zeros((1, 4, 3)), "last_only"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sampler(given)


def test_a_models_own_biases_and_penalties_are_saved_with_it(model, tmp_path):
    sampler = Sampler(temperature=0.0, presence_penalty=0.5, logit_bias={7: -100.0})
    jaxslide.save(model.replace(sampler=sampler), tmp_path)
    assert jaxslide.load(tmp_path).sampler == sampler
