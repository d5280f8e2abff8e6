"""Ring arithmetic. Position p lives in slot p % capacity; all else follows from a row's length.

A global layer's buffer, and the buffer of token ids, are rings that never get to wrap.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped


def slot_positions(
    slots: Int[Array, "..."], length: Int[Array, "..."], capacity: int
) -> Int[Array, "..."]:
    """The position that each slot holds once `length` tokens are written; negative if none."""
    last = length - 1
    return last - (last - slots) % capacity


def visible(
    queries: Int[Array, "batch queries"], keys: Int[Array, "batch keys"], window: int | None
) -> Bool[Array, "batch queries keys"]:
    """The one mask rule: query q sees key k when k was written and q - window < k <= q."""
    q, k = queries[:, :, None], keys[:, None, :]
    seen = (k >= 0) & (k <= q)
    return seen if window is None else seen & (k > q - window)


def holds_window(
    lengths: Int[Array, " batch"], furthest: Int[Array, " batch"], window: int, capacity: int
) -> Bool[Array, " batch"]:
    """Whether a ring written up to `furthest` still has all that a query at `lengths` sees."""
    oldest_needed = jnp.maximum(lengths - window + 1, 0)
    return (oldest_needed >= furthest - capacity) | (lengths == 0)


@partial(jax.jit, static_argnames=("axis", "wraps", "row_by_row"))
def write(
    ring: Shaped[Array, "batch ..."],
    chunk: Shaped[Array, "batch ..."],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    *,
    axis: int = 1,
    wraps: bool = False,
    row_by_row: bool = False,
) -> Shaped[Array, "batch ..."]:
    """Write the first `counts` entries of each row of `chunk` from position `starts` on.

    `lax.dynamic_update_slice` neither wraps nor takes a count. So a span of the chunk's width is
    read, patched and put back, and a second span at slot 0 takes whatever wrapped around.
    """
    capacity = ring.shape[axis]
    width = min(chunk.shape[axis], capacity)

    def write_row(ring: Array, chunk: Array, start: Array, count: Array, *row: Array) -> Array:
        """`ring` is one row, or all of them if `row` says which to write."""
        spans = [jnp.minimum(start % capacity, capacity - width)]
        if wraps and 1 < width < capacity:
            spans.append(jnp.zeros_like(start))
        for first in spans:
            offsets = slot_positions(first + jnp.arange(width), start + count, capacity) - start
            is_new = jnp.expand_dims(offsets >= 0, range(1, chunk.ndim - axis + 1))
            new = jnp.take(chunk, offsets, axis - 1, mode="clip").astype(ring.dtype)
            new = new[None] if row else new
            corner = [*map(jnp.int32, row)]
            corner += [jnp.int32(first if i == axis - 1 else 0) for i in range(chunk.ndim)]
            old = lax.dynamic_slice(ring, corner, new.shape)
            ring = lax.dynamic_update_slice(ring, jnp.where(is_new, new, old), corner)
        return ring

    if row_by_row:
        return lax.fori_loop(
            0, len(ring), lambda i, ring: write_row(ring, chunk[i], starts[i], counts[i], i), ring
        )
    return jax.vmap(write_row)(ring, chunk, starts, counts)


def read(
    buffer: Shaped[Array, "batch capacity"], starts: Int[Array, " batch"], width: int
) -> Shaped[Array, "batch width"]:
    """`width` entries of each row from `starts` on; the last entry repeats past the end."""
    return jnp.take_along_axis(buffer, starts[:, None] + jnp.arange(width), axis=1, mode="clip")
