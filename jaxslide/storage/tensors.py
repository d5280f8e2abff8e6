"""Lazy tensors: the shape and dtype are known, and the values are read on demand."""

import hashlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jaxslide.storage.names import named_leaves


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def astype(self, dtype: np.dtype) -> "Tensor":
        return Tensor(self.shape, dtype, lambda: _cast(self.read(), dtype))


Tensors = dict[str, Tensor]


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Into memory that is aligned to 64 bytes, which a CPU device takes over without a copy."""
    if array.dtype == dtype:
        return array
    spare = np.empty(array.size * dtype.itemsize + 63, np.uint8)
    cast = np.ndarray(array.shape, dtype, spare, offset=-spare.ctypes.data % 64)
    cast[...] = array
    return cast


def tensors_of(tree: PyTree, fetch: Callable[[Any], np.ndarray]) -> Tensors:
    return {
        name: Tensor(leaf.shape, leaf.dtype, partial(fetch, leaf))
        for name, leaf in named_leaves(tree).items()
    }


def split_by_size(tensors: Tensors, max_bytes: int) -> list[Tensors]:
    """Consecutive groups of at most `max_bytes`; a larger tensor is a group of its own."""
    groups: list[Tensors] = []
    used = math.inf
    for name, tensor in tensors.items():
        if used + tensor.nbytes > max_bytes:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += tensor.nbytes
    return groups


def blocks(array: np.ndarray, size: int = 1 << 20) -> Iterator[np.ndarray]:
    """Flat pieces of `array`, so that working on them takes little memory."""
    flat = array.reshape(-1)
    return (flat[start : start + size] for start in range(0, flat.size, size))


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return _digest(a.read()) == _digest(b.read())


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
