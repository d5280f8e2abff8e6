"""Lazy tensors: the shape and dtype are known, and the values are read on demand."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

Sized = TypeVar("Sized", bound=Any)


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
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_shards: Callable[..., Array] | None = None
    has_checksum: bool = False
    as_int4: "tuple[Tensor, Tensor] | None" = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def then(
        self, on_host: Callable[[np.ndarray], np.ndarray], on_mesh: Callable[[Array], Array]
    ) -> "Tensor":
        """The tensor whose `read` is followed by `on_host`, and its `read_shards` by `on_mesh`."""
        followed = self._replace(read=lambda: on_host(self.read()))
        read_shards = self.read_shards
        if read_shards is None:
            return followed
        return followed._replace(read_shards=lambda *mesh: on_mesh(read_shards(*mesh)))

    def astype(self, dtype: np.dtype) -> "Tensor":
        cast = self.then(lambda array: _cast(array, dtype), lambda array: array.astype(dtype))
        return cast._replace(dtype=dtype)


Tensors = dict[str, Tensor]


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast into memory aligned to 64 bytes, which a CPU device takes over without a copy."""
    if array.dtype == dtype:
        return array
    spare = np.empty(array.size * dtype.itemsize + 63, np.uint8)
    cast = np.ndarray(array.shape, dtype, spare, offset=-spare.ctypes.data % 64)
    cast[...] = array
    return cast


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


def blocks(array: np.ndarray, size: int = 1 << 20) -> Iterator[np.ndarray]:
    """Flat slices of `array`, so that working on them takes little memory."""
    flat = array.reshape(-1)
    return (flat[start : start + size] for start in range(0, flat.size, size))


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return _digest(a.read()) == _digest(b.read())


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def on_host(array: Array | np.ndarray) -> np.ndarray:
    """`array` in NumPy. A JAX array is copied first, or it would keep the host's copy alive."""
    if isinstance(array, Array):
        array = jax.device_put(array, may_alias=False)
    return np.asarray(array)
