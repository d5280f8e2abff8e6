"""Saved caches, which open only beside the weights that filled them."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, UInt32

from jaxslide.checkpoints import hf_config
from jaxslide.core.errors import CacheError, CheckpointError
from jaxslide.model.cache import KVCache, padded, trimmed
from jaxslide.model.gemma import Gemma, check_compatible, empty_cache
from jaxslide.model.vision.encoder import Features
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike
from jaxslide.storage.manifest import MANIFEST, read_manifest
from jaxslide.storage.names import named_leaves

KIND, VERSION = "cache", 1
_SHAPE = ("batch_size", "max_length", "ring_size")


def save_cache(model: Gemma, cache: KVCache, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a cache that `model` filled to a folder, whole or not at all."""
    write_with_cache(model, cache, path, KIND, VERSION, overwrite)


def load_cache(model: Gemma, path: PathLike) -> KVCache:
    """Read what `save_cache` wrote. Raises `CacheError` if another model filled it."""
    cache, _, _ = read_with_cache(model, path, KIND, VERSION)
    return cache


def write_with_cache(
    model: Gemma,
    cache: KVCache,
    path: PathLike,
    kind: str,
    version: int,
    overwrite: bool,
    images: Sequence[Features] = (),
    **details: Any,
) -> None:
    check_compatible(cache, model)
    shape = {name: getattr(cache, name) for name in (*_SHAPE, "quantize")}
    has_images = model.vision is not None and model.image_token in np.asarray(cache.tokens)
    details |= {"model": identity(model), "has_images": has_images, **shape}
    orbax.save_tree(_tree(trimmed(cache), images), path, kind, version, overwrite, **details)


def _tree(cache: KVCache, images: Sequence[Any]) -> PyTree:
    return {"cache": cache, "images": list(images)} if images else cache


def read_with_cache(
    model: Gemma, path: PathLike, kind: str, version: int
) -> tuple[KVCache, list[Features], dict[str, Any]]:
    """The cache, the encoded images that were stored beside it, and the manifest."""
    folder = Path(path).expanduser().resolve()
    manifest = read_manifest(folder, kind, version)
    if difference := mismatch(model, manifest.get("model")):
        raise CacheError(
            f"{folder} was saved with a different model: {difference}. Load the model, in the "
            "dtype, that it was saved with."
        )
    if manifest.get("has_images") and model.vision is None:
        raise CacheError(f"{folder} holds images. Load the model with vision=True (--vision).")
    shape: Any = [manifest.get(name) for name in _SHAPE]
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise CheckpointError(f"{folder / MANIFEST} is damaged: it does not describe a cache.")
    quantize = "int8" if manifest.get("quantize") else None
    rows, max_length, ring_size = shape
    empty = jax.eval_shape(
        lambda: trimmed(empty_cache(model, rows, max_length, ring_size, quantize))
    )
    stored = orbax.read(folder / orbax.ARRAYS, manifest)
    images = [jax.ShapeDtypeStruct(*each[:2]) for name, each in stored.items() if "images." in name]
    tree = orbax.load_tree(_tree(empty, images), folder, manifest, model.mesh)
    cache, features = (tree["cache"], tree["images"]) if images else (tree, [])
    return padded(cache), features, manifest


def identity(model: Gemma) -> dict[str, Any]:
    """What tells this model from another, in a form that can be stored."""
    return {
        "config": hf_config.config_json(model.config, model.dtype.name, ()),
        "fingerprint": fingerprint(model),
    }


def mismatch(model: Gemma, saved: Any) -> str | None:
    """How `model` differs from the one whose `identity` was saved, if it does."""
    try:
        theirs = dataclasses.asdict(hf_config.parse_config(saved["config"]))
        theirs["dtype"], their_fingerprint = saved["config"]["dtype"], saved["fingerprint"]
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{MANIFEST} is damaged: it does not describe a model.") from None
    for name, ours in {**dataclasses.asdict(model.config), "dtype": model.dtype.name}.items():
        if theirs[name] != ours:
            return f"its {name} was {theirs[name]}, not {ours}"
    return None if their_fingerprint == fingerprint(model) else "its weights differ"


def fingerprint(model: Gemma) -> str:
    """A hash of every bit of every weight. It is summed on the device, the same on any mesh."""
    weights = named_leaves(model.params)
    if model.adapter is not None:
        weights |= named_leaves(model.adapter.params) | {"alpha": np.float32(model.adapter.alpha)}
    # One at a time: many all-reduces in flight can deadlock a mesh of virtual CPU devices.
    sums = {name: int(_checksum(leaf)) for name, leaf in weights.items()}
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


@jax.jit
def _checksum(weight: Array) -> UInt32[Array, ""]:
    bits = lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(weight.ndim):  # mix each entry with its place, so that order counts
        bits = (bits + lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
