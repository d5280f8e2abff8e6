"""`Batch`, and the losses that are built in: cross-entropy, and DPO for pairs of replies."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxslide.core.buckets import resize_columns
from jaxslide.core.config import Config
from jaxslide.decoding.score import score_targets
from jaxslide.model.cache import check_max_length
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import Prompt

LossFunction = Callable[[Gemma, Any], tuple[ArrayLike, ArrayLike]]
"""Gives a total and a weight. The loss is the sum of the totals over the sum of the weights."""

DPO_BETA = 0.1


class Batch(struct.PyTreeNode):
    """Rows of ids, and which of them to learn. `make_batch` builds one from text.

    Attributes:
        tokens: The ids.
        targets: True at the tokens to predict from those before them. Nothing is shifted.
        mask: False on padding. Padding at the end of a row that is not a target needs no mask.
        rejected: For DPO, a worse reply for each row. The rows above are then the chosen ones.
    """

    tokens: Int[Array, "batch time"]
    targets: Bool[Array, "batch time"]
    mask: Bool[Array, "batch time"] | None = None
    rejected: "Batch | None" = None


def default_loss(model: Gemma, batch: Batch, remat: bool = True) -> tuple[Array, Array]:
    if batch.rejected is not None:
        return dpo_loss(model, batch, remat=remat)
    rows, targets = _rows(model.config, batch)
    return -score_targets(model, rows, targets, remat=remat), _count_targets(rows, targets)


def dpo_loss(
    model: Gemma, batch: Batch, beta: float = DPO_BETA, *, remat: bool = True
) -> tuple[Float[Array, " batch"], Bool[Array, " batch"]]:
    """Direct preference optimization, as a `loss_fn`: each pair's loss, and a weight of 1.

    The reference is the model with its adapter switched off. A row without targets has no weight.
    """
    if batch.rejected is None:
        raise ValueError("DPO needs pairs. Give make_batch records with `chosen` and `rejected`.")
    if model.adapter is None:
        raise ValueError(
            "DPO's reference is the model without its adapter, and this model has none. Use "
            "model.with_lora(), or a --lora-rank above 0."
        )
    sides = [_rows(model.config, each) for each in (batch, batch.rejected)]
    width = max(rows.width for rows, _ in sides)
    padded = [(rows.resized(width), resize_columns(targets, width)) for rows, targets in sides]
    rows, targets = jax.tree.map(lambda *parts: jnp.concatenate(parts), *padded)

    policy = score_targets(model, rows, targets, remat=remat)
    reference = lax.stop_gradient(score_targets(model.without_lora(), rows, targets))
    chosen, rejected = jnp.split((policy - reference).sum(axis=1), 2)
    is_real = _count_targets(*sides[0]) > 0
    return is_real * -jax.nn.log_sigmoid(beta * (chosen - rejected)), is_real


def check_batch(config: Config, batch: Batch) -> Batch:
    """As arrays, with a mask. An id outside the vocabulary raises here, before any trace."""
    if not isinstance(batch, Batch):
        raise ValueError(
            f"Expected a Batch, as from make_batch, not a {type(batch).__name__}. Other data needs "
            "a loss_fn."
        )
    rows, targets = _rows(config, batch)
    rejected = None if batch.rejected is None else check_batch(config, batch.rejected)
    return Batch(rows.ids, targets, rows.mask, rejected)  # type: ignore[arg-type]


def _rows(config: Config, batch: Batch) -> tuple[Prompt, Bool[Array, "batch time"]]:
    rows = Prompt.create(batch.tokens, batch.mask, config.vocab_size)
    targets = jnp.asarray(batch.targets)
    if targets.shape != rows.ids.shape or targets.dtype != bool:
        raise ValueError(f"targets must be boolean, with the tokens' shape {rows.ids.shape}.")
    check_max_length(config, targets.shape[1])
    return rows, targets


def _count_targets(rows: Prompt, targets: Bool[Array, "batch time"]) -> Int[Array, " batch"]:
    follows_a_token = jnp.cumsum(rows.mask, axis=1) > 1
    return (targets & rows.mask & follows_a_token).sum(axis=1)
