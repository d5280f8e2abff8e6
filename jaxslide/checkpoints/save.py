"""`save`: from a model to a folder."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

from jaxslide.checkpoints.adapters import with_adapter
from jaxslide.checkpoints.checkpoint import Checkpoint, StoredAdapter, validated, validated_tower
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.tokenizer_files import write_tokenizer
from jaxslide.checkpoints.writing import (
    Format,
    commit_checkpoint,
    destination_check,
    for_format,
    stage_checkpoint,
    write_settings,
)
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.storage.folders import Destination, claim
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.paths import PathLike
from jaxslide.storage.trees import tensors_of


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
        path: A new or empty folder, which may be in a bucket (gs://).
        format: "orbax" keeps an adapter beside the weights; "hf" merges it and expands integers,
            into safetensors that transformers loads; "peft" writes the adapter alone.
        tokenizer: Stored too, so that `load_tokenizer` and the command line open the folder.
        base: The source that the adapter was trained on, for PEFT's config to name.
        overwrite: Replace the checkpoint at `path`. Other files in that folder are kept.
    """
    with claim(path, destination_check(format, overwrite), Hosts.holding(model)) as destination:
        write_model(model, destination, format, tokenizer, base)


def write_model(
    model: Gemma,
    destination: Destination,
    format: Format,
    tokenizer: Tokenizer | None,
    base: PathLike | None,
) -> None:
    """`save`, into a folder that the caller has claimed."""
    checkpoint = for_format(_checkpoint_of(model, tokenizer, base), format)
    stage_checkpoint(checkpoint, destination, format)
    commit_checkpoint(destination, format, keep_extras=tokenizer is None)


def check_can_be_saved(model: Gemma, tokenizer: Tokenizer, base: PathLike | None) -> None:
    """Raise what `write_model` would raise for anything but the weights' values."""
    with tempfile.TemporaryDirectory() as scratch:
        write_settings(_checkpoint_of(model, tokenizer, base), "orbax", Path(scratch))


def _checkpoint_of(model: Gemma, tokenizer: Tokenizer | None, base: PathLike | None) -> Checkpoint:
    if model.hooks:
        raise CheckpointError(
            "A checkpoint cannot hold hooks, which are code. Save model.without_hooks(), and add "
            "them again after loading."
        )
    checkpoint = Checkpoint(
        model.config,
        tuple(map(int, model.stop_tokens)),
        model.sampler,
        tensors_of(model.params),
        write_extras=(lambda _: None) if tokenizer is None else partial(write_tokenizer, tokenizer),
        source_settings=model.source_settings,
        suppress_tokens=tuple(map(int, model.suppress_tokens)),
    )
    checkpoint = validated(checkpoint, "The model")
    if model.vision is not None:
        tower = tensors_of(model.vision.params)
        stored = validated_tower(model.vision.config, model.config.hidden_size, tower, "The tower")
        checkpoint = dataclasses.replace(checkpoint, vision=stored)
    if lora := model.adapter:
        adapter = StoredAdapter(tensors_of(lora.params), lora.alpha, _name_of(base), lora.replaced)
        checkpoint = with_adapter(checkpoint, adapter, "The adapter")
    return checkpoint


def _name_of(base: PathLike | None) -> str | None:
    """A local path is made absolute, so that the adapter finds its base from anywhere."""
    if base is None:
        return None
    return str(Path(base).resolve()) if Path(base).exists() else str(base)
