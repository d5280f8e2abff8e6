"""Quantizing and expanding tensors as they are read, so that the model never exists in floats."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from jaxslide.checkpoints.checkpoint import Checkpoint, listed
from jaxslide.core.quantization import (
    INT4,
    INT8,
    Scheme,
    matrix_shape,
    quantization_of,
    scale_name,
    scheme_of,
)
from jaxslide.core.roles import Role, roles_of
from jaxslide.storage.tensors import Blocks, Tensor, Tensors, aligned_empty, row_slices

_VALUES_AT_ONCE = 1 << 18
_MAX_THREADS = 16


def in_precision(checkpoint: Checkpoint, dtype: np.dtype, quantize: str | None) -> Checkpoint:
    """The checkpoint as `load` holds it, given these options."""
    return (quantized(checkpoint, quantize) if quantize else checkpoint).astype(dtype)


def quantized(checkpoint: Checkpoint, quantize: str) -> Checkpoint:
    """Round each matrix to integers as it is read, and put its scales after it.

    A source that was made for 4 bits keeps those, and gets 8 where its makers used more.
    """
    if quantization_of(checkpoint.tensors.values()) != quantize:
        checkpoint = expanded(checkpoint, np.dtype(np.float32))
    keeps_int4 = _keeps_int4(checkpoint, quantize)
    roles = _matrices_to_round(checkpoint)
    tensors: Tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if name not in roles:
            tensors[name] = tensor
        elif keeps_int4:
            tensors[name], tensors[scale_name(name)] = tensor.as_int4 or _quantize(tensor, INT8)
        else:
            scheme = roles[name].scheme(quantize, inputs=tensor.shape[-1])
            tensors[name], tensors[scale_name(name)] = _quantize(tensor, scheme)
    return dataclasses.replace(checkpoint, tensors=tensors)


def _matrices_to_round(checkpoint: Checkpoint) -> dict[str, Role]:
    """Those that can be quantized, and are still floats."""
    return {
        name: role
        for name, role in roles_of(checkpoint.tensors).items()
        if role.narrowest is not None and scale_name(name) not in checkpoint.tensors
    }


def _keeps_int4(checkpoint: Checkpoint, quantize: str | None) -> bool:
    return quantize == INT4.name and any(each.as_int4 for each in checkpoint.tensors.values())


def warn_of_int8(checkpoint: Checkpoint, quantize: str | None, where: str) -> None:
    """Name the matrices of a Q4_0 file whose values are not kept exactly."""
    matrices = _matrices_to_round(checkpoint)
    others = [name for name in matrices if not checkpoint.tensors[name].as_int4]
    if others and _keeps_int4(checkpoint, quantize):
        warnings.warn(
            f"{where}: its Q4_0 matrices are kept exactly. The rest are rounded to int8: "
            f"{listed(others)}.",
            stacklevel=3,
        )


def _quantize(tensor: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The integers and the scales of a matrix or a stack. One read of the floats serves both."""
    shape, scale_shape = scheme.shapes(tensor.shape)
    scale_dtype = scheme.scale_dtype or np.dtype(np.float32)
    unread_scales: list[np.ndarray] = []

    def read_integers() -> np.ndarray:
        integers = aligned_empty(shape, scheme.dtype)
        scales = np.empty(scale_shape, scale_dtype)

        def round_part(expert: tuple[int, ...], first: int, block: np.ndarray, part: slice) -> None:
            place = (*expert, *_outputs(scheme, slice(first + part.start, first + part.stop)))
            integers[place], scales[place] = scheme.quantize(block[part])

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            for expert, first, block in _blocks_of_rows(tensor):
                parts = row_slices(block.shape, _VALUES_AT_ONCE)
                list(pool.map(partial(round_part, expert, first, block), parts))
        unread_scales[:] = [scales]
        return integers

    def read_scales() -> np.ndarray:
        if not unread_scales:
            read_integers()
        return unread_scales.pop()

    return Tensor(shape, scheme.dtype, read_integers), Tensor(scale_shape, scale_dtype, read_scales)


def _blocks_of_rows(tensor: Tensor) -> Iterator[tuple[tuple[int, ...], int, np.ndarray]]:
    """Rows of one matrix at a time, after its index in a stack, if any, and that of the first."""
    for rows, block in tensor.blocks():
        if block.ndim == 2:
            yield (), rows.start, block
            continue
        for expert, matrix in enumerate(block, rows.start):
            yield (expert,), 0, matrix


def _outputs(scheme: Scheme, rows: slice) -> tuple[Any, ...]:
    """The index of some of a matrix's rows, in its integers and in its scales."""
    return (rows,) if scheme.output_axis == 0 else (..., rows)


def expanded(checkpoint: Checkpoint, dtype: np.dtype | None = None) -> Checkpoint:
    """Turn each quantized weight into floats of `dtype`, or else of the other weights' dtype."""
    tensors = dict(checkpoint.tensors)
    dtype = dtype or checkpoint.dtype

    def read_blocks(integers: Tensor, scales: Tensor) -> Blocks:
        scheme = scheme_of(integers)
        all_integers = integers.read()
        all_scales = scales.read()
        shape = matrix_shape(integers)
        for rows in row_slices(shape):
            place = _outputs(scheme, rows) if len(shape) == 2 else (rows,)
            yield rows, scheme.expand(all_integers[place], all_scales[place]).astype(dtype)

    for name, tensor in checkpoint.tensors.items():
        if scale_name(name) in checkpoint.tensors:
            scales = tensors.pop(scale_name(name))
            floats = partial(read_blocks, tensor, scales)
            tensors[name] = Tensor.from_blocks(matrix_shape(tensor), dtype, floats)
    return dataclasses.replace(checkpoint, tensors=tensors)
