"""Quantization schemes. Each states its shapes, its rounding and its expansion, here alone."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int8

Shape = tuple[int, ...]


class Scheme(NamedTuple):
    """A way to store floats as integers with scales.

    Attributes:
        name: What `quantize=` calls it.
        dtype: The integers' dtype, by which a stored tensor is recognised.
        scale_shape: The shape of the scales, given the shape of the floats.
        quantize: From floats to integers and scales, for NumPy and JAX arrays alike.
        expand: From integers and scales back to float32.
    """

    name: str
    dtype: np.dtype
    scale_shape: Callable[[Shape], Shape]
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


INT8 = Scheme("int8", np.dtype(np.int8), lambda shape: shape[:-1], _quantize_int8, _expand_int8)
"""One scale for each vector: a row of a weight, or one key or value."""

SCHEMES = {scheme.name: scheme for scheme in [INT8]}


def check_quantize(quantize: str | None, argument: str = "quantize") -> str | None:
    if quantize not in (None, *SCHEMES):
        names = ", ".join(map(repr, SCHEMES))
        raise ValueError(f"{argument} must be {names} or None, not {quantize!r}.")
    return quantize


def scheme_of(integers: Any) -> Scheme:
    """The scheme that made an array of integers."""
    return next(scheme for scheme in SCHEMES.values() if scheme.dtype == integers.dtype)


def quantization_of(arrays: Iterable[Any]) -> str | None:
    """The name of the scheme that some of the arrays are stored in, or None if all are floats."""
    dtypes = {array.dtype for array in arrays}
    return next((name for name, scheme in SCHEMES.items() if scheme.dtype in dtypes), None)
