"""Quantization schemes. Each states its shapes, its rounding and its expansion, here alone."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int4, Int8

Shape = tuple[int, ...]
GROUP = 32


class Scheme(NamedTuple):
    """A way to store floats as integers with scales. A stack of matrices keeps its first axis.

    Attributes:
        name: What `quantize=` calls it.
        dtype: The integers' dtype, by which a stored tensor is recognised.
        scale_dtype: The scales' dtype, or None if that is the model's.
        shapes: The shapes of the integers and of the scales, given that of the floats.
        output_axis: Where the integers and the scales have a matrix's outputs.
        quantize: From floats to integers and scales, for NumPy and JAX arrays alike.
        expand: From integers and scales back to float32.
    """

    name: str
    dtype: np.dtype
    scale_dtype: np.dtype | None
    shapes: Callable[[Shape], tuple[Shape, Shape]]
    output_axis: int
    quantize: Callable[[Any], tuple[Any, Any]]
    expand: Callable[[Any, Any], Any]


def _quantize_int8(
    x: Float[Array | np.ndarray, "*rows width"],
) -> tuple[Int8[Array | np.ndarray, "*rows width"], Float[Array | np.ndarray, "*rows"]]:
    xp: Any = x.__array_namespace__()
    x = x.astype(np.float32)
    # The scale is rounded up to a bfloat16, so that both dtypes share it and nothing is clipped.
    bits = (xp.abs(x).max(axis=-1) / np.float32(127)).view(np.uint32)
    scale = ((bits + 0xFFFF) >> 16 << 16).view(np.float32)
    return xp.rint(x / xp.where(scale > 0, scale, 1)[..., None]).astype(np.int8), scale


def _expand_int8(
    integers: Int8[Array | np.ndarray, "*rows width"], scale: Float[Array | np.ndarray, "*rows"]
) -> Float[Array | np.ndarray, "*rows width"]:
    return integers.astype(np.float32) * scale.astype(np.float32)[..., None]


INT8 = Scheme(
    name="int8",
    dtype=np.dtype(np.int8),
    scale_dtype=None,
    shapes=lambda shape: (shape, shape[:-1]),
    output_axis=0,
    quantize=_quantize_int8,
    expand=_expand_int8,
)
"""One scale for each vector: a row of a weight, or one key or value."""

# Where a group's largest weight may go. Q4_0 puts it at -8, weights that were trained for a
# symmetric grid have it at 7, and clipping it a little makes the steps finer for the others.
_PEAKS = (-8, -7, -8.6)
_FINE = 2**15  # the whole number that a group's largest weight is scaled to


def _int4_shapes(shape: Shape) -> tuple[Shape, Shape]:
    *stack, outputs, inputs = shape
    return (*stack, inputs // GROUP, GROUP, outputs), (*stack, inputs // GROUP, outputs)


def _quantize_int4(
    x: Float[Array | np.ndarray, "*stack outputs inputs"],
) -> tuple[
    Int4[Array | np.ndarray, "*stack groups 32 outputs"],
    Float[Array | np.ndarray, "*stack groups outputs"],
]:
    """Round each group to the one of a few grids that has the least squared error."""
    xp: Any = x.__array_namespace__()
    shape, _ = _int4_shapes(x.shape)
    x = x.astype(np.float32).mT.copy().reshape(shape)  # NumPy is faster on a copy
    low = x.min(axis=-2)
    high = x.max(axis=-2)
    unit = xp.where(high > -low, high, low) / _FINE
    is_tiny = xp.abs(unit) < 1e-30  # its reciprocal could overflow, and its scale is 0 in float16
    # In whole numbers the sums below are exact, so the order in which a device adds is no matter.
    x = xp.rint(x * (1 / xp.where(is_tiny, 1, unit))[..., None, :])

    def rounded(peak: Any) -> Any:
        return xp.clip(xp.rint(x * (peak / _FINE)), -8, 7)

    best_peak = best_scale = best_fit = xp.zeros_like(unit)
    for peak in _PEAKS:
        integers = rounded(np.float32(peak))
        overlap = (integers * x).sum(axis=-2)
        scale = overlap / xp.maximum((integers * integers).sum(axis=-2), 1)  # by least squares
        is_better = scale * overlap > best_fit
        best_peak = xp.where(is_better, np.float32(peak), best_peak)
        best_scale = xp.where(is_better, scale, best_scale)
        best_fit = xp.where(is_better, scale * overlap, best_fit)
    integers = rounded(best_peak[..., None, :]).astype(np.int8).astype(jnp.int4)
    return integers, (best_scale * unit).astype(np.float16)


def scaled_groups(
    integers: Int4[Array | np.ndarray, "*stack groups 32 outputs"],
    scale: Float[Array | np.ndarray, "*stack groups outputs"],
) -> Float[Array | np.ndarray, "*stack groups 32 outputs"]:
    """The weights of an int4 matrix, laid out as its integers are."""
    return integers.astype(np.float32) * scale.astype(np.float32)[..., None, :]


def _expand_int4(
    integers: Int4[Array | np.ndarray, "*stack groups 32 outputs"],
    scale: Float[Array | np.ndarray, "*stack groups outputs"],
) -> Float[Array | np.ndarray, "*stack outputs inputs"]:
    *stack, outputs, inputs = matrix_shape(integers)
    return scaled_groups(integers, scale).reshape(*stack, inputs, outputs).mT


INT4 = Scheme(
    name="int4",
    dtype=np.dtype(jnp.int4),
    scale_dtype=np.dtype(np.float16),  # as in Q4_0, of whose scales few are also a bfloat16
    shapes=_int4_shapes,
    output_axis=-1,
    quantize=_quantize_int4,
    expand=_expand_int4,
)
"""One scale for each 32 inputs of an output.

The outputs come last, since a TPU would otherwise widen a matrix in memory to scale it.
"""

SCHEMES = {scheme.name: scheme for scheme in [INT8, INT4]}  # from the widest to the narrowest
CACHE_SCHEMES = (INT8.name,)


def check_quantize(
    quantize: str | None, argument: str = "quantize", among: Iterable[str] = SCHEMES
) -> str | None:
    if quantize not in (None, *among):
        names = ", ".join(map(repr, among))
        raise ValueError(f"{argument} must be {names} or None, not {quantize!r}.")
    return quantize


def scale_name(weight_name: str) -> str:
    """The name of a quantized weight's scales."""
    return weight_name.removesuffix(".weight") + ".scale"


def scheme_of(integers: Any) -> Scheme:
    """The scheme that made an array of integers."""
    return next(scheme for scheme in SCHEMES.values() if scheme.dtype == integers.dtype)


def quantization_of(arrays: Iterable[Any]) -> str | None:
    """The name of the narrowest scheme among the arrays, or None if all are floats."""
    dtypes = {array.dtype for array in arrays}
    return next((name for name in reversed(SCHEMES) if SCHEMES[name].dtype in dtypes), None)


def matrix_shape(weight: Any) -> Shape:
    """The shape that a matrix or a stack of them has in floats, however it is stored."""
    if weight.dtype == INT4.dtype:
        *stack, groups, _, outputs = weight.shape
        return (*stack, outputs, groups * GROUP)
    return weight.shape


def device_bytes(shape: Shape, dtype: np.dtype) -> int:
    """An array's memory. A device packs int4 two to a byte, which `nbytes` ignores."""
    return math.prod(shape) * dtype.itemsize // (2 if dtype == INT4.dtype else 1)
