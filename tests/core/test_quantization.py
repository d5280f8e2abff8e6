import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.core.quantization import INT4, INT8


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_rounding_never_clips_and_survives_zero_rows(convert):
    x = np.random.default_rng(0).normal(size=(50, 33)) * np.logspace(-8, 8, 50)[:, None]
    x[7] = 0
    integers, scale = map(np.asarray, INT8.quantize(convert(x.astype(np.float32))))
    assert (abs(INT8.expand(integers, scale) - x) <= 0.5001 * scale[:, None]).all()
    assert (np.delete(abs(integers).max(axis=1), 7) >= 126).all()
    assert (scale.astype(jnp.bfloat16).astype(np.float32) == scale).all()


@pytest.mark.parametrize("largest", [-8, 7])
def test_int4_finds_the_grid_that_weights_already_lie_on(largest):
    rng = np.random.default_rng(0)
    integers = rng.integers(-7, 8, (40, 3, 32))
    integers[:, :, 5], integers[0, 0] = largest, 0
    x = (integers * rng.normal(0, 0.01, (40, 3, 1)).astype(np.float16).astype(float)).reshape(
        40, 96
    )
    assert (INT4.expand(*INT4.quantize(x.astype(np.float32))) == x).all()


def test_int4_is_closer_than_q4_0_and_the_same_on_a_device():
    gguf = pytest.importorskip("gguf")
    x = np.random.default_rng(0).standard_t(5, (200, 256)).astype(np.float32) * 0.02
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind)
    ours = INT4.expand(*INT4.quantize(x))
    errors = [((each - x) ** 2).reshape(-1, 32).sum(axis=1) for each in (ours, theirs)]
    assert errors[0].sum() < 0.93 * errors[1].sum() and (errors[0] < 1.01 * errors[1]).all()
    assert (INT4.expand(*jax.jit(INT4.quantize)(x)) == ours).all()
