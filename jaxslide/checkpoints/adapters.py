"""LoRA weights in a checkpoint: attaching them, and merging them as they are read."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxslide.checkpoints.checkpoint import VISION, Checkpoint, StoredAdapter
from jaxslide.checkpoints.validation import checked_tensors
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.lora import merge, projections
from jaxslide.model.weights import abstract_params
from jaxslide.storage.tensors import Tensor, Tensors
from jaxslide.storage.trees import tensor_name


def adaptable(config: Config) -> dict[str, tuple[int, int]]:
    """The name and shape of each module that LoRA can adapt."""
    shapes = projections(abstract_params(config, jnp.dtype("float32")))
    return {tensor_name(path): shape for path, shape in shapes.items()}


def with_adapter(checkpoint: Checkpoint, adapter: StoredAdapter, where: str) -> Checkpoint:
    """The checkpoint with `adapter`, once each of its modules has an A and a B that fit."""
    if checkpoint.adapter:
        raise CheckpointError(f"The model has an adapter already, so it cannot take {where} too.")
    own = {name: each for name, each in adapter.tensors.items() if not name.startswith(VISION)}
    expected = {}
    for module, (outputs, inputs) in adaptable(checkpoint.config).items():
        rank = _rank(adapter.tensors, module)
        if rank is not None:
            expected[f"{module}.lora_A"] = jax.ShapeDtypeStruct((rank, inputs), jnp.float32)
            expected[f"{module}.lora_B"] = jax.ShapeDtypeStruct((outputs, rank), jnp.float32)
    if not expected:
        raise CheckpointError(f"{where} adapts no part of the text decoder. Leave it out.")
    tensors = checked_tensors(own, expected, where)
    if checkpoint.vision:
        tensors = adapter.tensors | tensors
    return dataclasses.replace(checkpoint, adapter=adapter._replace(tensors=tensors))


def with_tower_merged(checkpoint: Checkpoint) -> Checkpoint:
    """With the tower's share of the adapter in its weights, since a loaded tower has no LoRA."""
    adapter, vision = checkpoint.adapter, checkpoint.vision
    if adapter is None or vision is None:
        return checkpoint
    factors = {name: each for name, each in adapter.tensors.items() if name.startswith(VISION)}
    if not factors:
        return checkpoint
    rest = {name: each for name, each in adapter.tensors.items() if name not in factors}
    return dataclasses.replace(
        checkpoint,
        adapter=adapter._replace(tensors=rest),
        vision=vision._replace(tensors=merged(vision.tensors, factors, adapter.alpha)),
        source_settings=checkpoint.source_settings.with_origin(tower_is_changed=True),
    )


def _rank(factors: Tensors, module: str) -> int | None:
    """The rank that either of a module's factors has, or None if it has neither."""
    if a := factors.get(f"{module}.lora_A"):
        return a.shape[0]
    if b := factors.get(f"{module}.lora_B"):
        return b.shape[-1]
    return None


def merged(weights: Tensors, factors: Tensors, alpha: float) -> Tensors:
    """`weights` with LoRA's `factors` added in as they are read."""

    def read(weight: Tensor, a: Tensor, b: Tensor) -> np.ndarray:
        scaled_b = b.read().astype(np.float32) * np.float32(alpha / a.shape[0])
        return np.asarray(merge(weight.read(), a.read(), scaled_b))

    tensors = dict(weights)
    for module in {name.rpartition(".")[0] for name in factors}:
        weight = weights.get(f"{module}.weight")
        a, b = factors.get(f"{module}.lora_A"), factors.get(f"{module}.lora_B")
        if weight is None or a is None or b is None or not _shapes_agree(weight, a, b):
            raise CheckpointError(f"The adapter's {module} does not fit the model. Check its base.")
        tensors[f"{module}.weight"] = Tensor(*weight[:2], partial(read, weight, a, b))
    return tensors


def _shapes_agree(weight: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `b @ a` exists and has the weight's shape."""
    return a.shape[:1] == b.shape[1:] and weight.shape == (b.shape[0], *a.shape[1:])
