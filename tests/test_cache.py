import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxslide
from jaxslide import CacheError
from jaxslide.core import ring
from tests.support.checks import close, same_tree
from tests.support.tiny import GLOBAL, SHALLOW, VOCAB, ids


def feed(model, cache, tokens, chunk):
    pieces = []
    for start in range(0, len(tokens), chunk):
        logits, cache = model([tokens[start : start + chunk]], cache)
        pieces.append(logits[0])
    return np.concatenate(pieces), cache


@pytest.mark.parametrize("width", [1, 2, 3, 5, 12])
@pytest.mark.parametrize("row_by_row", [False, True])
def test_a_ring_write_equals_writing_one_slot_at_a_time(width, row_by_row):
    cases = np.array([(start, n) for start in range(11) for n in range(width + 1)], np.int32)
    expected = np.full((len(cases), 5), -1)
    for row, (start, count) in enumerate(cases):
        for i in range(count):
            expected[row, (start + i) % 5] = i
    chunk = jnp.tile(jnp.arange(width), (len(cases), 1))
    written = ring.write(
        jnp.full(expected.shape, -1), chunk, *cases.T, wraps=True, row_by_row=row_by_row
    )
    np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize("chunk", [1, 3, 8, 9, 16, 37])
def test_any_chunk_size_then_decoding(model, spec, chunk):
    tokens = ids(53)
    first, cache = feed(model, model.init_cache(1, 64, max_rewind=0), tokens[:37], chunk)
    second, cache = feed(model, cache, tokens[37:], 1)
    close(np.concatenate([first, second]), spec.logits(tokens))
    assert cache.tokens[0, :53].tolist() == tokens and cache.lengths.tolist() == [53]


@pytest.mark.parametrize("length", [1, 7, 8, 9, 15, 16, 17])
def test_prompts_around_the_window(model, spec, length):
    tokens = ids(length + 1)
    _, cache = feed(
        model, model.init_cache(1, 64, max_rewind=0), tokens[:-1], 16 if length > 15 else 8
    )
    close(model([tokens[-1:]], cache)[0][0, 0], spec.logits(tokens)[-1])


@pytest.mark.parametrize("width", [16, 32])
def test_padding_evicts_nothing(model, spec, width):
    scattered = np.random.default_rng(0).permutation(width) < 11
    mask = np.stack([np.arange(width) < 11, np.arange(width) >= width - 11, scattered])
    tokens, cache = ids(22), model.init_cache(3, 22, max_rewind=0)  # no room for padding
    for turn in (slice(0, 11), slice(11, 22)):
        padded = np.zeros(mask.shape, int)
        padded[mask] = tokens[turn] * 3
        logits, cache = model(padded, cache, mask=mask)
        close(np.asarray(logits)[mask], np.tile(spec.logits(tokens)[turn], (3, 1)))
    same_tree(model(padded, cache, mask=np.zeros_like(mask))[1], cache)


def test_rewinds_add_up_and_stop_exactly_where_the_ring_does(model, spec):
    tokens = ids(40)
    _, full = feed(model, model.init_cache(1, 64, max_rewind=8), tokens, 8)
    cache = full.rewind(4).rewind(5)
    assert cache.layers[0].keys is full.layers[0].keys
    logits, onward = model([[7]], cache)
    close(logits[0, 0], spec.logits([*tokens[:31], 7])[-1])
    for too_deep in (lambda: cache.rewind(1), lambda: onward.rewind(2), lambda: full.rewind(35)):
        with pytest.raises(CacheError, match="max_rewind"):
            too_deep()
    close(feed(model, full.rewind(40), tokens[:8], 8)[0], spec.logits(tokens[:8]))


def test_a_cache_without_rings_rewinds_any_distance(build):
    model, spec = build(layer_types=[GLOBAL])
    _, cache = model([ids(40)], model.init_cache(1, 64, max_rewind=0))
    close(model([[7]], cache.rewind(35))[0][0, 0], spec.logits([*ids(40)[:5], 7])[-1])


def test_random_sequences_of_operations(build):
    model, spec = build(layer_types=SHALLOW)
    counts = st.lists(st.integers(0, 19), min_size=2, max_size=2)
    outcomes = set()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.cache = model.init_cache(2, 12, max_rewind=3)
            self.rows, self.furthest = [[], []], [0, 0]

        @rule(counts=counts, seed=st.integers(0, 99), width=st.sampled_from([1, 5, 19]))
        def append(self, counts, seed, width):
            rng = np.random.default_rng(seed)
            tokens = rng.integers(0, VOCAB, (2, width))
            mask = np.stack([rng.permutation(width) < count for count in counts])
            rows = [
                old + new[real].tolist()
                for old, new, real in zip(self.rows, tokens, mask, strict=True)
            ]
            if max(map(len, rows)) > self.cache.max_length:
                with pytest.raises(CacheError, match="do not fit"):
                    model(tokens, self.cache, mask=mask)
                self.cache = self.cache.grow(1024)
            logits, self.cache = model(tokens, self.cache, mask=mask)
            for i in np.flatnonzero(mask.any(axis=1)):
                close(np.asarray(logits)[i, mask[i]], spec.logits(rows[i])[len(self.rows[i]) :])
            self.rows, self.furthest = rows, np.maximum(self.furthest, list(map(len, rows)))

        @rule(counts=counts)
        def rewind(self, counts):
            steps = [min(n // 2, len(row)) for n, row in zip(counts, self.rows, strict=True)]
            try:
                self.cache = self.cache.rewind(steps)
            except CacheError:
                assert max(self.furthest - (self.cache.lengths - np.array(steps))) > 3
                outcomes.add("refused")
                return
            outcomes.add("wrapped" if max(self.furthest) > 16 and any(steps) else "short")
            self.rows = [row[: len(row) - n] for row, n in zip(self.rows, steps, strict=True)]
            self.furthest = np.where(list(map(len, self.rows)), self.furthest, 0)

        @rule(order=st.lists(st.integers(0, 1), min_size=2, max_size=2))
        def take(self, order):
            self.cache = self.cache.take(order)
            self.rows, self.furthest = [self.rows[i] for i in order], np.take(self.furthest, order)

        @rule()
        def grow(self):
            self.cache = self.cache.grow(max(self.cache.max_length, 40))

        @invariant()
        def holds_the_rows(self):
            held = zip(self.cache.tokens.tolist(), self.cache.lengths.tolist(), strict=True)
            assert [row[:length] for row, length in held] == self.rows

    run_state_machine_as_test(Machine, settings=settings(max_examples=40, stateful_step_count=30))
    assert outcomes == {"refused", "wrapped", "short"}


def test_a_4b_cache_for_32k_tokens_is_mostly_rings():
    config = jaxslide.Config(
        vocab_size=262208,
        hidden_size=2560,
        intermediate_size=10240,
        layer_types=jaxslide.core.config.interleave(34),
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=1024,
        max_position_embeddings=131072,
    )
    model = jaxslide.Gemma({"norm": {"weight": jnp.zeros(1, jnp.bfloat16)}}, config)
    cache = jax.eval_shape(lambda: model.init_cache(1, 32768))
    assert 756 <= cache.nbytes / 2**20 <= 800


@pytest.mark.parametrize(
    "misuse, cause",
    [
        (lambda m, c: c.rewind(9), "holds 8 tokens"),
        (lambda m, c: c.rewind(-1), "cannot rewind by -1"),
        (lambda m, c: c.rewind(1.5), "takes an int"),
        (lambda m, c: c.rewind([1, 2]), "one for each"),
        (lambda m, c: c.take([1]), "has 1 rows"),
        (lambda m, c: c.take([]), "non-empty"),
        (lambda m, c: c.grow(10), "shrink"),
        (lambda m, c: c.grow(2049), "limit of 2048"),
        (lambda m, c: m.init_cache(1, 2049), "limit of 2048"),
        (lambda m, c: m([ids(57)], c), r"cache.grow\(65\)"),
        (lambda m, c: m([[5], [6]], c), "1 rows"),
        (lambda m, c: m([[5]], "cache"), "init_cache"),
    ],
)
def test_misuse_raises_and_leaves_the_cache_usable(model, spec, misuse, cause):
    _, cache = model([ids(8)], model.init_cache(1, 64))
    with pytest.raises(CacheError, match=cause):
        misuse(model, cache)
    close(model([[7]], cache)[0][0, 0], spec.logits([*ids(8), 7])[-1])


@pytest.mark.parametrize(
    "change", [{"sliding_window": 9}, {"rope_theta": 1e5}, {"dtype": "bfloat16"}]
)
def test_a_cache_of_another_model_is_refused(model, build, change):
    foreign = build(**change)[0].init_cache(1, 64)
    for call in (model, lambda tokens, cache: jaxslide.generate(model, tokens, cache=cache)):
        with pytest.raises(CacheError, match=f"another model: its {next(iter(change))}"):
            call([[5]], foreign)


def test_misuse_under_a_trace_poisons_only_that_row_for_good(build):
    model, spec = build(layer_types=SHALLOW)
    _, cache = model([ids(20), ids(20), ids(20), ids(24)], model.init_cache(4, 24, max_rewind=0))

    @jax.jit
    def misuse(cache, steps, rows, tokens):
        return model(tokens, cache.rewind(steps).take(rows))

    # Row 0 is fine; the others rewind too far, read a bad id, overflow, and do not exist.
    arguments = (
        np.array([0, 5, 0, 0]),
        np.array([0, 1, 2, 3, 9]),
        np.array([[7], [7], [VOCAB], [7], [7]]),
    )
    logits, cache = misuse(cache, *arguments)
    close(logits[0, 0], spec.logits([*ids(20), 7])[-1])
    assert np.isnan(logits[1:]).all() and np.isnan(model([[7]] * 5, cache)[0][1:]).all()
    out = jaxslide.generate(model, [[7]] * 5, cache=cache, max_new_tokens=2, stop_tokens=())
    assert out.lengths.tolist() == [2, 0, 0, 0, 0] and not out.tokens[1:].any()
    assert (out.finish_reason[1:] == jaxslide.FinishReason.INVALID).all()
