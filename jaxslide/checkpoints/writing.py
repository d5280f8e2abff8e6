"""From a `Checkpoint` to a folder in any format."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Literal, get_args

from jaxslide.checkpoints.adapters import merged
from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.checkpoints.formats import hf, hf_config, hf_vision, peft
from jaxslide.checkpoints.quantization import expanded
from jaxslide.checkpoints.reading import KIND, VERSION
from jaxslide.checkpoints.sources import HubSource, locate
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike, read_json, write_json
from jaxslide.storage.folders import check_destination
from jaxslide.storage.manifest import MANIFEST, holds

Format = Literal["orbax", "hf", "peft"]
_WEIGHTS = (MANIFEST, orbax.ARRAYS, hf.SINGLE, hf.INDEX, "model-*-of-*.safetensors")
OWNED = (*_WEIGHTS, "config.json", peft.CONFIG, peft.WEIGHTS)


def checked_destination(path: PathLike, format: Format, overwrite: bool) -> Path:
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}.")
    if format == "peft":  # an adapter alone is no substitute for a whole model
        return check_destination(path, "PEFT adapter", overwrite, _is_adapter)
    return check_destination(path, KIND, overwrite, is_checkpoint)


def check_sources_are_outside(folder: Path, source: PathLike, adapter: PathLike | None) -> None:
    location = locate(source)
    sources = [location, peft.base_of(location)]
    if adapter:
        sources.append(locate(adapter))
    for used in sources:
        if not isinstance(used, HubSource) and Path(used.name).is_relative_to(folder):
            raise CheckpointError(
                f"{folder} holds the source, which is never replaced. Choose another folder."
            )


def is_checkpoint(folder: Path) -> bool:
    has_weights = (folder / hf.SINGLE).exists() or (folder / hf.INDEX).exists()
    if has_weights and (folder / "config.json").exists():
        return read_json(folder / "config.json").get("model_type") in ("gemma3", "gemma3_text")
    return holds(folder, KIND)


def _is_adapter(folder: Path) -> bool:
    return (folder / peft.CONFIG).exists() and not (folder / "config.json").exists()


def for_format(checkpoint: Checkpoint, format: Format) -> Checkpoint:
    """The tensors that `format` stores."""
    if format == "peft" and not checkpoint.adapter:
        raise CheckpointError("This model has no adapter to write for PEFT. Use the hf format.")
    if format == "peft":
        return dataclasses.replace(checkpoint, tensors={}, vision=None)
    if format == "hf":
        checkpoint = expanded(checkpoint)
    if format == "orbax" or not (adapter := checkpoint.adapter):
        return checkpoint
    tensors = merged(checkpoint.tensors, adapter.tensors, adapter.alpha)
    return dataclasses.replace(checkpoint, tensors=tensors, adapter=None)


def write_checkpoint(checkpoint: Checkpoint, folder: Path, format: Format) -> None:
    adapter, vision = checkpoint.adapter, checkpoint.vision
    generation = hf_config.generation_json(checkpoint.stop_tokens, checkpoint.sampler)
    write_json(folder / "generation_config.json", generation)
    if vision:
        write_json(folder / hf_vision.PREPROCESSOR, hf_vision.preprocessor_json(vision.config))
    checkpoint.write_extras(folder)
    if adapter and format == "peft":
        peft.write(folder, adapter, multimodal=_is_multimodal(adapter.base, checkpoint.config))
        return
    if format == "orbax":
        details = {"alpha": adapter.alpha, "base": adapter.base} if adapter else None
        orbax.write(folder, KIND, VERSION, checkpoint.all_tensors, lora=details)
    else:
        hf.write_weights(folder, checkpoint.weights)
    # Last, because a folder without a config does not load.
    dtype = checkpoint.tensors["norm.weight"].dtype.name
    config = hf_config.config_json(checkpoint.config, dtype, checkpoint.stop_tokens)
    write_json(
        folder / "config.json", hf_vision.config_json(config, vision.config) if vision else config
    )


def _is_multimodal(base: str | None, config: Config) -> bool:
    with contextlib.suppress(CheckpointError):
        if base and (path := locate(base).file("config.json")):
            return read_json(path).get("model_type") == "gemma3"
    return config.vocab_size == 262208  # the base is out of reach; only 4B and up are this wide
