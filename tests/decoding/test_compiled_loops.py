import jax
import pytest

import jaxslide
from jaxslide import Sampler, generate
from jaxslide.decoding.loop import decode
from jaxslide.decoding.prefill import chunked_prefill
from jaxslide.decoding.step import step
from jaxslide.ops import writes
from tests.support.checks import large_copies, long, lowered_loop, started
from tests.support.compilations import nothing_compiles
from tests.support.tiny import ids


def test_new_values_compile_nothing(model, other):
    def run(model, length, limit, stop_tokens, *values):
        names = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
        options = {"sampler": Sampler(**dict(zip(names, values, strict=True))), "key": length}
        generate(model, [ids(length)], max_new_tokens=limit, stop_tokens=stop_tokens, **options)

    run(model, 5, 20, None, 0.7, 64, 0.95, 0.1, 1.1)
    with nothing_compiles():
        run(other, 13, 31, [4, 5], 2, 7, 0.5, 0.2, 2)
        run(model, 1, 17, (), 1, 99, 0.1, 1, 0.5)


@pytest.mark.parametrize(
    "draft, batch",
    [
        pytest.param("plain", 1, marks=pytest.mark.colab),
        ("plain", 3),
        ("model", 1),
        ("lookup", 3),
        long("lookup", 1),
        long("model", 3),
    ],
)
def test_the_compiled_loops_update_the_cache_in_place(build, draft, batch):
    # One KV head and wide rings, so that a ring is larger than any weight or activation.
    model, _ = build(sliding_window=1500, head_dim=128, num_key_value_heads=1)
    drafts = {"lookup": jaxslide.LookupDraft(), "model": jaxslide.ModelDraft(model)}
    cache = model.init_cache(batch, 2048)
    programs = [
        lowered_loop(model, [[5]] * batch, cache=cache, draft=drafts.get(draft)),
        chunked_prefill.lower(model, cache, cache.lengths, chunk=16),
    ]
    for program in programs:
        compiled = program.compile()
        assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
        assert not large_copies(compiled, cache.layers[0].keys.size)

    # The control: a ring that is not donated has to be copied, and that is found.
    keys = cache.layers[0].keys
    write = writes.write.lower(keys, keys[:, :, :1], cache.lengths, cache.lengths, axis=2)
    assert large_copies(write.compile(), keys.size)


def test_prefill_needs_no_logits_and_no_more_memory_for_longer_prompts(build):
    model, _ = build(vocab_size=5003, max_position_embeddings=2**16)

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
