"""Checks on what callers give."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def is_traced(*trees: Any) -> bool:
    """Whether any value is abstract, so that the host can neither read it nor raise on it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_count(name: str, value: object, minimum: int) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        hint = " Under jax.jit it must be static." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.{hint}")
    return int(value)


def check_key(key: Array | None) -> Array:
    if key is None:
        return jax.random.key(0)
    is_typed = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    is_raw = getattr(key, "dtype", None) == np.uint32
    if np.ndim(key) != (0 if is_typed else 1 if is_raw else None):
        raise ValueError(f"key must be one key, like jax.random.key(0), not {key!r}.")
    return key
