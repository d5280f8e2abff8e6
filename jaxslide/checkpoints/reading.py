"""From any source to a model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxslide.checkpoints import gguf, hf, hf_config, hf_vision, peft, tokenizer
from jaxslide.checkpoints.checkpoint import (
    VISION,
    Checkpoint,
    StoredAdapter,
    adaptable,
    validated,
    with_adapter,
)
from jaxslide.checkpoints.fit import check_fit
from jaxslide.checkpoints.quantization import in_precision
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.core import int8
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.core.sampling import GREEDY
from jaxslide.core.sharding import check_mesh
from jaxslide.model.gemma import Gemma, resolve_dtype
from jaxslide.model.lora import Adapter
from jaxslide.model.vision.encoder import Vision
from jaxslide.ops.kernels import check_kernel
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike, read_json
from jaxslide.storage.hosts import on_devices
from jaxslide.storage.manifest import MANIFEST, read_manifest
from jaxslide.storage.names import as_tree

KIND, VERSION = "checkpoint", 1
EXTRAS = (*tokenizer.FILES, "generation_config.json", hf_vision.PREPROCESSOR, hf_vision.PROCESSOR)


def load(
    source: PathLike,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    adapter: PathLike | None = None,
    vision: bool = False,
    attention: str = "portable",
) -> Gemma:
    """Load a Gemma 3 model.

    Args:
        source: A hub id (`owner/name[@revision]`), a Hugging Face folder, an Orbax folder, a GGUF
            file, a PEFT adapter that names its base, or "demo".
        dtype: "float32" or "bfloat16". None picks bfloat16 where the device multiplies it natively.
        mesh: Devices with the axes "data" and "model". Each gets only its part of a weight.
        quantize: "int8" rounds the decoder's matrices as they are read. What was saved in int8
            loads in int8 either way.
        adapter: LoRA weights to apply: a PEFT adapter, or an Orbax folder that holds some.
        vision: Also load the tower and the projector, so that the model takes images.
        attention: "splash" (TPU) or "cudnn" (GPU) fuses attention in prefill and training, and
            "ragged" (TPU) reads the cache with a kernel that skips each row's empty slots.

    Raises:
        CheckpointError: The source cannot be read, or its weights do not fit the accelerator.
    """
    dtype, quantize = resolve_dtype(dtype), int8.check(quantize)
    mesh, attention = check_mesh(mesh), check_kernel(attention)
    checkpoint = open_checkpoint(locate(source), adapter, bool(vision))
    check_fit(checkpoint, dtype, quantize, mesh, str(source))
    checkpoint = in_precision(checkpoint, dtype, quantize)
    params = as_tree(on_devices(checkpoint.tensors, mesh))
    model = Gemma(params, checkpoint.config, checkpoint.stop_tokens, checkpoint.sampler)
    if stored := checkpoint.adapter:
        factors = {name: each.astype(np.dtype("float32")) for name, each in stored.tensors.items()}
        model = model.replace(adapter=Adapter(as_tree(on_devices(factors, mesh)), stored.alpha))
    if tower := checkpoint.vision:
        model = model.replace(vision=Vision(as_tree(on_devices(tower.tensors, mesh)), tower.config))
    return model.replace(mesh=mesh, attention=attention)


def open_checkpoint(
    source: Source, adapter: PathLike | None = None, vision: bool | None = False
) -> Checkpoint:
    """Read and check all but the tensors' values. `vision=None` takes a tower if there is one."""
    base = peft.base_of(source)
    checkpoint = _open_gguf(base) if base.gguf else _open_folder(base, vision)
    if vision and not checkpoint.vision:
        raise CheckpointError(
            f"{base.gguf or base.name} has no vision tower that jaxslide reads, so it cannot take "
            "images. Use a 4B, 12B or 27B checkpoint in the Hugging Face or Orbax format."
        )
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


def read_architecture(source: Source) -> tuple[Config, str | None]:
    """The config, and "int8" if the weights are stored so. No weights need to be there."""
    base = peft.base_of(source)
    if base.gguf:
        return _open_gguf(base).config, None
    top, manifest = _read_settings(base)
    tensors = orbax.read(Path(), manifest) if manifest else {}
    with _blaming(base.name):
        config = hf_config.parse_config(top)
    return config, "int8" if any(each.dtype == np.int8 for each in tensors.values()) else None


def _read_settings(source: Source) -> tuple[hf_config.Json, hf_config.Json | None]:
    config_path, manifest_path = source.file("config.json"), source.file(MANIFEST)
    manifest = read_manifest(manifest_path.parent, KIND, VERSION) if manifest_path else None
    if not config_path:
        raise CheckpointError(
            f"{source.name} is not a checkpoint: it has no config.json. Give the folder that does, "
            "or add the name of a .gguf file."
        )
    return read_json(config_path), manifest


def _open_folder(source: Source, vision: bool | None = False) -> Checkpoint:
    top, manifest = _read_settings(source)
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
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith(VISION)}
    extras = partial(tokenizer.copy_files, source, EXTRAS)
    checkpoint = validated(Checkpoint(config, stop_tokens, sampler, tensors, extras), source.name)
    if tower and vision is not False:
        with _blaming(source.name):
            settings = hf_vision.parse_config(top, _read_preprocessor(source))
        checked = hf_vision.validated(settings, config.hidden_size, tower, source.name)
        checkpoint = dataclasses.replace(checkpoint, vision=checked)
    if lora:
        stored = StoredAdapter(factors, float(lora["alpha"]), lora["base"])
        return with_adapter(checkpoint, stored, source.name)
    return checkpoint


def _read_preprocessor(source: Source) -> hf_config.Json:
    """transformers 5 nests these settings in the processor's file."""
    nested, own = (source.file(name) for name in (hf_vision.PROCESSOR, hf_vision.PREPROCESSOR))
    settings = hf_config.section(read_json(nested), "image_processor") if nested else {}
    return settings or (read_json(own) if own else {})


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
