"""The memory that a training step takes on each device, from shapes and the sharding table."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh

from jaxslide.core.sharding import DATA, MODEL
from jaxslide.decoding.score import LOGIT_ROWS
from jaxslide.model.footprint import bytes_per_device
from jaxslide.model.gemma import Gemma
from jaxslide.training.state import TrainState


class TrainingFootprint(NamedTuple):
    """The frozen weights; the trained ones with Adam's moments; and the step's temporaries."""

    weights: int
    state: int
    working: int


def abstract_state(model: Gemma, lora_rank: int) -> TrainState:
    """The shapes of Adam's state for a model that may hold shapes. A rank of 0 trains all of it."""

    def create(model: Gemma) -> TrainState:
        return TrainState.create(model.with_lora(lora_rank) if lora_rank else model, optax.adam(0))

    return jax.eval_shape(create, model)


def training_footprint(
    state: TrainState, rows: int, length: int, microbatches: int, shape: tuple[int, int]
) -> TrainingFootprint:
    """For a step that donates its state. The counts of temporaries are fitted to GPU programs."""
    model, mesh = state.frozen, AbstractMesh(shape, (DATA, MODEL))
    config, rows = model.config, rows // microbatches
    tokens = length * (rows if rows % shape[0] else rows // shape[0])
    hidden = config.hidden_size
    wide, vocab = config.intermediate_size / shape[1], config.vocab_size / shape[1]

    # In numbers of floats. Each layer's input is kept, and the head and the layers take turns.
    kept = tokens * hidden * config.num_hidden_layers
    head = 2 * LOGIT_ROWS * vocab + 4 * tokens * hidden
    layer = tokens * (6 * wide + 10 * hidden)
    if model.quantize:  # products before their scales, and the matrices that are widened for them
        layer += 2 * wide * (tokens + hidden)
        head += vocab * hidden if state.dtype == jnp.float32 else 0

    trained = bytes_per_device(state.weights, mesh)
    gradients = trained if microbatches == 1 else 2 * trained  # a slice's, and the sum so far
    return TrainingFootprint(
        weights=bytes_per_device(model, mesh),
        state=trained + bytes_per_device(state.opt_state, mesh),
        working=int(4 * (kept + max(head, layer)) + gradients),
    )
