"""A checkpoint in any format: its settings, and tensors that are read one at a time.

Every reader makes a `Checkpoint` and every writer takes one, so any format converts to any other
without the model ever being in memory.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxslide.core.config import Config, VisionConfig
from jaxslide.core.errors import CheckpointError
from jaxslide.core.sampling import Sampler
from jaxslide.model.gemma import abstract_params
from jaxslide.model.lora import merge, projections
from jaxslide.storage.names import named_leaves, tensor_name
from jaxslide.storage.tensors import Tensor, Tensors, blocks

FLOATS = ("float32", "bfloat16", "float16", "float64")
VISION = ("vision_tower.", "multi_modal_projector.")


class StoredAdapter(NamedTuple):
    """Tensors such as `layers.0.mlp.up_proj.lora_A`, and the name of their base model if known."""

    tensors: Tensors
    alpha: float
    base: str | None = None


class StoredVision(NamedTuple):
    """Tensors under `vision_tower.` and `multi_modal_projector.`."""

    config: VisionConfig
    tensors: Tensors


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Tensors have the names of a bare Hugging Face decoder, such as `layers.0.mlp.up_proj.weight`.

    `write_extras` puts the tokenizer, and whatever else belongs beside the weights, in a folder.
    """

    config: Config
    stop_tokens: tuple[int, ...]
    sampler: Sampler
    tensors: Tensors
    write_extras: Callable[[Path], object]
    adapter: StoredAdapter | None = None
    vision: StoredVision | None = None

    @property
    def weights(self) -> Tensors:
        return self.tensors | (self.vision.tensors if self.vision else {})

    @property
    def all_tensors(self) -> Tensors:
        return self.weights | (self.adapter.tensors if self.adapter else {})

    def astype(self, dtype: np.dtype) -> "Checkpoint":
        """With the model's own floats in `dtype`. An adapter keeps its precision."""

        def cast(tensors: Tensors) -> Tensors:
            floats = (name for name, each in tensors.items() if each.dtype.name in FLOATS)
            return tensors | {name: tensors[name].astype(dtype) for name in floats}

        return dataclasses.replace(self.map_tensors(cast), adapter=self.adapter)

    def map_tensors(self, change: Callable[[Tensors], Tensors]) -> "Checkpoint":
        adapter = self.adapter and self.adapter._replace(tensors=change(self.adapter.tensors))
        vision = self.vision and self.vision._replace(tensors=change(self.vision.tensors))
        return dataclasses.replace(
            self, tensors=change(self.tensors), adapter=adapter, vision=vision
        )


def scale_name(weight_name: str) -> str:
    """Where an int8 matrix has its scales."""
    return weight_name.removesuffix(".weight") + ".scale"


def validated(checkpoint: Checkpoint, where: str) -> Checkpoint:
    """The checkpoint, once it has exactly the tensors that its config calls for."""
    expected = named_leaves(abstract_params(checkpoint.config, jnp.dtype("float32")))
    for name, weight in list(expected.items()):
        if weight.ndim == 2 and scale_name(name) in checkpoint.tensors:
            expected[name] = weight.update(dtype=jnp.dtype("int8"))
            expected[scale_name(name)] = weight.update(shape=weight.shape[:1])
    tensors = checked_tensors(checkpoint.tensors, expected, where)
    return dataclasses.replace(checkpoint, tensors=tensors)


def adaptable(config: Config) -> dict[str, tuple[int, int]]:
    """The name and shape of each module that LoRA can adapt."""
    shapes = projections(abstract_params(config, jnp.dtype("float32")))
    return {tensor_name(path): shape for path, shape in shapes}


def with_adapter(checkpoint: Checkpoint, adapter: StoredAdapter, where: str) -> Checkpoint:
    """The checkpoint with `adapter`, once each of its modules has an A and a B that fit."""
    if checkpoint.adapter:
        raise CheckpointError(f"The model has an adapter already, so it cannot take {where} too.")
    own = {name: each for name, each in adapter.tensors.items() if not name.startswith(VISION)}
    if vision := checkpoint.vision:  # the tower has no adapter of its own
        rest = {name: each for name, each in adapter.tensors.items() if name not in own}
        tower = vision._replace(tensors=merged(vision.tensors, rest, adapter.alpha))
        checkpoint = dataclasses.replace(checkpoint, vision=tower)
    expected = {}
    for module, (outputs, inputs) in adaptable(checkpoint.config).items():
        a, b = (adapter.tensors.get(f"{module}.lora_{x}") for x in "AB")
        if present := a or b:
            rank = present.shape[0 if a else -1]
            expected[f"{module}.lora_A"] = jax.ShapeDtypeStruct((rank, inputs), jnp.float32)
            expected[f"{module}.lora_B"] = jax.ShapeDtypeStruct((outputs, rank), jnp.float32)
    if not expected:
        raise CheckpointError(f"{where} adapts no part of the text decoder. Leave it out.")
    tensors = checked_tensors(own, expected, where)
    return dataclasses.replace(checkpoint, adapter=adapter._replace(tensors=tensors))


def merged(weights: Tensors, factors: Tensors, alpha: float) -> Tensors:
    """`weights` with LoRA's `factors` added in as they are read."""

    def read(weight: Tensor, a: Tensor, b: Tensor) -> np.ndarray:
        scaled_b = b.read().astype(np.float32) * np.float32(alpha / a.shape[0])
        return np.asarray(merge(weight.read(), a.read(), scaled_b))

    tensors = dict(weights)
    for module in {name.rpartition(".")[0] for name in factors}:
        weight, a, b = (
            weights.get(f"{module}.weight"),
            *(factors.get(f"{module}.lora_{x}") for x in "AB"),
        )
        if not (
            weight
            and a
            and b
            and weight.shape == (b.shape[0], *a.shape[1:])
            and a.shape[:1] == b.shape[1:]
        ):
            raise CheckpointError(f"The adapter's {module} does not fit the model. Check its base.")
        tensors[f"{module}.weight"] = weight._replace(read=partial(read, weight, a, b))
    return tensors


def checked_tensors(tensors: Tensors, expected: Mapping[str, Any], where: str) -> Tensors:
    """Compare names, shapes and dtypes now; values are checked as they are read."""
    for name, tensor in tensors.items():
        is_expected_int = name in expected and expected[name].dtype == tensor.dtype
        if not is_expected_int and tensor.dtype.name not in FLOATS:
            raise CheckpointError(
                f"{where} is already quantized: {name} is {tensor.dtype}. "
                "Use the unquantized checkpoint."
            )
    if missing := sorted(expected.keys() - tensors.keys()):
        raise CheckpointError(
            f"{where} is missing {_listed(missing)}. Fetch it again, or check its config."
        )
    if unexpected := sorted(tensors.keys() - expected.keys()):
        raise CheckpointError(
            f"{where} has unexpected {_listed(unexpected)}, which Gemma 3 with its config would "
            "not use. Use an unmodified, unquantized checkpoint, or check its config."
        )
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape:
            raise CheckpointError(
                f"{where}: {name} has shape {list(tensor.shape)}, and the config calls for "
                f"{list(expected[name].shape)}. Check that the config belongs to these weights."
            )
    return {
        name: tensor._replace(read=partial(_read_finite, tensor, f"{where}: {name}"))
        for name, tensor in tensors.items()
    }


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"


def _read_finite(tensor: Tensor, label: str) -> np.ndarray:
    array = tensor.read()
    if array.dtype.name in FLOATS:
        # Without its sign, a non-finite float has greater bits than every finite one. Comparing
        # integers is many times faster than NumPy's bfloat16 arithmetic.
        unsigned = np.dtype(f"u{array.itemsize}")
        infinity = np.array(np.inf, array.dtype).view(unsigned)
        magnitude = np.iinfo(unsigned).max >> 1
        if any((block & magnitude).max() >= infinity for block in blocks(array.view(unsigned))):
            raise CheckpointError(
                f"{label} holds NaN or infinity. Fetch it again, or go back to an earlier "
                "checkpoint of the run that diverged."
            )
    return array
