"""Lazy tensors: the shape and dtype are known, and the values are read on demand.

One tensor can be half of a model, as Gemma 4's per-layer embedding is. So whatever changes or
checks values works on blocks of rows, and only the final result is ever in memory whole.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

Sized = TypeVar("Sized", bound=Any)
Blocks = Iterator[tuple[slice, np.ndarray]]
"""All of an array from top to bottom: some of its rows at a time, and their values."""

BLOCK_VALUES = 1 << 23
MAX_COPY_BYTES = 1 << 30  # of an array that may be in memory twice


class Tensor(NamedTuple):
    """An array that has not been read.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        read: Gives all of it, in this host's memory.
        read_shards: Gives it on a mesh of several hosts, each of which touches only its own shards.
            It takes that mesh, unless the array is on one already. None if the source cannot.
        has_checksum: Whether reading it raises unless it is exactly what jaxslide saved.
        as_int4: The integers and scales that give exactly these values, if its source has them.
        read_blocks: Gives what `read` does, without holding all of it. None if the source cannot.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_shards: Callable[..., Array] | None = None
    has_checksum: bool = False
    as_int4: "tuple[Tensor, Tensor] | None" = None
    read_blocks: Callable[[], Blocks] | None = None

    @classmethod
    def from_blocks(
        cls, shape: tuple[int, ...], dtype: np.dtype, read_blocks: Callable[[], Blocks]
    ) -> "Tensor":
        def read() -> np.ndarray:
            array = aligned_empty(shape, dtype)
            for rows, block in read_blocks():
                array[rows] = block
            return array

        return cls(shape, dtype, read, read_blocks=read_blocks)

    @classmethod
    def from_rows(
        cls, shape: tuple[int, ...], dtype: np.dtype, read_rows: Callable[[slice], np.ndarray]
    ) -> "Tensor":
        """The tensor of a source that can read any run of rows alone."""

        def read_blocks() -> Blocks:
            return ((rows, read_rows(rows)) for rows in row_slices(shape))

        return cls.from_blocks(shape, dtype, read_blocks)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self) -> Blocks:
        """Its values, read in blocks if the source can, and otherwise whole."""
        return self.read_blocks() if self.read_blocks else blocks_of(self.read())

    def then(
        self, on_host: Callable[[np.ndarray], np.ndarray], on_mesh: Callable[[Array], Array]
    ) -> "Tensor":
        """The tensor whose `read_shards` is followed by `on_mesh`, and other reads by `on_host`.

        `on_host` may get all of the values, or one block at a time.
        """
        followed = self._replace(read=lambda: on_host(self.read()))
        if self.read_blocks:
            followed = followed._replace(
                read_blocks=lambda: ((rows, on_host(block)) for rows, block in self.blocks())
            )
        if read_shards := self.read_shards:
            followed = followed._replace(read_shards=lambda *mesh: on_mesh(read_shards(*mesh)))
        return followed

    def astype(self, dtype: np.dtype) -> "Tensor":
        if dtype == self.dtype:
            return self

        def cast(array: Any) -> Any:
            return array.astype(dtype)

        in_blocks = self._replace(read_blocks=self.blocks).then(cast, cast)
        whole = Tensor.from_blocks(self.shape, dtype, in_blocks.blocks)
        return in_blocks._replace(dtype=dtype, read=whole.read)


Tensors = dict[str, Tensor]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that is aligned to 64 bytes, which a CPU device takes over without a copy."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + 63, np.uint8)
    return np.ndarray(shape, dtype, spare, offset=-spare.ctypes.data % 64)


def row_slices(shape: tuple[int, ...], max_values: int | None = None) -> Iterator[slice]:
    """Consecutive runs of rows, each with at most `max_values` values, or else with one row."""
    step = max((max_values or BLOCK_VALUES) // math.prod(shape[1:]), 1)
    return (slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


def blocks_of(array: np.ndarray, max_values: int | None = None) -> Blocks:
    return ((rows, array[rows]) for rows in row_slices(array.shape, max_values))


def split_by_size(tensors: Mapping[str, Sized], max_bytes: int) -> list[dict[str, Sized]]:
    """Consecutive groups of at most `max_bytes`; a larger tensor is a group of its own."""
    groups: list[dict[str, Sized]] = []
    used = math.inf
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if used + size > max_bytes:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += size
    return groups


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return _digest(a) == _digest(b)


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for _, block in tensor.blocks():
        digest.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return digest.digest()


def on_host(array: Array | np.ndarray) -> np.ndarray:
    """`array` in NumPy. It is read through a copy, since it would keep the host's copy alive.

    A large array is copied in blocks, as its device may have no room for a second one.
    """
    if not isinstance(array, Array):
        return np.asarray(array)
    if array.nbytes <= MAX_COPY_BYTES:
        return np.asarray(jax.device_put(array, may_alias=False))
    values = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            for rows in row_slices(shard.data.shape):
                values[shard.index][rows] = jax.device_put(shard.data[rows], may_alias=False)
    return values
