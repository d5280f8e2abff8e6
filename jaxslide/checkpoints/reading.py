"""From any source to a model."""

from functools import partial

import jax
from jax.typing import DTypeLike

from jaxslide.checkpoints import hf, hf_config, orbax, tokenizer
from jaxslide.checkpoints.checkpoint import Checkpoint, tensor_name, validated
from jaxslide.checkpoints.files import MANIFEST, PathLike, read_json, read_manifest
from jaxslide.checkpoints.sources import Source, locate
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma, abstract_params, resolve_dtype

KIND, VERSION = "checkpoint", 1
EXTRAS = (*tokenizer.FILES, "generation_config.json")


def load(source: PathLike, *, dtype: DTypeLike | None = None) -> Gemma:
    """Load a Gemma 3 model.

    Args:
        source: A hub id (`owner/name` or `owner/name@revision`), a Hugging Face folder or an
            Orbax folder.
        dtype: "float32" or "bfloat16". None picks bfloat16 where the device multiplies it natively.
    """
    dtype = resolve_dtype(dtype)
    checkpoint = open_checkpoint(locate(source))
    arrays = {
        name: jax.device_put(tensor.astype(dtype).read())
        for name, tensor in checkpoint.tensors.items()
    }
    shapes = abstract_params(checkpoint.config, dtype)
    params = jax.tree.map_with_path(lambda path, _: arrays[tensor_name(path)], shapes)
    return Gemma(params, checkpoint.config, checkpoint.stop_tokens, checkpoint.sampler)


def open_checkpoint(source: Source) -> Checkpoint:
    """Read and check all but the tensors' values."""
    config_path, manifest_path = source.file("config.json"), source.file(MANIFEST)
    manifest = manifest_path and read_manifest(manifest_path.parent, KIND, VERSION)
    if not config_path:
        raise CheckpointError(
            f"{source.name} is not a checkpoint: it has no config.json. Give the folder that does."
        )
    top = read_json(config_path)
    generation_path = source.file("generation_config.json")
    generation = read_json(generation_path) if generation_path else {}
    try:
        config = hf_config.parse_config(top)
        stop_tokens = hf_config.parse_stop_tokens(top, generation)
        sampler = hf_config.parse_sampler(generation)
    except ValueError as error:
        raise CheckpointError(f"Cannot load {source.name}. {error}") from None

    if manifest:
        tensors = orbax.read(source.folder(orbax.ARRAYS), manifest)
    else:
        config, tensors = hf.resolve_tying(config, hf.read_weights(source))
    extras = partial(tokenizer.copy_files, source, EXTRAS)
    return validated(Checkpoint(config, stop_tokens, sampler, tensors, extras), source.name)
