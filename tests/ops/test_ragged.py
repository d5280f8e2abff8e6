"""The Pallas kernel in the TPU interpreter, where memory that was never written holds NaNs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jaxslide
from jaxslide.ops import ragged
from jaxslide.ops.attention import attend
from jaxslide.ops.backend import forced_forms
from jaxslide.ops.kv import KV, Positions
from tests.support import tiny
from tests.support.checks import close, is_greedy, long
from tests.support.compilations import traced_apart
from tests.support.machine import run_random_operations
from tests.support.rings import check_attention

with_kernel = partial(attend, absorb_ring=ragged.absorb_ring)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch, traced_apart(__name__):
        patch.setattr(ragged, "_KEY_BYTES", 0)  # the smallest block, of 128 slots
        patch.setattr(ragged, "_QUERIES", 32)
        yield


@pytest.fixture
def tpu_interpreter():
    with pltpu.force_tpu_interpret_mode(), forced_forms("tpu"):
        yield


@pytest.fixture(scope="module")
def fused(folder):
    return jaxslide.load(folder, dtype="float32", attention="ragged")


@pytest.mark.parametrize(
    ("time", "group", "quantize"),
    [
        (1, 4, False),
        pytest.param(5, 2, True, marks=pytest.mark.colab),
        (20, 2, False),
        long(1, 4, True),
        long(5, 2, False),
        long(20, 2, True),
    ],
)
@pytest.mark.parametrize(
    ("capacity", "window", "lengths"),
    [(264, 256, [0, 1, 130, 264, 265, 1000]), (384, None, [0, 127, 128, 129, 384])],
    ids=["local", "global"],
)
def test_against_numpy(tpu_interpreter, capacity, window, lengths, time, group, quantize):
    check_attention(with_kernel, lengths, capacity, window, time, group, quantize)


def test_a_row_reads_no_block_beyond_its_own_length(tpu_interpreter):
    lengths, ones = np.array([0, 128, 129, 512], np.int32), jnp.ones((4, 1, 1, 16))
    is_in_own_block = np.arange(512) < -(-lengths[:, None] // 128) * 128
    poisoned = ones * np.where(is_in_own_block, 1, np.nan)[:, None, :, None]
    inputs = ones[:, :, None], KV(ones, ones), KV(poisoned, poisoned), Positions(lengths), None
    close(with_kernel(*inputs), 1)
    assert np.isnan(attend(*inputs)[:3]).all()


@pytest.mark.long
def test_random_sequences_of_operations(tpu_interpreter, fused, spec):
    run_random_operations(fused, spec, examples=15, roomy=601)


@pytest.mark.long
def test_prefill_and_speculation_on_a_mesh(spec, folder):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    model = jaxslide.load(folder, dtype="float32", attention="ragged", mesh=mesh)
    prompts, draft = [tiny.ids(7) * 40, tiny.ids(3)], jaxslide.LookupDraft(min_match=1)
    out = jaxslide.generate(model, prompts, max_new_tokens=20, stop_tokens=(), draft=draft)
    for row, prompt in enumerate(prompts):
        is_greedy(spec, prompt, out, row)


@pytest.mark.long
def test_gradients_take_the_portable_path(fused, model):
    _, cache = model([tiny.ids(20)], model.init_cache(1, 600))
    gradient = jax.jit(jax.grad(lambda m: m([[5, 6]], cache)[0][0, -1, 7]))
    jax.tree.map(close, gradient(fused).params, gradient(model).params)
