"""Pytrees of arrays as named tensors: naming them, placing them, saving and loading them."""

import re
from functools import partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxslide.core.errors import CheckpointError
from jaxslide.core.sharding import shardings, with_contexts_types
from jaxslide.storage import orbax
from jaxslide.storage.folders import (
    MANIFEST,
    Destination,
    check_replaceable,
    claim,
    holds,
    write_manifest,
)
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.paths import PathLike, StoredPath
from jaxslide.storage.tensors import MAX_COPY_BYTES, Tensor, Tensors, aligned_empty, on_host

# The names of leaves


def tensor_name(path: tuple[Any, ...]) -> str:
    """The name of a leaf in a checkpoint, such as "layers.0.mlp.up_proj.weight"."""
    dotted = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"\blayers_(\d+)", r"layers.\1", dotted)


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_tree(named: dict[str, Any]) -> PyTree:
    """The inverse of `named_leaves`."""
    flat = {re.sub(r"\blayers\.(\d+)", r"layers_\1", name): leaf for name, leaf in named.items()}
    return unflatten_dict(flat, sep=".")


# Between devices and tensors


def tensors_of(tree: PyTree) -> Tensors:
    """Each leaf as a lazy tensor, which is fetched from its devices only when it is read."""

    def tensor(leaf: Any) -> Tensor:
        if Hosts.holding(leaf).count == 1:
            return Tensor(leaf.shape, leaf.dtype, partial(on_host, leaf))
        gather = partial(multihost_utils.process_allgather, leaf, tiled=True)
        return Tensor(leaf.shape, leaf.dtype, gather, partial(_with_readable_shards, leaf))

    return {name: tensor(leaf) for name, leaf in named_leaves(tree).items()}


def _with_readable_shards(array: Array) -> Array:
    """With one device on each host, JAX's `device_put` can make `addressable_shards` fail."""
    if len(array.sharding.addressable_devices) > 1:
        return array
    shards = [array.addressable_data(0)]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def on_devices(tensors: Tensors, mesh: Mesh | None) -> dict[str, Array]:
    """Read one tensor at a time, and give each device only its own shard."""
    if mesh is None:
        return {name: _finished(jax.device_put(tensor.read())) for name, tensor in tensors.items()}

    mesh = with_contexts_types(mesh)
    hosts = {device.process_index for device in mesh.devices.flat}
    spans_every_host = len(hosts) > 1 and len(hosts) == jax.process_count()
    readers = {name: tensor.read_shards for name, tensor in tensors.items() if tensor.read_shards}
    if spans_every_host and len(readers) == len(tensors):
        return {name: read_shards(mesh) for name, read_shards in readers.items()}

    def place(name: str, array: np.ndarray) -> Array:
        sharding = shardings({name: array}, mesh)[name]
        return jax.make_array_from_callback(array.shape, sharding, partial(_copy_of_shard, array))

    return {name: _finished(place(name, tensor.read())) for name, tensor in tensors.items()}


def _finished(array: Array) -> Array:
    """Wait for a large transfer, or its source would stay in memory while the rest is read."""
    return array.block_until_ready() if array.nbytes > MAX_COPY_BYTES else array


def _copy_of_shard(array: np.ndarray, index: tuple[slice, ...]) -> np.ndarray:
    """A CPU device would keep the whole tensor alive through a view of it."""
    shard = aligned_empty(array[index].shape, array.dtype)
    shard[...] = array[index]
    return shard


# A pytree in a folder of its own


def save_tree(
    tree: PyTree, path: PathLike, kind: str, version: int, overwrite: bool, **details: Any
) -> None:
    """Store any pytree of arrays as a folder of its own, whole or not at all."""
    is_kind = partial(holds, kind=kind)
    check = partial(check_replaceable, kind=kind, overwrite=overwrite, is_kind=is_kind)
    with claim(path, check, Hosts.holding(tree)) as destination:
        stage_tree(tree, destination, kind, version, **details)
        destination.commit((orbax.ARRAYS,), last=MANIFEST)


def stage_tree(
    tree: PyTree, destination: Destination, kind: str, version: int, **details: Any
) -> None:
    """Stage the files of `save_tree`, for a caller that commits them together with others."""
    details |= orbax.write(destination, tensors_of(jax.tree.map(_as_numbers, tree)))
    destination.add(lambda folder: write_manifest(folder, kind, version, details))


def load_tree(
    like: PyTree, folder: StoredPath, manifest: dict[str, Any], mesh: Mesh | None
) -> PyTree:
    """Read what `save_tree` wrote, into the structure of `like`."""
    tensors = orbax.read(folder / orbax.ARRAYS, manifest)
    leaves = named_leaves(jax.tree.map(_as_numbers, like))
    for name in sorted(tensors.keys() | leaves.keys()):
        stored = (tensors[name].shape, tensors[name].dtype) if name in tensors else None
        wanted = (leaves[name].shape, leaves[name].dtype) if name in leaves else None
        if stored != wanted:
            raise CheckpointError(
                f"{folder} has {stored or 'nothing'} for {name}, where {wanted or 'nothing'} is "
                "needed. Set everything up as it was when this was saved."
            )
    arrays = on_devices(tensors, mesh)
    tree = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in leaves])
    return jax.tree.map(_typed_like, tree, like)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_numbers(leaf: Any) -> Any:
    """A random key, as some optimizers keep, is stored as its integers."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _typed_like(array: Array, like: Any) -> Array:
    if not _is_key(like):
        return array
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
