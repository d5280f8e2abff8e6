"""Weights that were trained beside an adapter, and take the place of the base model's."""

import dataclasses
from functools import partial

import numpy as np

from jaxslide.checkpoints.checkpoint import (
    EMBEDDING,
    HEAD,
    VISION,
    Checkpoint,
    TrainedRows,
)
from jaxslide.checkpoints.formats import hf_vision
from jaxslide.checkpoints.quantization import expanded
from jaxslide.checkpoints.validation import validated
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import matrix_shape, scale_name
from jaxslide.storage.tensors import Tensor, Tensors, same_bits


def replaced_weights(checkpoint: Checkpoint) -> Tensors:
    """Those that belong to the checkpoint's adapter, in floats. A tied head is the embedding."""
    floats = expanded(checkpoint).tensors
    names = checkpoint.adapter.replaced if checkpoint.adapter else ()
    return {name: floats.get(name) or floats[EMBEDDING] for name in names}


def with_replacements(
    checkpoint: Checkpoint, weights: Tensors, rows: dict[str, TrainedRows], where: str
) -> tuple[Checkpoint, tuple[str, ...]]:
    """The checkpoint as PEFT would change it, and the names of the decoder's changed weights."""
    new = {name: each for name, each in weights.items() if not name.startswith(VISION)}
    if (vision := checkpoint.vision) and len(new) < len(weights):
        tower = vision.tensors | {name: weights[name] for name in weights if name not in new}
        vision = hf_vision.validated(vision.config, checkpoint.config.hidden_size, tower, where)
        settings = checkpoint.source_settings.with_origin(tower_is_changed=True)
        checkpoint = dataclasses.replace(checkpoint, vision=vision, source_settings=settings)
    if not new and not rows:
        return checkpoint, ()

    is_tied, base = checkpoint.config.tie_word_embeddings, expanded(checkpoint).tensors
    base.setdefault(HEAD, base[EMBEDDING])
    if is_tied and EMBEDDING in rows:  # PEFT gives a tied head the embedding's trained rows
        rows = {HEAD: rows[EMBEDDING]} | rows
    for name, trained in rows.items():
        new[name] = _with_rows(new.get(name) or base.get(name), trained, f"{where}: {name}")
    names = tuple(sorted(new))

    # Replacing one of a tied pair leaves the other as it was.
    if is_tied and new.keys() & {EMBEDDING, HEAD}:
        new[HEAD] = new.get(HEAD, base[HEAD])
        is_tied = same_bits(new.get(EMBEDDING, base[EMBEDDING]), new[HEAD])
        if is_tied:
            del new[HEAD]
    stale_scales = set(map(scale_name, new))
    tensors = {n: each for n, each in checkpoint.tensors.items() if n not in stale_scales} | new
    config = dataclasses.replace(
        checkpoint.config,
        vocab_size=matrix_shape(tensors[EMBEDDING])[0],
        tie_word_embeddings=is_tied,
    )
    changed = dataclasses.replace(checkpoint, config=config, tensors=tensors)
    return validated(changed, f"The model with {where}"), names


def _with_rows(weight: Tensor | None, trained: TrainedRows, label: str) -> Tensor:
    """Rows past the end of `weight` make it longer, if they leave no gap."""
    if weight is None or weight.shape[1:] != trained.values.shape[1:]:
        raise CheckpointError(f"{label} does not fit the model. Check the adapter's base.")
    count = weight.shape[0] + len({index for index in trained.indices if index >= weight.shape[0]})
    if max(trained.indices, default=0) >= count:
        raise CheckpointError(
            f"{label} was resized, and not all of its new rows were saved. Save the adapter again "
            "with save_embedding_layers=True."
        )
    shape = (count, *weight.shape[1:])
    dtype = weight.dtype if weight.dtype == trained.values.dtype else np.dtype(np.float32)
    return Tensor(shape, dtype, partial(_read_with_rows, weight, trained, shape, dtype))


def _read_with_rows(
    weight: Tensor, trained: TrainedRows, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    array = np.empty(shape, dtype)
    array[: weight.shape[0]] = weight.read()
    array[trained.indices] = trained.values.read()
    return array
