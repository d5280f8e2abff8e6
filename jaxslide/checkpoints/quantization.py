"""Quantizing and expanding tensors as they are read, so that the model never exists in floats."""

import dataclasses
from functools import partial

import numpy as np

from jaxslide.checkpoints.checkpoint import Checkpoint, scale_name
from jaxslide.checkpoints.validation import expected_tensors
from jaxslide.core.quantization import SCHEMES, Scheme, scheme_of
from jaxslide.storage.tensors import Tensor, Tensors

_VALUES_AT_ONCE = 1 << 18


def in_precision(checkpoint: Checkpoint, dtype: np.dtype, quantize: str | None) -> Checkpoint:
    """As `load` holds it, given these options."""
    return (quantized(checkpoint, quantize) if quantize else checkpoint).astype(dtype)


def quantized(checkpoint: Checkpoint, quantize: str) -> Checkpoint:
    """With the weights that a quantized model has in integers, each followed by its scales."""
    wanted = expected_tensors(checkpoint.config, quantize)
    tensors: Tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if scale_name(name) in wanted and scale_name(name) not in checkpoint.tensors:
            tensors[name], tensors[scale_name(name)] = _quantize(tensor, SCHEMES[quantize])
        else:
            tensors[name] = tensor
    return dataclasses.replace(checkpoint, tensors=tensors)


def _quantize(tensor: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The integers and the scales. The scales are small, and kept so that one read serves both."""
    rows, width = tensor.shape
    scale_shape = scheme.scale_shape(tensor.shape)
    scales: np.ndarray | None = None

    def read_integers() -> np.ndarray:
        nonlocal scales
        floats = tensor.read()
        integers = np.empty(tensor.shape, scheme.dtype)
        new_scales = np.empty(scale_shape, np.float32)
        rows_at_once = max(_VALUES_AT_ONCE // width, 1)
        for first in range(0, rows, rows_at_once):
            block = slice(first, first + rows_at_once)
            integers[block], new_scales[block] = scheme.quantize(floats[block])
        scales = new_scales
        return integers

    def read_scales() -> np.ndarray:
        if scales is None:
            read_integers()
        return np.asarray(scales)

    return (
        Tensor(tensor.shape, scheme.dtype, read_integers),
        Tensor(scale_shape, np.dtype(np.float32), read_scales),
    )


def expanded(checkpoint: Checkpoint) -> Checkpoint:
    """With each quantized weight in the dtype of the other weights."""
    tensors, dtype = dict(checkpoint.tensors), checkpoint.tensors["norm.weight"].dtype

    def read(integers: Tensor, scales: Tensor) -> np.ndarray:
        floats = scheme_of(integers).expand(integers.read(), scales.read())
        return floats.astype(dtype, copy=False)

    for name, tensor in checkpoint.tensors.items():
        if scale_name(name) in checkpoint.tensors:
            scales = tensors.pop(scale_name(name))
            tensors[name] = Tensor(tensor.shape, dtype, partial(read, tensor, scales))
    return dataclasses.replace(checkpoint, tensors=tensors)
