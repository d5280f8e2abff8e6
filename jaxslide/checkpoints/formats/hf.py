"""Hugging Face's weights: safetensors, in one file or in shards, in any of its layouts."""

import dataclasses
import re
from functools import partial
from pathlib import Path, PurePosixPath

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxslide.checkpoints.checkpoint import EMBEDDING, HEAD, MEDIA, VISION
from jaxslide.checkpoints.formats import compressed
from jaxslide.checkpoints.sources import Source, refuse_deepmind
from jaxslide.core.config import GEMMA_4, Config, layer_configs
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.folders import Destination
from jaxslide.storage.paths import (
    StoredPath,
    check_not_lfs_pointer,
    local_copy,
    read_json,
    write_json,
)
from jaxslide.storage.tensors import Tensor, Tensors, same_bits

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKEN_ORDERING = "masked_embedding.token_ordering"  # a drafter's ids, sorted by their cluster
SHARD_BYTES = 512 << 20  # a shard is in memory while it is written

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+|(?<=vision_tower\.)vision_model\.")
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
# Constants, most of which only old versions stored.
_BUFFERS = ("inv_freq", "position_ids", "embed_scale", compressed.SHAPE)


def bare_name(name: str) -> str:
    """A tensor's name without the wrappers that differ between transformers' layouts.

    A stack of experts becomes the `weight` of a module, so that its scales can lie beside it.
    """
    name = _WRAPPERS.sub("", name)
    return f"{name}.weight" if name.endswith(_STACKS) else name


def unused_modules(config: Config) -> tuple[str, ...]:
    """How the names begin of tensors that a file may hold, and that this model has no use for.

    Those are Gemma 4's parts for images and audio, and the keys and values of layers that share.
    """
    unread = [
        f"layers.{index}.self_attn.{module}."
        for index, layer in enumerate(layer_configs(config))
        for module in ("k_proj", "v_proj", "k_norm")
        if layer.keys_from is not None
    ]
    return (*unread, *MEDIA) if config.model_type == GEMMA_4 else ()


def _is_used(name: str, unused: tuple[str, ...]) -> bool:
    return not bare_name(name).startswith(unused) and not name.endswith(_BUFFERS)


def read_weights(source: Source, config: Config) -> Tensors:
    """The tensors by their bare names, apart from the `unused_modules`."""
    unused = unused_modules(config)
    tensors: Tensors = {}
    for path in _weight_files(source, unused):
        for name, tensor in read_safetensors(path, unused).items():
            if bare_name(name) in tensors:
                raise CheckpointError(
                    f"{source.name} stores {bare_name(name)} twice. Fetch it again."
                )
            tensors[bare_name(name)] = tensor
    return tensors


def resolve_tying(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Settle whether the head is tied, as transformers does where a head is stored.

    A tied head that is stored alone is the embedding, and one that differs from it is untied.
    """
    if not config.tie_word_embeddings or HEAD not in tensors:
        return config, tensors
    rest = dict(tensors)
    head = rest.pop(HEAD)
    embedding = rest.setdefault(EMBEDDING, head)
    if embedding is head or same_bits(embedding, head):
        return config, rest
    return dataclasses.replace(config, tie_word_embeddings=False), tensors


def _weight_files(source: Source, unused: tuple[str, ...]) -> list[StoredPath]:
    if single := source.file(SINGLE):
        return [single]
    if not (index := source.file(INDEX)):
        refuse_deepmind(source)
        raise CheckpointError(
            f"{source.name} has neither {SINGLE} nor {INDEX}. Pickled weights (.bin, .pt) are "
            "never opened: save them as safetensors with transformers."
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map. Fetch it again.")
    shards = sorted({str(shard) for name, shard in weight_map.items() if _is_used(name, unused)})
    for shard in shards:
        # Judged by name, because the Hub's cache rightly links to files outside the folder.
        if re.search(r"^/|[\\:]", shard) or ".." in PurePosixPath(shard).parts:
            raise CheckpointError(f"{index} points outside its folder, to {shard}. Fetch it again.")
    source.fetch(shards)
    paths = []
    for shard in shards:
        if not (path := source.file(shard)):
            raise CheckpointError(f"{source.name} is missing the shard {shard}. Fetch it again.")
        paths.append(path)
    return paths


def read_safetensors(path: StoredPath, unused: tuple[str, ...] = ()) -> Tensors:
    """A file's tensors by their stored names, without buffers and the `unused` modules."""
    local = local_copy(path)
    try:
        check_not_lfs_pointer(local)
        with safe_open(local, "numpy") as file:
            names = [name for name in file.offset_keys() if _is_used(name, unused)]
            slices = {name: file.get_slice(name) for name in names}
            headers = {name: (part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} is truncated, damaged or unreadable ({error}). Fetch it again."
        ) from None
    tensors = {}
    for name, (shape, dtype) in headers.items():
        dtypes = {"I32": "int32"} if name.endswith(compressed.PACKED) else _DTYPES
        if name.endswith(TOKEN_ORDERING):
            dtypes = _DTYPES | {"I32": "int32", "I64": "int64"}
        if dtype not in dtypes:
            raise CheckpointError(
                f"{path} is already quantized: {name} is {dtype}. Use the unquantized checkpoint."
            )
        read_rows = partial(_read_rows, local, name)
        tensors[name] = Tensor.from_rows(tuple(shape), jnp.dtype(dtypes[dtype]), read_rows)
    return tensors


def _read_rows(path: Path, name: str, rows: slice) -> np.ndarray:
    # Opened anew each time: the pages of a file that stays mapped would add up in memory.
    with safe_open(path, "numpy") as file:
        return file.get_slice(name)[rows]


def read_metadata(path: StoredPath) -> dict[str, str]:
    with safe_open(local_copy(path), "numpy") as file:
        return file.metadata() or {}


def write_safetensors(
    destination: Destination, file: str, tensors: Tensors, **metadata: str
) -> None:
    """Write one file. It cannot hold shards, so several hosts gather each tensor for the first."""
    arrays = {name: np.ascontiguousarray(tensor.read()) for name, tensor in tensors.items()}

    def write(folder: Path) -> None:
        try:
            save_file(arrays, folder / file, metadata={"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes files private

    destination.add(write)


def _published_name(name: str, multimodal: bool) -> str:
    """The inverse of `bare_name`, in the layout of Google's own releases."""
    if name.startswith(VISION):
        return name.replace("vision_tower.", "vision_tower.vision_model.")
    if name.removesuffix(".weight").endswith(_STACKS):
        name = name.removesuffix(".weight")
    if name != HEAD:
        name = f"model.{name}"
    return f"language_model.{name}" if multimodal else name


def write_weights(destination: Destination, tensors: Tensors) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    multimodal = any(name.startswith(VISION) for name in tensors)
    named = {_published_name(name, multimodal): tensor for name, tensor in tensors.items()}
    split = split_state_dict_into_shards_factory(
        named,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_safetensors(destination, file, {name: named[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        destination.add(lambda folder: write_json(folder / INDEX, index))
