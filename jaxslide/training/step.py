"""The loss of a batch, and one step of training."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from jaxslide.training.distillation import distill_loss
from jaxslide.training.losses import LossFunction, check_batch, default_loss, dpo_loss
from jaxslide.training.state import TrainState

_BUILT_IN = (default_loss, dpo_loss, distill_loss)


Aux = dict[str, Any]
"""Named scalars that are reported beside the loss."""


class Sums(NamedTuple):
    """What a loss function returned, as scalars that can be summed over several batches."""

    total: Float[Array, ""]
    weight: Float[Array, ""]
    aux: Aux


@axes.on_any_mesh
def loss(
    model: Gemma,
    batch: Any,
    *,
    loss_fn: LossFunction | None = None,
    extra: PyTree = None,
    has_aux: bool = False,
) -> Any:
    """The loss that `train_step` would report for a batch, without taking a step.

    Args:
        model: The model, such as `state.model`.
        batch: A `Batch`. With `loss_fn`, any pytree of arrays that have a row axis first.
        loss_fn: As for `train_step`. None is the mean cross-entropy of the targets, or `dpo_loss`
            for a batch of pairs.
        extra: The third argument of `loss_fn`, such as `state.extra`.
        has_aux: Return `(loss, aux)`, with `aux` as from `train_step` but without `grad_norm`.
    """
    total, weight, aux = loss_sums(model, batch, loss_fn, extra)
    value, aux = _divided((total, aux), weight)
    return (value, aux) if has_aux else value


def loss_sums(model: Gemma, batch: Any, loss_fn: LossFunction | None, extra: PyTree = None) -> Sums:
    """The numerator and the denominator of `loss`, and the numerators of `aux`."""
    batch, loss_fn = _checked(model, batch, loss_fn, extra)
    return _sums(model, batch, loss_fn, extra)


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
    has_aux: bool = False,
) -> tuple[Any, ...]:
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
            the cross-entropy, or `dpo_loss` for a batch of pairs. If the state has `extra`, that is
            a third argument. A third result is a dict of further totals, for `has_aux`.
        has_aux: Return `(state, loss, aux)`. In the dict `aux`, each further total is summed and
            divided as the loss is, and `grad_norm` is the gradient's norm before any clipping.
    """
    batch, loss_fn = _checked(state.frozen, batch, loss_fn, state.extra)
    check_remat(remat, loss_fn)
    num_rows = len(jax.tree.leaves(batch)[0])
    if num_rows % check_count("microbatches", microbatches, 1):
        raise ValueError(f"{microbatches} microbatches do not divide {num_rows} rows evenly.")
    # The frozen weights are a separate argument, so that they are neither donated nor copied.
    step = _donating_step if donate else _copying_step
    changing = state.replace(frozen=None)
    changing, value, aux = step(changing, state.frozen, batch, loss_fn, microbatches, bool(remat))
    state = changing.replace(frozen=state.frozen)
    return (state, value, aux) if has_aux else (state, value)


def check_remat(remat: bool, loss_fn: LossFunction | None) -> None:
    if not (remat or _is_built_in(loss_fn)):
        raise ValueError("remat=False is for the built-in losses. With loss_fn, leave it out.")


def _is_built_in(loss_fn: Callable[..., Any] | None) -> bool:
    function = loss_fn.func if isinstance(loss_fn, jax.tree_util.Partial) else loss_fn
    return function is None or function in _BUILT_IN


def _checked(
    model: Gemma, batch: Any, loss_fn: LossFunction | None, extra: PyTree
) -> tuple[Any, LossFunction]:
    """The batch and the loss function, as a compiled program takes them."""
    if extra is not None and _is_built_in(loss_fn):
        raise ValueError(
            "The built-in losses do not use extra. Give a loss_fn(model, batch, extra)."
        )
    if loss_fn is None:
        batch = check_batch(model, batch)
        loss_fn = default_loss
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


@partial(axes.jit, static_argnames="remat")
def _sums(
    model: Gemma, batch: PyTree, loss_fn: Callable[..., Any], extra: PyTree, remat: bool = True
) -> Sums:
    if extra is not None:  # as part of the function, it is not split by rows as the batch is
        loss_fn = jax.tree_util.Partial(_call_with_extra, loss_fn, extra)
    if _is_built_in(loss_fn):  # in a caller's Explicit types, every layer would be gathered
        result = loss_fn(model, batch, remat=remat)
    else:
        result = axes.call_back(loss_fn, model, batch)
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise ValueError(
            "loss_fn must return a total and a weight, such as (losses.sum(), mask.sum()). A mean "
            "alone could not be combined over microbatches."
        )
    aux = result[2] if len(result) == 3 else {}
    if not isinstance(aux, dict) or "grad_norm" in aux:
        raise ValueError(
            "After its total and weight, loss_fn may return only a dict of totals, such as "
            '{"accuracy": is_right.sum()}, in which none is named grad_norm.'
        )
    add_up = partial(jnp.sum, dtype=jnp.float32)
    weight, aux = lax.stop_gradient((add_up(result[1]), jax.tree.map(add_up, aux)))
    return Sums(add_up(result[0]), weight, aux)


def _call_with_extra(loss_fn: Callable[..., Any], extra: PyTree, model: Gemma, batch: Any) -> Any:
    return loss_fn(model, batch, extra)


def _divided(totals: PyTree, weight: Float[Array, ""]) -> Any:
    return jax.tree.map(lambda total: total / jnp.where(weight == 0, 1, weight), totals)


def _deal_rows(array: Array, num_slices: int) -> Array:
    """Give each slice every n-th row, so that a mesh splits each slice as it did the batch."""
    return array.reshape(-1, num_slices, *array.shape[1:]).swapaxes(0, 1)


def _step(
    state: TrainState,
    frozen: Gemma,
    batch: PyTree,
    loss_fn: LossFunction,
    microbatches: int,
    remat: bool = True,
) -> tuple[TrainState, Float[Array, ""], Aux]:
    @partial(jax.grad, has_aux=True)
    def grads_and_sums(trained: PyTree, rows: PyTree) -> tuple[Array, Sums]:
        current = state.with_trained(trained).replace(frozen=frozen)
        sums = _sums(current.sharded_model, rows, loss_fn, current.extra, remat)
        return sums.total, sums

    def accumulate(so_far: PyTree, rows: PyTree) -> tuple[PyTree, Sums]:
        grads, sums = grads_and_sums(state.trained, rows)
        return optax.tree.add(so_far, grads), sums

    if microbatches == 1:
        grads, sums = grads_and_sums(state.trained, batch)
    else:
        slices = jax.tree.map(partial(_deal_rows, num_slices=microbatches), batch)
        grads, of_slices = lax.scan(accumulate, optax.tree.zeros_like(state.trained), slices)
        sums = jax.tree.map(jnp.sum, of_slices)
    # Divided only now, so that slicing the batch cannot change the weight of a row.
    value, grads, aux = _divided((sums.total, grads, sums.aux), sums.weight)
    grad_norm = optax.tree.norm(grads)

    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.trained, value=value)
    stepped = state.with_trained(optax.apply_updates(state.trained, updates))
    stepped = stepped.replace(opt_state=opt_state, step=state.step + 1)
    finite = jnp.isfinite(value) & jnp.isfinite(sums.weight) & jnp.isfinite(grad_norm)
    state = jax.tree.map(partial(jnp.where, finite), stepped, state)
    value = jnp.where(finite, value, jnp.nan)
    return constrain((state, value, aux | {"grad_norm": grad_norm}), frozen.mesh)


_copying_step = axes.jit(_step, static_argnames=("microbatches", "remat"))
_donating_step = axes.jit(_step, static_argnames=("microbatches", "remat"), donate_argnames="state")
