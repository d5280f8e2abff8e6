"""Ring arithmetic. Position p lives in slot p % capacity; all else follows from a row's length.

A global layer's buffer, and the buffer of token ids, are rings that never get to wrap.
"""

from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

Length = TypeVar("Length", int, Array)


def slot_positions(
    slots: Int[Array, "..."], length: Int[Array, "..."], capacity: int
) -> Int[Array, "..."]:
    """The position that each slot holds once `length` tokens are written; negative if none."""
    last = length - 1
    return last - (last - slots) % capacity


def visible(
    queries: Int[Array, "..."],
    keys: Int[Array, "..."],
    window: int | None,
    ahead: Int[Array, "..."] | int = 0,
) -> Bool[Array, "..."]:
    """The one mask rule: query q sees key k when k was written and q - window < k <= q.

    The positions broadcast against each other. A query in an image also sees the rest of that
    image, which is the `ahead` positions after it. In a packed row both count from the start of the
    query's document, so the keys of earlier documents are below 0, like those never written.
    """
    seen = (keys >= 0) & (keys <= queries + ahead)
    return seen if window is None else seen & (keys > queries - window)


def earliest_length(furthest: Length, window: int, capacity: int) -> Length:
    """The least length at which a ring written up to `furthest` still has all that a query sees.

    Length 0 needs nothing, and so is always within reach.
    """
    has_wrapped = furthest > capacity  # a factor, so that ints and arrays take the same path
    return has_wrapped * (furthest - capacity + window - 1)


def read(
    buffer: Shaped[Array, "batch capacity"], starts: Int[Array, " batch"], width: int
) -> Shaped[Array, "batch width"]:
    """`width` entries of each row from `starts` on; the last entry repeats past the end."""
    return jnp.take_along_axis(buffer, starts[:, None] + jnp.arange(width), axis=1, mode="clip")
