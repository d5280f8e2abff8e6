"""Bringing a cache up to date with ids: a prompt, a conversation, or what a draft has missed."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxslide.core import ring
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import is_traced
from jaxslide.core.sharding import constrain
from jaxslide.model.cache import KVCache, append, can_rewind_to, is_behind, truncate
from jaxslide.model.gemma import Gemma, forward
from jaxslide.model.prompt import Padded
from jaxslide.model.vision.placement import Images
from jaxslide.ops import backend


def catch_up(
    model: Gemma,
    cache: KVCache,
    lengths: Int[Array, " batch"],
    width: int,
    images: Images | None = None,
) -> KVCache:
    """`prefill` with a chunk that suits about `width` tokens. Consumes `cache`."""
    if not is_traced(cache, lengths):
        width = max(width, int((lengths - cache.lengths).max()))
        if not width:
            return cache
    # Powers of four: each size is a compilation, and a chunk too small only loops more.
    chunk = 4 ** ((bucket(width, minimum=16).bit_length() - 1) // 2)
    chunk = max(min(chunk, backend.prefill_chunk()), images.size if images else 0)
    return prefill(model, cache, lengths, chunk, images)


@partial(jax.jit, static_argnames="chunk", donate_argnames="cache")
def prefill(
    model: Gemma,
    cache: KVCache,
    lengths: Int[Array, " batch"],
    chunk: int,
    images: Images | None = None,
) -> KVCache:
    """Read the ids waiting in `cache.tokens`, `chunk` at a time, until rows have `lengths`.

    `images` is laid out like `cache.tokens`. A chunk ends early rather than cut an image.
    """

    def read_chunk(cache: KVCache) -> KVCache:
        counts, these = jnp.clip(lengths - cache.lengths, 0, chunk), None
        if images is not None:
            cut = ring.read(images.behind, cache.lengths + chunk, 1)[:, 0]
            counts = jnp.where(cache.lengths + chunk < lengths, chunk - cut, counts)
            these = images.replace(index=ring.read(images.index, cache.lengths, chunk))
        _, chunks = forward(model, ring.read(cache.tokens, cache.lengths, chunk), cache, these)
        return append(cache, chunks, counts)

    cache = lax.while_loop(partial(is_behind, lengths=lengths), read_chunk, cache)
    return constrain(cache, model.mesh)


@jax.jit
def can_resume(cache: KVCache, prompts: Padded) -> Bool[Array, " batch"]:
    """Whether a reply can begin without images that are no longer at hand.

    The decode loop reads the last token as text. After an empty prompt it reads that token again,
    and everything before it too if the rings cannot go back by one.
    """
    last = ring.read(prompts.packed(), prompts.counts - 1, 1)[:, 0]
    reread_from = jnp.where(can_rewind_to(cache, cache.lengths - 1), cache.lengths - 1, 0)
    positions = jnp.arange(cache.max_length)
    is_reread = (positions >= reread_from[:, None]) & (positions < cache.lengths[:, None])
    rereads_image = (is_reread & (cache.tokens == cache.image_token)).any(axis=1)
    ok = jnp.where(prompts.counts > 0, last != cache.image_token, ~rereads_image)
    return constrain(ok, cache.mesh)


@jax.jit
def reusable_lengths(
    cache: KVCache, tokens: Int[Array, "batch max_length"], lengths: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """How much of `tokens[:lengths]` the cache can keep: their common prefix, or else nothing."""
    limit = jnp.minimum(cache.lengths, lengths)[:, None]
    positions = jnp.arange(cache.max_length)
    common = jnp.where(cache.tokens != tokens, jnp.minimum(positions, limit), limit).min(axis=1)
    return constrain(jnp.where(cache.valid & can_rewind_to(cache, common), common, 0), cache.mesh)


@partial(jax.jit, donate_argnames="cache")
def retarget(
    cache: KVCache, tokens: Int[Array, "batch max_length"], lengths: Int[Array, " batch"]
) -> KVCache:
    """Rewind to what is reusable, and leave the rest of `tokens` waiting for `prefill`."""
    cache = truncate(cache, reusable_lengths(cache, tokens, lengths))
    return constrain(cache.replace(tokens=tokens, valid=jnp.ones_like(cache.valid)), cache.mesh)
