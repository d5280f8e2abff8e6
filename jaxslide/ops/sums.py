"""What the CPU's and the GPU's products share when they are written as sums."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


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
