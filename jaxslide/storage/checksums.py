"""A checksum of an array that is the sum of those of its shards, however it is split.

So the hosts can check what they read on one mesh against what others wrote on another, and none
needs the whole array. A hash or a CRC cannot do that, and is several times slower.

The bytes along the last axis are read as 64-bit words. Each word is multiplied by one odd,
pseudo-random weight for its place on each axis, and the products are summed modulo 2**64.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Array, UInt64

from jaxslide.storage.tensors import on_host

_MODULUS = 2**64
_WORDS_AT_ONCE = 1 << 17  # few enough to stay in the processor's cache


def checksum(block: np.ndarray, corner: Sequence[int] = ()) -> int:
    """The checksum of a whole array, or the share of a block that begins at the index `corner`."""
    data = np.ascontiguousarray(block).view(np.uint8)
    *starts, first_column = corner or [0] * data.ndim
    first_word, before = divmod(first_column * block.itemsize, 8)
    after = -(before + data.shape[-1]) % 8
    if before or after:  # zeros stand for the neighbours' share of a word
        data = np.pad(data, [(0, 0)] * len(starts) + [(before, after)])
    words = data.view("<u8")

    weights = _weights(len(starts), first_word, words.shape[-1])
    total = _weigh_rows(words.reshape(-1, len(weights)), weights).reshape(words.shape[:-1])
    for axis in reversed(range(len(starts))):
        total = np.einsum("...i,i", total, _weights(axis, starts[axis], words.shape[axis]))
    return int(total)


def checksum_of_shards(array: Array, with_copies: bool) -> int:
    """This host's share of the checksum of `array`.

    A shard counts once, or `with_copies` once for each device that holds it.
    """
    shares = []
    for shard in array.addressable_shards:
        if with_copies or shard.replica_id == 0:
            corner = [span.start or 0 for span in shard.index]
            shares.append(checksum(on_host(shard.data), corner))
    return add(shares)


def add(checksums: Iterable[int]) -> int:
    return sum(checksums) % _MODULUS


def _weigh_rows(
    rows: UInt64[np.ndarray, "rows words"], weights: UInt64[np.ndarray, " words"]
) -> UInt64[np.ndarray, " rows"]:
    step = max(_WORDS_AT_ONCE // len(weights), 1)
    sums = np.empty(len(rows), np.uint64)
    spare = np.empty_like(rows[:step])
    for first in range(0, len(rows), step):
        words = rows[first : first + step]
        # A product only carries upwards, so two flips of a word's top bit would cancel. Adding the
        # upper half to the lower lets them, too, reach the rest of the sum.
        folded = np.right_shift(words, np.uint64(32), out=spare[: len(words)])
        folded += words
        np.einsum("ri,i", folded, weights, out=sums[first : first + step])
    return sums


@functools.lru_cache(maxsize=32)
def _weights(axis: int, start: int, count: int) -> UInt64[np.ndarray, " count"]:
    stream = hashlib.shake_128(f"axis {axis}".encode()).digest(8 * (start + count))
    return np.frombuffer(stream, "<u8")[start:] | np.uint64(1)
