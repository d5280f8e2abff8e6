"""What the CPU's and the GPU's products share when they are written as sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Shaped


def sum_together(terms: Sequence[Array], axis: int) -> list[Array]:
    """The sum of each array along `axis`, as one reduction, which XLA fuses into one pass."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    dimensions = [axis % terms[0].ndim]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), dimensions)


def product_rule(
    product: Callable[[Array, Array], Array], primals: tuple, tangents: tuple
) -> Array:
    """The tangent of `product(x, matrix)`. An int8 or frozen matrix has no term in it."""
    (x, matrix), (dx, dmatrix) = primals, tangents
    pairs = [pair for pair in ((dx, matrix), (x, dmatrix)) if SymbolicZero not in map(type, pair)]
    changes = [product(a, b.astype(np.float32)) for a, b in pairs]
    return sum(changes[1:], changes[0])


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def product(
    x: Float[Array, "*stack rows inner"], matrix: Shaped[Array, "*stack m n"], axis: int
) -> Float[Array, "*stack rows outer"]:
    """Multiply each row of `x` with `matrix` along its `axis`, which is -1 or -2."""
    if axis == -1:
        return _summed_in_parts(x, matrix, axis, max_parts=8)
    # Long columns with few results would leave most of the GPU idle, so they are cut into pieces.
    pieces = math.gcd(x.shape[-1], 8)
    x = x.reshape(*x.shape[:-1], pieces, -1).swapaxes(-2, -3)
    matrix = matrix.reshape(*matrix.shape[:-2], pieces, -1, matrix.shape[-1])
    # Each part of a sum down columns takes up to a third of a block's shared memory.
    return _summed_in_parts(x, matrix, axis, max_parts=2).sum(axis=-3)


def _summed_in_parts(x: Array, matrix: Array, axis: int, max_parts: int) -> Array:
    """The rows are dealt into equal parts, which share one pass over the matrix.

    For a sum of one part, XLA would transpose the columns in memory. For several reductions, it
    would store what they have in common.
    """
    num_parts = max(count for count in range(1, max_parts + 1) if x.shape[-2] % count == 0)
    matrix, kept = matrix[..., None, :, :].astype(jnp.float32), -2 if axis == -1 else -1
    terms = [matrix * jnp.expand_dims(part, kept) for part in jnp.split(x, num_parts, axis=-2)]
    return jnp.concatenate(sum_together(terms, axis), axis=-2)


@partial(product.defjvp, symbolic_zeros=True)
def _differentiate_plainly(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    formula = "...ri,...oi->...ro" if axis == -1 else "...ri,...io->...ro"
    plain = partial(jnp.einsum, formula, precision=lax.Precision.HIGHEST)
    x, matrix = primals
    return product(x, matrix, axis), product_rule(plain, primals, tangents)
