"""The derivative of a bfloat16 product, for a CPU that multiplies bfloat16 natively.

JAX would multiply a float32 cotangent by the weight, which a CPU first widens in memory. This
product rounds the cotangent instead, as a TPU does. It is a primitive, since `custom_vjp` has no
forward mode and `linear_call` no batching.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float


def tangent(primals: tuple, tangents: tuple) -> Float[Array, "rows outputs"]:
    """That of `x @ weight.T`. The tangent of either may be a symbolic zero."""
    x, weight = primals
    dx, dweight = tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(_product.bind(dx.astype(jnp.float32), weight, axis=1))
    if not isinstance(dweight, SymbolicZero):
        terms.append(_plain(x, dweight, axis=1))
    return sum(terms[1:], start=terms[0])


def _plain(x: Array, weight: Array, *, axis: int) -> Array:
    """Multiply each row of `x` with `weight` along its `axis`."""
    axes = (((1,), (axis,)), ((), ()))
    y = lax.dot_general(x.astype(jnp.bfloat16), weight, axes, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(y)  # fused into the next norm, it becomes a scalar loop


def _result_shape(x: Any, weight: Any, *, axis: int) -> Any:
    return x.update(shape=(x.shape[0], weight.shape[1 - axis]))


def _transpose(cotangent: Any, x: Any, weight: Array, *, axis: int) -> tuple[Array, None]:
    return _product.bind(ad.instantiate_zeros(cotangent), weight, axis=1 - axis), None


def _batch(operands: Any, axes: Any, *, axis: int) -> tuple[Array, int]:
    return jax.vmap(partial(_plain, axis=axis), in_axes=tuple(axes))(*operands), 0


_product = Primitive("jaxslide_bfloat16_product")
_product.def_impl(_plain)
_product.def_abstract_eval(_result_shape)
mlir.register_lowering(_product, mlir.lower_fun(_plain, multiple_results=False))
batching.primitive_batchers[_product] = _batch
ad.primitive_transposes[_product] = _transpose
ad.defjvp(
    _product,
    lambda dx, x, weight, *, axis: _product.bind(dx, weight, axis=axis),
    lambda dweight, x, weight, *, axis: _plain(x, dweight, axis=axis),
)
