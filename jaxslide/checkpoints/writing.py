"""From a `Checkpoint` to a folder in any format."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from jaxslide.checkpoints import extras
from jaxslide.checkpoints.adapters import merged
from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.checkpoints.formats import hf, hf_config, hf_generation, hf_vision, peft
from jaxslide.checkpoints.quantization import expanded
from jaxslide.checkpoints.reading import KIND, VERSION
from jaxslide.checkpoints.replacements import replaced_weights
from jaxslide.checkpoints.sources import HubSource, Source, locate
from jaxslide.checkpoints.tokenizer import read_tokenizer
from jaxslide.core.errors import CheckpointError
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike, StoredPath, read_json, stored_path, write_json
from jaxslide.storage.folders import Check, Destination, check_replaceable
from jaxslide.storage.manifest import MANIFEST, holds, write_manifest

Format = Literal["orbax", "hf", "peft"]
"""jaxslide's own format, Hugging Face's, or an adapter alone in PEFT's."""
_WEIGHTS = (MANIFEST, orbax.ARRAYS, hf.SINGLE, hf.INDEX, "model-*-of-*.safetensors")
_OWNED = (*_WEIGHTS, "config.json", peft.CONFIG, peft.WEIGHTS)


def destination_check(format: Format, overwrite: bool) -> Check:
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}.")
    # An adapter alone is no substitute for a whole model.
    kind, is_kind = ("PEFT adapter", _is_adapter) if format == "peft" else (KIND, is_checkpoint)
    return partial(check_replaceable, kind=kind, overwrite=overwrite, is_kind=is_kind)


def check_sources_are_outside(
    folder: StoredPath, source: PathLike, adapter: PathLike | None
) -> None:
    location = locate(source)
    sources = [location, peft.base_of(location)]
    if adapter:
        sources.append(locate(adapter))
    for used in sources:
        if not isinstance(used, HubSource) and stored_path(used.name).is_relative_to(folder):
            raise CheckpointError(
                f"{folder} holds the source, which is never replaced. Choose another folder."
            )


def is_checkpoint(folder: StoredPath) -> bool:
    has_weights = (folder / hf.SINGLE).exists() or (folder / hf.INDEX).exists()
    if has_weights and (folder / "config.json").exists():
        return read_json(folder / "config.json").get("model_type") in ("gemma3", "gemma3_text")
    return holds(folder, KIND)


def _is_adapter(folder: StoredPath) -> bool:
    return (folder / peft.CONFIG).exists() and not (folder / "config.json").exists()


def for_format(checkpoint: Checkpoint, format: Format) -> Checkpoint:
    """The tensors that `format` stores."""
    if format == "peft" and not checkpoint.adapter:
        raise CheckpointError("This model has no adapter to write for PEFT. Use the hf format.")
    if format == "peft":
        return dataclasses.replace(checkpoint, tensors=replaced_weights(checkpoint), vision=None)
    if format == "hf":
        checkpoint = expanded(checkpoint)
    if format == "orbax" or not (adapter := checkpoint.adapter):
        return checkpoint
    tensors = merged(checkpoint.tensors, adapter.tensors, adapter.alpha)
    return dataclasses.replace(checkpoint, tensors=tensors, adapter=None)


def stage_checkpoint(checkpoint: Checkpoint, destination: Destination, format: Format) -> None:
    destination.add(partial(_write_settings, checkpoint, format))
    adapter = checkpoint.adapter
    if adapter and format == "peft":
        multimodal = _is_multimodal(adapter.base, checkpoint)
        peft.write(destination, adapter, checkpoint.tensors, multimodal)
    elif format == "hf":
        hf.write_weights(destination, checkpoint.weights)
    else:
        lora = adapter and {name: getattr(adapter, name) for name in ("alpha", "base", "replaced")}
        details = {"lora": lora} | orbax.write(destination, checkpoint.all_tensors)
        destination.add(lambda folder: write_manifest(folder, KIND, VERSION, details))


def commit_checkpoint(destination: Destination, format: Format, keep_extras: bool = False) -> None:
    owned = _OWNED if keep_extras else _OWNED + extras.FILES
    destination.commit(owned, last=peft.CONFIG if format == "peft" else "config.json")


def _write_settings(checkpoint: Checkpoint, format: Format, folder: Path) -> None:
    """Everything but the weights."""
    source, vision = checkpoint.source_settings, checkpoint.vision
    if vision:
        write_json(folder / hf_vision.PREPROCESSOR, hf_vision.preprocessor_json(vision.config))
    checkpoint.write_extras(folder)
    extras.make_portable(folder)

    stop_tokens, ids = checkpoint.stop_tokens, {}
    if format != "orbax" and (folder / "tokenizer.json").is_file():
        # jaxslide finds the end of a turn in the template, but other programs have to be told.
        tokenizer = read_tokenizer(Source(str(folder)))
        stop_tokens = tuple(dict.fromkeys([*stop_tokens, *extras.end_of_turn(tokenizer)]))
        named = {name: getattr(tokenizer, name) for name in ("bos_token_id", "pad_token_id")}
        size = checkpoint.config.vocab_size
        ids = {name: each for name, each in named.items() if each is not None and each < size}

    generation = hf_generation.generation_json(stop_tokens, checkpoint.sampler, source.generation)
    write_json(folder / hf_generation.FILE, generation | ids)
    if format != "peft":
        dtype = checkpoint.tensors["norm.weight"].dtype.name
        config = hf_config.config_json(checkpoint.config, dtype, stop_tokens) | ids
        config = hf_vision.config_json(config, vision.config) if vision else config
        write_json(folder / "config.json", hf_config.with_source_keys(config, source.config))


def _is_multimodal(base: str | None, checkpoint: Checkpoint) -> bool:
    with contextlib.suppress(CheckpointError):
        if base and (path := locate(base).file("config.json")):
            return read_json(path).get("model_type") == "gemma3"
    # The base is out of reach. Only the 4B and up have this many tokens.
    model_type = checkpoint.source_settings.config.get("model_type")
    return model_type == "gemma3" or checkpoint.config.vocab_size == 262208
