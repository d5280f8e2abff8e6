"""Attention over a cache and a new chunk, for prefill, decoding, verification and training alike.

Keys are absorbed piece by piece into a running softmax, so the cache is never concatenated with
the chunk, and no array of scores grows with the square of the sequence.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxslide.core import int8, ring
from jaxslide.core.arrays import pad_axis, round_up
from jaxslide.ops.backend import dot

QUERY_BLOCK = 256
KEY_BLOCK = 512
_MASKED = -1e30  # finite, so that a piece with no visible key gives no NaN


class KV(NamedTuple):
    """One layer's keys and values: a chunk's, or the cache's, which may be int8 with scales."""

    keys: Shaped[Array, "batch kv_heads slots head_dim"]
    values: Shaped[Array, "batch kv_heads slots head_dim"]
    key_scales: Float[Array, "batch kv_heads slots"] | None = None
    value_scales: Float[Array, "batch kv_heads slots"] | None = None

    @property
    def dtype(self) -> jnp.dtype:
        return (self.keys if self.key_scales is None else self.key_scales).dtype

    def quantized(self) -> "KV":
        (keys, values), scales = zip(*map(int8.quantize, (self.keys, self.values)), strict=True)
        return KV(keys, values, *(scale.astype(self.dtype) for scale in scales))

    def expanded(self) -> "KV":
        if self.key_scales is None or self.value_scales is None:
            return self
        keys = int8.expand(self.keys, self.key_scales)
        values = int8.expand(self.values, self.value_scales)
        return KV(keys.astype(self.dtype), values.astype(self.dtype))


class Positions(struct.PyTreeNode):
    """Where a chunk begins, and how many later tokens each of its tokens sees, if any do."""

    starts: Int[Array, " batch"]
    ahead: Int[Array, "batch time"] | None = None
    max_ahead: int = struct.field(pytree_node=False, default=0)


class _Softmax(NamedTuple):
    """A softmax-weighted sum of values over the keys absorbed so far."""

    peak: Float[Array, "batch kv_heads group time 1"]
    total: Float[Array, "batch kv_heads group time 1"]
    weighted: Float[Array, "batch kv_heads group time head_dim"]


class _Queries(NamedTuple):
    vectors: Float[Array, "batch kv_heads group time head_dim"]
    positions: Int[Array, "batch time"]
    ahead: Int[Array, "batch time"] | None


@partial(jax.jit, static_argnames="window")
def attend(
    queries: Float[Array, "batch kv_heads group time head_dim"],
    chunk: KV,
    past: KV | None,
    at: Positions,
    window: int | None,
) -> Float[Array, "batch kv_heads group time head_dim"]:
    """Attend from a chunk to itself and to the ring `past`."""
    chunk, starts, time = as_stored(chunk, past), at.starts, queries.shape[3]
    block = min(time, QUERY_BLOCK)
    reach = time if window is None else min(time, window - 1 + block + at.max_ahead)

    def attend_block(first: Array | int, vectors: Array) -> Array:
        offsets = first + jnp.arange(block)
        ahead = None if at.ahead is None else jnp.take(at.ahead, offsets, axis=1, mode="clip")
        these = _Queries(vectors, starts[:, None] + offsets, ahead)
        oldest = jnp.clip(first + block + at.max_ahead - reach, 0, time - reach)
        positions = starts[:, None] + oldest + jnp.arange(reach)
        softmax = _absorb(None, these, _slice(chunk, oldest, reach), positions, window)
        if past is not None:
            softmax = _absorb_ring(softmax, these, past, starts, window)
        return softmax.weighted / softmax.total

    if time == block:
        return attend_block(0, queries)
    padded = round_up(time, block)
    blocks = pad_axis(queries, padded, axis=3)
    blocks = jnp.moveaxis(blocks.reshape(*queries.shape[:3], -1, block, queries.shape[4]), 3, 0)
    firsts = jnp.arange(0, padded, block)
    outputs = lax.map(lambda args: jax.checkpoint(attend_block)(*args), (firsts, blocks))
    return jnp.moveaxis(outputs, 0, 3).reshape(*queries.shape[:3], padded, -1)[:, :, :, :time]


def as_stored(chunk: KV, past: KV | None) -> KV:
    """Rounded as an int8 cache will round it, so that it does not matter where a chunk ends."""
    if past is None or past.key_scales is None:
        return chunk
    rounded = lax.stop_gradient(chunk).quantized().expanded()
    return jax.tree.map(lambda new, old: new + (old - lax.stop_gradient(old)), rounded, chunk)


def _slice(kv: KV, first: Array, size: int) -> KV:
    return jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, first, size, axis=2), kv)


def _grouped_dot(
    x: Float[Array, "batch kv_heads group time inner"], shared: Array, axis: int
) -> Float[Array, "batch kv_heads group time outer"]:
    """A group's heads are rows of one product, which reads the cache once and as it lies."""
    rows = x.reshape(*x.shape[:2], -1, x.shape[-1])
    return dot(rows, shared, shared.dtype, axes=(-1, axis)).reshape(*x.shape[:-1], -1)


def _absorb(
    softmax: _Softmax | None,
    queries: _Queries,
    kv: KV,
    positions: Int[Array, "batch keys"],
    window: int | None,
) -> _Softmax:
    kv = kv.expanded()
    mask = ring.visible(queries.positions, positions, window, queries.ahead)[:, None, None]
    scores = jnp.where(mask, _grouped_dot(queries.vectors, kv.keys, axis=-1), _MASKED)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    if softmax is not None:
        peak = jnp.maximum(peak, softmax.peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    weighted = _grouped_dot(weights, kv.values, axis=-2)
    if softmax is None:
        return _Softmax(peak, total, weighted)
    decay = jnp.exp(softmax.peak - peak)
    return _Softmax(peak, total + decay * softmax.total, weighted + decay * softmax.weighted)


def _absorb_ring(
    softmax: _Softmax,
    queries: _Queries,
    past: KV,
    lengths: Int[Array, " batch"],
    window: int | None,
) -> _Softmax:
    capacity = past.keys.shape[2]
    if window is None and capacity > KEY_BLOCK:
        return _absorb_filled_blocks(softmax, queries, past, lengths)
    positions = ring.slot_positions(jnp.arange(capacity), lengths[:, None], capacity)
    return _absorb(softmax, queries, past, positions, window)


def _absorb_blocks(
    softmax: _Softmax,
    queries: _Queries,
    past: KV,
    lengths: Int[Array, " batch"],
    num_slots: Array | int,
) -> _Softmax:
    capacity = past.keys.shape[2]

    def absorb_block(i: Array, softmax: _Softmax) -> _Softmax:
        first = jnp.minimum(i * KEY_BLOCK, capacity - KEY_BLOCK)
        slots = first + jnp.arange(KEY_BLOCK)
        positions = ring.slot_positions(slots, lengths[:, None], capacity)
        positions = jnp.where(slots >= i * KEY_BLOCK, positions, -1)  # the last block overlaps
        return _absorb(softmax, queries, _slice(past, first, KEY_BLOCK), positions, None)

    return lax.fori_loop(0, -(-num_slots // KEY_BLOCK), absorb_block, softmax)


@jax.custom_jvp
def _absorb_filled_blocks(
    softmax: _Softmax, queries: _Queries, past: KV, lengths: Int[Array, " batch"]
) -> _Softmax:
    """A global layer costs what it holds, not what was allocated."""
    return _absorb_blocks(softmax, queries, past, lengths, lengths.max())


@_absorb_filled_blocks.defjvp
def _differentiate_all_blocks(primals: tuple, tangents: tuple) -> tuple[_Softmax, _Softmax]:
    # A loop of traced length has no reverse mode. The empty blocks add nothing, so visit them too.
    capacity = primals[2].keys.shape[2]
    return jax.jvp(partial(_absorb_blocks, num_slots=capacity), primals, tangents)
