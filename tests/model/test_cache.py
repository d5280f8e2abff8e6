import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import CacheError
from jaxslide.storage import orbax
from tests.support.checks import close, long, same_tree
from tests.support.machine import run_random_operations
from tests.support.tiny import GLOBAL, VOCAB, ids


def feed(model, cache, tokens, chunk):
    pieces = []
    for start in range(0, len(tokens), chunk):
        logits, cache = model([tokens[start : start + chunk]], cache)
        pieces.append(logits[0])
    return np.concatenate(pieces), cache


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


def test_random_sequences_of_operations(model, spec):
    run_random_operations(model, spec)


@pytest.mark.parametrize("max_length", [5, long(21), 531])
def test_any_max_length_is_kept_and_stored_without_spare_slots(model, spec, max_length, tmp_path):
    tokens = ids(max_length)
    _, cache = model([tokens[:-1]], model.init_cache(1, max_length))
    jaxslide.save_cache(model, cache, tmp_path / "cache")
    manifest = json.loads((tmp_path / "cache" / "jaxslide.json").read_text())
    stored = orbax.read(tmp_path / "cache" / orbax.ARRAYS, manifest)
    assert stored["layers.1.keys"].shape[2] == max_length

    restored = jaxslide.load_cache(model, tmp_path / "cache")
    same_tree(restored, cache)
    logits, full = model([tokens[-1:]], restored)
    close(logits[0, 0], spec.logits(tokens)[-1])
    assert full.max_length == max_length
    with pytest.raises(CacheError, match="do not fit"):
        model([[7]], full)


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


def test_misuse_under_a_trace_poisons_only_that_row_for_good(model, spec):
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
