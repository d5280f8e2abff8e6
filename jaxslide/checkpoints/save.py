"""`save`: from a model to a folder."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np

from jaxslide.checkpoints.adapters import with_adapter
from jaxslide.checkpoints.checkpoint import Checkpoint, StoredAdapter
from jaxslide.checkpoints.formats import hf_vision
from jaxslide.checkpoints.reading import EXTRAS
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.validation import validated
from jaxslide.checkpoints.writing import (
    OWNED,
    Format,
    checked_destination,
    for_format,
    write_checkpoint,
)
from jaxslide.model.gemma import Gemma
from jaxslide.storage.files import PathLike
from jaxslide.storage.folders import atomic_folder
from jaxslide.storage.hosts import Fetch, write_once
from jaxslide.storage.tensors import tensors_of


def save(
    model: Gemma,
    path: PathLike,
    *,
    format: Format = "orbax",
    tokenizer: Tokenizer | None = None,
    base: PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Write a folder that `load` opens, whole or not at all.

    Args:
        model: The model.
        path: A new or empty folder.
        format: "orbax" keeps an adapter beside the weights; "hf" merges it and expands int8, into
            safetensors that transformers loads; "peft" writes the adapter alone.
        tokenizer: Stored too, so that `load_tokenizer` and the command line open the folder.
        base: The source that the adapter was trained on, for PEFT's config to name.
        overwrite: Replace the checkpoint at `path`. Other files in that folder are kept.
    """
    destination = partial(checked_destination, path, format, overwrite)
    write_once(
        model, lambda fetch: write_model(model, destination(), format, tokenizer, base, fetch)
    )


def write_model(
    model: Gemma,
    folder: Path,
    format: Format,
    tokenizer: Tokenizer | None,
    base: PathLike | None,
    fetch: Fetch = np.asarray,
) -> None:
    checkpoint = for_format(_checkpoint_of(model, tokenizer, base, fetch), format)
    with atomic_folder(folder, OWNED if tokenizer is None else OWNED + EXTRAS) as staged:
        write_checkpoint(checkpoint, staged, format)


def _checkpoint_of(
    model: Gemma, tokenizer: Tokenizer | None, base: PathLike | None, fetch: Fetch
) -> Checkpoint:
    extras = tokenizer.save_pretrained if tokenizer is not None else lambda folder: None
    tensors = tensors_of(model.params, fetch)
    checkpoint = Checkpoint(model.config, model.stop_tokens, model.sampler, tensors, extras)
    checkpoint = validated(checkpoint, "The model")
    if model.vision is not None:
        tower = tensors_of(model.vision.params, fetch)
        stored = hf_vision.validated(
            model.vision.config, model.config.hidden_size, tower, "The tower"
        )
        checkpoint = dataclasses.replace(checkpoint, vision=stored)
    if model.adapter is None:
        return checkpoint
    name = None if base is None else str(Path(base).resolve() if Path(base).exists() else base)
    adapter = StoredAdapter(tensors_of(model.adapter.params, fetch), model.adapter.alpha, name)
    return with_adapter(checkpoint, adapter, "The adapter")
