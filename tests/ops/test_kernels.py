"""The fused kernels against the portable path. Splash is interpreted; XLA stands in for cuDNN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide.ops import kernels
from jaxslide.ops.attention import attend
from jaxslide.ops.kv import KV, Positions
from tests.support import tiny
from tests.support.checks import close, long

KERNELS = {"splash": kernels.splash, "cudnn": partial(kernels.cudnn, implementation="xla")}


def inputs(time, slots=None):
    def normal(*shape):
        return jnp.asarray(rng.normal(size=(3, 2, *shape, 128)), jnp.float32)

    rng = np.random.default_rng(0)
    past = slots and KV(normal(slots), normal(slots))
    return normal(2, time) / 8, KV(normal(time), normal(time)), past


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("quantize", [False, True])
def test_with_a_ring_that_is_empty_part_full_and_wrapped(name, quantize):
    queries, chunk, past = inputs(130, slots=48)
    arguments = (queries, chunk, past.quantized() if quantize else past)
    arguments += (Positions(jnp.array([0, 17, 301])), 40)
    close(jax.jit(KERNELS[name], static_argnums=4)(*arguments), attend(*arguments), atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("window", [40, None])
@pytest.mark.parametrize("is_packed", [False, long(True)])
def test_without_a_cache_forwards_and_backwards(name, window, is_packed, monkeypatch):
    lengths = [[200], [1, 130, 69], [50, 78, 72]]
    origins = np.stack([np.repeat(np.cumsum(each) - each, each) for each in lengths])
    at = Positions(jnp.zeros(3, int), origins=jnp.asarray(origins) if is_packed else None)
    monkeypatch.setattr(kernels, "_SPLASH_BLOCK", 128)
    queries, chunk, _ = inputs(200)

    @partial(jax.jit, static_argnums=0)
    def pulled_back(kernel, queries, chunk):
        run = partial(kernel, past=None, at=at, window=window)
        y, pull_back = jax.vjp(run, queries, chunk)
        return y, pull_back(queries)

    jax.tree.map(close, *(pulled_back(each, queries, chunk) for each in (KERNELS[name], attend)))


def test_splash_in_a_model_across_a_wrap_after_a_rewind_and_with_padding(tmp_path):
    folder = tiny.Spec.create(head_dim=128).write(tmp_path)
    tokens = np.reshape(tiny.ids(2 * 128), (2, 128))
    mask = np.arange(128) >= np.array([[0], [123]])

    def read(attention):
        model = jaxslide.load(folder, dtype="bfloat16", attention=attention)
        first, cache = model(tokens, model.init_cache(2, 512), mask=mask)
        second, _ = model(tokens[::-1], cache.rewind([7, 2]), mask=mask[::-1])
        return np.concatenate([first, second], axis=1)

    ours, theirs = read("splash"), read("portable")
    assert 0 < abs(ours - theirs).mean() < 0.01  # other roundings in bfloat16, so it did run
    close(ours, theirs, atol=0.25)


def test_what_a_kernel_cannot_do_stays_portable(spec, folder):
    ids = [tiny.ids(130)]
    for name in ("splash", "cudnn"):
        model = jaxslide.load(folder, dtype="float32", attention=name)
        close(model(ids)[0][0], spec.logits(ids[0]))
    with pytest.raises(ValueError, match="attention must be one of"):
        jaxslide.load(folder, attention="flash")
