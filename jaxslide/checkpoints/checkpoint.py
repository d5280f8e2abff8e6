"""A checkpoint in any format: its settings, and tensors that are read one at a time.

Every reader makes a `Checkpoint` and every writer takes one, so any format converts to any other
without the model ever being in memory.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxslide.core.config import Config, SourceSettings, VisionConfig
from jaxslide.core.quantization import INT4, scale_name
from jaxslide.model.sampler import Sampler
from jaxslide.storage.identity import Identity
from jaxslide.storage.tensors import Tensor, Tensors

FLOATS = ("float32", "bfloat16", "float16", "float64")
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
VISION = ("vision_tower.", "multi_modal_projector.")


class StoredAdapter(NamedTuple):
    """LoRA weights.

    Attributes:
        tensors: Such as `layers.0.mlp.up_proj.lora_A`. Some may be the vision tower's.
        alpha: Divided by a module's rank, the scale of its product.
        base: The name of the base model, if it is known.
        replaced: The checkpoint's weights that belong to the adapter, and not to its base.
        base_identity: The weights that it was trained on, if they are known and to be checked.
    """

    tensors: Tensors
    alpha: float
    base: str | None = None
    replaced: tuple[str, ...] = ()
    base_identity: Identity | None = None


class TrainedRows(NamedTuple):
    """New values for some rows of a weight."""

    indices: list[int]
    values: Tensor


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
    source_settings: SourceSettings = dataclasses.field(default_factory=SourceSettings)

    @property
    def weights(self) -> Tensors:
        return self.tensors | (self.vision.tensors if self.vision else {})

    @property
    def all_tensors(self) -> Tensors:
        return self.weights | (self.adapter.tensors if self.adapter else {})

    def astype(self, dtype: np.dtype) -> "Checkpoint":
        """With the model's own floats in `dtype`. An adapter and int4's scales keep theirs."""

        def cast(tensors: Tensors) -> Tensors:
            kept = {scale_name(name) for name, each in tensors.items() if each.dtype == INT4.dtype}
            floats = (name for name, each in tensors.items() if each.dtype.name in FLOATS)
            return tensors | {n: tensors[n].astype(dtype) for n in floats if n not in kept}

        return dataclasses.replace(self.map_tensors(cast), adapter=self.adapter)

    def map_tensors(self, change: Callable[[Tensors], Tensors]) -> "Checkpoint":
        adapter, vision = self.adapter, self.vision
        if adapter:
            adapter = adapter._replace(tensors=change(adapter.tensors))
        if vision:
            vision = vision._replace(tensors=change(vision.tensors))
        return dataclasses.replace(
            self, tensors=change(self.tensors), adapter=adapter, vision=vision
        )
