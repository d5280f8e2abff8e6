import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.ops import products
from tests.support.checks import close


@pytest.mark.parametrize("num_rows", [1, 2, 5, 8, 9, 40])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_every_form_of_the_product_and_its_gradient(num_rows, dtype):
    rng = np.random.default_rng(num_rows)
    weight = rng.integers(-127, 128, (6, 21504))
    x = rng.normal(size=(num_rows, 21504)).astype(jnp.bfloat16).astype(np.float32)
    weight[0], x[0] = 127, 1  # the largest sum that the 27B's width allows
    y, pull_back = jax.vjp(
        lambda x: products.project(x, weight.astype(jnp.dtype(dtype)), jnp.dtype("float32")), x
    )
    exact = x.astype(np.float64) @ weight.T
    assert (abs(y - exact) < 5e-3 * abs(exact).max(axis=1, keepdims=True)).all()
    close(pull_back(np.ones_like(y))[0][0], weight.sum(axis=0), atol=2)
