"""The rows of new tokens in a stored adapter: making room for them, and merging them."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import scheme_of
from jaxslide.model.lora import ROWS
from jaxslide.model.new_tokens import TABLES
from jaxslide.storage.tensors import Blocks, Tensor, Tensors


def rows_in(tensors: Tensors) -> Tensors:
    """The new tokens' rows among an adapter's tensors, by the name of their table."""
    return {table: tensors[name] for table in TABLES if (name := f"{table}.{ROWS}") in tensors}


def with_room(checkpoint: Checkpoint, rows: Tensors, size: int, where: str) -> Checkpoint:
    """The checkpoint with `size` ids. What its tables lack is filled with the last of `rows`."""
    count = checkpoint.config.vocab_size
    first = size - max(each.shape[0] for each in rows.values())
    if not first <= count <= size:
        raise CheckpointError(
            f"{where} has new tokens with the ids {first} to {size - 1}, which do not continue "
            f"this model's {count}. Check the adapter's base."
        )
    if count == size:
        return checkpoint

    tensors = dict(checkpoint.tensors)
    for table, values in rows.items():
        names = (f"{table}.weight", f"{table}.scale")
        read_new = partial(_read_last, values, size - count)
        if names[1] in tensors:
            integers, scales = (tensors[name] for name in names)
            tensors.update(zip(names, _longer_pair(integers, scales, read_new, size), strict=True))
        else:
            tensors[names[0]] = _longer(tensors[names[0]], read_new, size)
    config = checkpoint.config.replace(vocab_size=size)
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


def _read_last(rows: Tensor, count: int) -> np.ndarray:
    return rows.read()[-count:]


def _longer(table: Tensor, read_new: Callable[[], np.ndarray], size: int) -> Tensor:
    def read_blocks() -> Blocks:
        yield from table.blocks()
        yield slice(table.shape[0], size), read_new().astype(table.dtype)

    longer = Tensor.from_blocks((size, table.shape[1]), table.dtype, read_blocks)
    if table.as_int4:
        longer = longer._replace(as_int4=_longer_pair(*table.as_int4, read_new, size))
    return longer


def _longer_pair(
    integers: Tensor, scales: Tensor, read_new: Callable[[], np.ndarray], size: int
) -> tuple[Tensor, Tensor]:
    """`_longer` for a quantized table, whose own rows stay exactly as they are."""
    scheme = scheme_of(integers)

    def longer(old: Tensor, part: int) -> Tensor:
        def read() -> np.ndarray:
            new = scheme.quantize(read_new())[part].astype(old.dtype)
            return np.concatenate([old.read(), new], scheme.output_axis)

        shape = list(old.shape)
        shape[scheme.output_axis] = size
        return Tensor(tuple(shape), old.dtype, read)

    return longer(integers, 0), longer(scales, 1)


def with_last_rows(table: Tensor, rows: Tensor) -> Tensor:
    """A table of floats with `rows` in place of its last ones."""
    first = table.shape[0] - rows.shape[0]

    def read_blocks() -> Blocks:
        for place, block in table.blocks():
            if place.start < first:
                kept = block[: first - place.start]
                yield slice(place.start, place.start + len(kept)), kept
        yield slice(first, table.shape[0]), rows.read().astype(table.dtype)

    return Tensor.from_blocks(table.shape, table.dtype, read_blocks)
