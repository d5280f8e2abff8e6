"""Products of a few rows, written as sums so that XLA reads the matrix where it lies.

On a GPU, a float32 matrix product goes to cuBLAS, which needs int8 widened in memory first, and a
span of the cache copied. XLA fuses both into a reduction. bfloat16 has no need of this, since from
Ampere on XLA fuses them into its own product kernels. A CPU sums its int8 products likewise.
"""

import functools
import math
import operator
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
    x, matrix = primals
    dx, dmatrix = tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(product(dx, matrix.astype(np.float32)))
    if not isinstance(dmatrix, SymbolicZero):
        terms.append(product(x, dmatrix.astype(np.float32)))
    return functools.reduce(operator.add, terms)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def gpu_product(
    x: Float[Array, "*stack rows inner"],
    matrix: Shaped[Array, "*stack m n"],
    axis: int,
    max_segments: int = 8,
) -> Float[Array, "*stack rows outer"]:
    """Multiply each row of `x` with `matrix` along its `axis`, which is -1 or -2."""
    if axis == -1:
        return _summed_in_parts(x, matrix, axis, max_parts=8)
    # Long columns with few results would leave most of the GPU idle, so they are cut up.
    segments = math.gcd(x.shape[-1], max_segments)
    x = x.reshape(*x.shape[:-1], segments, -1).swapaxes(-2, -3)
    matrix = matrix.reshape(*matrix.shape[:-2], segments, -1, matrix.shape[-1])
    # Each part of a sum down columns takes up to a third of a block's shared memory.
    return _summed_in_parts(x, matrix, axis, max_parts=2).sum(axis=-3)


def _summed_in_parts(x: Array, matrix: Array, axis: int, max_parts: int) -> Array:
    """The rows are dealt into equal parts, which share one pass over the matrix.

    For a sum of one part, XLA would transpose the columns in memory. For several reductions, it
    would store what they have in common.
    """
    num_parts = max(count for count in range(1, max_parts + 1) if x.shape[-2] % count == 0)
    matrix = matrix[..., None, :, :].astype(jnp.float32)
    kept = -2 if axis == -1 else -1
    terms = [matrix * jnp.expand_dims(part, kept) for part in jnp.split(x, num_parts, axis=-2)]
    return jnp.concatenate(sum_together(terms, axis), axis=-2)


@partial(gpu_product.defjvp, symbolic_zeros=True)
def _differentiate_plainly(
    axis: int, max_segments: int, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    formula = "...ri,...oi->...ro" if axis == -1 else "...ri,...io->...ro"
    plain = partial(jnp.einsum, formula, precision=lax.Precision.HIGHEST)
    x, matrix = primals
    return gpu_product(x, matrix, axis, max_segments), product_rule(plain, primals, tangents)
