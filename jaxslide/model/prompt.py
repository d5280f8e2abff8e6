"""Token ids as callers give them, checked and brought to one form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxslide.core.buckets import resize_columns
from jaxslide.core.checks import is_traced
from jaxslide.core.errors import CacheError
from jaxslide.model.cache import KVCache, require

Ids = Array | np.ndarray | Sequence[Any]
"""An integer array [batch, time], or one list of ids for each row."""


class Padded(NamedTuple):
    """Ids with padding anywhere. The arrays are NumPy's unless the caller is tracing."""

    ids: Int[Array | np.ndarray, "batch time"]
    mask: Bool[Array | np.ndarray, "batch time"]

    @property
    def counts(self) -> Int[Array | np.ndarray, " batch"]:
        return self.mask.sum(axis=1, dtype=np.int32)

    def widen(self, width: int) -> "Padded":
        return Padded(resize_columns(self.ids, width), resize_columns(self.mask, width))

    def packed(self) -> Int[Array, "batch time"]:
        """Each row's real tokens, moved to the front. A sort would take a TPU long to compile."""
        batch, time = self.ids.shape
        places = jnp.where(self.mask, jnp.cumsum(self.mask, axis=1) - 1, time)
        zeros = jnp.zeros_like(self.ids)
        return zeros.at[jnp.arange(batch)[:, None], places].set(self.ids, mode="drop")

    def in_vocabulary(
        self, vocab_size: int, image_token: int | None = None
    ) -> Bool[Array | np.ndarray, " batch"]:
        return (_is_known(self.ids, vocab_size, image_token) | ~self.mask).all(axis=1)


def _is_known(ids: Any, vocab_size: int, image_token: int | None) -> Any:
    """The image token is never looked up, so it may lie beyond the embedding."""
    return (ids >= 0) & ((ids < vocab_size) | (ids == (image_token or 0)))


def as_padded(
    ids: Ids, mask: Ids | None, vocab_size: int, image_token: int | None = None
) -> Padded:
    """Check the shape, the dtype and, where they are concrete, the values of `ids`."""
    xp: Any = jnp if is_traced(ids, mask) else np
    if isinstance(ids, str) or any(isinstance(leaf, str) for leaf in jax.tree.leaves(ids)):
        raise ValueError("Expected token ids, not text. For text, use jaxslide.complete.")
    real = None
    if isinstance(ids, Sequence):
        ids, real = _pad_rows([xp.asarray(row) for row in ids], xp)
    array = xp.asarray(ids)
    if array.ndim != 2 or not len(array):
        raise ValueError(
            f"Token ids must have shape [batch, time], not {list(array.shape)}. "
            "For one sequence, pass [ids]."
        )
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"Token ids must be integers, not {array.dtype}.")

    real = xp.ones(array.shape, bool) if real is None else real
    if mask is not None:
        given = xp.asarray(mask)
        if given.shape != array.shape or given.dtype.kind not in "biu":
            raise ValueError(
                f"mask must be boolean with the ids' shape {list(array.shape)}, False on padding, "
                f"not {given.dtype}{list(given.shape)}."
            )
        real = real & (given != 0)
    if xp is np:
        for row, column in np.argwhere(real & ~_is_known(array, vocab_size, image_token))[:1]:
            raise ValueError(
                f"Token id {array[row, column]} (row {row}, column {column}) is outside the "
                f"vocabulary of {vocab_size}. Check that the tokenizer belongs to this model."
            )
    return Padded(array.astype(np.int32), real)


def _pad_rows(rows: list[Any], xp: Any) -> tuple[Any, Any]:
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(
            "Token ids must have shape [batch, time]: a list of ids for each row. "
            "For one sequence, pass [ids]."
        )
    lengths = np.array([len(row) for row in rows])
    width = lengths.max()
    # An empty list has no integer dtype of its own.
    padded = [xp.pad(row if len(row) else row.astype(int), (0, width - len(row))) for row in rows]
    return xp.stack(padded), np.arange(width) < lengths[:, None]


def admit(cache: KVCache, tokens: Padded) -> KVCache:
    """Check that `cache` has a row, and room, for each row of `tokens`."""
    if len(tokens.ids) != cache.batch_size:
        raise CacheError(
            f"The cache has {cache.batch_size} rows and the tokens have {len(tokens.ids)}. "
            "cache.take forks or drops rows."
        )
    needed = cache.lengths + tokens.counts
    limit = cache.config.max_position_embeddings

    def overflow(row: int) -> str:
        advice = f"Use cache.grow({needed[row]}), or more to leave room for a reply."
        if needed[row] > limit:
            advice = f"That is also beyond this model's limit of {limit}; use a shorter context."
        return (
            f"The tokens do not fit the cache: row {row} would hold {needed[row]}, and max_length "
            f"is {cache.max_length}. {advice}"
        )

    cache = require(cache, needed <= cache.max_length, overflow)
    known = tokens.in_vocabulary(cache.config.vocab_size, cache.image_token)
    return cache.replace(valid=cache.valid & known)
