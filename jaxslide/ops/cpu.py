"""Products with the weights, in the forms that are fast on a CPU.

A product with narrow weights goes to `cpu_kernel`, together with the XLA form that runs without it.
Those forms stand in a branch, `or_zeros`, because XLA compiles a branch apart. Otherwise it would
hoist the widening of a weight out of the decode loop, and read the wide copy.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int4, Int8, Int16, Shaped

from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.core.quantization import INT4
from jaxslide.ops import cpu_bfloat16, cpu_kernel
from jaxslide.ops.backend import or_zeros
from jaxslide.ops.sums import product_rule, sum_together

_MAX_INTEGER_ROWS = 8  # up to this, the rows that meet int8 are rounded to 16 bits
_MAX_KERNEL_ROWS = 128  # beyond this, widening a weight once and XLA's own product are faster
_SUMS_PER_PASS = 4


def project(
    x: Float[Array, "rows inputs"], weight: Shaped[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    return _product(x, weight) if weight.dtype == jnp.float32 else _narrow_product(x, weight)


@jax.custom_jvp
def project_int4(
    x: Float[Array, "rows inputs"],
    weight: Int4[Array, "groups 32 outputs"],
    scale: Float[Array, "groups outputs"],
) -> Float[Array, "rows outputs"]:
    if not _takes_int4(weight, scale):
        return _int4_form(x, weight, scale)
    return cpu_kernel.product("int4", x, weight, scale, otherwise=_int4_form)


def _takes_int4(weight: Array, scale: Array) -> bool:
    """Whether the kernel does."""
    return scale.dtype == INT4.scale_dtype and weight.shape[-1] % cpu_kernel.INT4_OUTPUTS == 0


@partial(project_int4.defjvp, symbolic_zeros=True)
def _differentiate_expanded(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, weight, scale = primals
    dx, _, dscale = tangents

    def product(x: Array, scale: Array) -> Array:
        return _product(x, INT4.expand(weight, scale))

    return project_int4(*primals), _tangent(product, (x, scale), (dx, dscale))


def project_by_expert(
    x: Float[Array, "rows inputs"],
    experts: Int[Array, "tokens chosen"],
    weight: Array,
    scale: Array | None,
    otherwise: Callable[..., Array],
) -> Float[Array, "pairs outputs"]:
    """The kernel's product with a stack, or else `otherwise(x, experts, weight, scale)`.

    It rounds the rows as the products with one matrix do. Only int4 is given its `scale`.
    """

    def without_kernel(x: Array, weight: Array, *rest: Array) -> Array:
        return otherwise(x, rest[-1], weight, *rest[:-1])

    name = weight.dtype.name
    if scale is not None and not _takes_int4(weight, scale):
        return otherwise(x, experts, weight, scale)
    if weight.dtype == jnp.bfloat16:
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    if weight.dtype == jnp.int8 and len(experts) <= _MAX_INTEGER_ROWS:
        name = "int8_by_int16"
    stack = (weight,) if scale is None else (weight, scale)
    return cpu_kernel.product(f"{name}_experts", x, *stack, experts, otherwise=without_kernel)


def take(table: Array, ids: Int[Array, "*rows"], axis: int = 0) -> Array:
    plain = partial(jnp.take, table, ids, axis=axis, mode="clip")
    # XLA gathers bfloat16 and int4 from a wider copy of the table, unless it fuses the two.
    return or_zeros((ids >= 0).any(), plain) if table.dtype in (jnp.bfloat16, jnp.int4) else plain()


def for_many_rows(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """An operand of a large product. Where bfloat16 is emulated, float32 is twice as fast."""
    return x.astype(jnp.float32) if _emulates_bfloat16() else x


def _emulates_bfloat16() -> bool:
    return _has_instructions("bf16") is False


@functools.cache
def _has_instructions(name: str) -> bool | None:
    """Whether the CPU has them, or None if the system does not say."""
    info = Path("/proc/cpuinfo")
    return name.encode() in info.read_bytes() if info.exists() else None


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
    """A product with a bfloat16 or an int8 matrix."""
    has_many_rows = len(x) > _MAX_KERNEL_ROWS
    if weight.dtype == jnp.bfloat16:
        if has_many_rows and not _emulates_bfloat16():
            return _product(x.astype(weight.dtype), weight)
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        if has_many_rows:
            return _widened_form(x, weight)
        return cpu_kernel.product("bfloat16", x, weight, otherwise=_bfloat16_form)
    if 0 < len(x) <= _MAX_INTEGER_ROWS:
        return cpu_kernel.product("int8_by_int16", x, weight, otherwise=_integer_form)
    if has_many_rows and not _has_instructions("amx_int8"):
        return _widened_form(x, weight)
    return cpu_kernel.product("int8", x, weight, otherwise=_widened_form)


@partial(_narrow_product.defjvp, symbolic_zeros=True)
def _differentiate_plainly(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    if primals[1].dtype == jnp.bfloat16 and not _emulates_bfloat16():
        return _narrow_product(*primals), cpu_bfloat16.tangent(primals, tangents)
    return _narrow_product(*primals), _tangent(_product, primals, tangents)


def _tangent(product: Callable[[Array, Array], Array], primals: tuple, tangents: tuple) -> Array:
    """Outside a branch, every layer's weights would be widened before the backward pass begins."""
    widening_late = jax.checkpoint(lambda: product_rule(product, primals, tangents))
    return or_zeros(~jnp.isnan(primals[0]).all(), widening_late)


def _widened_form(x: Array, weight: Array) -> Array:
    return or_zeros((x != 0).any(), lambda: _product(x, weight.astype(jnp.float32)))


def _int4_form(x: Array, weight: Array, scale: Array) -> Array:
    def compute() -> Array:
        return lax.optimization_barrier(x @ INT4.expand(weight, scale).T)

    return or_zeros((x != 0).any(), compute)


def _bfloat16_form(x: Array, weight: Array) -> Array:
    if len(x) == 1:
        # As a product, one bfloat16 row is ten times slower than two; as a sum it is streamed.
        return or_zeros((x != 0).any(), lambda: (weight.astype(jnp.float32) * x).sum(axis=1)[None])
    return _product(x.astype(weight.dtype), weight)


def _integer_form(x: Array, weight: Array) -> Array:
    # 16 bits, since 8 cost 3% in perplexity. The second bound keeps any sum within 31 bits.
    size = jnp.abs(x)
    step = jnp.maximum(size.max(1, keepdims=True) / 32767, size.sum(1, keepdims=True) / 2**23)
    rounded = jnp.rint(x / jnp.where(step > 0, step, 1)).astype(jnp.int16)
    return or_zeros((x != 0).any(), partial(_integer_product, rounded, weight)) * step


def _integer_product(
    x: Int16[Array, "rows inputs"], weight: Int8[Array, "outputs inputs"]
) -> Int[Array, "rows outputs"]:
    """Twice as fast as XLA's own int8 product.

    A reduction of several operands is the one form that it fuses, vectorises and threads. A plain
    sum would store every term first.
    """
    sums_per_row = math.ceil(_SUMS_PER_PASS / len(x))
    parts = jnp.split(weight, math.gcd(len(weight), sums_per_row))
    terms = [part.astype(jnp.int32) * row.astype(jnp.int32) for row in x for part in parts]
    return jnp.concatenate(sum_together(terms, axis=1)).reshape(len(x), -1)
