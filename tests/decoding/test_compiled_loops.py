import jax
import pytest

import jaxslide
from jaxslide import Sampler, generate
from jaxslide.decoding.loop import decode
from jaxslide.decoding.prefill import chunked_prefill
from jaxslide.decoding.step import step
from tests.support.checks import compilations, large_copies, lowered_loop, started
from tests.support.tiny import SHALLOW, ids

pytestmark = pytest.mark.medium


def test_new_values_compile_nothing(model, other):
    def run(model, length, limit, seed, stop_tokens, **sampler):
        options = {"sampler": Sampler(**sampler), "key": jax.random.key(seed)}
        return generate(
            model, [ids(length)], max_new_tokens=limit, stop_tokens=stop_tokens, **options
        )

    with compilations() as first:
        run(
            model,
            5,
            20,
            0,
            None,
            temperature=0.7,
            top_k=64,
            top_p=0.95,
            min_p=0.1,
            repetition_penalty=1.1,
        )
    with compilations() as later:
        run(
            other,
            13,
            31,
            1,
            [4, 5],
            temperature=2,
            top_k=7,
            top_p=0.5,
            min_p=0.2,
            repetition_penalty=2,
        )
        run(
            model, 1, 17, 2, (), temperature=1, top_k=99, top_p=0.1, min_p=1, repetition_penalty=0.5
        )
    assert first and not later


@pytest.mark.parametrize("draft", ["plain", "lookup", "model"])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_compiled_loops_update_the_cache_in_place(build, draft, batch):
    # One KV head and wide rings, so that a ring is larger than any weight or activation.
    model, _ = build(layer_types=SHALLOW, sliding_window=1500, head_dim=128, num_key_value_heads=1)
    drafts = {"lookup": jaxslide.LookupDraft(), "model": jaxslide.ModelDraft(model)}
    cache = model.init_cache(batch, 2048)
    state = started(model, [[5]] * batch, cache=cache, draft=drafts.get(draft))
    programs = [
        lowered_loop(model, state),
        chunked_prefill.lower(model, cache, cache.lengths, chunk=16),
    ]
    for program in programs:
        compiled = program.compile()
        assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
        assert not large_copies(compiled, cache.layers[0].keys.size)


def test_prefill_needs_no_logits_and_no_more_memory_for_longer_prompts(build):
    model, _ = build(layer_types=SHALLOW, vocab_size=5003, max_position_embeddings=2**16)

    def compiled(capacity):
        cache = model.init_cache(1, capacity)
        return chunked_prefill.lower(model, cache, cache.lengths, chunk=256).compile()

    short, long = compiled(2048), compiled(2**16)
    assert (
        long.memory_analysis().temp_size_in_bytes < 1.1 * short.memory_analysis().temp_size_in_bytes
    )
    assert ",5003]" not in long.as_text()


def test_the_loop_exits_as_soon_as_every_row_has_stopped(model, spec, monkeypatch):
    steps = []

    def counted(*arguments):
        jax.debug.callback(lambda: steps.append(1))
        return step(*arguments)

    monkeypatch.setattr("jaxslide.decoding.loop.step", counted)
    state = started(model, [ids(5)], stop_tokens=spec.greedy(ids(5), 3)[2:])
    jax.block_until_ready(jax.jit(lambda: decode.__wrapped__(model, None, state, 256))())
    assert len(steps) == 4  # three choices, and reading the stop token into the cache
