"""One step of decoding. Plain decoding is speculation with nothing guessed.

A step reads each row's pending token together with any guesses, and chooses a token after each of
them. It appends to the cache only what those choices confirm, and the last choice that it keeps is
the next pending token.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import pad_axis
from jaxslide.decoding.constraints import allowed_tokens
from jaxslide.decoding.drafts import Draft, Guess
from jaxslide.decoding.state import DecodeState, TopTokens
from jaxslide.model.cache import append, keep_valid, write_tokens
from jaxslide.model.gemma import Gemma, forward, to_logits
from jaxslide.ops.backend import wide_if
from jaxslide.ops.kv import KV
from jaxslide.ops.sampling import NO_TOKEN, draw, log_probability
from jaxslide.ops.writes import write


class _Choices(NamedTuple):
    """For each token that was read: the token chosen after it, and what the model made of it."""

    tokens: Int[Array, "batch time"]
    logprobs: Float[Array, "batch time"]
    hidden: Float[Array, "batch time hidden"]
    top: TopTokens | None
    chunks: tuple[KV, ...]


def step(model: Gemma, draft: Draft | None, state: DecodeState) -> DecodeState:
    cache = state.cache
    if draft is None:
        guess = Guess(cache.tokens[:, :0], jnp.zeros_like(cache.lengths))
        return _accept(state, guess, _verify(model, state, guess))

    room = jnp.clip(state.ends - cache.lengths - 1, 0, draft.num_tokens)
    choose = partial(_choose_for_draft, state, model.config.vocab_size)
    guess, draft_state = draft.guess(state.draft_state, model, cache, room, choose)
    choices = _verify(model, state, guess, may_be_empty=not draft.always_guesses)
    state = _accept(state, guess, choices)

    last_read = jnp.maximum(state.cache.lengths - cache.lengths - 1, 0)
    hidden = jnp.take_along_axis(choices.hidden, last_read[:, None, None], axis=1)[:, 0]
    return state.replace(draft_state=draft.update(draft_state, state.cache, hidden))


def _choose_for_draft(
    state: DecodeState,
    vocab_size: int,
    logits: Float[Array, "batch time candidates"],
    positions: Int[Array, "batch time"],
    history: Int[Array, "batch capacity"],
    ids: Int[Array, "batch time candidates"] | None = None,
) -> Int[Array, "batch time"]:
    settings = state.settings
    if ids is not None and not settings.changes_logits:  # no pass over the vocabulary is needed
        places = draw(settings.samplers, logits, positions, ids)
        return jnp.take_along_axis(ids, places[..., None], axis=-1, mode="clip")[..., 0]
    if ids is not None:
        ruled_out = jnp.full((*positions.shape, vocab_size), -jnp.inf, logits.dtype)
        logits = jnp.put_along_axis(ruled_out, ids, logits, axis=-1, inplace=False)
    elif settings.processes:  # they are written for the model's vocabulary
        missing = max(vocab_size - logits.shape[2], 0)
        padding = ((0, 0), (0, 0), (0, missing))
        logits = jnp.pad(logits[:, :, :vocab_size], padding, constant_values=-jnp.inf)
    return settings.choose(state.starts, logits, positions, history)


def _verify(model: Gemma, state: DecodeState, guess: Guess, may_be_empty: bool = False) -> _Choices:
    """Read the pending token and the guesses, and choose a token after each. Nothing is written."""
    cache, history, settings = state.cache, state.cache.tokens, state.settings
    width = 1 + guess.tokens.shape[1]
    if width > 1:
        history = write(history, guess.tokens, cache.lengths + 1, guess.counts)
    allowed = None
    if settings.constraints is not None:
        handles = jnp.where(cache.valid & (cache.lengths + 1 < state.ends), settings.constraints, 0)
        context = (history, cache.lengths, state.starts, guess.counts)
        allowed = allowed_tokens(handles, *context, width, model.config.vocab_size)

    def read(num_tokens: int) -> _Choices:
        hidden, chunks, _ = forward(model, ring.read(history, cache.lengths, num_tokens), cache)
        logits = to_logits(model, hidden)
        positions = cache.lengths[:, None] + 1 + jnp.arange(num_tokens)
        masks = None if allowed is None else allowed[:, :num_tokens]
        tokens = settings.choose(state.starts, logits, positions, history, masks)
        top = TopTokens.of(logits, settings.max_top_logprobs) if settings.max_top_logprobs else None
        return _Choices(
            pad_axis(tokens, width, axis=1),
            pad_axis(log_probability(logits, tokens), width, axis=1),
            pad_axis(hidden, width, axis=1),
            *jax.tree.map(partial(pad_axis, size=width, axis=2), (top, chunks)),
        )

    if may_be_empty:  # without a guess, a step should cost no more than a plain one
        return wide_if(guess.counts.any(), partial(read, width), partial(read, 1))
    return read(width)


def _accept(state: DecodeState, guess: Guess, choices: _Choices) -> DecodeState:
    """Keep the choices up to the first wrong guess, a stop token, or the end of the reply."""
    cache, pending = state.cache, state.cache.lengths
    offsets = jnp.arange(choices.tokens.shape[1], dtype=jnp.int32)
    positions = pending[:, None] + 1 + offsets

    # A guess is accepted when it and all before it equal the model's own choices.
    is_right = (guess.tokens == choices.tokens[:, :-1]) & (offsets[:-1] < guess.counts[:, None])
    num_accepted = jnp.cumprod(is_right, axis=1).sum(axis=1, dtype=jnp.int32)
    is_kept = (offsets <= num_accepted[:, None]) & (positions < state.ends[:, None])

    is_stop = (choices.tokens[:, :, None] == state.settings.stop_tokens[:, None]).any(axis=-1)
    ends = jnp.where(is_kept & is_stop, positions + 1, state.ends[:, None]).min(axis=1)
    is_kept &= positions < ends[:, None]
    num_kept = is_kept.sum(axis=1, dtype=jnp.int32)

    has_failed = jnp.isnan(choices.logprobs) | (choices.tokens == NO_TOKEN)
    cache = keep_valid(cache, ~(is_kept & has_failed).any(axis=1))
    cache = write_tokens(cache, choices.tokens, pending + 1, num_kept)
    num_read = jnp.minimum(1 + num_accepted, ends - pending)
    return state.replace(
        cache=append(cache, choices.chunks, choices.hidden, num_read),
        ends=ends,
        logprobs=write(state.logprobs, choices.logprobs, pending + 1, num_kept),
        top=jax.tree.map(
            partial(write, starts=pending + 1, counts=num_kept, axis=2), state.top, choices.top
        ),
        drafted=state.drafted + guess.counts,
        accepted=state.accepted + jnp.minimum(num_accepted, num_kept),
    )
