"""Drafts guess the next tokens, so that the model can check several in one step."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxslide.core import ring
from jaxslide.core.checks import check_count
from jaxslide.decoding.prefill import catch_up, retarget
from jaxslide.decoding.sampling import Chooser, log_probability
from jaxslide.model.cache import (
    KVCache,
    append,
    copy,
    extend,
    is_consumed,
    ring_size_for,
)
from jaxslide.model.gemma import Gemma, empty_cache, forward, to_logits
from jaxslide.ops.writes import write


class Context(NamedTuple):
    """The text so far. A draft may guess up to `room` tokens after position `last`."""

    tokens: Int[Array, "batch max_length"]
    last: Int[Array, " batch"]
    room: Int[Array, " batch"]


class Guess(NamedTuple):
    tokens: Int[Array, "batch num_tokens"]
    counts: Int[Array, " batch"]


class LookupDraft(struct.PyTreeNode):
    """Guesses that the text repeats itself: what followed its last few tokens before follows again.

    Attributes:
        num_tokens: The most tokens to guess in one step.
        min_match: The fewest final tokens that must have occurred before, to guess at all.
        max_match: Matches are compared up to this length; the longest wins, then the latest.
    """

    num_tokens: int = struct.field(pytree_node=False, default=4)
    min_match: int = struct.field(pytree_node=False, default=3, kw_only=True)
    max_match: int = struct.field(pytree_node=False, default=8, kw_only=True)

    def __post_init__(self) -> None:
        check_count("num_tokens", self.num_tokens, 1)
        check_count("max_match", self.max_match, check_count("min_match", self.min_match, 1))

    def _catch_up(self, target: KVCache, width: int, donate: bool) -> tuple[Self, None]:
        return self, None

    def _guess(self, cache: Any, context: Context, choose: Chooser) -> tuple[Guess, None]:
        tokens, last, room = context
        positions = jnp.arange(tokens.shape[1])
        matching = positions < last[:, None]
        matched = jnp.zeros_like(tokens)  # how long a match ends at each position
        for back in range(self.max_match):
            wanted = ring.read(tokens, last - back, 1)
            matching &= (jnp.roll(tokens, back, axis=1) == wanted) & (positions >= back)
            matched += matching
        longest = matched.max(axis=1, keepdims=True)
        source = jnp.where(matched == longest, positions, 0).max(axis=1, keepdims=True)
        # Text that runs into its own end is periodic, so the guess goes round again.
        period = jnp.maximum(last[:, None] - source, 1)
        following = source + 1 + jnp.arange(self.num_tokens) % period
        guessed = jnp.take_along_axis(tokens, following, axis=1, mode="clip")
        return Guess(guessed, jnp.where(longest[:, 0] >= self.min_match, room, 0)), None


class ModelDraft(struct.PyTreeNode):
    """Guesses with a smaller Gemma, which draws its tokens with the same noise as the target.

    Attributes:
        model: The smaller model. Its window and vocabulary width may differ from the target's.
        num_tokens: The most tokens to guess in one step.
        min_confidence: A burst ends after a token that the draft gives less probability than
            this; 0 always guesses `num_tokens`.
        cache: The draft's own cache, filled in by `generate`.
    """

    model: Gemma
    num_tokens: int = struct.field(pytree_node=False, default=4)
    min_confidence: float = struct.field(default=0.4, kw_only=True)
    cache: KVCache | None = struct.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("num_tokens", self.num_tokens, 1)
        if not isinstance(self.model, Gemma):
            raise ValueError("ModelDraft takes a model from jaxslide.load, not a name or a path.")
        if isinstance(self.min_confidence, int | float) and not 0 <= self.min_confidence <= 1:
            raise ValueError(f"min_confidence must be from 0 to 1, not {self.min_confidence}.")

    def _catch_up(self, target: KVCache, width: int, donate: bool) -> tuple[Self, KVCache]:
        """Read the `width` or so tokens that only `target` holds, and hand over the cache."""
        cache = retarget(self._cache_like(target, donate), target.tokens, target.lengths)
        cache = catch_up(self.model, cache, target.lengths, width)
        return self.replace(cache=None, min_confidence=jnp.float32(self.min_confidence)), cache

    def _cache_like(self, target: KVCache, donate: bool) -> KVCache:
        """A cache of the target's size that the loop may consume: the draft's own if it suits."""
        model, cache = self.model, self.cache
        ring_size = ring_size_for(model.config, self.num_tokens)
        ring_size += target.ring_size - ring_size_for(target.config, 0)  # rewinds as far as it
        if (
            cache is None
            or is_consumed(cache)
            or (cache.config, cache.dtype, cache.mesh) != (model.config, model.dtype, model.mesh)
            or cache.quantize != target.quantize
            or cache.batch_size != target.batch_size
            or cache.max_length > target.max_length
            or cache.ring_size < ring_size
        ):
            shape = (target.batch_size, target.max_length, ring_size, target.quantize)
            return empty_cache(model, *shape)
        cache = cache if donate else copy(cache)
        return cache if cache.max_length == target.max_length else extend(cache, target.max_length)

    def _guess(self, cache: Any, context: Context, choose: Chooser) -> tuple[Guess, KVCache]:
        tokens, last, room = context
        Burst = tuple[KVCache, Bool[Array, " batch"]]

        def guess_one(burst: Burst) -> Burst:
            cache, going = burst
            hidden, chunks = forward(self.model, ring.read(cache.tokens, cache.lengths, 1), cache)
            logits = to_logits(self.model, hidden)
            position = cache.lengths + 1
            token = choose(logits, position[:, None], cache.tokens)
            # After a burst that was accepted whole, the draft first reads that burst's last token.
            is_guess = position > last
            confidence = jnp.exp(log_probability(logits, token))[:, 0]
            counts = going.astype(jnp.int32)
            tokens = write(cache.tokens, token, position, counts * is_guess)
            valid = cache.valid & ~jnp.isnan(confidence)
            cache = append(cache.replace(tokens=tokens, valid=valid), chunks, counts)
            goes_on = ((confidence >= self.min_confidence) | ~is_guess) & (position < last + room)
            return cache, going & cache.valid & goes_on

        burst = (cache.replace(tokens=tokens), room > 0)
        cache, _ = lax.while_loop(lambda burst: burst[1].any(), guess_one, burst)
        guessed = ring.read(cache.tokens, last + 1, self.num_tokens)
        return Guess(guessed, jnp.clip(cache.lengths - last, 0, room)), cache


Draft = LookupDraft | ModelDraft
