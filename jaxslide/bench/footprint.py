"""The memory that generating and training take on each device, from shapes alone."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh

from jaxslide.core.config import Config, key_owners, layer_configs
from jaxslide.core.quantization import INT4
from jaxslide.core.sharding import DATA, MODEL, bytes_per_device
from jaxslide.model.gemma import Gemma
from jaxslide.model.logprobs import LOGIT_ROWS
from jaxslide.model.weights import without_indexed_tables
from jaxslide.ops.backend import ACCELERATOR_CHUNK
from jaxslide.ops.experts import tile_shape
from jaxslide.ops.products import FEW_ROWS
from jaxslide.training.state import TrainState

# An upper estimate, from programs compiled for a TPU v5e.
_CODE_BYTES_PER_LAYER = 16e6


class Footprint(NamedTuple):
    weights: int
    cache: int
    working: int


def footprint(
    model: Gemma,
    rows: int,
    context: int,
    shape: tuple[int, int],
    quantize_cache: str | None = None,
    *,
    on_gpu: bool = False,
) -> Footprint:
    """What generating takes on a mesh of `shape`. `model` may hold shapes in place of weights."""
    config = model.config
    mesh = AbstractMesh(shape, (DATA, MODEL))
    cache = jax.eval_shape(partial(model.init_cache, rows, context, quantize=quantize_cache))
    own_rows = _rows_per_device(rows, mesh)
    hidden = config.hidden_size
    wide = _widest_mlp(config) / mesh.shape[MODEL]
    vocab = config.vocab_size / mesh.shape[MODEL]

    working = _CODE_BYTES_PER_LAYER * config.num_hidden_layers
    if on_gpu:  # prefill holds every layer's keys and values of a chunk, until it writes them
        kept = own_rows * ACCELERATOR_CHUNK * 4 * 2 * _key_widths(config, mesh)
        working = max(working, 1.6 * kept)
    working += own_rows * ACCELERATOR_CHUNK * 8 * (4 * hidden + int(wide))
    working += 4 * _floats_for_experts(config, own_rows * ACCELERATOR_CHUNK, mesh)
    if model.quantize and model.dtype == jnp.float32 and own_rows > FEW_ROWS:
        working += 4 * vocab * hidden  # the head, widened
    if model.quantize == INT4.name:  # prefill widens a layer's largest matrices
        working += 2 * model.dtype.itemsize * hidden * wide
    return Footprint(bytes_per_device(model, mesh), bytes_per_device(cache, mesh), int(working))


def weights_read(model: Gemma, rows: int, shape: tuple[int, int] = (1, 1)) -> float:
    """The bytes of weights that each device needs for a step of decoding.

    Of the experts, those count that some row would choose if all were equally likely.
    """
    config = model.config
    mesh = AbstractMesh(shape, (DATA, MODEL))
    total = bytes_per_device(model.replace(params=without_indexed_tables(model.params)), mesh)
    if not config.num_experts:
        return total
    layers = {name: each for name, each in model.params.items() if "experts" in each}
    stacks = {name: {"experts": layer["experts"]} for name, layer in layers.items()}
    unchosen = (1 - config.top_k_experts / config.num_experts) ** _rows_per_device(rows, mesh)
    return total - unchosen * bytes_per_device(stacks, mesh)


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
    model = state.frozen
    config = model.config
    mesh = AbstractMesh(shape, (DATA, MODEL))
    tokens = length * _rows_per_device(rows // microbatches, mesh)
    hidden = config.hidden_size
    wide = _widest_mlp(config) / mesh.shape[MODEL]
    vocab = config.vocab_size / mesh.shape[MODEL]

    # In numbers of floats. Each layer's input is kept, and the head and the layers take turns.
    kept = tokens * hidden * config.num_hidden_layers
    head = 2 * LOGIT_ROWS * vocab + 4 * tokens * hidden
    layer = tokens * (6 * wide + 10 * hidden)
    layer += 3 * _floats_for_experts(config, tokens, mesh)
    if model.quantize:  # products before their scales, and the matrices that are widened for them
        layer += 2 * wide * (tokens + hidden)
        head += vocab * hidden if state.dtype == jnp.float32 else 0

    changing = state.replace(frozen=None, step=None)
    trained = bytes_per_device(changing.replace(opt_state=None), mesh)
    gradients = trained if microbatches == 1 else 2 * trained  # a slice's, and the sum so far
    whole_model = 0.0
    if model.adapter is None:
        # `finetune` holds the model beside the state when it starts, evaluates and ends.
        whole_model = bytes_per_device(state.weights, mesh) * state.dtype.itemsize / 4
        if mesh.size > 1 and state.dtype != jnp.float32:
            gradients += trained // 2  # and the shards in bfloat16, which the layers gather
        if mesh.shape[DATA] > 1:
            layer += _floats_for_gathering(state, mesh)
            head += 2 * length * (rows // microbatches) * hidden  # each looks up every row's ids
    return TrainingFootprint(
        weights=bytes_per_device(model, mesh),
        state=bytes_per_device(changing, mesh),
        working=int(max(4 * (kept + max(head, layer)) + gradients, whole_model)),
    )


def _floats_for_gathering(state: TrainState, mesh: AbstractMesh) -> float:
    """The largest layer's gathered weights, and their gradient before it is split again."""
    layers = [{name: each} for name, each in state.weights.items() if name.startswith("layers_")]
    count = max(bytes_per_device(layer, mesh) for layer in layers) / 4
    return count * (1 + state.dtype.itemsize / 4)


def _rows_per_device(rows: int, mesh: AbstractMesh) -> int:
    return _per_device(rows, mesh.shape[DATA])


def _per_device(size: int, devices: int) -> int:
    """A dimension that the devices do not divide stays whole on each."""
    return size if size % devices else size // devices


def _key_widths(config: Config, mesh: AbstractMesh) -> int:
    """The width of one token's keys on each device, summed over the layers."""
    return sum(
        _per_device(layer.num_key_value_heads, mesh.shape[MODEL]) * layer.head_dim
        for layer in key_owners(config).values()
    )


def _floats_for_experts(config: Config, tokens: int, mesh: AbstractMesh) -> int:
    """The tiles that go into a product with a device's experts, and those that come out."""
    if not config.num_experts:
        return 0
    own_experts = _per_device(config.num_experts, mesh.shape[MODEL])
    tiles, rows = tile_shape(tokens * config.top_k_experts, own_experts)
    return tiles * rows * (config.hidden_size + 2 * config.moe_intermediate_size)


def _widest_mlp(config: Config) -> int:
    return max(layer.intermediate_size for layer in layer_configs(config))
