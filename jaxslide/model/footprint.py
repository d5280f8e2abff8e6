"""The memory that generation takes on each device, from shapes and the sharding table alone."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jaxtyping import PyTree

from jaxslide.core.quantization import INT4, device_bytes
from jaxslide.core.sharding import DATA, MODEL, shardings
from jaxslide.model.gemma import Gemma
from jaxslide.ops.backend import ACCELERATOR_CHUNK
from jaxslide.ops.products import FEW_ROWS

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
