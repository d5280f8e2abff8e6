"""Named arrays in Orbax checkpoints, with the listing and the checksums that a manifest keeps.

Orbax saves a tree only if all of it is in memory. So tensors that pass through one host go into
several checkpoints, called parts. Arrays that lie on several hosts go into one, shard by shard.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxslide.core.errors import CheckpointError
from jaxslide.core.sharding import shardings
from jaxslide.storage import checkpointer, checksums
from jaxslide.storage.folders import Destination, explained
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.manifest import MANIFEST
from jaxslide.storage.paths import StoredPath
from jaxslide.storage.tensors import Tensor, Tensors, split_by_size

ARRAYS = "arrays"
PART_BYTES = 256 << 20


def write(destination: Destination, tensors: Tensors) -> dict[str, Any]:
    """Stage `tensors`, and return what the manifest is to say about them."""
    spread = {}
    if destination.hosts.count > 1 and destination.is_shared:
        spread = {name: tensor for name, tensor in tensors.items() if tensor.read_shards}
    rest = {name: tensor for name, tensor in tensors.items() if name not in spread}
    parts = [part for part in (spread, *split_by_size(rest, PART_BYTES)) if part]

    sums: dict[str, int] = {}
    for number, part in enumerate(parts):
        write_part = _write_shards if part is spread else _write_whole
        sums |= write_part(destination, destination.staged / ARRAYS / f"{number:05}", part)
    return {
        "parts": [
            {name: f"{tensor.dtype.name}{list(tensor.shape)}" for name, tensor in part.items()}
            for part in parts
        ],
        "checksums": {name: f"{value:016x}" for name, value in sums.items()},
    }


def _write_whole(destination: Destination, path: StoredPath, part: Tensors) -> dict[str, int]:
    arrays = {name: tensor.read() for name, tensor in part.items()}
    destination.on_first_host(partial(checkpointer.save, path, arrays, together=False))
    return {name: checksums.checksum(array) for name, array in arrays.items()}


def _write_shards(destination: Destination, path: StoredPath, part: Tensors) -> dict[str, int]:
    arrays = {name: tensor.read_shards() for name, tensor in part.items() if tensor.read_shards}
    with explained(destination.folder):
        checkpointer.save(path, arrays, together=True)
    return _summed_over(destination.hosts, lambda: arrays, with_copies=False)


def _summed_over(
    hosts: Hosts, get_arrays: Callable[[], dict[str, Array]], with_copies: bool
) -> dict[str, int]:
    def own_share() -> dict[str, int]:
        arrays = get_arrays().items()
        return {name: checksums.checksum_of_shards(each, with_copies) for name, each in arrays}

    shares = hosts.on_each(own_share)
    return {name: checksums.add(share[name] for share in shares) for name in shares[0]}


def read(arrays: StoredPath, manifest: dict[str, Any]) -> Tensors:
    """The tensors that a manifest lists. In this order, neighbours are read from disk together."""
    try:
        parts = {
            arrays / f"{number:05}": {name: _parse_layout(text) for name, text in listing.items()}
            for number, listing in enumerate(manifest["parts"])
        }
        sums = {name: int(value, 16) for name, value in manifest.get("checksums", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{arrays.parent / MANIFEST} is damaged: {error!r}.") from None
    reader = _Reader(parts, sums)
    return {
        name: Tensor(
            layout.shape,
            layout.dtype,
            partial(reader.read, path, name),
            partial(reader.read_shards, path, name),
            has_checksum=bool(sums),
        )
        for path, layouts in parts.items()
        for name, layout in layouts.items()
    }


def _parse_layout(description: str) -> jax.ShapeDtypeStruct:
    dtype, _, sizes = description.rstrip("]").partition("[")
    shape = tuple(int(size) for size in sizes.split(",") if size)
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


class _Reader:
    """Holds one group of tensors at a time. Version 1 has no checksums, so `sums` may be empty."""

    def __init__(
        self, parts: dict[StoredPath, dict[str, jax.ShapeDtypeStruct]], sums: dict[str, int]
    ) -> None:
        self._parts, self._sums = parts, sums
        self._whole: dict[str, np.ndarray] = {}
        self._sharded: dict[str, Array] = {}

    def read(self, path: StoredPath, name: str) -> np.ndarray:
        if name not in self._whole:
            self._whole.clear()
            self._whole = self._restore(path, dict.fromkeys(self._group(path, name, PART_BYTES)))
        array = self._whole.pop(name)
        if self._sums and checksums.checksum(array) != self._sums[name]:
            raise _damaged(path, name)
        return array

    def read_shards(self, path: StoredPath, name: str, mesh: Mesh) -> Array:
        if name not in self._sharded:
            hosts = Hosts(jax.process_count())
            wanted = shardings(self._group(path, name, PART_BYTES * hosts.count), mesh)

            def restore() -> dict[str, Array]:
                self._sharded = self._restore(path, wanted)
                return self._sharded

            # Every copy is checked, since each host may have read a disk of its own.
            for each, found in _summed_over(hosts, restore, with_copies=True).items():
                copies = mesh.size // math.prod(mesh.shape[a] for a in wanted[each].spec if a)
                if self._sums and found != checksums.add([self._sums[each]] * copies):
                    raise _damaged(path, each)
        return self._sharded.pop(name)

    def _group(self, path: StoredPath, name: str, max_bytes: int) -> dict[str, Any]:
        """`name` and its neighbours, since each call of Orbax takes a while."""
        return next(each for each in split_by_size(self._parts[path], max_bytes) if name in each)

    def _restore(self, path: StoredPath, placements: dict[str, Any]) -> dict[str, Any]:
        try:
            arrays = checkpointer.restore(path, placements)
        except OSError as error:
            unreadable = (name for name in placements if not _is_readable(path, name))
            raise CheckpointError(
                f"Cannot read {next(unreadable, 'the arrays')}: {path} is missing, truncated or "
                "damaged. Copy or convert it again."
            ) from error
        for name in placements:
            layout = self._parts[path][name]
            found = [getattr(arrays.get(name), trait, None) for trait in ("shape", "dtype")]
            if found != [layout.shape, layout.dtype]:
                raise _damaged(path, name)
        return arrays


def _is_readable(path: StoredPath, name: str) -> bool:
    try:
        checkpointer.restore(path, {name: None})
    except OSError:
        return False
    return True


def _damaged(path: StoredPath, name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} in {path} is damaged: it is not what was saved. Copy or convert it again."
    )
