"""A Pallas TPU kernel for attention over the ring, in which each row reads only what it holds.

The lengths are known before the grid runs, so they choose which blocks are fetched. One step of the
grid absorbs one block of slots into the running softmax of one row and some of its KV heads.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import round_up
from jaxslide.ops.backend import compiled_or_interpreted
from jaxslide.ops.kv import KV
from jaxslide.ops.online_softmax import MASKED, QueryRows, Softmax
from jaxslide.ops.products import dot

_LANES = 128
# What one step holds, so that two steps fit the 16 MiB that a v5e gives a kernel.
_KEY_BYTES = 2**20
_QUERIES = 512
_SCORES = 2**19


def absorb_ring(
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Int[Array, " batch"],
    window: int | None,
) -> Softmax:
    """Absorb the visible slots of a local or a global layer's ring."""
    return compiled_or_interpreted(partial(_call, window=window), softmax, queries, past, lengths)


def _step_shape(rows: int, past: KV) -> tuple[int, int]:
    """The KV heads and the slots in one step. Decoding has few rows, so it takes all heads."""
    _, kv_heads, capacity, head_dim = past.keys.shape
    heads = kv_heads if kv_heads * rows <= _QUERIES else 1
    most = min(_KEY_BYTES // (heads * head_dim * past.keys.dtype.itemsize), _SCORES // rows, 2048)
    # Equal blocks, so that a ring of 1,032 slots is three of 384 and not three of 512.
    num_blocks = math.ceil(capacity / max(most, _LANES))
    return heads, min(round_up(math.ceil(capacity / num_blocks), _LANES), capacity)


def _call(
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Int[Array, " batch"],
    *,
    window: int | None,
    interpret: bool,
) -> Softmax:
    batch, kv_heads, rows, head_dim = queries.vectors.shape
    heads, block = _step_shape(rows, past)
    last_blocks = (jnp.clip(lengths, 1, past.capacity) - 1) // block

    def per_query(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, rows, array.shape[-1]), lambda b, h, *_: (b, h, 0, 0))

    # Past a row's last block the index stays the same, and then nothing is fetched.
    def slots_at(b: Array, h: Array, i: Array, lengths: Any, last_blocks: Any) -> tuple:
        return b, h, jnp.minimum(i, last_blocks[b]), 0

    def scales_at(b: Array, h: Array, i: Array, lengths: Any, last_blocks: Any) -> tuple:
        return b, 0, jnp.minimum(i, last_blocks[b])

    slots = pl.BlockSpec((None, heads, block, head_dim), slots_at)
    scales = pl.BlockSpec((None, kv_heads, block), scales_at)  # a tile cannot be one head's alone
    positions = pl.BlockSpec((None, rows, 1), lambda b, *_: (b, 0, 0))
    softmax_specs = jax.tree.map(per_query, softmax)
    return pl.pallas_call(
        partial(_kernel, capacity=past.capacity, window=window),
        out_shape=jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), softmax),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, kv_heads // heads, last_blocks.max() + 1),
            in_specs=[
                softmax_specs,
                per_query(queries.vectors),
                positions,
                jax.tree.map(lambda part: slots if part.ndim == 4 else scales, past),
            ],
            out_specs=softmax_specs,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="ragged_attention",
    )(
        lengths,
        last_blocks,
        softmax,
        queries.vectors.astype(past.dtype),
        queries.positions[:, :, None].astype(jnp.int32),
        past,
    )


def _kernel(
    lengths: Any,
    last_blocks: Any,
    before: Softmax,
    vectors: Any,
    positions: Any,
    past: KV,
    *results: Any,
    capacity: int,
    window: int | None,
) -> None:
    """The arguments are references to one step's blocks. The results are a `Softmax`."""
    softmax = Softmax(*results)
    row, head_group, i = (pl.program_id(axis) for axis in range(3))
    heads, block, head_dim = past.keys.shape
    dtype = vectors.dtype

    @pl.when(i == 0)
    def begin() -> None:
        for result, given in zip(softmax, before, strict=True):
            result[...] = given[...]

    @pl.when(i * block < lengths[row])
    def absorb_block() -> None:
        slots = i * block + lax.broadcasted_iota(jnp.int32, (1, block), 1)
        held = jnp.where(slots < capacity, ring.slot_positions(slots, lengths[row], capacity), -1)
        visible = ring.visible(positions[...], held, window)
        for head in range(heads):
            scaled = partial(_scaled, head=head_group * heads + head)
            scores = dot(vectors[head], past.keys[head], dtype, axes=(-1, -1))
            scores = jnp.where(visible, scaled(scores, past.key_scales), MASKED)
            peak = jnp.maximum(softmax.peak[head], scores.max(axis=-1, keepdims=True))
            weights = jnp.exp(scores - peak)
            decay = jnp.exp(softmax.peak[head] - peak)
            total = weights.sum(axis=-1, keepdims=True)
            weights = scaled(weights, past.value_scales)
            values = past.values[head].astype(dtype)
            if capacity % block:  # the last block ends in memory that may hold NaNs
                places = i * block + lax.broadcasted_iota(jnp.int32, (block, head_dim), 0)
                weights = jnp.where(visible, weights, 0)
                values = jnp.where(places < capacity, values, 0)
            weighted = dot(weights, values, dtype, axes=(-1, -2))
            softmax.peak[head] = peak
            softmax.total[head] = total + decay * softmax.total[head]
            softmax.weighted[head] = weighted + decay * softmax.weighted[head]


def _scaled(
    x: Float[Array, "rows block"], scales: Any, head: Int[Array, ""]
) -> Float[Array, "rows block"]:
    """`x` times one head's int8 scales, picked by a mask since packed rows cannot be indexed."""
    if scales is None:
        return x
    is_head = lax.broadcasted_iota(jnp.int32, scales.shape, 0) == head
    return x * jnp.where(is_head, scales[...].astype(jnp.float32), 0).sum(axis=0, keepdims=True)
