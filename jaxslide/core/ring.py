"""Ring arithmetic. Position p lives in slot p % capacity; all else follows from a row's length.

A global layer's buffer, and the buffer of token ids, are rings that never get to wrap.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxslide.core.arrays import pad_axis


def slot_positions(
    slots: Int[Array, "..."], length: Int[Array, "..."], capacity: int
) -> Int[Array, "..."]:
    """The position that each slot holds once `length` tokens are written; negative if none."""
    last = length - 1
    return last - (last - slots) % capacity


def visible(
    queries: Int[Array, "batch queries"],
    keys: Int[Array, "batch keys"],
    window: int | None,
    ahead: Int[Array, "batch queries"] | None = None,
) -> Bool[Array, "batch queries keys"]:
    """The one mask rule: query q sees key k when k was written and q - window < k <= q.

    A query in an image also sees the rest of that image, which is the `ahead` positions after it.
    """
    q, k = queries[:, :, None], keys[:, None, :]
    seen = (k >= 0) & (k <= (q if ahead is None else q + ahead[:, :, None]))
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
    if wraps and capacity // 2 < chunk.shape[axis] < capacity:  # one whole lap beats two spans
        chunk = pad_axis(chunk, capacity, axis)
    width = min(chunk.shape[axis], capacity)

    def write_row(ring: Array, chunk: Array, start: Array, count: Array, row: Array | int) -> Array:
        """Write one row's `chunk` into that `row` of `ring`, which under `vmap` is just the row."""
        if chunk.shape[axis - 1] > capacity:  # all but the last lap would be overwritten
            skipped = jnp.maximum(count - capacity, 0)
            chunk = lax.dynamic_slice_in_dim(chunk, skipped, width, axis - 1)
            start, count = start + skipped, count - skipped
        slot = start % capacity
        spans = [(jnp.minimum(slot, capacity - width), slot)]
        if wraps and 1 < width < capacity:
            spans.append((jnp.zeros_like(slot), slot - capacity))
        for first, chunk_begins in spans:
            offsets = first - chunk_begins + jnp.arange(width)
            offsets = offsets % capacity if width == capacity else offsets
            is_new = (offsets >= 0) & (offsets < count)
            is_new = jnp.expand_dims(is_new, range(1, chunk.ndim - axis + 1))
            # Rolled, since a gather would make a TPU lay the ring out anew.
            new = jnp.roll(chunk, chunk_begins - first, axis - 1).astype(ring.dtype)
            corner = [jnp.int32(first if i == axis - 1 else 0) for i in range(chunk.ndim)]
            if ring.ndim > chunk.ndim:
                new, corner = new[None], [jnp.int32(row), *corner]
            old = lax.dynamic_slice(ring, corner, new.shape)
            ring = lax.dynamic_update_slice(ring, jnp.where(is_new, new, old), corner)
        return ring

    if row_by_row:
        return lax.fori_loop(
            0, len(ring), lambda i, ring: write_row(ring, chunk[i], starts[i], counts[i], i), ring
        )
    return jax.vmap(partial(write_row, row=0))(ring, chunk, starts, counts)


def read(
    buffer: Shaped[Array, "batch capacity"], starts: Int[Array, " batch"], width: int
) -> Shaped[Array, "batch width"]:
    """`width` entries of each row from `starts` on; the last entry repeats past the end."""
    return jnp.take_along_axis(buffer, starts[:, None] + jnp.arange(width), axis=1, mode="clip")
