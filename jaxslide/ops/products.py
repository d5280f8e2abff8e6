"""Products with the weights and with the cache, in the form that each compiler reads them best."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int, Int4, Shaped

from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.core.quantization import INT4, INT8, scaled_groups
from jaxslide.ops import cpu, sums
from jaxslide.ops.backend import per_platform

FEW_ROWS = 8  # beyond this, widening an int8 matrix for cuBLAS should be the faster way
FEW_INT4_ROWS = 32  # the same for int4, whose widening is a greater share of its traffic
_MAX_CACHE_ROWS = 32  # the heads of a group, times the tokens of a verification
_TPU_TILE_ROWS = 8


def dot(a: Array, b: Array, dtype: jnp.dtype, *, axes: tuple[int, int]) -> Float[Array, "..."]:
    """Multiply two stacks of matrices along `axes`, with inputs in `dtype` and sums in float32."""
    stack = tuple(range(a.ndim - 2))
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        (((axes[0] % a.ndim,), (axes[1] % b.ndim,)), (stack, stack)),
        precision=_precision(dtype),
        preferred_element_type=jnp.float32,
    )


def large_dot(a: Array, b: Array, dtype: jnp.dtype, *, axes: tuple[int, int]) -> Array:
    """`dot`, where both matrices have many rows."""
    plain = partial(dot, dtype=dtype, axes=axes)

    def on_cpu(a: Array, b: Array) -> Array:
        a = cpu.for_many_rows(a.astype(dtype))
        b = cpu.for_many_rows(b.astype(dtype))
        return dot(a, b, a.dtype, axes=axes)

    return plain(a, b) if dtype == jnp.float32 else per_platform(a, b, cpu=on_cpu, default=plain)


def _precision(dtype: jnp.dtype) -> lax.Precision:
    """By default, TPUs and GPUs round float32 inputs to fewer bits."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


@partial(jax.jit, static_argnames="dtype")
def project(
    x: Float[Array, "*rows inputs"], weight: Array, dtype: jnp.dtype, scale: Array | None = None
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T`, with the product in `dtype` and the result in float32.

    A quantized weight comes with its `scale`.
    """
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if weight.dtype == INT4.dtype:
        y = _project_int4(rows, weight, scale, dtype)
    else:
        y = _project(rows, weight, dtype)
        y = y if scale is None else y * scale
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _project(
    rows: Float[Array, "rows inputs"], weight: Shaped[Array, "outputs inputs"], dtype: jnp.dtype
) -> Float[Array, "rows outputs"]:
    plain = partial(dot, dtype=dtype, axes=(-1, -1))

    def on_gpu(rows: Array, weight: Array) -> Array:
        if dtype != jnp.float32:
            return plain(rows, weight)
        if weight.dtype == jnp.int8 and 0 < len(rows) <= FEW_ROWS:
            return sums.gpu_product(rows, weight, -1)
        return plain(*_behind_barrier(rows, weight))

    on_tpu = partial(_on_matrix_unit, plain, dtype)
    return per_platform(rows, weight, cpu=cpu.project, gpu=on_gpu, tpu=on_tpu, default=plain)


def _project_int4(
    rows: Float[Array, "rows inputs"],
    weight: Int4[Array, "groups 32 outputs"],
    scale: Float[Array, "groups outputs"] | None,
    dtype: jnp.dtype,
) -> Float[Array, "rows outputs"]:
    def plain(rows: Array, weight: Array, scale: Array) -> Array:
        # Over both axes as they lie: after a reshape, the scaling would not fuse into the product.
        return jnp.tensordot(
            rows.reshape(len(rows), *weight.shape[:2]).astype(dtype),
            scaled_groups(weight, scale).astype(dtype),
            precision=_precision(dtype),
            preferred_element_type=jnp.float32,
        )

    def as_matrix(weight: Array, scale: Array) -> Any:
        return scaled_groups(weight, scale).reshape(-1, weight.shape[-1])

    def on_gpu(rows: Array, weight: Array, scale: Array) -> Array:
        # Here the scaling fuses into no product kernel, in either dtype, but it does into a sum.
        if 0 < len(rows) <= FEW_INT4_ROWS:
            # For an odd number of rows, XLA would transpose or widen the matrix in memory.
            even = lax.optimization_barrier(pad_axis(rows, round_up(len(rows), 2), axis=0))
            # So it would if few outputs had long sums, as in the projection of one KV head.
            segments = 32 if weight.shape[-1] <= 512 and rows.shape[1] >= 1536 else 8
            return sums.gpu_product(even, as_matrix(weight, scale), -2, segments)[: len(rows)]
        rows, weight, scale = _behind_barrier(rows, weight, scale)
        # Or it would keep a transposed copy of every matrix for as long as a loop runs.
        matrix = with_layout_constraint(as_matrix(weight, scale).astype(dtype), Layout((0, 1)))
        return dot(rows, matrix, dtype, axes=(-1, -2))

    on_tpu = partial(_on_matrix_unit, plain, dtype)
    return per_platform(
        rows, weight, scale, cpu=cpu.project_int4, gpu=on_gpu, tpu=on_tpu, default=plain
    )


def _on_matrix_unit(
    product: Callable[..., Array], dtype: jnp.dtype, rows: Array, *matrix: Array
) -> Array:
    """On a TPU, one row would become a multiplication and a sum, and leave that unit idle."""
    if len(rows) != 1:
        return product(rows, *matrix)
    padded = lax.optimization_barrier(pad_axis(rows.astype(dtype), _TPU_TILE_ROWS, axis=0))
    return product(padded, *matrix)[:1]


@jax.custom_jvp
def _behind_barrier(x: Float[Array, "rows inner"], *matrix: Array) -> tuple[Array, ...]:
    """The operands of a product that may go to cuBLAS, behind a barrier of their own.

    XLA otherwise joins the matrices that share an input, with a copy in every step. It may also
    widen every layer's integers before it begins with the first.
    """
    return lax.optimization_barrier((x, *matrix))


@partial(_behind_barrier.defjvp, symbolic_zeros=True)
def _pass_tangents(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The barrier's own derivative would make a gradient for the matrix, even for a frozen one.
    return _behind_barrier(*primals), tangents


def dot_with_cache(
    x: Float[Array, "batch kv_heads rows inner"], stored: Array, dtype: jnp.dtype, axis: int
) -> Float[Array, "batch kv_heads rows outer"]:
    """Multiply by a layer's keys or values, or by a span of them, along their `axis`."""
    plain = partial(dot, dtype=dtype, axes=(-1, axis))
    if x.shape[-2] > _MAX_CACHE_ROWS:
        return large_dot(x, stored, dtype, axes=(-1, axis))
    if dtype != jnp.float32:
        return plain(x, stored)

    def on_cpu(x: Array, stored: Array) -> Array:
        # On the left, the keys are streamed and not repacked.
        return plain(stored, x).swapaxes(-1, -2) if axis == -1 else plain(x, stored)

    return per_platform(
        x, stored, cpu=on_cpu, gpu=partial(sums.gpu_product, axis=axis), default=plain
    )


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


def look_up(
    table: Array, scale: Array | None, ids: Int[Array, "*rows"]
) -> Float[Array, "*rows width"]:
    """Rows of a matrix in float32. A quantized one comes with its `scale`."""
    if scale is None:
        return _take_rows(table, ids).astype(jnp.float32)
    if table.dtype == INT4.dtype:
        on_cpu = partial(cpu.take, axis=-1)
        plain = partial(jnp.take, axis=-1, mode="clip")
        integers = per_platform(table, ids.ravel(), cpu=on_cpu, default=plain)
        return INT4.expand(integers, plain(scale, ids.ravel())).reshape(*ids.shape, -1)
    return INT8.expand(_take_rows(table, ids), jnp.take(scale, ids, mode="clip"))


def _take_rows(
    table: Shaped[Array, "vocab width"], ids: Int[Array, "*rows"]
) -> Shaped[Array, "*rows width"]:
    plain = partial(jnp.take, axis=0, mode="clip")

    def on_tpu(table: Array, ids: Array) -> Array:
        # A single row is taken as a slice, for which an int8 table is first copied to other tiles.
        several = pad_axis(ids.ravel(), round_up(ids.size, _TPU_TILE_ROWS), axis=0)
        return plain(table, several)[: ids.size].reshape(*ids.shape, table.shape[1])

    return per_platform(table, ids, cpu=cpu.take, tpu=on_tpu, default=plain)
