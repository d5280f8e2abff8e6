"""Bringing a cache up to date with ids: a prompt, a conversation, or what a draft has missed."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxslide.core import ring
from jaxslide.core.arrays import bucket, is_traced
from jaxslide.model import backend
from jaxslide.model.cache import KVCache, append, can_rewind_to, is_behind, truncate
from jaxslide.model.gemma import Gemma, forward


def catch_up(model: Gemma, cache: KVCache, lengths: Int[Array, " batch"], width: int) -> KVCache:
    """`prefill` with a chunk that suits about `width` tokens. Consumes `cache`."""
    if not is_traced(cache, lengths):
        width = max(width, int((lengths - cache.lengths).max()))
        if not width:
            return cache
    # Powers of four: each size is a compilation, and a chunk too small only loops more.
    chunk = 4 ** ((bucket(width, minimum=16).bit_length() - 1) // 2)
    return prefill(model, cache, lengths, min(chunk, backend.prefill_chunk()))


@partial(jax.jit, static_argnames="chunk", donate_argnames="cache")
def prefill(model: Gemma, cache: KVCache, lengths: Int[Array, " batch"], chunk: int) -> KVCache:
    """Read the ids waiting in `cache.tokens`, `chunk` at a time, until rows have `lengths`."""

    def read_chunk(cache: KVCache) -> KVCache:
        _, chunks = forward(model, ring.read(cache.tokens, cache.lengths, chunk), cache)
        return append(cache, chunks, jnp.clip(lengths - cache.lengths, 0, chunk))

    return lax.while_loop(partial(is_behind, lengths=lengths), read_chunk, cache)


@jax.jit
def reusable_lengths(
    cache: KVCache, tokens: Int[Array, "batch max_length"], lengths: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """How much of `tokens[:lengths]` the cache can keep: their common prefix, or else nothing."""
    limit = jnp.minimum(cache.lengths, lengths)[:, None]
    positions = jnp.arange(cache.max_length)
    common = jnp.where(cache.tokens != tokens, jnp.minimum(positions, limit), limit).min(axis=1)
    return jnp.where(cache.valid & can_rewind_to(cache, common), common, 0)


@partial(jax.jit, donate_argnames="cache")
def retarget(
    cache: KVCache, tokens: Int[Array, "batch max_length"], lengths: Int[Array, " batch"]
) -> KVCache:
    """Rewind to what is reusable, and leave the rest of `tokens` waiting for `prefill`."""
    cache = truncate(cache, reusable_lengths(cache, tokens, lengths))
    return cache.replace(tokens=tokens, valid=jnp.ones_like(cache.valid))
