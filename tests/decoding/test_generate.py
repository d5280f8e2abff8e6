import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import CacheError, FinishReason, Sampler, generate
from tests.support.checks import close, is_greedy, long, rows, same_tree
from tests.support.tiny import DEEP, VOCAB, ids

RAGGED = [ids(2, 1), ids(9, 2), ids(30, 3)]


def test_ragged_rows_are_as_when_alone(model, spec):
    out = generate(model, RAGGED, max_new_tokens=40, stop_tokens=())
    assert out.tokens.shape == out.logprobs.shape == (3, 40)
    assert out.finish_reason.tolist() == [FinishReason.LENGTH] * 3
    assert len(set(rows(out)[0])) > 10
    for row, prompt in enumerate(RAGGED):
        is_greedy(spec, prompt, out, row)
        assert out.cache.tokens[row, : out.cache.lengths[row]].tolist() == prompt + rows(out)[row]


@pytest.mark.parametrize("width", [8, 32, 128])
def test_padding_and_buckets_change_nothing(model, width):
    options = {"max_new_tokens": 20, "sampler": Sampler(top_k=20), "key": jax.random.key(3)}
    padded = np.array([[0] * (width - 5) + ids(5)])
    out = generate(model, padded, mask=padded > 0, **options)
    assert rows(out) == rows(generate(model, [ids(5)], **options))


def test_a_prompt_of_several_chunks_through_gemmas_pattern_of_layers(build):
    model, spec = build(layer_types=DEEP)
    prompts = [ids(700), ids(3)]
    out = generate(model, prompts, max_new_tokens=5, stop_tokens=())
    for row, prompt in enumerate(prompts):
        is_greedy(spec, prompt, out, row)


def test_a_row_that_stops_writes_nothing_more(model, spec):
    free = rows(generate(model, RAGGED, max_new_tokens=40, stop_tokens=()))
    stop = free[1][3]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    out = generate(model.replace(stop_tokens=(stop,)), RAGGED, max_new_tokens=40)
    assert rows(out) == expected and max(out.lengths) == 40
    assert out.finish_reason.tolist() == [
        FinishReason.STOP if stop in row else FinishReason.LENGTH for row in free
    ]
    assert not out.logprobs[1, 4:].any() and not out.tokens[1, 4:].any()

    onward = generate(model, [[7], [], [8, 9]], cache=out.cache, max_new_tokens=9, stop_tokens=())
    for row, turn in enumerate([[7], [], [8, 9]]):
        is_greedy(spec, RAGGED[row] + expected[row] + turn, onward, row)


def test_a_stop_token_in_the_last_place_is_a_stop(model, spec):
    tokens = spec.greedy(ids(5), 2)
    out = generate(model, [ids(5)], max_new_tokens=2, stop_tokens=tokens[1:])
    assert rows(out) == [tokens] and out.finish_reason[0] == FinishReason.STOP


def test_branches_from_a_kept_cache_match_cold_runs(model, spec):
    out = generate(model, [ids(30)], max_new_tokens=20, stop_tokens=())
    before = jax.tree.map(np.array, out.cache)
    for turn in (ids(4, 1), ids(11, 2)):
        branch = generate(model, [turn], cache=out.cache, max_new_tokens=20, stop_tokens=())
        is_greedy(spec, ids(30) + rows(out)[0] + turn, branch)
    same_tree(out.cache, before)


def test_prefilling_then_continuing_in_parts_is_one_run(model):
    options = {"sampler": Sampler(top_k=20), "key": jax.random.key(3), "stop_tokens": ()}
    out = generate(model, [ids(12)], max_new_tokens=0)
    assert out.tokens.shape == (1, 0) and out.cache.lengths.tolist() == [12]
    tokens = []
    for count in (1, 7, 12):
        out = generate(model, [[]], cache=out.cache, max_new_tokens=count, **options)
        tokens += rows(out)[0]
    assert [tokens] == rows(generate(model, [ids(12)], max_new_tokens=20, **options))


def test_an_empty_prompt_after_the_deepest_rewind(model, spec):
    cache = generate(model, [ids(40)], max_new_tokens=0).cache.rewind(9)
    is_greedy(spec, ids(40)[:31], generate(model, [[]], cache=cache, max_new_tokens=5))


def test_a_full_cache_says_so_and_continues_after_grow(model, spec):
    out = generate(model, [ids(28)], cache=model.init_cache(1, 32), max_new_tokens=10)
    assert out.lengths[0] == 4 and out.finish_reason[0] == FinishReason.CACHE_FULL
    assert out.tokens.shape == (1, 10) and out.cache.max_length == 32
    again = generate(model, [[]], cache=out.cache, max_new_tokens=10)
    assert again.lengths[0] == 0 and again.finish_reason[0] == FinishReason.CACHE_FULL
    rest = generate(model, [[]], cache=again.cache.grow(512), max_new_tokens=6)
    assert rows(out)[0] + rows(rest)[0] == spec.greedy(ids(28), 10)


def test_a_reply_ends_at_the_models_limit(build):
    model, _ = build(max_position_embeddings=20)
    out = generate(model, [ids(15)], stop_tokens=())
    assert out.lengths[0] == 5 and out.finish_reason[0] == FinishReason.CACHE_FULL


def test_donation_consumes_the_cache_and_says_so(model, spec):
    cache = generate(model, [ids(12)], max_new_tokens=0).cache
    out = generate(model, [[7]], cache=cache, donate=True, max_new_tokens=9)
    is_greedy(spec, [*ids(12), 7], out)
    assert cache.layers[0].keys.is_deleted()
    with pytest.raises(CacheError, match="donate"):
        generate(model, [[7]], cache=cache)


def test_inside_a_callers_jit(model):

    def two_turns(model, tokens, mask, sampler, key):
        options = {"max_new_tokens": 12, "sampler": sampler, "key": key}
        first = generate(model, tokens, mask=mask, **options)
        return generate(model, tokens[:, :0], cache=first.cache, **options)

    tokens, mask = np.array([ids(9, s) for s in range(3)]), np.arange(9) < np.array([[9], [4], [1]])
    sampler, key = Sampler(temperature=0.8, top_k=9), jax.random.key(1)
    expected = rows(two_turns(model, tokens, mask, sampler, key))
    assert rows(jax.jit(two_turns)(model, tokens, mask, sampler, key)) == expected

    mask[1], tokens[2, 0] = False, VOCAB
    out = jax.jit(two_turns)(model, tokens, mask, sampler, key)
    assert rows(out) == [expected[0], [], []]
    assert out.finish_reason.tolist()[1:] == [FinishReason.INVALID] * 2


def test_a_seed_is_its_key_and_top_k_0_keeps_all(model):
    def sampled(key, top_k=None):
        options = {"max_new_tokens": 12, "stop_tokens": (), "sampler": Sampler(top_k=top_k)}
        return rows(generate(model, [ids(3)] * 2, key=key, **options))

    assert sampled(7, top_k=0) == sampled(jnp.int32(7)) == sampled(jax.random.key(7)) != sampled(0)
    own = sampled([jax.random.key(seed) for seed in (0, 7)])
    assert sampled([0, 7]) == sampled(np.array([0, 7])) == own != sampled(7)
    assert sampled(jax.random.PRNGKey(7)) == sampled(7)  # which is also an array of 0 and 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mapped", ["key", "prompts", long("model")])
def test_under_vmap(model, mapped):
    given = {"key": 1, "prompts": np.array([ids(5)]), "model": model}
    second = {"key": 2, "prompts": np.array([ids(5, 1)]), "model": jax.tree.map(jnp.flip, model)}
    draft = jaxslide.ModelDraft(model, 2) if mapped == "prompts" else None

    def run(value, draft=draft):
        options = {
            "max_new_tokens": 20,
            "sampler": Sampler(top_k=20),
            "stop_tokens": (),
            "draft": draft,
        }
        return generate(**given | {mapped: value}, **options).tokens

    values = [given[mapped], second[mapped]]
    together = jax.vmap(run)(jax.tree.map(lambda *leaves: jnp.array(leaves), *values))
    assert together.tolist() == [run(value, None).tolist() for value in values]
    assert together[0].tolist() != together[1].tolist()


@pytest.mark.parametrize("broken", ["norm", "embed_tokens"])
def test_weights_that_are_not_finite_give_no_tokens(model, broken):
    params = model.params | {broken: {"weight": model.params[broken]["weight"] * jnp.nan}}
    out = generate(model.replace(params=params), [ids(5)], max_new_tokens=9)
    assert out.lengths[0] == 0 and out.finish_reason[0] == FinishReason.INVALID


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"prompts": [[]], "cache": None}, "empty.*BOS"),
        ({"prompts": [ids(2049)], "cache": None}, "limit of 2048"),
        ({"prompts": [ids(505)]}, "do not fit"),
        ({"prompts": [[VOCAB]]}, "vocabulary"),
        ({"prompts": ["text"]}, "complete"),
        ({"prompts": []}, "batch, time"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2.0}, "max_new_tokens"),
        ({"stop_tokens": ["."]}, "stop_tokens"),
        ({"stop_tokens": [VOCAB]}, "stop_tokens"),
        ({"sampler": 0.7}, "Sampler"),
        ({"key": 0.5}, "jax.random.key"),
        ({"key": 2**32}, "seed.*limit"),
        ({"key": np.array([-1])}, "seed"),
        ({"draft": "lookup"}, "LookupDraft"),
    ],
)
def test_bad_input_names_the_cause_and_costs_nothing(model, spec, arguments, cause):
    cache = generate(model, [ids(8)], max_new_tokens=0).cache
    with pytest.raises(ValueError, match=cause):
        generate(model, **{"prompts": [[7]], "cache": cache, "donate": True} | arguments)
    out = generate(model, [[7]], cache=cache, max_new_tokens=1)
    close(out.logprobs[0], spec.logprobs([*ids(8), 7], rows(out)[0]))


@pytest.mark.long
def test_64_bit_mode_changes_nothing(model):
    sampler = Sampler(top_k=9, top_p=0.9, repetition_penalty=1.1)
    options = {"max_new_tokens": 20, "sampler": sampler, "draft": jaxslide.ModelDraft(model)}
    expected = rows(generate(model, RAGGED, **options))
    jax.config.update("jax_enable_x64", True)
    try:
        assert rows(generate(model, RAGGED, **options)) == expected
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_shared_prefix_fans_out_over_a_batch(model, spec):
    prefix, questions = ids(30), [ids(2, 1), [], ids(9, 2)]
    cache = jaxslide.generate(model, [prefix], max_new_tokens=0).cache.take([0, 0, 0])
    out = jaxslide.generate(model, questions, cache=cache, max_new_tokens=12)
    for row, question in enumerate(questions):
        is_greedy(spec, prefix + question, out, row)
