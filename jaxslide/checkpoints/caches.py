"""Saved caches, which open only beside the weights that filled them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import prng_key
from jax.extend.core import Literal
from jaxtyping import Array, PyTree

from jaxslide.checkpoints.fingerprints import identity_of, identity_of_tower
from jaxslide.checkpoints.formats import hf_config
from jaxslide.core.config import GEMMA_3, stored_fields
from jaxslide.core.errors import CacheError, CheckpointError
from jaxslide.core.quantization import CACHE_SCHEMES
from jaxslide.model.cache import KVCache, with_spare_slots, without_spare_slots
from jaxslide.model.gemma import Gemma, check_compatible, empty_cache
from jaxslide.model.hooks import TRIAL_TIMES, HookFunction, input_of
from jaxslide.model.vision import Features
from jaxslide.storage import orbax
from jaxslide.storage.folders import MANIFEST, read_manifest
from jaxslide.storage.identity import Identity, first_difference
from jaxslide.storage.paths import PathLike, full_path
from jaxslide.storage.trees import load_tree, save_tree

KIND = "cache"
VERSION = 3
_SHAPE = ("batch_size", "max_length", "ring_size")
_DIFFERENCES = {
    "model": "its weights differ",
    "hooks": "its hooks differ",
    "vision tower": "its vision tower differs",
}


def save_cache(model: Gemma, cache: KVCache, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a cache to a folder, whole or not at all.

    Args:
        model: The model that filled the cache. Its fingerprint is stored, for `load_cache` to
            check.
        cache: The cache.
        path: A new or empty folder, which may be in a bucket (gs://).
        overwrite: Replace the saved cache at `path`.
    """
    write_with_cache(model, cache, path, KIND, VERSION, overwrite)


def load_cache(model: Gemma, path: PathLike) -> KVCache:
    """Read what `save_cache` wrote.

    Args:
        model: The model that filled the cache, in the same dtype. The cache goes onto its devices.
        path: The folder, which may be in a bucket (gs://).

    Raises:
        CacheError: Another model filled the cache.
        CheckpointError: The folder holds no cache, or a damaged one.
    """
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
    """Write a folder of some `kind` that holds a cache, encoded `images` and other `details`."""
    check_compatible(cache, model)
    shape = {name: getattr(cache, name) for name in (*_SHAPE, "quantize")}
    has_images = model.vision is not None and model.image_token in np.asarray(cache.tokens)
    identity = _identity(model, cache.batch_size, cache.max_length, has_images or bool(images))
    details |= {"model": identity, "has_images": has_images, **shape}
    save_tree(_tree(without_spare_slots(cache), images), path, kind, version, overwrite, **details)


def read_with_cache(
    model: Gemma, path: PathLike, kind: str, version: int
) -> tuple[KVCache, list[Features], dict[str, Any]]:
    """The cache, the encoded images that were stored beside it, and the manifest."""
    folder = full_path(path)
    manifest = read_manifest(folder, kind, version)
    shape: Any = [manifest.get(name) for name in _SHAPE]
    quantize = manifest.get("quantize")
    has_shape = all(isinstance(size, int) and size > 0 for size in shape)
    if not has_shape or quantize not in (None, *CACHE_SCHEMES):
        raise CheckpointError(f"{folder / MANIFEST} is damaged: it does not describe a cache.")
    rows, max_length, ring_size = shape
    if difference := _mismatch(model, manifest):
        raise CacheError(
            f"{folder} was saved with a different model: {difference}. Load the model, in the "
            "dtype, that it was saved with."
        )
    if manifest.get("has_images") and model.vision is None:
        raise CacheError(f"{folder} holds images. Load the model with vision=True (--vision).")
    empty = jax.eval_shape(
        lambda: without_spare_slots(empty_cache(model, rows, max_length, ring_size, quantize))
    )
    stored = orbax.read(folder / orbax.ARRAYS, manifest)
    images = [
        jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
        for name, tensor in stored.items()
        if "images." in name
    ]
    tree = load_tree(_tree(empty, images), folder, manifest, model.mesh)
    if images:
        return with_spare_slots(tree["cache"]), tree["images"], manifest
    return with_spare_slots(tree), [], manifest


def _identity(model: Gemma, batch_size: int, max_length: int, with_tower: bool) -> Identity:
    tower = identity_of_tower(model.vision) if with_tower and model.vision else {}
    return identity_of(model, batch_size, max_length) | tower


def _mismatch(model: Gemma, manifest: dict[str, Any]) -> str | None:
    """How `model` differs from the one that the cache was saved with, if it does."""
    try:
        rows = manifest["batch_size"]
        saved = manifest["model"]
        if manifest["version"] < 3:
            saved = _identity_from_version_2(saved, model, rows)
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{MANIFEST} is damaged: it does not describe a model.") from None
    if (model_type := saved.get("model_type", GEMMA_3)) != model.config.model_type:
        return f"its model_type was {model_type}, not {model.config.model_type}"
    ours = _identity(model, rows, manifest["max_length"], "vision tower" in saved)
    name = first_difference(saved, ours)
    if name is None:
        return None
    return _DIFFERENCES.get(name) or f"its {name} was {saved[name]}, not {ours[name]}"


def _tree(cache: KVCache, images: Sequence[Any]) -> PyTree:
    """What is stored. Without images it is the bare cache."""
    return {"cache": cache, "images": list(images)} if images else cache


def _identity_from_version_2(saved: dict[str, Any], model: Gemma, batch_size: int) -> Identity:
    """How versions 1 and 2 of the format describe their model, as an `Identity`.

    They knew hooks by a hash of their jaxprs. If `model`'s have that hash, they need no other test.
    """
    config = stored_fields(hf_config.parse_config(saved["config"]))
    identity = config | {"dtype": saved["config"]["dtype"], "model": saved["fingerprint"]}
    if saved.get("hooks") != _hash_of_hooks(model, batch_size):
        identity["hooks"] = "others"
    return identity


def _hash_of_hooks(model: Gemma, batch_size: int) -> str | None:
    """A hash of each hook's site, jaxpr and constants, or None if there are no hooks."""
    digest = hashlib.sha256()
    at_sites = [(site, hook.function) for hook in model.hooks for site in hook.sites]
    for site, function in sorted(at_sites, key=lambda pair: pair[0]):
        for time in TRIAL_TIMES:
            jaxpr = _traced(function, input_of(model.config, site, batch_size, time))
            digest.update(re.sub(r" at 0x[0-9a-f]+", "", f"{site} {jaxpr}").encode())
            for constant in _constants(jaxpr):
                if isinstance(constant, Array) and jnp.issubdtype(constant.dtype, prng_key):
                    constant = jax.random.key_data(constant)
                digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest() if at_sites else None


def _traced(function: HookFunction, inputs: tuple[Any, Any]) -> Any:
    """The jaxpr, with the arrays of a pytree as its constants, just like those of a closure."""
    return jax.make_jaxpr(lambda x, positions: function(x, positions))(*inputs)


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The values that a jaxpr's text leaves out, also in the jaxprs inside it."""
    yield from getattr(jaxpr, "consts", ())
    for equation in getattr(jaxpr, "eqns", ()):
        yield from (each.val for each in equation.invars if isinstance(each, Literal))
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple | list) else [parameter]:
                yield from _constants(inner)
