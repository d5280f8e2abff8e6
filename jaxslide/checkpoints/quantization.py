"""To int8 and back, as tensors are read, so that the model never exists in floats."""

import dataclasses
from functools import partial

import numpy as np

from jaxslide.checkpoints.checkpoint import Checkpoint, scale_name
from jaxslide.core import quantization
from jaxslide.storage.tensors import Tensor, Tensors

_VALUES_AT_ONCE = 1 << 18


def in_precision(checkpoint: Checkpoint, dtype: np.dtype, quantize: str | None) -> Checkpoint:
    """As `load` holds it, given these options."""
    return (quantized(checkpoint) if quantize else checkpoint).astype(dtype)


def quantized(checkpoint: Checkpoint) -> Checkpoint:
    """With each of the decoder's matrices in int8, followed by its scales."""
    tensors: Tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 2 and tensor.dtype != np.int8:
            tensors[name], tensors[scale_name(name)] = _integers_and_scales(tensor)
        else:
            tensors[name] = tensor
    return dataclasses.replace(checkpoint, tensors=tensors)


def _integers_and_scales(tensor: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = tensor.shape
    known: list[np.ndarray] = []  # the scales are small, and kept so that one read serves both

    def read_integers() -> np.ndarray:
        floats, step = tensor.read(), max(_VALUES_AT_ONCE // width, 1)
        integers, scales = np.empty(tensor.shape, np.int8), np.empty(rows, np.float32)
        for block in (slice(first, first + step) for first in range(0, rows, step)):
            integers[block], scales[block] = quantization.quantize(floats[block])
        known[:] = [scales]
        return integers

    def read_scales() -> np.ndarray:
        if not known:
            read_integers()
        return known[0]

    return (
        Tensor(tensor.shape, np.dtype(np.int8), read_integers),
        Tensor((rows,), np.dtype(np.float32), read_scales),
    )


def expanded(checkpoint: Checkpoint) -> Checkpoint:
    """With each int8 matrix in the dtype of the other weights."""
    tensors, dtype = dict(checkpoint.tensors), checkpoint.tensors["norm.weight"].dtype

    def read(integers: Tensor, scales: Tensor) -> np.ndarray:
        return np.asarray(quantization.expand(integers.read(), scales.read())).astype(
            dtype, copy=False
        )

    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype == np.int8:
            scales = tensors.pop(scale_name(name))
            tensors[name] = Tensor(tensor.shape, dtype, partial(read, tensor, scales))
    return dataclasses.replace(checkpoint, tensors=tensors)
