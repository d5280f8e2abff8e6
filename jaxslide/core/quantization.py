"""Rounding to int8 with one scale per vector: a row of a weight, or one key or value."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8


def check(quantize: str | None, name: str = "quantize") -> str | None:
    if quantize not in (None, "int8"):
        raise ValueError(f"{name} must be 'int8' or None, not {quantize!r}.")
    return quantize


def quantize(
    x: Float[Array | np.ndarray, "*rows width"],
) -> tuple[Int8[Array, "*rows width"], Float[Array, "*rows"]]:
    """The integers, and scales that bfloat16 holds exactly, so that both dtypes share them."""
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    x = x.astype(np.float32)
    bits = (xp.abs(x).max(axis=-1) / np.float32(127)).view(np.uint32)
    scale = ((bits + 0xFFFF) >> 16 << 16).view(np.float32)  # rounded up, so that nothing clips
    return xp.rint(x / xp.where(scale > 0, scale, 1)[..., None]).astype(np.int8), scale


def expand(
    integers: Int8[Array | np.ndarray, "*rows width"], scale: Float[Array | np.ndarray, "*rows"]
) -> Float[Array, "*rows width"]:
    """The inverse of `quantize`, in float32."""
    values: Any = integers.astype(np.float32) * scale.astype(np.float32)[..., None]
    return values
