"""From any source to a lazy `Checkpoint`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxslide.checkpoints import extras
from jaxslide.checkpoints.adapters import (
    adaptable,
    check_is_all_in_adapter,
    checking_base,
    identity_of_base,
    replaced_weights,
    with_adapter,
    with_replacements,
)
from jaxslide.checkpoints.checkpoint import (
    VISION,
    Checkpoint,
    StoredAdapter,
    validated,
    validated_tower,
)
from jaxslide.checkpoints.formats import gguf, hf, hf_config, peft
from jaxslide.checkpoints.sources import Source, locate, refuse_deepmind
from jaxslide.checkpoints.tokenizer import read_tokenizer
from jaxslide.core.config import Config, SourceSettings
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import quantization_of
from jaxslide.storage import orbax
from jaxslide.storage.manifest import MANIFEST, read_manifest
from jaxslide.storage.paths import PathLike, read_json

KIND, VERSION = "checkpoint", 2


def open_checkpoint(
    source: Source,
    adapter: PathLike | None = None,
    vision: bool | None = False,
    force_adapter: bool = False,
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
        checkpoint = _adapted(checkpoint, base, location, force_adapter)
    return checking_base(checkpoint, base.name)


def _adapted(checkpoint: Checkpoint, base: Source, location: Source, force: bool) -> Checkpoint:
    """With the adapter at `location`, and with all else that its training changed."""
    if location.file(MANIFEST):
        whole = _open_folder(location, None if checkpoint.vision else False)
        if whole.adapter is None:
            raise CheckpointError(f"{location.name} is a whole model without an adapter.")
        stored, weights, rows = peft.Contents(whole.adapter, replaced_weights(whole), {})
        if not force:
            check_is_all_in_adapter(whole, checkpoint, location.name)
            stored = stored._replace(base_identity=identity_of_base(whole))
    else:
        stored, weights, rows = peft.read(location, list(adaptable(checkpoint.config)))
    checkpoint, replaced = with_replacements(checkpoint, weights, rows, location.name)
    identity = None if force else stored.base_identity
    stored = stored._replace(replaced=replaced, base_identity=identity)
    checkpoint = with_adapter(checkpoint, stored, location.name)

    if path := location.file(hf_config.GENERATION):
        own = {"eos_token_id": list(checkpoint.stop_tokens)} | read_json(path)
        settings = dataclasses.replace(checkpoint.source_settings, generation=own)
        with _errors_naming(location.name):
            checkpoint = dataclasses.replace(
                checkpoint,
                stop_tokens=hf_config.parse_stop_tokens({}, own),
                sampler=hf_config.parse_sampler(own),
                source_settings=settings,
            )
    if location.file("tokenizer.json"):

        def write_extras(folder: Path) -> None:
            if not base.gguf:  # trainers often leave these behind
                extras.copy_files(base, (extras.SENTENCEPIECE, *extras.PROCESSOR_FILES), folder)
            extras.copy_files(location, extras.FILES, folder)

        checkpoint = dataclasses.replace(checkpoint, write_extras=write_extras)
    return checkpoint


def base_beneath(name: str) -> str | None:
    """The name of the model under the adapter that `name` holds. Without an adapter, `name`."""
    with contextlib.suppress(CheckpointError):
        source = locate(name)
        if (base := peft.base_of(source)) is not source:
            return base.name
        if not source.gguf and (lora := (_read_settings(source)[1] or {}).get("lora")):
            return lora["base"]
    return name


def read_architecture(source: Source) -> tuple[Config, str | None]:
    """The config, and how the weights are quantized. The weights need not be there."""
    base = peft.base_of(source)
    if base.gguf:
        return _open_gguf(base).config, None
    top, manifest = _read_settings(base)
    tensors = orbax.read(Path(), manifest) if manifest else {}
    with _errors_naming(base.name):
        config = hf_config.parse_config(top)
    return config, quantization_of(tensors.values())


def _read_settings(source: Source) -> tuple[hf_config.Json, hf_config.Json | None]:
    config_path, manifest_path = source.file("config.json"), source.file(MANIFEST)
    manifest = read_manifest(manifest_path.parent, KIND, VERSION) if manifest_path else None
    if not config_path:
        refuse_deepmind(source)
        raise CheckpointError(
            f"{source.name} is not a checkpoint: it has no config.json. Give the folder that does, "
            "or add the name of a .gguf file."
        )
    return read_json(config_path), manifest


def _open_folder(source: Source, vision: bool | None = False) -> Checkpoint:
    top, manifest = _read_settings(source)
    generation_path = source.file(hf_config.GENERATION)
    generation = read_json(generation_path) if generation_path else {}
    with _errors_naming(source.name):
        config = hf_config.parse_config(top)
        stop_tokens = hf_config.parse_stop_tokens(top, generation)
        sampler = hf_config.parse_sampler(generation)

    lora: Any = manifest and manifest.get("lora")
    if manifest:
        tensors = orbax.read(source.folder(orbax.ARRAYS), manifest)
    else:
        config, tensors = hf.resolve_tying(config, hf.read_weights(source))
    origin = (lora or {}).get("origin") or {"config": dataclasses.asdict(config)}
    factor_names = [name for name in tensors if lora and ".lora_" in name]
    tensors = {name: tensor for name, tensor in tensors.items() if name not in factor_names}
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith(VISION)}
    checkpoint = Checkpoint(
        config,
        stop_tokens,
        sampler,
        tensors,
        write_extras=partial(extras.copy_files, source, extras.FILES),
        source_settings=SourceSettings(top, generation, origin),
    )
    checkpoint = validated(checkpoint, source.name)
    if tower and vision is not False:
        with _errors_naming(source.name):
            settings = hf_config.parse_vision_config(top, _read_preprocessor(source))
        checked = validated_tower(settings, config.hidden_size, tower, source.name)
        checkpoint = dataclasses.replace(checkpoint, vision=checked)
    if manifest and lora:
        # Merging reads weights and factors in turn, and a reader holds only one group of tensors.
        apart = orbax.read(source.folder(orbax.ARRAYS), manifest)
        factors = {name: apart[name] for name in factor_names}
        replaced = tuple(lora.get("replaced", ()))
        stored = StoredAdapter(factors, float(lora["alpha"]), lora["base"], replaced)
        return with_adapter(checkpoint, stored, source.name)
    return checkpoint


def _read_preprocessor(source: Source) -> hf_config.Json:
    """transformers 5 nests these settings in the processor's file."""
    nested, own = (source.file(name) for name in (hf_config.PROCESSOR, hf_config.PREPROCESSOR))
    settings = hf_config.section(read_json(nested), "image_processor") if nested else {}
    return settings or (read_json(own) if own else {})


def _open_gguf(source: Source) -> Checkpoint:
    path = source.gguf_file()
    metadata, tensors = gguf.read(path)
    with _errors_naming(str(path)):
        config, tensors = hf.resolve_tying(gguf.parse_config(metadata, tensors), tensors)
        generation = gguf.parse_generation(metadata)
        sampler = hf_config.parse_sampler(generation)

    def write_tokenizer(folder: Path) -> None:
        if "tokenizer.ggml.tokens" in metadata:
            extras.write_tokenizer(read_tokenizer(source), folder)

    origin = {"config": dataclasses.asdict(config), "gguf": str(metadata.get("general.file_type"))}
    stop_tokens, settings = gguf.parse_stop_tokens(metadata), SourceSettings({}, generation, origin)
    checkpoint = Checkpoint(
        config, stop_tokens, sampler, tensors, write_tokenizer, source_settings=settings
    )
    return validated(checkpoint, str(path))


@contextlib.contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"Cannot load {name}. {error}") from None
