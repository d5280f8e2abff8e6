"""Named arrays in Orbax checkpoints, with the listing and the checksums that a manifest keeps.

Orbax saves a tree only if all of it is in memory. So tensors that pass through one host go into
several checkpoints, called parts. Arrays that lie on several hosts go into one, shard by shard.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jaxtyping import Array

from jaxslide.core.errors import CheckpointError, is_out_of_memory
from jaxslide.core.quantization import INT4, device_bytes
from jaxslide.core.sharding import shardings
from jaxslide.storage import checksums
from jaxslide.storage.folders import MANIFEST, Destination, explaining_write_errors
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.paths import StoredPath, check_room, os_error
from jaxslide.storage.tensors import MAX_COPY_BYTES, Tensor, Tensors, split_by_size

ARRAYS = "arrays"
PART_BYTES = 256 << 20
_CHUNK_BYTES = 32 << 20
_FILE_BYTES = 128 << 20


# Writing


def write(destination: Destination, *groups: Tensors) -> dict[str, Any]:
    """Stage tensors, and return what the manifest is to say about them.

    No part has tensors of two `groups`, so that one can be rewritten without the others.
    """
    parts = []
    for tensors in groups:
        sharded = {name: each for name, each in tensors.items() if _is_sharded(destination, each)}
        whole = {name: each for name, each in tensors.items() if name not in sharded}
        parts += [part for part in (sharded, *split_by_size(whole, PART_BYTES)) if part]
    return {
        "parts": [{name: _layout_text(tensor) for name, tensor in part.items()} for part in parts],
        "checksums": _write_parts(destination, dict(enumerate(parts))),
    }


def rewrite(
    destination: Destination, manifest: dict[str, Any], tensors: Tensors, changed: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Stage again those parts of an earlier `write` of `tensors` that hold a `changed` one.

    Returns the new manifest, and the paths of the parts that are to be replaced.
    """
    parts = {
        number: {name: tensors[name] for name in listing}
        for number, listing in enumerate(manifest["parts"])
        if any(name in changed for name in listing)
    }
    sums = manifest["checksums"] | _write_parts(destination, parts)
    return manifest | {"checksums": sums}, [_part_path(number) for number in parts]


def _is_sharded(destination: Destination, tensor: Tensor) -> bool:
    """Whether each host writes its own shards of it."""
    return destination.hosts.count > 1 and destination.is_shared and bool(tensor.read_shards)


def _part_path(number: int) -> str:
    return f"{ARRAYS}/{number:05}"


def _write_parts(destination: Destination, parts: dict[int, Tensors]) -> dict[str, str]:
    """Stage each part under its number, and return the checksums."""
    sums: dict[str, int] = {}
    for number, part in parts.items():
        # If the disk fills up under Orbax, each transfer in progress prints a traceback.
        needed = sum(device_bytes(tensor.shape, tensor.dtype) for tensor in part.values())
        destination.on_first_host(partial(check_room, destination.folder, needed))
        is_sharded = all(_is_sharded(destination, tensor) for tensor in part.values())
        write_part = _write_shards if is_sharded else _write_whole
        sums |= write_part(destination, destination.staged / _part_path(number), part)
    return {name: f"{value:016x}" for name, value in sums.items()}


def _layout_text(tensor: Tensor) -> str:
    """The dtype and shape as a manifest lists them, such as "float32[8, 2]"."""
    return f"{tensor.dtype.name}{list(tensor.shape)}"


def _write_whole(destination: Destination, path: StoredPath, part: Tensors) -> dict[str, int]:
    arrays = {name: tensor.read() for name, tensor in part.items()}
    uncopied = {name: np.asarray(array).view(_Uncopied) for name, array in arrays.items()}
    destination.on_first_host(partial(_save, path, uncopied, together=False))
    return {name: checksums.checksum(array) for name, array in arrays.items()}


def _write_shards(destination: Destination, path: StoredPath, part: Tensors) -> dict[str, int]:
    arrays = {name: tensor.read_shards() for name, tensor in part.items() if tensor.read_shards}
    with explaining_write_errors(destination.folder):
        _save(path, arrays, together=True)
    return _checksums_across(destination.hosts, lambda: arrays, with_copies=False)


def _checksums_across(
    hosts: Hosts, get_arrays: Callable[[], dict[str, Array]], with_copies: bool
) -> dict[str, int]:
    """The checksum of each array, from every host's shards. If one host fails, all raise."""

    def own_share() -> dict[str, int]:
        arrays = get_arrays().items()
        return {name: checksums.checksum_of_shards(each, with_copies) for name, each in arrays}

    shares = hosts.on_each(own_share)
    return {name: checksums.add(share[name] for share in shares) for name in shares[0]}


# Reading


def read(arrays: StoredPath, manifest: dict[str, Any]) -> Tensors:
    """The tensors that a manifest lists. Read them in order, since neighbours load together."""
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
    """Restores a group of neighbouring tensors at a time, then checks and hands out each one.

    Version 1 of the formats has no checksums, so `sums` may be empty.
    """

    def __init__(
        self, parts: dict[StoredPath, dict[str, jax.ShapeDtypeStruct]], sums: dict[str, int]
    ) -> None:
        self._parts = parts
        self._sums = sums
        self._whole: dict[str, np.ndarray] = {}
        self._sharded: dict[str, Array] = {}

    def read(self, path: StoredPath, name: str) -> np.ndarray:
        if name not in self._whole:
            self._whole.clear()  # frees the last group before the next is read
            group = self._group(path, name, PART_BYTES)
            self._whole = self._restore_group(path, dict.fromkeys(group))
        array = self._whole.pop(name)
        if self._sums and checksums.checksum(array) != self._sums[name]:
            raise _damaged(path, name)
        return array

    def read_shards(self, path: StoredPath, name: str, mesh: Mesh) -> Array:
        if name not in self._sharded:
            self._restore_and_check_shards(path, name, mesh)
        return self._sharded.pop(name)

    def _restore_and_check_shards(self, path: StoredPath, name: str, mesh: Mesh) -> None:
        hosts = Hosts(jax.process_count())
        placements = shardings(self._group(path, name, PART_BYTES * hosts.count), mesh)

        def restore() -> dict[str, Array]:
            self._sharded = self._restore_group(path, placements)
            return self._sharded

        # Every copy is checked, since each host may have read a disk of its own.
        for member, found in _checksums_across(hosts, restore, with_copies=True).items():
            shape = self._parts[path][member].shape
            copies = (
                mesh.size * math.prod(placements[member].shard_shape(shape)) // math.prod(shape)
            )
            if self._sums and found != checksums.add([self._sums[member]] * copies):
                raise _damaged(path, member)

    def _group(self, path: StoredPath, name: str, max_bytes: int) -> dict[str, Any]:
        """`name` and its neighbours, since each call of Orbax takes a while."""
        return next(each for each in split_by_size(self._parts[path], max_bytes) if name in each)

    def _restore_group(self, path: StoredPath, placements: dict[str, Any]) -> dict[str, Any]:
        try:
            arrays = _restore(path, placements)
        except OSError as error:
            unreadable = (name for name in placements if not _is_readable(path, name))
            raise CheckpointError(
                f"Cannot read {next(unreadable, 'the arrays')}: {path} is missing, truncated or "
                "damaged. Copy or convert it again."
            ) from error
        for name in placements:
            layout = self._parts[path][name]
            array: Any = arrays.get(name)
            is_array = isinstance(array, np.ndarray | jax.Array)
            if not is_array or array.shape != layout.shape or array.dtype != layout.dtype:
                raise _damaged(path, name)
        return arrays


def _is_readable(path: StoredPath, name: str) -> bool:
    try:
        _restore(path, {name: None})
    except OSError:
        return False
    return True


def _damaged(path: StoredPath, name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} in {path} is damaged: it is not what was saved. Copy or convert it again."
    )


# The calls into Orbax, which is slow to import and which Hugging Face folders do without


class _Uncopied(np.ndarray):
    """Orbax copies what it saves, in case that changes meanwhile. These arrays do not."""

    def __deepcopy__(self, memo: object) -> Any:
        return np.asarray(self)


def _save(path: StoredPath, arrays: dict[str, Any], together: bool) -> None:
    """Write one checkpoint, with every host or alone. Raises OSError if that fails."""
    import orbax.checkpoint as ocp

    sizes = {name: _chunk_bytes(array) for name, array in arrays.items()}
    chunked = {name: ocp.SaveArgs(chunk_byte_size=size) for name, size in sizes.items()}
    file_bytes = max(_FILE_BYTES, *sizes.values())
    args = ocp.args.PyTreeSave(arrays, save_args=chunked, ocdbt_target_data_file_size=file_bytes)
    # Orbax spends a byte on each int4, and compression wins the spare half back.
    compress = any(array.dtype == INT4.dtype for array in arrays.values())
    try:
        with _without_error_logs():
            _checkpointer(together, use_compression=compress).save(path, args=args)
    except ValueError as error:
        raise os_error(error) from error
    if not together or jax.process_index() == 0:
        # Orbax writes the full path there, which should not travel with a checkpoint.
        (path / "commit_success.txt").write_text("")


def _chunk_bytes(array: Any) -> int:
    """The size of an array's chunks. A large table's hold whole rows, or all would be copied.

    Orbax makes a chunk by splitting the longest side, so it keeps rows whole down to a square.
    """
    if array.ndim != 2 or array.nbytes <= MAX_COPY_BYTES:
        return _CHUNK_BYTES
    return max(_CHUNK_BYTES, min(array.shape) ** 2 * array.dtype.itemsize)


def _restore(path: StoredPath, placements: dict[str, Sharding | None]) -> dict[str, Any]:
    """Read each named array with its sharding, or whole into NumPy if that is None.

    Raises OSError if that fails.
    """
    import orbax.checkpoint as ocp

    def arguments_for(sharding: Sharding | None) -> Any:
        if sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)

    restore_args = {name: arguments_for(sharding) for name, sharding in placements.items()}
    args = ocp.args.PyTreeRestore(
        dict.fromkeys(placements, 0), restore_args=restore_args, partial_restore=True
    )
    try:
        with _without_error_logs():
            checkpointer = _checkpointer(together=False, type_handler_registry=_readers())
            return checkpointer.restore(path, args=args)
    except Exception as error:  # Orbax wraps what goes wrong in a plain Exception
        if is_out_of_memory(error):
            raise
        raise OSError(str(error)) from error


def _checkpointer(together: bool, **handler_options: Any) -> Any:
    """A checkpointer for all hosts together, or for this one alone."""
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = {} if together else {"primary_host": host, "active_processes": {host}}
    hosts = ocp.options.MultiprocessingOptions(**alone)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, multiprocessing_options=hosts, **handler_options
    )
    # Orbax's default renames a folder, which not every file system can.
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    return ocp.Checkpointer(handler, multiprocessing_options=hosts, temporary_path_class=in_place)


@cache
def _readers() -> Any:
    """Orbax's own handlers, except that a failed read of whole arrays waits for the other reads.

    Orbax would close its event loop at once, and each later result would print a traceback.
    """
    from orbax.checkpoint import type_handlers

    class WaitingHandler(type_handlers.NumpyHandler):
        async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
            read = super().deserialize
            reads = [read([info], [arg]) for info, arg in zip(infos, args, strict=True)]
            arrays = []
            for outcome in await asyncio.gather(*reads, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                arrays += outcome
            return arrays

    return type_handlers.create_type_handler_registry(
        (np.ndarray, WaitingHandler()), (jax.Array, type_handlers.get_type_handler(jax.Array))
    )


@contextlib.contextmanager
def _without_error_logs() -> Iterator[None]:
    """Orbax raises a failure, and also logs its traceback from each thread that it passes."""

    def is_below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logger = logging.getLogger("absl")
    logger.addFilter(is_below_error)
    try:
        yield
    finally:
        logger.removeFilter(is_below_error)
