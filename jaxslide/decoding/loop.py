"""The compiled decode loop. Plain decoding is speculation with nothing guessed.

Each row has one pending token: chosen and stored at `cache.tokens[cache.lengths]`, but not yet
read. A step reads it together with any guesses, chooses a token after each, and appends to the
cache only what those choices confirm.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import pad_axis
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Context, Draft, Guess, LookupDraft
from jaxslide.decoding.sampling import Chooser, log_probability
from jaxslide.model.cache import KVCache, append, is_behind, truncate
from jaxslide.model.gemma import Gemma, forward, to_logits
from jaxslide.ops.backend import wide_if
from jaxslide.ops.kv import KV
from jaxslide.ops.writes import write


class Rules(NamedTuple):
    """What stays the same from step to step."""

    model: Gemma
    choose: Chooser
    stop_tokens: Int[Array, " stops"]
    draft: Draft | None


class State(NamedTuple):
    """A row's reply runs from position `starts` to `ends`, which a stop token brings forward."""

    cache: KVCache
    draft_cache: KVCache | None
    starts: Int[Array, " batch"]
    ends: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_length"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]


class _Choices(NamedTuple):
    """For each token read: the token chosen after it, and its own keys and values."""

    tokens: Int[Array, "batch time"]
    logprobs: Float[Array, "batch time"]
    chunks: tuple[KV, ...]


@partial(jax.jit, donate_argnames="state")
def decode(rules: Rules, state: State, max_steps: Int[Array, ""] | int) -> State:
    """Step until every row has ended, or for `max_steps`."""

    def unfinished(carry: tuple[Array, State]) -> Array:
        steps, state = carry
        return (steps < max_steps) & is_behind(state.cache, state.ends)

    def step(carry: tuple[Array, State]) -> tuple[Array, State]:
        return carry[0] + 1, _step(rules, carry[1])

    _, state = lax.while_loop(unfinished, step, (jnp.int32(0), state))
    return constrain(state, rules.model.mesh)


def _step(rules: Rules, state: State) -> State:
    cache, draft_cache, ends = state.cache, state.draft_cache, state.ends
    last = cache.lengths  # the pending token's position
    guess = Guess(cache.tokens[:, :0], jnp.zeros_like(last))
    if rules.draft is not None:
        room = jnp.clip(ends - last - 1, 0, rules.draft.num_tokens)
        context = Context(cache.tokens, last, room)
        guess, draft_cache = rules.draft._guess(draft_cache, context, rules.choose)
    choices = _verify(rules, cache, guess)

    # A guess is accepted when it and all before it equal the model's own choices.
    offsets = jnp.arange(choices.tokens.shape[1], dtype=jnp.int32)
    agrees = (guess.tokens == choices.tokens[:, :-1]) & (offsets[:-1] < guess.counts[:, None])
    accepted = jnp.cumprod(agrees, axis=1).sum(axis=1, dtype=jnp.int32)
    positions = last[:, None] + 1 + offsets
    chosen = (offsets <= accepted[:, None]) & (positions < ends[:, None])

    stops = chosen & (choices.tokens[:, :, None] == rules.stop_tokens).any(axis=-1)
    ends = jnp.where(stops, positions + 1, ends[:, None]).min(axis=1)
    chosen &= positions < ends[:, None]
    valid = cache.valid & ~(chosen & jnp.isnan(choices.logprobs)).any(axis=1)

    num_chosen = chosen.sum(axis=1, dtype=jnp.int32)
    tokens = write(cache.tokens, choices.tokens, last + 1, num_chosen)
    num_read = jnp.minimum(accepted + 1, ends - last)
    cache = append(cache.replace(tokens=tokens, valid=valid), choices.chunks, num_read)
    if draft_cache is not None:
        draft_cache = truncate(draft_cache, jnp.minimum(draft_cache.lengths, cache.lengths))
    return state._replace(
        cache=cache,
        draft_cache=draft_cache,
        ends=ends,
        logprobs=write(state.logprobs, choices.logprobs, last + 1, num_chosen),
        drafted=state.drafted + guess.counts,
        accepted=state.accepted + jnp.minimum(accepted, num_chosen),
    )


def _verify(rules: Rules, cache: KVCache, guess: Guess) -> _Choices:
    """Read the pending token and the guesses, and choose a token after each."""
    width = 1 + guess.tokens.shape[1]
    history = cache.tokens
    if width > 1:
        history = write(history, guess.tokens, cache.lengths + 1, guess.counts)

    def read(time: int) -> _Choices:
        hidden, chunks = forward(rules.model, ring.read(history, cache.lengths, time), cache)
        logits = to_logits(rules.model, hidden)
        tokens = rules.choose(logits, cache.lengths[:, None] + 1 + jnp.arange(time), history)
        return _Choices(
            pad_axis(tokens, width, axis=1),
            pad_axis(log_probability(logits, tokens), width, axis=1),
            jax.tree.map(partial(pad_axis, size=width, axis=2), chunks),
        )

    if isinstance(rules.draft, LookupDraft):
        # A lookup often finds nothing, and then a step should cost no more than a plain one.
        return wide_if(guess.counts.any(), partial(read, width), partial(read, 1))
    return read(width)
