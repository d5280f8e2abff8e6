"""From a model, or from another checkpoint, to a folder."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxslide.checkpoints import hf, hf_config, orbax
from jaxslide.checkpoints.checkpoint import (
    Checkpoint,
    Tensor,
    Tensors,
    same_bits,
    tensors_of,
    validated,
)
from jaxslide.checkpoints.files import (
    MANIFEST,
    PathLike,
    atomic_folder,
    check_destination,
    holds,
    read_json,
    write_json,
)
from jaxslide.checkpoints.reading import EXTRAS, KIND, VERSION, open_checkpoint
from jaxslide.checkpoints.sources import HubSource, Source, locate
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma, resolve_dtype

Format = Literal["orbax", "hf"]
_OWNED = (MANIFEST, orbax.ARRAYS, "config.json", hf.SINGLE, hf.INDEX, "model-*-of-*.safetensors")


def save(
    model: Gemma,
    path: PathLike,
    *,
    format: Format = "orbax",
    tokenizer: Tokenizer | None = None,
    overwrite: bool = False,
) -> None:
    """Write a folder that `load` opens, whole or not at all.

    Args:
        model: The model.
        path: A new or empty folder.
        format: "orbax", or "hf" for safetensors that transformers loads.
        tokenizer: Stored too, so that `load_tokenizer` and the command line open the folder.
        overwrite: Replace the checkpoint at `path`. Other files in that folder are kept.
    """
    folder = checked_destination(path, format, overwrite)
    extras = tokenizer.save_pretrained if tokenizer is not None else lambda folder: None
    tensors = tensors_of(model.params)
    checkpoint = Checkpoint(model.config, model.stop_tokens, model.sampler, tensors, extras)
    owned = _OWNED if tokenizer is None else _OWNED + EXTRAS
    with atomic_folder(folder, owned) as staged:
        _write(validated(checkpoint, "The model"), staged, format)


def convert(
    source: PathLike,
    path: PathLike,
    *,
    format: Format = "orbax",
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    verify: bool = False,
) -> Checkpoint:
    """Copy a checkpoint into another format, a few tensors at a time, with a progress bar."""
    folder, location = checked_destination(path, format, overwrite), locate(source)
    if not isinstance(location, HubSource) and Path(location.name).is_relative_to(folder):
        raise CheckpointError(
            f"{folder} holds the source, which is never replaced. Choose another."
        )
    checkpoint = open_checkpoint(location)
    if dtype is not None:
        cast = {name: t.astype(resolve_dtype(dtype)) for name, t in checkpoint.tensors.items()}
        checkpoint = dataclasses.replace(checkpoint, tensors=cast)

    with atomic_folder(folder, _OWNED + EXTRAS) as staged:
        with _progress(checkpoint.tensors, "Converting") as bar:
            counted = _counted(checkpoint.tensors, bar)
            _write(dataclasses.replace(checkpoint, tensors=counted), staged, format)
        if verify:
            _verify(checkpoint, open_checkpoint(Source(str(staged))))
    return checkpoint


def checked_destination(path: PathLike, format: Format, overwrite: bool) -> Path:
    if format not in ("orbax", "hf"):
        raise ValueError(f"format must be 'orbax' or 'hf', not {format!r}.")
    return check_destination(path, KIND, overwrite, _is_checkpoint)


def _is_checkpoint(folder: Path) -> bool:
    has_weights = (folder / hf.SINGLE).exists() or (folder / hf.INDEX).exists()
    if has_weights and (folder / "config.json").exists():
        return read_json(folder / "config.json").get("model_type") in ("gemma3", "gemma3_text")
    return holds(folder, KIND)


def _write(checkpoint: Checkpoint, folder: Path, format: Format) -> None:
    generation = hf_config.generation_json(checkpoint.stop_tokens, checkpoint.sampler)
    write_json(folder / "generation_config.json", generation)
    checkpoint.write_extras(folder)
    if format == "orbax":
        orbax.write(folder, KIND, VERSION, checkpoint.tensors)
    else:
        hf.write_weights(folder, checkpoint.tensors)
    # Last, because a folder without a config does not load.
    dtype = checkpoint.tensors["norm.weight"].dtype.name
    config = hf_config.config_json(checkpoint.config, dtype, checkpoint.stop_tokens)
    write_json(folder / "config.json", config)


def _verify(original: Checkpoint, copy: Checkpoint) -> None:
    if any(getattr(copy, name) != getattr(original, name) for name in ("config", "stop_tokens")):
        raise CheckpointError("Verification failed: the settings changed. Nothing was written.")
    with _progress(original.tensors, "Verifying") as bar:
        for name, tensor in _counted(original.tensors, bar).items():
            if not same_bits(tensor, copy.tensors[name]):
                raise CheckpointError(
                    f"Verification failed: {name} changed. Nothing was written; check the disk."
                )


def _progress(tensors: Tensors, verb: str) -> tqdm:
    total = sum(tensor.nbytes for tensor in tensors.values())
    return tqdm(desc=verb, total=total, unit="B", unit_scale=True)


def _counted(tensors: Tensors, bar: tqdm) -> Tensors:
    def read(tensor: Tensor) -> np.ndarray:
        array = tensor.read()
        bar.update(tensor.nbytes)
        return array

    return {name: tensor._replace(read=partial(read, tensor)) for name, tensor in tensors.items()}
