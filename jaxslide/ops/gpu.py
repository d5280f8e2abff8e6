"""A GPU's float32 products of a few rows, which read a matrix where it lies.

As a matrix product each would go to cuBLAS, which needs int8 widened in memory first, and a span of
the cache copied. XLA fuses both into a reduction. bfloat16 has no need of this, since from Ampere
on XLA fuses them into its own product kernels.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxslide.ops.sums import product_rule, sum_together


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


@jax.custom_jvp
def together(x: Float[Array, "rows inner"], *matrix: Array) -> tuple[Array, ...]:
    """The operands of a product that may go to cuBLAS, behind a barrier of their own.

    XLA otherwise joins the matrices that share an input, with a copy in every step. It may also
    widen every layer's integers before it begins with the first.
    """
    return lax.optimization_barrier((x, *matrix))


@partial(together.defjvp, symbolic_zeros=True)
def _pass_tangents(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The barrier's own derivative would make a gradient for the matrix, even for a frozen one.
    return together(*primals), tangents
