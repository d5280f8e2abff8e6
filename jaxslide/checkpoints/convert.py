"""`convert`: from one format to another, without the model ever being in memory."""

from functools import partial

import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxslide.checkpoints.adapters import adaptable
from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.checkpoints.formats import peft
from jaxslide.checkpoints.quantization import quantized
from jaxslide.checkpoints.reading import EXTRAS, open_checkpoint
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.checkpoints.writing import (
    OWNED,
    Format,
    check_sources_are_outside,
    checked_destination,
    for_format,
    write_checkpoint,
)
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import check_quantize
from jaxslide.model.gemma import resolve_dtype
from jaxslide.storage.files import PathLike
from jaxslide.storage.folders import atomic_folder
from jaxslide.storage.tensors import Tensor, Tensors, same_bits


def convert(
    source: PathLike,
    path: PathLike,
    *,
    format: Format = "orbax",
    adapter: PathLike | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
    verify: bool = False,
) -> Tensors:
    """Copy a checkpoint into another format, a few tensors at a time, with a progress bar."""
    if check_quantize(quantize) and format != "orbax":
        raise ValueError(f"Only the orbax format stores {quantize}. Leave out --quantize, or --to.")
    folder = checked_destination(path, format, overwrite)
    check_sources_are_outside(folder, source, adapter)
    checkpoint = for_format(open_checkpoint(locate(source), adapter, vision=None), format)
    if quantize:
        checkpoint = quantized(checkpoint, quantize)
    if dtype is not None:
        checkpoint = checkpoint.astype(resolve_dtype(dtype))

    with atomic_folder(folder, OWNED + EXTRAS) as staged:
        with _progress(checkpoint.all_tensors, "Converting") as bar:
            write_checkpoint(checkpoint.map_tensors(partial(_counted, bar=bar)), staged, format)
        if verify:
            _verify(checkpoint, Source(str(staged)), format)
    return checkpoint.all_tensors


def _verify(original: Checkpoint, written: Source, format: Format) -> None:
    if format == "peft":
        stored = peft.read(written, list(adaptable(original.config))).tensors
    else:
        copy = open_checkpoint(written, vision=None)
        stored = copy.all_tensors
        if (copy.config, copy.stop_tokens) != (original.config, original.stop_tokens):
            raise CheckpointError("Verification failed: the settings changed. Nothing was written.")
    with _progress(original.all_tensors, "Verifying") as bar:
        for name, tensor in _counted(original.all_tensors, bar).items():
            if name not in stored or not same_bits(tensor, stored[name]):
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
