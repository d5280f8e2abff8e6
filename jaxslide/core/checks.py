"""What the public functions use to check their arguments, inside a caller's `jax.jit` or outside.

Outside a trace, arguments become NumPy arrays, which compile nothing, and a failed check raises.
Under a trace no value can be read, so a failed check marks its row as invalid instead. This is the
only module that asks which is the case.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key, PyTree


def _is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def array_module(*values: Any) -> ModuleType:
    """NumPy, or `jax.numpy` if any of the values is traced."""
    return jnp if _is_traced(values) else np


def as_array(value: Any) -> Any:
    """A NumPy array, unless the value is traced."""
    return array_module(value).asarray(value)


def known_value(value: Any) -> np.ndarray | None:
    """The value on the host, or None if it is traced."""
    return None if _is_traced(value) else np.asarray(value)


def known_max(values: Int[Array | np.ndarray, " batch"], default: int) -> int:
    """The largest of the values, or `default` if they are traced."""
    return default if _is_traced(values) else int(np.asarray(values).max())


def is_deleted(tree: PyTree) -> bool:
    """Whether any of the arrays has been donated."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return any(array.is_deleted() for array in arrays if not _is_traced(array))


def call_donating(jitted: Callable[..., Any], *arguments: PyTree, **static: Any) -> Any:
    """Call a jitted function that donates an argument, without the donation under a trace.

    Under `vmap`, a result has one more axis than a cache that was not mapped, so JAX would warn
    that the cache's buffers are of no use.
    """
    if _is_traced(arguments):
        jitted = _without_donation(jitted, tuple(static))
    return jitted(*arguments, **static)


@functools.cache
def _without_donation(jitted: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(jitted, static_argnames=static)  # only the outermost jit donates


def if_traced(traced: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `traced` if any of its arguments is, and else `otherwise`."""

    @functools.wraps(otherwise)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (traced if _is_traced(args, kwargs) else otherwise)(*args, **kwargs)

    return either


def map_in_turn(function: Callable[[PyTree], PyTree], xs: PyTree, closure: PyTree) -> PyTree:
    """`lax.map` of a function that also reads `closure`, for which one item's memory is enough.

    Outside a trace it is a Python loop, so that the number of items compiles nothing.
    """
    count = len(jax.tree.leaves(xs)[0])
    if count > 1 and _is_traced(xs, closure):
        return jax.lax.map(function, xs)
    results = [function(jax.tree.map(operator.itemgetter(i), xs)) for i in range(count)]
    return jax.tree.map(lambda *parts: as_array(parts), *results)


def require(
    ok: Bool[Array | np.ndarray, "*rows"], error: Callable[[int], Exception]
) -> Bool[Array | np.ndarray, "*rows"]:
    """Raise `error(row)` for the first row that is not `ok`.

    Under a trace this cannot raise, so the caller has to mark rows by the `ok` that is returned.
    """
    known = known_value(ok)
    if known is not None and not known.all():
        raise error(int(known.argmin()))
    return ok


def check_count(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        hint = " Under jax.jit it must be static." if _is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.{hint}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is {int(value):,}, and the limit is {maximum:,}. Lower it.")
    return int(value)


def check_assignment(owner: object, name: str, options: Iterable[str]) -> None:
    """Refuse to set one of the `options` that `owner` was made with, which would do nothing."""
    attribute = getattr(type(owner), name, None)
    if name in options and getattr(attribute, "fset", None) is None:
        kind = type(owner).__name__
        raise AttributeError(f"`{name}` cannot be assigned. Give it as an argument of {kind}.")


def as_pytree(function: Any, name: str) -> Any:
    """A function that `jax.jit` takes as an argument. A pytree's arrays are then traced."""
    if not callable(function):
        raise ValueError(f"{name} must be a function, not {function!r:.60}.")
    is_plain = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if is_plain else function


def check_keys(keys: Any) -> Key[Array, "..."]:
    """Typed keys, from a key or a seed, or from an array or a list of those. None is seed 0."""
    if keys is None:
        return jax.random.key(0)
    if isinstance(keys, numbers.Integral):  # JAX would drop a seed's further bits
        return jax.random.key(np.uint32(check_count("A seed for key", keys, 0, 2**32 - 1)))
    if isinstance(keys, list | tuple) and keys:
        return jnp.stack([check_key(key) for key in keys])
    if isinstance(keys, Array) and jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return keys
    if isinstance(keys, Array | np.ndarray) and jnp.issubdtype(keys.dtype, jnp.signedinteger):
        seeds = known_value(keys)
        if seeds is None:
            return jnp.vectorize(jax.random.key)(keys)
        return check_keys(seeds.tolist())
    try:
        return jax.random.wrap_key_data(keys)  # from `jax.random.PRNGKey`
    except (TypeError, AttributeError):
        raise ValueError(f"key must be a seed or a jax.random.key, not {keys!r}.") from None


def check_row_keys(key: Any, batch_size: int) -> Key[Array, "..."]:
    """One key for all rows, or one for each."""
    keys = check_keys(key)
    if keys.ndim > 1:
        raise ValueError(
            f"key must be one key or one for each prompt, not {list(keys.shape)} keys."
        )
    if keys.ndim == 1:
        check_one_for_each_row("key", len(keys), batch_size)
    return keys


def check_one_for_each_row(name: str, count: int, batch_size: int) -> None:
    if count != batch_size:
        raise ValueError(
            f"{name} has {count} values, and the batch size is {batch_size}. Give one value for "
            "all prompts, not in a list, or a list with one for each prompt."
        )


def check_key(key: Any) -> Key[Array, ""]:
    typed = check_keys(key)
    if typed.ndim:
        raise ValueError(f"key must be one key, like jax.random.key(0), not {key!r}.")
    return typed
