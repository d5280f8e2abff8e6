"""Small helpers for keeping shapes few, so that compilations are few."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped


def is_traced(*trees: Any) -> bool:
    """Whether any value is abstract, so that the host can neither read it nor raise on it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def bucket(size: int, minimum: int = 1) -> int:
    """The next power of two, and at least `minimum`."""
    return max(minimum, 1 << max(int(size) - 1, 0).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def check_count(name: str, value: object, minimum: int) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        hint = " Under jax.jit it must be static." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.{hint}")
    return int(value)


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
