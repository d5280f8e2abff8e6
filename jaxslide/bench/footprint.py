"""The memory that generating and training take on each device, from shapes alone."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jaxtyping import PyTree

from jaxslide.core.quantization import INT4, device_bytes
from jaxslide.core.sharding import DATA, MODEL, shardings
from jaxslide.model.gemma import Gemma
from jaxslide.model.logprobs import LOGIT_ROWS
from jaxslide.ops.backend import ACCELERATOR_CHUNK
from jaxslide.ops.products import FEW_ROWS
from jaxslide.training.state import TrainState

# An upper estimate, from programs compiled for a TPU v5e.
_CODE_BYTES_PER_LAYER = 16e6


class Footprint(NamedTuple):
    weights: int
    cache: int
    working: int


def footprint(
    model: Gemma, rows: int, context: int, shape: tuple[int, int], quantize_cache: str | None = None
) -> Footprint:
    """`model` may hold shapes in place of weights."""
    config, mesh = model.config, AbstractMesh(shape, (DATA, MODEL))
    cache = jax.eval_shape(partial(model.init_cache, rows, context, quantize=quantize_cache))
    own_rows = rows if rows % shape[0] else rows // shape[0]
    per_token = 8 * (4 * config.hidden_size + config.intermediate_size // shape[1])
    working = (
        own_rows * ACCELERATOR_CHUNK * per_token + _CODE_BYTES_PER_LAYER * config.num_hidden_layers
    )
    if model.quantize and model.dtype == jnp.float32 and own_rows > FEW_ROWS:
        working += 4 * config.vocab_size * config.hidden_size / shape[1]  # the head, widened
    if model.quantize == INT4.name:  # prefill widens a layer's largest matrices
        working += (
            2 * model.dtype.itemsize * config.hidden_size * config.intermediate_size / shape[1]
        )
    return Footprint(bytes_per_device(model, mesh), bytes_per_device(cache, mesh), int(working))


def bytes_per_device(tree: PyTree, mesh: AbstractMesh) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings(tree, mesh)), strict=True)
    return sum(device_bytes(at.shard_shape(leaf.shape), leaf.dtype) for leaf, at in pairs)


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
