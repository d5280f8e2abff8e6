"""Products with the weights and with the cache, in the form that each compiler reads them best."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.ops import cpu, gpu
from jaxslide.ops.backend import per_platform

FEW_ROWS = 8  # beyond this, widening an int8 matrix for cuBLAS should be the faster way
_MAX_CACHE_ROWS = 32  # the heads of a group, times the tokens of a verification
_TPU_TILE_ROWS = 8


def dot(a: Array, b: Array, dtype: jnp.dtype, *, axes: tuple[int, int]) -> Float[Array, "..."]:
    """Multiply two stacks of matrices along `axes`, with inputs in `dtype` and sums in float32."""
    stack = tuple(range(a.ndim - 2))
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        (((axes[0] % a.ndim,), (axes[1] % b.ndim,)), (stack, stack)),
        # By default, TPUs and GPUs round float32 inputs to fewer bits.
        precision=lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


@partial(jax.jit, static_argnames="dtype")
def project(
    x: Float[Array, "*rows inputs"], weight: Shaped[Array, "outputs inputs"], dtype: jnp.dtype
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T`, with the product in `dtype` and the result in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    plain = partial(dot, dtype=dtype, axes=(-1, -1))

    def on_tpu(rows: Array, weight: Array) -> Array:
        if len(rows) != 1:
            return plain(rows, weight)
        # One row would become a multiplication and a sum, and leave the matrix unit idle.
        padded = lax.optimization_barrier(pad_axis(rows.astype(dtype), _TPU_TILE_ROWS, axis=0))
        return plain(padded, weight)[:1]

    def on_gpu(rows: Array, weight: Array) -> Array:
        if dtype != jnp.float32:
            return plain(rows, weight)
        if weight.dtype == jnp.int8 and 0 < len(rows) <= FEW_ROWS:
            return gpu.product(rows, weight, -1)
        return plain(gpu.for_one_matrix(rows, weight), weight)

    y = per_platform(rows, weight, cpu=cpu.project, gpu=on_gpu, tpu=on_tpu, default=plain)
    return y.reshape(*x.shape[:-1], len(weight))


def dot_with_cache(
    x: Float[Array, "batch kv_heads rows inner"], stored: Array, dtype: jnp.dtype, axis: int
) -> Float[Array, "batch kv_heads rows outer"]:
    """Multiply by a layer's keys or values, or by a span of them, along their `axis`."""
    plain = partial(dot, dtype=dtype, axes=(-1, axis))
    if dtype != jnp.float32 or x.shape[-2] > _MAX_CACHE_ROWS:
        return plain(x, stored)
    return per_platform(x, stored, gpu=partial(gpu.product, axis=axis), default=plain)


def sum_rows(
    x: Float[Array, "batch kv_heads rows slots"], dtype: jnp.dtype
) -> Float[Array, "batch kv_heads rows 1"]:
    """The sum of each row of attention weights, which are about to be multiplied in `dtype`."""
    plain = partial(jnp.sum, axis=-1, keepdims=True)

    def on_tpu(x: Array) -> Array:
        # In prefill a plain sum is modelled at twice the cost of both of attention's products.
        ones = jnp.ones((*x.shape[:2], x.shape[3], _TPU_TILE_ROWS), dtype)
        return dot(x, ones, dtype, axes=(-1, -2))[..., :1]

    return plain(x) if x.shape[2] <= _MAX_CACHE_ROWS else per_platform(x, tpu=on_tpu, default=plain)


def take_rows(
    table: Shaped[Array, "vocab width"], ids: Int[Array, "*rows"]
) -> Shaped[Array, "*rows width"]:
    plain = partial(jnp.take, axis=0, mode="clip")

    def on_tpu(table: Array, ids: Array) -> Array:
        # A single row is taken as a slice, for which an int8 table is first copied to other tiles.
        several = pad_axis(ids.ravel(), round_up(ids.size, _TPU_TILE_ROWS), axis=0)
        return plain(table, several)[: ids.size].reshape(*ids.shape, table.shape[1])

    return per_platform(table, ids, cpu=cpu.take_rows, tpu=on_tpu, default=plain)
