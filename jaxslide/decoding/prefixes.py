"""`PrefixStore`: snapshots of caches, from which later prompts read only what is new.

A wrapped ring has lost its older keys, so a snapshot serves a prompt only if the two part ways
within its reach: at most `max_rewind` tokens before its end.
"""

import dataclasses

import jax
import numpy as np

from jaxslide.decoding.jobs import PrefixKeys
from jaxslide.decoding.slots import RowCaches
from jaxslide.model.cache import earliest_length

_MAX_SNAPSHOTS = 256  # each prompt is compared with them all


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    row: RowCaches
    keys: PrefixKeys
    earliest: int

    def reusable_length(self, keys: PrefixKeys) -> int:
        shared = shared_length(self.keys, keys)
        return shared if shared >= self.earliest else 0

    def covers(self, other: "_Snapshot") -> bool:
        """Whether it serves every prompt that `other` serves, and as well."""
        is_longer = shared_length(self.keys, other.keys) == len(other.keys)
        return is_longer and self.earliest <= other.earliest


class PrefixStore:
    """Snapshots of `row_bytes` each, up to `max_bytes`. The least recently used goes first."""

    def __init__(self, max_bytes: int, row_bytes: int) -> None:
        self.capacity = min(max_bytes // row_bytes, _MAX_SNAPSHOTS)
        self._row_bytes = row_bytes
        self._snapshots: list[_Snapshot] = []

    @property
    def nbytes(self) -> int:
        return len(self._snapshots) * self._row_bytes

    def add(self, row: RowCaches, keys: PrefixKeys) -> None:
        """Keep `row`, which has read the first of `keys` and must never be donated."""
        cache = row.cache
        (length,), (furthest,), (valid,) = jax.device_get(
            (cache.lengths, cache.furthest, cache.valid)
        )
        if not valid or not length:
            return
        new = _Snapshot(row, keys[:length], earliest_length(cache, int(furthest)))
        new = next((old for old in self._snapshots if old.covers(new)), new)
        kept = [old for old in self._snapshots if not new.covers(old)] + [new]
        self._snapshots = kept[max(len(kept) - self.capacity, 0) :]

    def find(self, keys: PrefixKeys) -> tuple[RowCaches | None, int]:
        """The snapshot that holds the most of `keys`, and how many."""
        latest_first = reversed(self._snapshots)
        best = max(latest_first, key=lambda each: each.reusable_length(keys), default=None)
        if best is None or not (length := best.reusable_length(keys)):
            return None, 0
        self._snapshots.remove(best)
        self._snapshots.append(best)
        return best.row, length

    def shared_lengths(self, keys: PrefixKeys) -> list[int]:
        """Where `keys` parts ways with each snapshot, within its reach or not."""
        return [shared_length(snapshot.keys, keys) for snapshot in self._snapshots]

    def clear(self) -> None:
        self._snapshots = []


def shared_length(first: np.ndarray | list[int], second: np.ndarray | list[int]) -> int:
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())
