"""`advance`: the one decode loop, which `generate` and every text function run."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxslide.core import axes
from jaxslide.core.checks import call_donating
from jaxslide.core.limits import NO_LIMIT
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.state import DecodeState
from jaxslide.decoding.step import step
from jaxslide.model.cache import has_unread
from jaxslide.model.gemma import Gemma


def advance(model: Gemma, state: DecodeState, max_steps: int = NO_LIMIT) -> DecodeState:
    """Step until every row has ended, or for `max_steps`. Consumes `state`."""
    if state.settings.is_prefill_only:  # there is no step to take, so none is compiled
        return state
    if model.mesh is not None and state.settings.constraints is not None:
        model, state = axes.retyped((model, state))  # a callback allows only one type of axes
    # The draft is passed apart from the state, so that its weights are not donated.
    advanced = call_donating(decode, model, state.draft, state.replace(draft=None), max_steps)
    return advanced.replace(draft=state.draft)


@partial(axes.jit, donate_argnames="state")
def decode(
    model: Gemma, draft: Draft | None, state: DecodeState, max_steps: Int[Array, ""] | int
) -> DecodeState:
    """The compiled loop of `advance`."""
    Carry = tuple[Int[Array, ""], DecodeState]

    def is_unfinished(carry: Carry) -> Bool[Array, ""]:
        num_steps, state = carry
        return (num_steps < max_steps) & has_unread(state.cache, state.ends)

    def take_step(carry: Carry) -> Carry:
        num_steps, state = carry
        return num_steps + 1, step(model, draft, state)

    _, state = lax.while_loop(is_unfinished, take_step, (jnp.int32(0), state))
    return constrain(state, model.mesh)
