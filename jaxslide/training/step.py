"""The loss, and one step of training."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxslide.core.checks import check_count
from jaxslide.core.config import Config
from jaxslide.core.limits import when_out_of_memory
from jaxslide.core.sharding import constrain
from jaxslide.decoding.score import target_logprobs
from jaxslide.model.cache import check_max_length
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import Prompt
from jaxslide.training.state import TrainState


class Batch(struct.PyTreeNode):
    """Rows of ids, and which of them to learn. `make_batch` builds one from text.

    Attributes:
        tokens: The ids.
        targets: True at the tokens to predict from those before them. Nothing is shifted.
        mask: False on padding. Padding at the end of a row that is not a target needs no mask.
    """

    tokens: Int[Array, "batch time"]
    targets: Bool[Array, "batch time"]
    mask: Bool[Array, "batch time"] | None = None


def loss(model: Gemma, batch: Batch) -> Float[Array, ""]:
    """The mean cross-entropy over the batch's targets, in nats."""
    tokens, targets = _checked(model.config, batch)
    return -target_logprobs(model, tokens, targets).sum() / _count_targets(tokens, targets)


@when_out_of_memory("Raise microbatches, or use fewer or shorter rows, or LoRA.")
def train_step(
    state: TrainState,
    batch: Batch,
    *,
    microbatches: int = 1,
    remat: bool = True,
    donate: bool = False,
) -> tuple[TrainState, Float[Array, ""]]:
    """One compiled step: the new state, and the loss before it.

    If the loss or a gradient is not finite, the state is returned as it was, with a loss of NaN.

    Args:
        state: From `TrainState.create`, or from the previous step.
        batch: The data.
        microbatches: Accumulate the gradient over this many slices of the batch, to save memory.
            The update is the same.
        remat: Recompute each layer's activations in the backward pass, to save memory.
        donate: Reuse the memory of `state`, which becomes unusable, as does its `model`.
    """
    tokens, targets = _checked(state.frozen.config, batch)
    if len(targets) % check_count("microbatches", microbatches, 1):
        raise ValueError(f"{microbatches} microbatches do not divide {len(targets)} rows evenly.")
    # The frozen weights are passed apart, so that they are neither donated nor copied.
    step = _donating_step if donate else _copying_step
    changing, value = step(
        state.replace(frozen=None), state.frozen, tokens, targets, microbatches, remat
    )
    return changing.replace(frozen=state.frozen), value


def _checked(config: Config, batch: Batch) -> tuple[Prompt, Any]:
    if not isinstance(batch, Batch):
        raise ValueError(f"Expected a Batch, as from make_batch, not a {type(batch).__name__}.")
    tokens = Prompt.create(batch.tokens, batch.mask, config.vocab_size)
    targets = jnp.asarray(batch.targets)
    if targets.shape != tokens.ids.shape or targets.dtype != bool:
        raise ValueError(f"targets must be boolean, with the tokens' shape {tokens.ids.shape}.")
    check_max_length(config, targets.shape[1])
    return tokens, targets


def _count_targets(tokens: Prompt, targets: Bool[Array, "batch time"]) -> Int[Array, ""]:
    follows_a_token = jnp.cumsum(tokens.mask, axis=1) > 1
    return jnp.maximum((targets & tokens.mask & follows_a_token).sum(), 1)


def _step(
    state: TrainState,
    frozen: Gemma,
    tokens: Prompt,
    targets: Bool[Array, "batch time"],
    microbatches: int,
    remat: bool,
) -> tuple[TrainState, Float[Array, ""]]:
    # Counted over the whole batch, so that slicing it cannot change the weight of a row.
    count = _count_targets(tokens, targets)

    @jax.value_and_grad
    def share_of_loss(weights: PyTree, tokens: Prompt, targets: Array) -> Array:
        model = state.replace(weights=weights, frozen=frozen).model
        return -target_logprobs(model, tokens, targets, remat=remat).sum() / count

    def accumulate(total: PyTree, rows: tuple[Prompt, Array]) -> tuple[PyTree, None]:
        return optax.tree.add(total, share_of_loss(state.weights, *rows)), None

    if microbatches == 1:
        value, grads = share_of_loss(state.weights, tokens, targets)
    else:
        slices = jax.tree.map(
            lambda x: x.reshape(-1, microbatches, *x.shape[1:]).swapaxes(0, 1), (tokens, targets)
        )
        zero = (jnp.float32(0), optax.tree.zeros_like(state.weights))
        (value, grads), _ = lax.scan(accumulate, zero, slices)

    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.weights, value=value)
    weights = optax.apply_updates(state.weights, updates)
    stepped = state.replace(weights=weights, opt_state=opt_state, step=state.step + 1)
    finite = jnp.isfinite(value) & jnp.isfinite(optax.tree.norm(grads))
    state = jax.tree.map(partial(jnp.where, finite), stepped, state)
    return constrain((state, jnp.where(finite, value, jnp.nan)), frozen.mesh)


_copying_step = jax.jit(_step, static_argnames=("microbatches", "remat"))
_donating_step = jax.jit(_step, static_argnames=("microbatches", "remat"), donate_argnames="state")
