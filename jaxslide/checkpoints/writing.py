"""From a model, or from another checkpoint, to a folder."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxslide.checkpoints import hf, hf_config, hf_vision, peft
from jaxslide.checkpoints.checkpoint import (
    Checkpoint,
    StoredAdapter,
    adaptable,
    merged,
    validated,
    with_adapter,
)
from jaxslide.checkpoints.quantization import expanded, quantized
from jaxslide.checkpoints.reading import EXTRAS, KIND, VERSION, open_checkpoint
from jaxslide.checkpoints.sources import HubSource, Source, locate
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core import int8
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma, resolve_dtype
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike, read_json, write_json
from jaxslide.storage.folders import atomic_folder, check_destination
from jaxslide.storage.hosts import Fetch, write_once
from jaxslide.storage.manifest import MANIFEST, holds
from jaxslide.storage.tensors import Tensor, Tensors, same_bits, tensors_of

Format = Literal["orbax", "hf", "peft"]
_WEIGHTS = (MANIFEST, orbax.ARRAYS, hf.SINGLE, hf.INDEX, "model-*-of-*.safetensors")
_OWNED = (*_WEIGHTS, "config.json", peft.CONFIG, peft.WEIGHTS)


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
    destination = partial(_checked_destination, path, format, overwrite)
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
    checkpoint = _for_format(_checkpoint_of(model, tokenizer, base, fetch), format)
    with atomic_folder(folder, _OWNED if tokenizer is None else _OWNED + EXTRAS) as staged:
        _write(checkpoint, staged, format)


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
    if int8.check(quantize) and format != "orbax":
        raise ValueError("Only the orbax format stores int8. Leave out --quantize, or --to.")
    folder = _checked_destination(path, format, overwrite)
    check_spares_sources(folder, source, adapter)
    checkpoint = _for_format(open_checkpoint(locate(source), adapter, vision=None), format)
    if quantize:
        checkpoint = quantized(checkpoint)
    if dtype is not None:
        checkpoint = checkpoint.astype(resolve_dtype(dtype))

    with atomic_folder(folder, _OWNED + EXTRAS) as staged:
        with _progress(checkpoint.all_tensors, "Converting") as bar:
            _write(checkpoint.map_tensors(partial(_counted, bar=bar)), staged, format)
        if verify:
            _verify(checkpoint, Source(str(staged)), format)
    return checkpoint.all_tensors


def _checked_destination(path: PathLike, format: Format, overwrite: bool) -> Path:
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}.")
    if format == "peft":  # an adapter alone is no substitute for a whole model
        return check_destination(path, "PEFT adapter", overwrite, _is_adapter)
    return check_destination(path, KIND, overwrite, is_checkpoint)


def check_spares_sources(folder: Path, source: PathLike, adapter: PathLike | None) -> None:
    location = locate(source)
    for used in (location, peft.base_of(location), adapter and locate(adapter)):
        if used and not isinstance(used, HubSource) and Path(used.name).is_relative_to(folder):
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


def _for_format(checkpoint: Checkpoint, format: Format) -> Checkpoint:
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


def _write(checkpoint: Checkpoint, folder: Path, format: Format) -> None:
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
        details = adapter and {"alpha": adapter.alpha, "base": adapter.base}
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
