"""`DecodeState`, which `start` returns and `advance` carries, and the reading of its new tokens."""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxslide.core import axes, ring
from jaxslide.core.sharding import constrain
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
        draft: The draft, if any, without its state.
        draft_state: What the draft carries from step to step, if anything.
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
    draft_state: PyTree = None
    top: TopTokens | None = None

    @property
    def tokens_per_step(self) -> int:
        """The most that a row can gain in one step."""
        return 1 if self.draft is None else 1 + self.draft.num_tokens

    def end_rows(self, rows: Bool[np.ndarray, " batch"]) -> "DecodeState":
        """Make the pending token the last one, in each row where `rows` is true."""
        after_pending = jnp.minimum(self.ends, self.cache.lengths + 1)
        return self.replace(ends=jnp.where(rows, after_pending, self.ends))

    def finished_draft(self) -> Draft | None:
        """The draft with its state, ready for a next call."""
        return None if self.draft is None else self.draft.finish(self.draft_state)


class Progress(NamedTuple):
    """What each row has generated from some position on. Past its count, every column is 0.

    Attributes:
        counts: How many tokens that is.
        tokens: Their ids.
        logprobs: The model's log-probability of each.
        top: The likeliest tokens in the place of each, if any row asked for them.
        has_ended: Whether the reply has no further tokens.
        finish_reasons: The `FinishReason` of each row that has ended.
        drafted: How many tokens the draft has guessed in the whole reply.
        accepted: How many of those were right.
    """

    counts: Int[Array, " batch"]
    tokens: Int[Array, "batch time"]
    logprobs: Float[Array, "batch time"]
    top: TopTokens | None
    has_ended: Bool[Array, " batch"]
    finish_reasons: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]


def read_progress(
    state: DecodeState, positions: Int[Array | np.ndarray, " batch"], width: int
) -> Progress:
    """The tokens from `positions` on, of which no row may have more than `width`."""
    return _read_progress(state.replace(draft=None, draft_state=None), positions, width)


@partial(axes.jit, static_argnames="width")
def _read_progress(state: DecodeState, positions: Int[Array, " batch"], width: int) -> Progress:
    cache, settings = state.cache, state.settings
    known = jnp.minimum(cache.lengths + 1, state.ends)  # the pending token is known too
    counts = jnp.where(cache.valid, known - positions, 0)

    def read(buffer: Array) -> Array:
        is_new = jnp.arange(width) < counts[:, None]
        return jnp.where(is_new, ring.read(buffer, positions, width), 0)

    def read_each_rank(buffer: Array) -> Array:
        assert settings.top_logprobs is not None
        is_asked = jnp.arange(buffer.shape[1]) < settings.top_logprobs[:, None]
        return jnp.where(is_asked[:, :, None], jax.vmap(read, in_axes=1, out_axes=1)(buffer), 0)

    progress = Progress(
        counts=counts,
        tokens=read(cache.tokens),
        logprobs=read(state.logprobs),
        top=jax.tree.map(read_each_rank, state.top),
        has_ended=(known == state.ends) | ~cache.valid,
        finish_reasons=_finish_reasons(state),
        drafted=state.drafted,
        accepted=state.accepted,
    )
    return constrain(progress, cache.mesh)


def _finish_reasons(state: DecodeState) -> Int[Array, " batch"]:
    cache, lengths = state.cache, state.ends - state.starts
    last_token = ring.read(cache.tokens, state.ends - 1, 1)
    has_stop_token = (lengths > 0) & (last_token == state.settings.stop_tokens).any(axis=1)
    conditions = {
        FinishReason.INVALID: ~cache.valid,
        FinishReason.STOP: has_stop_token,
        FinishReason.LENGTH: lengths == state.settings.max_new_tokens,
        FinishReason.CACHE_FULL: state.ends == cache.max_length,
    }
    reasons = [int(reason) for reason in conditions]
    by_end_rows = int(FinishReason.STOP)
    return jnp.select(list(conditions.values()), reasons, by_end_rows).astype(jnp.int32)
