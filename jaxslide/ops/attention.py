"""Attention over a cache and a new chunk, for prefill, decoding, verification and training alike.

Keys are absorbed piece by piece into a running softmax, so the cache is never concatenated with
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
_LARGE_RING = 512 * 128  # slots times the width of a head

AbsorbRing = Callable[[Softmax, QueryRows, KV, Int[Array, " batch"], int | None], Softmax]


def _absorb_ring(
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Int[Array, " batch"],
    window: int | None,
    absorb_global: Callable[..., Softmax] = online_softmax.absorb_filled,
) -> Softmax:
    if window is None and past.capacity > online_softmax.KEY_BLOCK:
        return absorb_global(softmax, queries, past, lengths)

    def absorb_first(count: int) -> Softmax:
        held = ring.slot_positions(jnp.arange(count), lengths[:, None, None], past.capacity)
        visible = ring.visible(queries.positions[:, :, None], held, window)
        return absorb(softmax, queries, past.span(0, count), visible)

    def on_cpu() -> Softmax:
        # A short text leaves most of a ring empty, and reading that is up to a third of a step.
        # A prompt's first chunk finds all of it empty.
        if queries.vectors.shape[2] > online_softmax.FEW_QUERIES:
            return lax.cond(lengths.max() == 0, lambda: softmax, absorb_whole)
        quarter = past.capacity // 4
        return lax.cond(lengths.max() <= quarter, partial(absorb_first, quarter), absorb_whole)

    absorb_whole = partial(absorb_first, past.capacity)
    if past.capacity * past.keys.shape[3] < _LARGE_RING:
        return absorb_whole()
    return per_platform(cpu=on_cpu, default=absorb_whole)


@partial(jax.jit, static_argnames=("window", "absorb_ring"))
def attend(
    queries: Float[Array, "batch kv_heads group time head_dim"],
    chunk: KV,
    past: KV | None,
    at: Positions,
    window: int | None,
    absorb_ring: AbsorbRing = _absorb_ring,
) -> Float[Array, "batch kv_heads group time head_dim"]:
    """Attend from a chunk to itself and to the ring `past`, which `absorb_ring` reads."""
    batch, kv_heads, group, time, head_dim = queries.shape
    chunk, starts = as_stored(chunk, past), at.starts
    block = min(time, QUERY_BLOCK)
    reach = time if window is None else min(time, window - 1 + block + at.max_ahead)

    def attend_block(first: Array | int, vectors: Array) -> Array:
        offsets = first + jnp.tile(jnp.arange(block), group)
        these = QueryRows(vectors.reshape(batch, kv_heads, -1, head_dim), starts[:, None] + offsets)
        ahead = 0 if at.ahead is None else jnp.take(at.ahead, offsets[:, None], 1, mode="clip")
        oldest = jnp.clip(first + block + at.max_ahead - reach, 0, time - reach)
        keys = starts[:, None, None] + oldest + jnp.arange(reach)
        visible = ring.visible(these.positions[:, :, None], keys, window, ahead)
        softmax = absorb(None, these, chunk.span(oldest, reach), visible)
        if past is not None:
            softmax = _differentiable(absorb_ring, window, softmax, these, past, starts)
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
    keys, positions = as_stored(chunk, past).keys, at.of_tokens(time)
    held = positions
    if past is not None:
        keys = jnp.concatenate([past.expanded().keys, keys], axis=2)
        in_ring = ring.slot_positions(jnp.arange(past.capacity), at.starts[:, None], past.capacity)
        held = jnp.concatenate([in_ring, positions], axis=1)
    ahead = 0 if at.ahead is None else at.ahead[:, :, None]
    visible = ring.visible(positions[:, :, None], held[:, None], window, ahead)
    scores = jnp.einsum("bhgtd,bhkd->bthgk", queries, keys, precision=lax.Precision.HIGHEST)
    scores = scores.reshape(batch, time, -1, held.shape[1])
    return jax.nn.softmax(jnp.where(visible[:, :, None], scores, MASKED))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    absorb_ring: AbsorbRing,
    window: int | None,
    softmax: Softmax,
    queries: QueryRows,
    past: KV,
    lengths: Int[Array, " batch"],
) -> Softmax:
    return absorb_ring(softmax, queries, past, lengths, window)


@_differentiable.defjvp
def _differentiate_every_slot(
    absorb_ring: AbsorbRing, window: int | None, primals: tuple, tangents: tuple
) -> tuple[Softmax, Softmax]:
    # Neither a loop of traced length nor a kernel has a reverse mode. Empty slots add nothing.
    plain = partial(_absorb_ring, window=window, absorb_global=online_softmax.absorb_all_blocks)
    return jax.jvp(plain, primals, tangents)


def cos_and_sin(
    angles: Float[Array, "*shape"], mesh: Mesh | None
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    def plain(angles: Array) -> tuple[Array, Array]:
        return jnp.cos(angles), jnp.sin(angles)

    def on_cpu(angles: Array) -> tuple[Array, Array]:
        # Outside a branch they are fused into their users, and computed again for each head.
        return or_zeros(~jnp.isnan(angles).all(), partial(plain, angles))

    if mesh is not None:  # the branch's condition would be an all-reduce in every layer
        return plain(angles)
    return per_platform(angles, cpu=on_cpu, default=plain)
