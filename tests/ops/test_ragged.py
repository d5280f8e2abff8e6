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
from tests.support.checks import close, is_greedy
from tests.support.machine import run_random_operations
from tests.support.rings import check_attention

pytestmark = pytest.mark.medium
with_kernel = partial(attend, absorb_ring=ragged.absorb_ring)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ragged, "_KEY_BYTES", 0)  # the smallest block, of 128 slots
        patch.setattr(ragged, "_QUERIES", 32)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture
def tpu_interpreter():
    with pltpu.force_tpu_interpret_mode(), forced_forms("tpu"):
        yield


@pytest.fixture(scope="module")
def model(shallow):
    return jaxslide.load(shallow.folder, dtype="float32", attention="ragged")


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("time", "group"), [(1, 4), (5, 2), (20, 2)])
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
def test_random_sequences_of_operations(tpu_interpreter, model, shallow):
    run_random_operations(model, shallow.spec, examples=15, roomy=601)


@pytest.mark.long
def test_prefill_and_speculation_on_a_mesh(shallow):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    model = jaxslide.load(shallow.folder, dtype="float32", attention="ragged", mesh=mesh)
    prompts, draft = [tiny.ids(7) * 40, tiny.ids(3)], jaxslide.LookupDraft(min_match=1)
    out = jaxslide.generate(model, prompts, max_new_tokens=20, stop_tokens=(), draft=draft)
    for row, prompt in enumerate(prompts):
        is_greedy(shallow.spec, prompt, out, row)


@pytest.mark.long
def test_gradients_take_the_portable_path(model, shallow):
    _, cache = shallow.model([tiny.ids(20)], model.init_cache(1, 600))
    gradient = jax.jit(jax.grad(lambda m: m([[5, 6]], cache)[0][0, -1, 7]))
    jax.tree.map(close, gradient(model).params, gradient(shallow.model).params)
