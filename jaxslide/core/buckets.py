"""Small helpers for keeping shapes few, so that compilations are few."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from jaxslide.core.checks import is_traced


def bucket(size: int, minimum: int = 1) -> int:
    """The next power of two, and at least `minimum`."""
    return max(minimum, 1 << max(int(size) - 1, 0).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: Shaped[Array, "..."], size: int, axis: int) -> Shaped[Array, "..."]:
    """Zeros at the end of one axis, up to `size`."""
    return jnp.pad(
        array, [(0, size - old if i == axis else 0) for i, old in enumerate(array.shape)]
    )


def resize_columns(
    array: Shaped[Array | np.ndarray, "batch old"], width: int
) -> Shaped[Array | np.ndarray, "batch new"]:
    """Cut or zero-pad to `width`. Concrete arrays go by the host, where no shape compiles."""
    xp: Any = jnp if is_traced(array) else np
    kept = xp.asarray(array)[:, :width]
    return xp.pad(kept, ((0, 0), (0, width - kept.shape[1])))
