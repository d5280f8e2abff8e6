import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.core.quantization import INT8


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_rounding_never_clips_and_survives_zero_rows(convert):
    x = np.random.default_rng(0).normal(size=(50, 33)) * np.logspace(-8, 8, 50)[:, None]
    x[7] = 0
    integers, scale = map(np.asarray, INT8.quantize(convert(x.astype(np.float32))))
    assert (abs(INT8.expand(integers, scale) - x) <= 0.5001 * scale[:, None]).all()
    assert (np.delete(abs(integers).max(axis=1), 7) >= 126).all()
    assert (scale.astype(jnp.bfloat16).astype(np.float32) == scale).all()
