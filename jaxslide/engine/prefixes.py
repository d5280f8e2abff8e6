"""`PrefixStore`: snapshots of caches, from which later prompts read only what is new.

A wrapped ring has lost its older keys, so a snapshot serves a prompt only if the two part ways
within its reach: at most `max_rewind` tokens before its end.

How much of a prompt was reused shows in its count of cached tokens, and in its time. Were that
exact to the token, a stranger could spell out a stored text guess by guess. `usable_length` is the
one rule against that.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxslide.engine.jobs import Context
from jaxslide.engine.slots import RowCaches
from jaxslide.model.cache import earliest_length

BLOCK = 64
_MAX_SNAPSHOTS = 256  # each prompt is compared with them all


def usable_length(stored: Context, prompt: Context) -> int:
    """How much of what the two have in common `prompt` may be seen to share.

    That is all of it within a call, and nothing across scopes. Otherwise it ends with a whole block
    or a whole message. Only the messages of `stored` count, since a stranger can choose their own.
    """
    if stored.owner.scope != prompt.owner.scope:
        return 0
    shared = shared_length(stored.keys, prompt.keys)
    if stored.owner.call == prompt.owner.call:
        return shared
    block = shared - shared % BLOCK
    while 0 < block < shared and stored.keys[block - 1] == stored.keys[block] < 0:  # in an image
        block -= BLOCK
    return max([block, *(end for end in stored.message_ends if end <= shared)])


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    """`row` has read the first `length` of `context`, and can rewind to `earliest`."""

    row: RowCaches
    context: Context
    length: int
    earliest: int

    def reusable_length(self, prompt: Context) -> int:
        # A prompt's last token stays pending, so it is read in any case.
        length = min(usable_length(self.context, prompt), self.length, len(prompt.keys) - 1)
        return length if length >= self.earliest else 0

    def covers(self, other: "_Snapshot") -> bool:
        """Whether it serves every prompt that `other` serves, and as well."""
        ours, theirs = self.context, other.context
        return (
            usable_length(ours, theirs) == len(theirs.keys)
            and theirs.message_ends <= ours.message_ends
            and self.earliest <= other.earliest
            and self.length >= other.length
        )


class PrefixStore:
    """Snapshots of `row_bytes` each, up to `max_bytes`. The least recently used goes first."""

    def __init__(self, max_bytes: int, row_bytes: int) -> None:
        self.capacity = min(max_bytes // row_bytes, _MAX_SNAPSHOTS)
        self._row_bytes = row_bytes
        self._snapshots: list[_Snapshot] = []

    @property
    def nbytes(self) -> int:
        return len(self._snapshots) * self._row_bytes

    def add(self, row: RowCaches, context: Context) -> None:
        """Keep `row`, which has read the first of `context` and must never be donated."""
        cache = row.cache
        (length,), (furthest,), (valid,) = jax.device_get(
            (cache.lengths, cache.furthest, cache.valid)
        )
        if not valid or not length:
            return
        # Only another call has a use for the next token, by which it shows a message to be whole.
        context = context.up_to(length + 1 if length + 1 in context.message_ends else length)
        new = _Snapshot(row, context, int(length), earliest_length(cache, int(furthest)))
        own = (old for old in self._snapshots if old.context.owner == context.owner)
        new = next((old for old in own if old.covers(new)), new)
        kept = [old for old in self._snapshots if not new.covers(old)] + [new]
        self._snapshots = kept[max(len(kept) - self.capacity, 0) :]

    def find(self, prompt: Context) -> tuple[RowCaches | None, int]:
        """The snapshot that holds the most of `prompt`, and how much."""
        latest_first = reversed(self._snapshots)
        best = max(latest_first, key=lambda each: each.reusable_length(prompt), default=None)
        if best is None or not (length := best.reusable_length(prompt)):
            return None, 0
        self._snapshots.remove(best)
        self._snapshots.append(best)
        return best.row, length

    @property
    def contexts(self) -> list[Context]:
        return [snapshot.context for snapshot in self._snapshots]

    def clear(self) -> None:
        self._snapshots = []


def shared_length(first: np.ndarray | Sequence[int], second: np.ndarray | Sequence[int]) -> int:
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())
