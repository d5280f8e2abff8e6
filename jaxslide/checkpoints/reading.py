"""From any source to a model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxslide.checkpoints import gguf, hf, hf_config, orbax, peft, tokenizer
from jaxslide.checkpoints.checkpoint import (
    Checkpoint,
    StoredAdapter,
    Tensors,
    adaptable,
    as_tree,
    validated,
    with_adapter,
)
from jaxslide.checkpoints.files import MANIFEST, PathLike, read_json, read_manifest
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.core.errors import CheckpointError
from jaxslide.core.sampling import GREEDY
from jaxslide.model.gemma import Gemma, resolve_dtype
from jaxslide.model.lora import Adapter

KIND, VERSION = "checkpoint", 1
EXTRAS = (*tokenizer.FILES, "generation_config.json")


def load(
    source: PathLike, *, dtype: DTypeLike | None = None, adapter: PathLike | None = None
) -> Gemma:
    """Load a Gemma 3 model.

    Args:
        source: A hub id (`owner/name[@revision]`), a Hugging Face folder, an Orbax folder, a GGUF
            file, a PEFT adapter that names its base, or "demo".
        dtype: "float32" or "bfloat16". None picks bfloat16 where the device multiplies it natively.
        adapter: LoRA weights to apply: a PEFT adapter, or an Orbax folder that holds some.
    """
    dtype = resolve_dtype(dtype)
    checkpoint = open_checkpoint(locate(source), adapter).astype(dtype)
    params = _on_device(checkpoint.tensors)
    model = Gemma(params, checkpoint.config, checkpoint.stop_tokens, checkpoint.sampler)
    if (stored := checkpoint.adapter) is None:
        return model
    factors = {name: tensor.astype(np.dtype("float32")) for name, tensor in stored.tensors.items()}
    return model.replace(adapter=Adapter(_on_device(factors), stored.alpha))


def _on_device(tensors: Tensors) -> PyTree:
    return as_tree({name: jax.device_put(tensor.read()) for name, tensor in tensors.items()})


def open_checkpoint(source: Source, adapter: PathLike | None = None) -> Checkpoint:
    """Read and check all but the tensors' values."""
    base = peft.base_of(source)
    checkpoint = _open_gguf(base) if base.gguf else _open_folder(base)
    adapters = [] if adapter is None else [locate(adapter)]
    if not source.gguf and source.file(peft.CONFIG):
        adapters.insert(0, source)
    for location in adapters:
        if location.file(MANIFEST):
            stored = _open_folder(location).adapter
            if stored is None:
                raise CheckpointError(f"{location.name} is a whole model without an adapter.")
        else:
            stored = peft.read(location, list(adaptable(checkpoint.config)))
        checkpoint = with_adapter(checkpoint, stored, location.name)
        if location.file("tokenizer.json"):  # training may have changed the template
            extras = partial(tokenizer.copy_files, location, EXTRAS)
            checkpoint = dataclasses.replace(checkpoint, write_extras=extras)
    return checkpoint


def _open_folder(source: Source) -> Checkpoint:
    config_path, manifest_path = source.file("config.json"), source.file(MANIFEST)
    manifest = manifest_path and read_manifest(manifest_path.parent, KIND, VERSION)
    if not config_path:
        raise CheckpointError(
            f"{source.name} is not a checkpoint: it has no config.json. Give the folder that does, "
            "or add the name of a .gguf file."
        )
    top = read_json(config_path)
    generation_path = source.file("generation_config.json")
    generation = read_json(generation_path) if generation_path else {}
    with _blaming(source.name):
        config = hf_config.parse_config(top)
        stop_tokens = hf_config.parse_stop_tokens(top, generation)
        sampler = hf_config.parse_sampler(generation)

    lora: Any = manifest and manifest.get("lora")
    if manifest:
        tensors = orbax.read(source.folder(orbax.ARRAYS), manifest)
    else:
        config, tensors = hf.resolve_tying(config, hf.read_weights(source))
    factors = {name: tensors.pop(name) for name in list(tensors) if lora and ".lora_" in name}
    extras = partial(tokenizer.copy_files, source, EXTRAS)
    checkpoint = validated(Checkpoint(config, stop_tokens, sampler, tensors, extras), source.name)
    if lora:
        stored = StoredAdapter(factors, float(lora["alpha"]), lora["base"])
        return with_adapter(checkpoint, stored, source.name)
    return checkpoint


def _open_gguf(source: Source) -> Checkpoint:
    path = source.gguf_file()
    metadata, tensors = gguf.read(path)
    with _blaming(str(path)):
        config, tensors = hf.resolve_tying(gguf.parse_config(metadata, tensors), tensors)

    def write_tokenizer(folder: Path) -> None:
        if "tokenizer.ggml.tokens" in metadata:
            tokenizer.read_tokenizer(source).save_pretrained(folder)

    stop_tokens = gguf.parse_stop_tokens(metadata)
    return validated(Checkpoint(config, stop_tokens, GREEDY, tensors, write_tokenizer), str(path))


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"Cannot load {name}. {error}") from None
