"""A recomputed block has the derivatives of the plain one, in every mode and order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.ops.recompute import recomputed
from tests.support.checks import close

X, W = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)


def summed(function):
    return lambda *arguments: function(*arguments).sum()


@pytest.mark.colab
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(summed(f), (0, 1)),
        lambda f: jax.jacfwd(f, 1),
        lambda f: jax.jacrev(f, 0),
        lambda f: jax.hessian(summed(f), 1),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacfwd(f, 1)),
        lambda f: jax.grad(summed(jax.grad(summed(f))), 1),
        lambda f: jax.grad(summed(jax.vmap(f, (1, None))), (0, 1)),
        lambda f: jax.vmap(jax.grad(summed(f), 1), (0, None)),
        lambda f: lambda x, w: jax.linearize(f, x, w)[1](w, x),
    ],
)
def test_every_derivative_is_that_of_the_plain_block(transform):
    def through(wrap):
        @jax.jit
        def function(x, w):
            def block(x, weights, count):
                y = jnp.sin(x @ weights["w"] * count + w[0])  # it also closes over `w`
                return y, {"unused": x * y}

            return wrap(block)(x, {"w": w}, jnp.int32(2))[0]

        return jax.jit(transform(function))(X, W)

    jax.tree.map(close, through(recomputed), through(lambda block: block))
