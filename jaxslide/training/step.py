"""The loss of a batch, and one step of training."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxslide.core import axes
from jaxslide.core.checks import as_pytree, check_count
from jaxslide.core.errors import when_out_of_memory
from jaxslide.core.sharding import constrain
from jaxslide.model.gemma import Gemma
from jaxslide.training.losses import LossFunction, check_batch, default_loss
from jaxslide.training.state import TrainState

_without_remat = partial(default_loss, remat=False)


@axes.on_any_mesh
def loss(model: Gemma, batch: Any, *, loss_fn: LossFunction | None = None) -> Float[Array, ""]:
    """The loss that `train_step` would report for a batch, without taking a step.

    Args:
        model: The model, such as `state.model`.
        batch: A `Batch`. With `loss_fn`, any pytree of arrays that have a row axis first.
        loss_fn: As for `train_step`. None is the mean cross-entropy of the targets, or `dpo_loss`
            for a batch of pairs.
    """
    return _ratio(*total_and_weight(model, batch, loss_fn))


def total_and_weight(
    model: Gemma, batch: Any, loss_fn: LossFunction | None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The numerator and the denominator of `loss`, which can be summed over several batches."""
    batch, loss_fn = _checked(model, batch, loss_fn, remat=True)
    return _sums(model, batch, loss_fn)


@when_out_of_memory("Raise microbatches, or use fewer or shorter rows, or LoRA.")
@axes.on_any_mesh
def train_step(
    state: TrainState,
    batch: Any,
    *,
    microbatches: int = 1,
    remat: bool = True,
    donate: bool = False,
    loss_fn: LossFunction | None = None,
) -> tuple[TrainState, Float[Array, ""]]:
    """Take one compiled optimizer step. Returns the new state, and the loss before the step.

    If the loss or a gradient is not finite, the state is returned as it was, with a loss of NaN.

    Args:
        state: From `TrainState.create`, or from the previous step.
        batch: A `Batch`. With `loss_fn`, any pytree of arrays that have a row axis first.
        microbatches: Accumulate the gradient over this many slices of the batch, to save memory.
            The update is the same.
        remat: Recompute each layer's activations in the backward pass, to save memory.
        donate: Reuse the memory of `state`, which becomes unusable, as does its `model`.
        loss_fn: A pure `loss_fn(model, batch) -> (total, weight)`, of scalars or arrays. The loss
            is the sum of all totals over the sum of all weights, which take no gradient. None is
            the cross-entropy, or `dpo_loss` for a batch of pairs.
    """
    batch, loss_fn = _checked(state.frozen, batch, loss_fn, remat)
    num_rows = len(jax.tree.leaves(batch)[0])
    if num_rows % check_count("microbatches", microbatches, 1):
        raise ValueError(f"{microbatches} microbatches do not divide {num_rows} rows evenly.")
    # The frozen weights are a separate argument, so that they are neither donated nor copied.
    step = _donating_step if donate else _copying_step
    changing, value = step(state.replace(frozen=None), state.frozen, batch, loss_fn, microbatches)
    return changing.replace(frozen=state.frozen), value


def _checked(
    model: Gemma, batch: Any, loss_fn: LossFunction | None, remat: bool
) -> tuple[Any, LossFunction]:
    """The batch and the loss function, as a compiled program takes them."""
    if loss_fn is None:
        batch = check_batch(model, batch)
        loss_fn = default_loss if remat else _without_remat
    elif not remat:
        raise ValueError("remat=False is for the built-in losses. With loss_fn, leave it out.")
    shapes = {
        f"batch{jax.tree_util.keystr(path)}": list(getattr(leaf, "shape", ()))
        for path, leaf in jax.tree.leaves_with_path(batch)
    }
    row_counts = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(row_counts) != 1 or 0 in row_counts:
        raise ValueError(
            f"A batch must be arrays with the same number of rows, not the shapes {shapes!r:.200}. "
            "Give loss_fn other values through jax.tree_util.Partial."
        )
    return batch, as_pytree(loss_fn, "loss_fn")


@axes.jit
def _sums(
    model: Gemma, batch: PyTree, loss_fn: LossFunction
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    result = axes.call_back(loss_fn, model, batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(
            "loss_fn must return a total and a weight, such as (losses.sum(), mask.sum()). A mean "
            "alone could not be combined over microbatches."
        )
    total, weight = (jnp.sum(part, dtype=jnp.float32) for part in result)
    return total, lax.stop_gradient(weight)


def _ratio(total: Float[Array, "*shape"], weight: Float[Array, ""]) -> Float[Array, "*shape"]:
    return total / jnp.where(weight == 0, 1, weight)


def _deal_rows(array: Array, num_slices: int) -> Array:
    """Give each slice every n-th row, so that a mesh splits each slice as it did the batch."""
    return array.reshape(-1, num_slices, *array.shape[1:]).swapaxes(0, 1)


def _step(
    state: TrainState, frozen: Gemma, batch: PyTree, loss_fn: LossFunction, microbatches: int
) -> tuple[TrainState, Float[Array, ""]]:
    @partial(jax.value_and_grad, has_aux=True)
    def sums_and_grads(weights: PyTree, rows: PyTree) -> tuple[Array, Array]:
        return _sums(state.replace(weights=weights, frozen=frozen).model, rows, loss_fn)

    def accumulate(so_far: PyTree, rows: PyTree) -> tuple[PyTree, None]:
        return optax.tree.add(so_far, sums_and_grads(state.weights, rows)), None

    if microbatches == 1:
        (total, weight), grads = sums_and_grads(state.weights, batch)
    else:
        slices = jax.tree.map(partial(_deal_rows, num_slices=microbatches), batch)
        zero = jnp.zeros_like(state.step, jnp.float32)  # in shard_map, it varies as the rest does
        zeros = ((zero, zero), optax.tree.zeros_like(state.weights))
        ((total, weight), grads), _ = lax.scan(accumulate, zeros, slices)
    # Divided only now, so that slicing the batch cannot change the weight of a row.
    value, grads = jax.tree.map(partial(_ratio, weight=weight), (total, grads))

    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.weights, value=value)
    weights = optax.apply_updates(state.weights, updates)
    stepped = state.replace(weights=weights, opt_state=opt_state, step=state.step + 1)
    finite = jnp.isfinite(value) & jnp.isfinite(weight) & jnp.isfinite(optax.tree.norm(grads))
    state = jax.tree.map(partial(jnp.where, finite), stepped, state)
    return constrain((state, jnp.where(finite, value, jnp.nan)), frozen.mesh)


_copying_step = axes.jit(_step, static_argnames="microbatches")
_donating_step = axes.jit(_step, static_argnames="microbatches", donate_argnames="state")
