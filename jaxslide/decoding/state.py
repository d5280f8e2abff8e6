"""`DecodeState`: what `start` returns and `advance` carries."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.settings import RowSettings
from jaxslide.model.cache import KVCache
from jaxslide.ops.sampling import top_k


class FinishReason(enum.IntEnum):
    """Why a row ended.

    Attributes:
        STOP: It reached a stop token or a stop string.
        LENGTH: It reached `max_new_tokens`.
        CACHE_FULL: Its cache, or the model's context, has no more room.
        INVALID: It was misused under a trace, had logits that were not finite, or had every token
            ruled out.
    """

    STOP = 0
    LENGTH = 1
    CACHE_FULL = 2
    INVALID = 3


class TopTokens(NamedTuple):
    """The model's likeliest tokens at each position, the best first. Positions come last."""

    tokens: Int[Array, "batch top time"]
    logprobs: Float[Array, "batch top time"]

    @classmethod
    def of(cls, logits: Float[Array, "batch time vocab"], count: int) -> "TopTokens":
        best, tokens = top_k(logits, count)
        logprobs = best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return cls(tokens.swapaxes(1, 2), logprobs.swapaxes(1, 2))

    @classmethod
    def zeros(cls, cache: KVCache, count: int) -> "TopTokens":
        shape = (cache.batch_size, count, cache.max_length)
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))


class DecodeState(struct.PyTreeNode):
    """A batch of replies under way.

    Each unfinished row has one pending token, at `cache.tokens[cache.lengths]`. Its id is known,
    and the model has not read it yet. A row has ended once its length reaches `ends`.

    Attributes:
        cache: The ids of the prompts and replies, and the keys and values of those read so far.
        settings: Each row's sampler, key, limit and stop tokens.
        starts: The position of each reply's first token.
        ends: The position after each reply's last token. A stop token brings it forward.
        logprobs: The model's log-probability of each new token, at that token's position.
        drafted: How many tokens the draft has guessed.
        accepted: How many of those were right.
        draft: The draft, if any, without its cache.
        draft_cache: The draft's cache, if it keeps one.
        top: The likeliest tokens at the position of each new token, if any row asked for them.
    """

    cache: KVCache
    settings: RowSettings
    starts: Int[Array, " batch"]
    ends: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_length"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    draft: Draft | None = None
    draft_cache: KVCache | None = None
    top: TopTokens | None = None

    def end_rows(self, rows: Sequence[bool]) -> "DecodeState":
        """Make the pending token the last one, in each row where `rows` is true."""
        after_pending = jnp.minimum(self.ends, self.cache.lengths + 1)
        return self.replace(ends=jnp.where(np.array(rows), after_pending, self.ends))

    def reply_lengths(self) -> Int[Array, " batch"]:
        """How many tokens each reply has, once every row has ended."""
        return jnp.where(self.cache.valid, self.ends - self.starts, 0)

    def finish_reasons(self) -> Int[Array, " batch"]:
        """Each row's `FinishReason`, once every row has ended."""
        cache, lengths = self.cache, self.reply_lengths()
        last_token = ring.read(cache.tokens, self.ends - 1, 1)
        has_stop_token = (lengths > 0) & (last_token == self.settings.stop_tokens).any(axis=1)
        conditions = {
            FinishReason.INVALID: ~cache.valid,
            FinishReason.STOP: has_stop_token,
            FinishReason.LENGTH: lengths == self.settings.max_new_tokens,
            FinishReason.CACHE_FULL: self.ends == cache.max_length,
        }
        reasons = [int(reason) for reason in conditions]
        by_end_rows = int(FinishReason.STOP)
        return jnp.select(list(conditions.values()), reasons, by_end_rows).astype(jnp.int32)
