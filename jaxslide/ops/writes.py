"""Writing a chunk into a ring, in place: keys and values, their scales, or token ids."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Int, Shaped

from jaxslide.core.buckets import pad_axis
from jaxslide.ops.backend import per_platform

_SHORT_CHUNK = 32  # a scatter moves one slot at a time, so a long chunk is better written whole


@partial(jax.jit, static_argnames=("axis", "wraps"))
def write(
    ring: Shaped[Array, "batch ..."],
    chunk: Shaped[Array, "batch ..."],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    *,
    axis: int = 1,
    wraps: bool = False,
) -> Shaped[Array, "batch ..."]:
    """Write the first `counts` entries of each row of `chunk`, from position `starts` on."""
    plain = partial(update_slices, axis=axis, wraps=wraps)
    scattered = partial(scatter, axis=axis)
    # Given the slices of all rows at once, an accelerator's compiler lays the ring out slot-major,
    # and then copies it in every step to read it head-major. Row by row is a loop, which costs too
    # much for a short chunk.
    row_by_row = partial(plain, row_by_row=True)
    width = chunk.shape[axis]
    is_short = width <= _SHORT_CHUNK
    is_many_short_rows = is_short and len(ring) > 1

    def on_gpu(*arguments: Array) -> Array:
        is_two_spans = is_short and width > 1 and wraps  # the ring would be copied between them
        return (scattered if is_many_short_rows or is_two_spans else row_by_row)(*arguments)

    def on_tpu(*arguments: Array) -> Array:
        # To update a slice of an int8 buffer, it would copy the buffer to other tiles.
        is_retiled = ring.dtype == jnp.int8 and (is_short or not wraps)
        written = (scattered if is_many_short_rows or is_retiled else row_by_row)(*arguments)
        return with_layout_constraint(written, Layout(tuple(range(written.ndim))))

    # To update a slice of bfloat16, an older CPU compiler widens the whole ring and narrows it.
    is_widened = ring.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
    on_cpu = partial(select, axis=axis) if is_widened and width == 1 else plain
    arguments = (ring, chunk, starts, counts)
    return per_platform(*arguments, cpu=on_cpu, gpu=on_gpu, tpu=on_tpu, default=plain)


def update_slices(
    ring: Shaped[Array, "batch ..."],
    chunk: Shaped[Array, "batch ..."],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    *,
    axis: int,
    wraps: bool,
    row_by_row: bool = False,
) -> Shaped[Array, "batch ..."]:
    """`write` with `lax.dynamic_update_slice`, which is the default on every back end.

    That neither wraps nor takes a count. So a span of the chunk's width is read, patched and put
    back, and a second span at slot 0 takes whatever wrapped around.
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
            start = start + skipped
            count = count - skipped
        slot = start % capacity
        # Each span's first slot, and the slot at which the chunk would begin as seen from there.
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
                new = new[None]
                corner = [jnp.int32(row), *corner]
            old = lax.dynamic_slice(ring, corner, new.shape)
            ring = lax.dynamic_update_slice(ring, jnp.where(is_new, new, old), corner)
        return ring

    if row_by_row:
        return lax.fori_loop(
            0, len(ring), lambda i, ring: write_row(ring, chunk[i], starts[i], counts[i], i), ring
        )
    return jax.vmap(partial(write_row, row=0))(ring, chunk, starts, counts)


def select(
    ring: Shaped[Array, "batch ..."],
    chunk: Shaped[Array, "batch ..."],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    *,
    axis: int,
) -> Shaped[Array, "batch ..."]:
    """`write` for a chunk of one entry, as one pass over the ring."""
    capacity = ring.shape[axis]
    is_new = (jnp.arange(capacity) == starts[:, None] % capacity) & (counts[:, None] > 0)
    others = [other for other in range(1, ring.ndim) if other != axis]
    bits = f"uint{8 * ring.dtype.itemsize}"  # as floats, each would be widened and rounded again
    new = chunk.astype(ring.dtype).view(bits)
    old = ring.view(bits)
    return jnp.where(jnp.expand_dims(is_new, others), new, old).view(ring.dtype)


def scatter(
    ring: Shaped[Array, "batch ..."],
    chunk: Shaped[Array, "batch ..."],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    *,
    axis: int,
) -> Shaped[Array, "batch ..."]:
    """`write` as one scatter. What is not kept is sent past the end, and dropped."""
    capacity = ring.shape[axis]
    offsets = jnp.arange(chunk.shape[axis])
    is_kept = (offsets < counts[:, None]) & (offsets >= counts[:, None] - capacity)
    slots = jnp.where(is_kept, (starts[:, None] + offsets) % capacity, capacity + offsets)
    *leading, _ = jnp.indices(chunk.shape[: axis + 1], sparse=True)
    places = (*leading, jnp.expand_dims(slots, range(1, axis)))
    return ring.at[places].set(chunk.astype(ring.dtype), mode="drop", unique_indices=True)
