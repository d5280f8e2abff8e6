"""The online softmax, which absorbs keys and values a span at a time, and reading a ring into it.

Of a global layer's buffer only the filled part is read, so that empty slots cost nothing. Shapes
are static and the filled length is not, so a CPU and a TPU loop over blocks. A GPU would wait for
the host at each trip of such a loop, so it branches instead.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import bucket
from jaxslide.ops.backend import per_platform
from jaxslide.ops.kv import KV
from jaxslide.ops.products import dot_with_cache, sum_rows

MASKED = -1e30  # finite, so that a span with no visible key gives no NaN
KEY_BLOCK = 512
_LARGE_KEY_BLOCK = 2048
_SCORES_PER_BLOCK = 2**24  # 64 MiB, which stays in a TPU's on-chip memory
_LARGE_RING = 512 * 128  # slots times the width of a head
FEW_QUERIES = 64  # for each KV head. Up to this, all scores together are smaller than the cache

Lengths = Int[Array, " batch"]


class QueryRows(NamedTuple):
    """The heads that share a KV head are rows of one product, which reads the cache once."""

    vectors: Float[Array, "batch kv_heads rows head_dim"]
    positions: Int[Array, "batch rows"]


class Softmax(NamedTuple):
    """A softmax-weighted sum of values over the keys absorbed so far."""

    peak: Float[Array, "batch kv_heads rows 1"]
    total: Float[Array, "batch kv_heads rows 1"]
    weighted: Float[Array, "batch kv_heads rows head_dim"]


def absorb(
    softmax: Softmax | None,
    queries: QueryRows,
    kv: KV,
    visible: Bool[Array, "batch rows_or_1 slots"],
) -> Softmax:
    """Add the visible slots of `kv` to `softmax`, or begin with them."""
    scores = _scaled(dot_with_cache(queries.vectors, kv.keys, kv.dtype, axis=-1), kv.key_scales)
    scores = jnp.where(visible[:, None], scores, MASKED)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    if softmax is not None:
        peak = jnp.maximum(peak, softmax.peak)
    weights = jnp.exp(scores - peak)
    total = sum_rows(weights, kv.dtype)
    weighted = dot_with_cache(_scaled(weights, kv.value_scales), kv.values, kv.dtype, axis=-2)
    if softmax is None:
        return Softmax(peak, total, weighted)
    decay = jnp.exp(softmax.peak - peak)
    return Softmax(peak, total + decay * softmax.total, weighted + decay * softmax.weighted)


def _scaled(
    x: Float[Array, "batch kv_heads rows slots"],
    scales: Float[Array, "batch kv_heads slots"] | None,
) -> Float[Array, "batch kv_heads rows slots"]:
    """An int8 cache's scales go on the scores and weights, so the cache is read as it is stored."""
    return x if scales is None else x * scales[:, :, None]


def absorb_ring(
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Lengths,
    window: int | None,
    differentiable: bool = False,
) -> Softmax:
    """Absorb the visible slots of a local or a global layer's ring."""
    if window is None and past.capacity > KEY_BLOCK:
        absorb_global = _absorb_all_blocks if differentiable else _absorb_filled
        return absorb_global(softmax, queries, past, lengths)

    def absorb_first(count: int) -> Softmax:
        held = ring.slot_positions(jnp.arange(count), lengths[:, None, None], past.capacity)
        visible = ring.visible(queries.positions[:, :, None], held, window)
        return absorb(softmax, queries, past.span(0, count), visible)

    def on_cpu() -> Softmax:
        # A short text leaves most of a ring empty, and reading that is up to a third of a step.
        # A prompt's first chunk finds all of it empty.
        if queries.vectors.shape[2] > FEW_QUERIES:
            return lax.cond(lengths.max() == 0, lambda: softmax, absorb_whole)
        quarter = past.capacity // 4
        return lax.cond(lengths.max() <= quarter, partial(absorb_first, quarter), absorb_whole)

    absorb_whole = partial(absorb_first, past.capacity)
    if past.capacity * past.keys.shape[3] < _LARGE_RING:
        return absorb_whole()
    return per_platform(cpu=on_cpu, default=absorb_whole)


def _absorb_filled(softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths) -> Softmax:
    """Absorb the slots of a global layer that the longest row has filled."""
    num_queries = math.prod(queries.vectors.shape[:-1])
    # The largest power of two whose scores fit.
    fitting = 1 << (max(_SCORES_PER_BLOCK // num_queries, KEY_BLOCK).bit_length() - 1)
    large = min(fitting, _LARGE_KEY_BLOCK, past.capacity)
    rows, head_dim = queries.vectors.shape[2:]
    is_decoding = rows <= FEW_QUERIES * math.ceil(head_dim / 256)  # a wider head, a larger cache
    plain = partial(_loop_over_blocks, block=KEY_BLOCK)
    return per_platform(
        softmax,
        queries,
        past,
        lengths,
        gpu=_switch_over_prefixes if is_decoding else partial(_branch_over_runs, block=large),
        tpu=partial(_loop_over_blocks, block=large),
        cpu=_loop_over_rows if is_decoding and len(lengths) > 1 else plain,
        default=plain,
    )


def _absorb_all_blocks(softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths) -> Softmax:
    """The same result from a loop of fixed length, which has a reverse mode."""
    absorb_block = _block_absorber(queries, past, lengths, KEY_BLOCK)
    return lax.fori_loop(0, math.ceil(past.capacity / KEY_BLOCK), absorb_block, softmax)


def _loop_over_blocks(
    softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths, block: int
) -> Softmax:
    absorb_block = _block_absorber(queries, past, lengths, block)
    return lax.fori_loop(0, -(-lengths.max() // block), absorb_block, softmax)


def _loop_over_rows(softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths) -> Softmax:
    """Absorb each row's own blocks in turn, so that a short row does not pay for a long one.

    A CPU copies a block before it multiplies, and the copy of one row's stays in its cache.
    """
    block = KEY_BLOCK // 4
    counts = -(-lengths // block)
    ends = jnp.cumsum(counts)

    def absorb_next(i: Array, softmax: Softmax) -> Softmax:
        row = (i >= ends).sum()

        def take(rows: Array) -> Array:
            # To slice bfloat16 itself, an older compiler would widen the whole buffer.
            bits = rows.view(jnp.uint16) if rows.dtype == jnp.bfloat16 else rows
            return lax.dynamic_slice_in_dim(bits, row, 1).view(rows.dtype)

        before, query, own, length = jax.tree.map(take, (softmax, queries, past, lengths))
        after = _block_absorber(query, own, length, block)(i - (ends - counts)[row], before)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
        return jax.tree.map(put, softmax, after)

    return lax.fori_loop(0, ends[-1], absorb_next, softmax)


def _branch_over_runs(
    softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths, block: int
) -> Softmax:
    """One branch for each binary digit of the count of blocks: 13 are runs of 8, 4 and 1.

    Each run is a loop of fixed length, for which a GPU does not wait.
    """
    absorb_block = _block_absorber(queries, past, lengths, block)
    count = -(-lengths.max() // block)

    def absorb_run(size: int, softmax: Softmax) -> Softmax:
        first = count % size  # the shorter runs have come before
        return lax.fori_loop(0, size, lambda i, softmax: absorb_block(first + i, softmax), softmax)

    for digit in range(math.ceil(past.capacity / block).bit_length()):
        size = 1 << digit
        softmax = lax.cond(count & size, partial(absorb_run, size), lambda same: same, softmax)
    return softmax


def _switch_over_prefixes(
    softmax: Softmax, queries: QueryRows, past: KV, lengths: Lengths
) -> Softmax:
    """Absorb one span, whose size is the next power of two, with a few kernels at any length.

    XLA would pad a span of any other size in memory, so the whole of such a buffer is two spans.
    """
    # Always 0, but not known to be: a GPU copies a static slice, and fuses a dynamic one.
    zero = jnp.minimum(lengths[0], 0)
    powers = (1 << power for power in range(past.capacity.bit_length()))
    sizes = [size for size in powers if size >= KEY_BLOCK]
    prefixes = [partial(_absorb_span, softmax, queries, past, lengths, zero, n) for n in sizes]

    def absorb_whole() -> Softmax:
        done = sizes[-1]
        # Without the barrier, XLA joins the keys of the two spans, and copies one of them for it.
        begun, same = lax.optimization_barrier((prefixes[-1](), queries))
        rest = bucket(past.capacity - done)
        return _absorb_span(begun, same, past, lengths, zero + past.capacity - rest, rest, done)

    whole = [absorb_whole] if sizes[-1] < past.capacity else []
    return lax.switch((lengths.max() > jnp.array(sizes)).sum(), [*prefixes, *whole])


def _block_absorber(
    queries: QueryRows, past: KV, lengths: Lengths, block: int
) -> Callable[[Array, Softmax], Softmax]:
    """The body of a loop over blocks. The last block overlaps the one before it, if it must."""

    def absorb_block(i: Array, softmax: Softmax) -> Softmax:
        # A TPU copies an int8 buffer unless it can prove that a block begins with a tile.
        unit = math.gcd(block, past.capacity)
        first = unit * jnp.minimum(i * (block // unit), (past.capacity - block) // unit)
        return _absorb_span(softmax, queries, past, lengths, first, block, done=i * block)

    return absorb_block


def _absorb_span(
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Lengths,
    first: Int[Array, ""],
    size: int,
    done: Int[Array, ""] | int = 0,
) -> Softmax:
    """Absorb `size` slots from `first` on, except those below `done`."""
    slots = first + jnp.arange(size)
    length = lengths[:, None, None]
    # With no window, every query of a chunk sees the same stored keys as its first query.
    visible = ring.visible(length, ring.slot_positions(slots, length, past.capacity), None)
    return absorb(softmax, queries, past.span(first, size), visible & (slots >= done))
