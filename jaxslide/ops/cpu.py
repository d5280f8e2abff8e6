"""The forms in which XLA reads weights fast on a CPU, each with its reason.

Only `products` calls these, as the CPU's forms.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int8, Int16, Shaped

from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.ops.sums import product_rule, sum_together

_MAX_INTEGER_ROWS = 8  # beyond this, expanding the weight once is cheaper
_SUMS_PER_PASS = 4


def project(
    x: Float[Array, "rows inputs"], weight: Shaped[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    if weight.dtype == jnp.float32:
        return _product(x, weight)
    if weight.dtype == jnp.bfloat16 and len(x) > 1:
        return _product(x.astype(weight.dtype), weight)
    return _narrow_product(x, weight)


def take_rows(
    table: Shaped[Array, "vocab width"], ids: Int[Array, "*rows"]
) -> Shaped[Array, "*rows width"]:
    take = partial(jnp.take, table, ids, axis=0, mode="clip")
    # XLA gathers bfloat16 from a float32 copy of the table, unless it fuses the two.
    return _isolated((ids >= 0).any(), take) if table.dtype == jnp.bfloat16 else take()


def _isolated(needed: Array, compute: Callable[[], Array]) -> Array:
    """`compute()`, or zeros if not `needed`. The point is the branch, which XLA compiles apart.

    Otherwise it hoists the widening of a weight out of the decode loop, and reads the wide copy.
    """
    result = jax.eval_shape(compute)
    return lax.cond(needed, compute, lambda: jnp.zeros(result.shape, result.dtype))


def _product(x: Array, weight: Array) -> Array:
    def dot(a: Array, b: Array) -> Array:
        y = jnp.einsum("...ai,...bi->...ab", a, b, preferred_element_type=jnp.float32)
        # Fused into the next norm, the product becomes a scalar loop.
        return lax.optimization_barrier(y)

    if len(x) == 1 and len(weight) % 2 == 0:
        # As a stack of two, a step is a third faster on JAX 0.12, where that barrier is no help.
        return dot(weight.reshape(2, -1, x.shape[1]), jnp.stack([x, x])).reshape(1, -1)
    if 1 < len(x) <= 32:
        # With the weight on the left it is streamed, not repacked: twice as fast for few rows.
        return dot(weight, pad_axis(x, round_up(len(x), 4), axis=0)).T[: len(x)]
    return dot(x, weight)


@jax.custom_jvp
def _narrow_product(x: Array, weight: Array) -> Array:
    needed = (x != 0).any()
    if weight.dtype == jnp.bfloat16:
        # As a product, one bfloat16 row is ten times slower than two; as a sum it is streamed.
        x = x.astype(weight.dtype).astype(jnp.float32)
        return _isolated(needed, lambda: (weight.astype(jnp.float32) * x).sum(axis=1)[None])
    if not 0 < len(x) <= _MAX_INTEGER_ROWS:
        return _isolated(needed, lambda: _product(x, weight.astype(jnp.float32)))
    # 16 bits, since 8 cost 3% in perplexity. The second bound keeps any sum within 31 bits.
    size = jnp.abs(x)
    step = jnp.maximum(size.max(1, keepdims=True) / 32767, size.sum(1, keepdims=True) / 2**23)
    rounded = jnp.rint(x / jnp.where(step > 0, step, 1)).astype(jnp.int16)
    return _isolated(needed, partial(_integer_product, rounded, weight)) * step


@partial(_narrow_product.defjvp, symbolic_zeros=True)
def _differentiate_plainly(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _narrow_product(*primals), product_rule(_product, primals, tangents)


def _integer_product(
    x: Int16[Array, "rows inputs"], weight: Int8[Array, "outputs inputs"]
) -> Int[Array, "rows outputs"]:
    """Twice as fast as XLA's own int8 product.

    A reduction of several operands is the one form that it fuses, vectorises and threads. A plain
    sum would store every term first.
    """
    parts = jnp.split(weight, np.gcd(len(weight), -(-_SUMS_PER_PASS // len(x))))
    terms = [part.astype(jnp.int32) * row.astype(jnp.int32) for row in x for part in parts]
    return jnp.concatenate(sum_together(terms, axis=1)).reshape(len(x), -1)
