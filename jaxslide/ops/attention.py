"""Attention over a cache and a new chunk, for prefill, decoding, verification and training alike.

Keys are absorbed a span at a time into a running softmax, so the cache is never concatenated with
the chunk, and no array of scores grows with the square of the sequence.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.ops import online_softmax
from jaxslide.ops.backend import or_zeros, per_platform
from jaxslide.ops.kv import KV, Positions, as_stored
from jaxslide.ops.online_softmax import MASKED, QueryRows, Softmax, absorb

QUERY_BLOCK = 256

AbsorbRing = Callable[[Softmax, QueryRows, KV, Int[Array, " batch"], int | None], Softmax]


@partial(jax.jit, static_argnames=("window", "absorb_ring"))
def attend(
    queries: Float[Array, "batch kv_heads group time head_dim"],
    chunk: KV,
    past: KV | None,
    at: Positions,
    window: int | None,
    absorb_ring: AbsorbRing = online_softmax.absorb_ring,
) -> Float[Array, "batch kv_heads group time head_dim"]:
    """Attend from a chunk to itself and to the ring `past`, which `absorb_ring` reads."""
    batch, kv_heads, group, time, head_dim = queries.shape
    chunk = as_stored(chunk, past)
    starts = at.starts
    block = min(time, QUERY_BLOCK)
    # How many of the chunk's keys one block of queries can see.
    reach = time if window is None else min(time, window - 1 + block + at.max_ahead)

    def attend_block(first: Array | int, vectors: Array) -> Array:
        offsets = first + jnp.tile(jnp.arange(block), group)
        rows = QueryRows(vectors.reshape(batch, kv_heads, -1, head_dim), starts[:, None] + offsets)
        oldest = jnp.clip(first + block + at.max_ahead - reach, 0, time - reach)
        keys = starts[:, None, None] + oldest + jnp.arange(reach)
        visible = at.visible(offsets, rows.positions[:, :, None], keys, window)
        softmax = absorb(None, rows, chunk.span(oldest, reach), visible)
        if past is not None:
            softmax = _absorb_differentiably(absorb_ring, window, softmax, rows, past, starts)
        return (softmax.weighted / softmax.total).reshape(vectors.shape)

    if time == block:
        return attend_block(0, queries)
    padded = round_up(time, block)
    blocks = pad_axis(queries, padded, axis=3).reshape(batch, kv_heads, group, -1, block, head_dim)
    inputs = jnp.arange(0, padded, block), jnp.moveaxis(blocks, 3, 0)
    outputs = lax.map(lambda args: jax.checkpoint(attend_block)(*args), inputs)
    return jnp.moveaxis(outputs, 0, 3).reshape(batch, kv_heads, group, padded, -1)[:, :, :, :time]


def attention_probabilities(
    queries: Float[Array, "batch kv_heads group time head_dim"],
    chunk: KV,
    past: KV | None,
    at: Positions,
    window: int | None,
) -> Float[Array, "batch time heads slots_then_chunk"]:
    """The weights that `attend` gives to each slot of `past` and each key of the chunk."""
    batch, _, _, time, _ = queries.shape
    keys = as_stored(chunk, past).keys
    columns = jnp.arange(time)
    positions = at.starts[:, None] + columns
    held = positions
    if past is not None:
        keys = jnp.concatenate([past.expanded().keys, keys], axis=2)
        in_ring = ring.slot_positions(jnp.arange(past.capacity), at.starts[:, None], past.capacity)
        held = jnp.concatenate([in_ring, positions], axis=1)
    visible = at.visible(columns, positions[:, :, None], held[:, None], window)
    scores = jnp.einsum("bhgtd,bhkd->bthgk", queries, keys, precision=lax.Precision.HIGHEST)
    scores = scores.reshape(batch, time, -1, held.shape[1])
    return jax.nn.softmax(jnp.where(visible[:, :, None], scores, MASKED))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _absorb_differentiably(
    absorb_ring: AbsorbRing,
    window: int | None,
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Int[Array, " batch"],
) -> Softmax:
    return absorb_ring(softmax, queries, past, lengths, window)


@_absorb_differentiably.defjvp
def _differentiate_every_slot(
    absorb_ring: AbsorbRing, window: int | None, primals: tuple, tangents: tuple
) -> tuple[Softmax, Softmax]:
    # Neither a loop of traced length nor a kernel has a reverse mode. Empty slots add nothing.
    plain = partial(online_softmax.absorb_ring, window=window, differentiable=True)
    return jax.jvp(plain, primals, tangents)


def cos_and_sin(
    angles: Float[Array, "*shape"], mesh: Mesh | None
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The cosines and sines of the rotary embedding's angles."""

    def plain(angles: Array) -> tuple[Array, Array]:
        return jnp.cos(angles), jnp.sin(angles)

    def on_cpu(angles: Array) -> tuple[Array, Array]:
        # Outside a branch they are fused into their users, and computed again for each head.
        return or_zeros(~jnp.isnan(angles).all(), partial(plain, angles))

    if mesh is not None:  # the branch's condition would be an all-reduce in every layer
        return plain(angles)
    return per_platform(angles, cpu=on_cpu, default=plain)
