"""Calling `cpu_kernel.cc`, in the programs that can hold it.

Whether a program can is known only when it is lowered, so the product is a JAX primitive that
carries its XLA form with it. The kernel runs on one CPU device, outside `vmap` and `jax.export`.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float

from jaxslide.core.quantization import matrix_shape
from jaxslide.ops import cpu_build

Form = Callable[..., Array]

# `with enabled("0"):` does what the variable does, which is how the tests compare the two.
enabled = jax.make_user_context(os.environ.get("JAXSLIDE_CPU_KERNEL") or "1")
INT4_OUTPUTS = 32  # an int4 matrix must have a multiple of this


def is_enabled() -> bool:
    if enabled.value not in ("0", "1"):
        raise ValueError(f"JAXSLIDE_CPU_KERNEL must be 0 or 1, not {enabled.value!r}.")
    return enabled.value == "1"


def why_unused(num_devices: int) -> str | None:
    """Why programs for so many CPU devices have XLA's forms, or None if they have the kernel."""
    if not is_enabled():
        return "JAXSLIDE_CPU_KERNEL is 0"
    if num_devices != 1:  # XLA cannot split a foreign call, and would gather the weights for it
        return "it runs on one device only"
    if cpu_build.library() is None:
        return "it could not be built" if cpu_build.compiler() else "there is no C++ compiler"
    return None


def product(
    name: str, x: Float[Array, "rows inputs"], *matrix: Array, otherwise: Form
) -> Float[Array, "rows outputs"]:
    """The kernel's function of this `name`, or else `otherwise(x, *matrix)`."""
    if not is_enabled() or not x.size:
        return otherwise(x, *matrix)
    return _product.bind(x.astype(jnp.float32), *matrix, name=name, otherwise=otherwise)


def _result(x: Any, weight: Any, *scale: Any, **params: Any) -> Any:
    return x.update(shape=(x.shape[0], matrix_shape(weight)[0]))


def _lower_with_xla(context: Any, *operands: Any, name: str, otherwise: Form) -> Any:
    return mlir.lower_fun(otherwise, multiple_results=False)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, name: str, otherwise: Form) -> Any:
    module = context.module_context
    # An exported program may be run where this library is not.
    is_exported = module.lowering_parameters.for_export
    if is_exported or why_unused(getattr(module.axis_context, "num_devices", 0)):
        return _lower_with_xla(context, *operands, name=name, otherwise=otherwise)
    return jax.ffi.ffi_lowering(_registered(f"jaxslide_{name}"))(context, *operands)


@functools.cache
def _registered(name: str) -> str:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(cpu_build.library(), name)))
    return name


def _map(operands: Any, axes: Any, name: str, otherwise: Form) -> tuple[Array, int]:
    return jax.vmap(otherwise, in_axes=tuple(axes))(*operands), 0


_product = Primitive("jaxslide_product")
_product.def_impl(lambda *operands, name, otherwise: otherwise(*operands))
_product.def_abstract_eval(_result)
mlir.register_lowering(_product, _lower_with_xla)
mlir.register_lowering(_product, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_product] = _map
