"""The KV cache: an immutable pytree of rings, with one length per row."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxslide.core import ring
from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.core.checks import check_count, is_traced
from jaxslide.core.config import LOCAL, Config
from jaxslide.core.errors import CacheError
from jaxslide.core.sharding import constrain, on_each_shard
from jaxslide.ops.kv import KV, SLOT_MULTIPLE
from jaxslide.ops.writes import write


class KVCache(struct.PyTreeNode):
    """What a model has read so far. Make one with `model.init_cache`.

    Misuse raises `CacheError`. Under a trace, where nothing can raise, it clears the row's `valid`
    flag instead: the row's logits are NaN from then on, and it generates nothing.

    Attributes:
        layers: Each layer's keys and values; position p is in slot p % capacity.
        tokens: The ids read, up to `lengths`.
        lengths: How many tokens each row holds: the only position counter.
        furthest: The greatest length that each row has had, which limits a rewind.
        valid: False for a row that was misused under a trace.
        config: The architecture that the cache was made for.
        ring_size: A local layer's slots, once `max_length` is large enough to need them all.
        mesh: The model's mesh, which splits the keys and values by rows and heads.
        image_token: The id that images fill, if the model was loaded with vision.
    """

    layers: tuple[KV, ...] = struct.field(repr=False)
    tokens: Int[Array, "batch max_length"] = struct.field(repr=False)
    lengths: Int[Array, " batch"]
    furthest: Int[Array, " batch"]
    valid: Bool[Array, " batch"]
    config: Config = struct.field(pytree_node=False, repr=False)
    ring_size: int = struct.field(pytree_node=False)
    mesh: Mesh | None = struct.field(pytree_node=False, default=None, repr=False)
    image_token: int | None = struct.field(pytree_node=False, default=None, repr=False)

    @property
    def batch_size(self) -> int:
        return self.tokens.shape[0]

    @property
    def max_length(self) -> int:
        return self.tokens.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.layers[0].dtype

    @property
    def quantize(self) -> str | None:
        return None if self.layers[0].key_scales is None else "int8"

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def rewind(self, n: Int[ArrayLike, "..."] | Sequence[int]) -> "KVCache":
        """Forget the last `n` tokens: an int, or one per row. Only the lengths move.

        A wrapped ring can go back `ring_size - window + 1` tokens from the furthest it has been,
        which is more than `max_rewind`. Any row can go back to empty.
        """
        check_alive(self)
        steps = jnp.asarray(n)
        if steps.shape not in ((), (self.batch_size,)) or steps.dtype.kind not in "iu":
            raise CacheError(f"rewind takes an int, or one for each of {self.batch_size} rows.")
        lengths = self.lengths - steps.astype(jnp.int32)
        cache = require(
            self,
            (lengths >= 0) & (lengths <= self.lengths),
            lambda row: (
                f"Row {row} holds {self.lengths[row]} tokens, so it cannot rewind by "
                f"{self.lengths[row] - lengths[row]}."
            ),
        )
        cache = require(
            cache,
            can_rewind_to(self, lengths),
            lambda row: (
                f"Row {row} cannot rewind to length {lengths[row]}: it has been at "
                f"{self.furthest[row]}, and its rings have overwritten keys that would be needed. "
                f"Use init_cache(max_rewind={self.furthest[row] - lengths[row]}), keep the earlier "
                "cache, or prefill again."
            ),
        )
        if self.image_token is not None:
            around = ring.read(self.tokens, jnp.maximum(lengths - 1, 0), 2) == self.image_token
            cache = require(
                cache,
                ~around.all(axis=1) | (lengths == 0) | (lengths == self.lengths),
                lambda row: (
                    f"Rewinding row {row} to length {lengths[row]} would cut an image, whose "
                    "tokens have all seen each other. Rewind to before the image, or to its end."
                ),
            )
        return truncate(cache, jnp.where(cache.valid, lengths, self.lengths))

    def take(self, rows: Int[ArrayLike, "..."] | Sequence[int]) -> "KVCache":
        """Fork, reorder or drop rows: `take([0, 0, 1])` has row 0 twice, then row 1."""
        check_alive(self)
        index = jnp.asarray(rows)
        if index.ndim != 1 or not index.size or index.dtype.kind not in "iu":
            raise CacheError("take needs a non-empty list of row numbers, such as [0, 0, 1].")
        exists = (index >= -self.batch_size) & (index < self.batch_size)
        if not is_traced(exists) and not exists.all():
            raise CacheError(f"take({index.tolist()}): the cache has {self.batch_size} rows.")
        return _take(self, index, exists)

    def grow(self, max_length: int) -> "KVCache":
        """The same contents, with room for `max_length` tokens in each row."""
        check_alive(self)
        if check_max_length(self.config, max_length) < self.max_length:
            raise CacheError(f"grow({max_length}) would shrink a cache of {self.max_length}.")
        return extend(self, int(max_length))


def ring_size_for(config: Config, max_rewind: int) -> int:
    return round_up(config.sliding_window + max_rewind, SLOT_MULTIPLE)


def _capacities(config: Config, max_length: int, ring_size: int) -> list[int]:
    slots = round_up(max_length, SLOT_MULTIPLE)
    return [min(ring_size, slots) if window else slots for window in config.windows]


@partial(jax.jit, static_argnums=range(8))
def allocate(
    config: Config,
    dtype: jnp.dtype,
    batch_size: int,
    max_length: int,
    ring_size: int,
    quantize: str | None,
    mesh: Mesh | None,
    image_token: int | None,
) -> KVCache:
    def empty(capacity: int) -> KV:
        shape = (batch_size, config.num_key_value_heads, capacity, config.head_dim)
        zeros = KV(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        return jax.tree.map(jnp.zeros_like, zeros.quantized()) if quantize else zeros

    cache = KVCache(
        layers=tuple(map(empty, _capacities(config, max_length, ring_size))),
        tokens=jnp.zeros((batch_size, max_length), jnp.int32),
        lengths=jnp.zeros(batch_size, jnp.int32),
        furthest=jnp.zeros(batch_size, jnp.int32),
        valid=jnp.ones(batch_size, bool),
        config=config,
        ring_size=ring_size,
        mesh=mesh,
        image_token=image_token,
    )
    return constrain(cache, mesh)


@jax.named_scope("append")
def append(cache: KVCache, chunks: Sequence[KV], counts: Int[Array, " batch"]) -> KVCache:
    """Keep the first `counts` keys and values of a chunk whose ids are in `cache.tokens` already.

    The rest (padding, finished rows, rejected drafts) is never written, so it evicts nothing.
    """
    # Besides catching broken weights, this makes every write wait for the last layer, and so for
    # every read. XLA would otherwise copy each ring to keep its old contents readable.
    valid = cache.valid & (
        (counts == 0) | jnp.isfinite(chunks[-1].values[:, :, 0]).all(axis=(1, 2))
    )
    counts = jnp.where(valid, counts, 0).astype(jnp.int32)

    def write_slots(buffer: Array, chunk: Array) -> Array:
        on_shard = partial(write, axis=2, wraps=buffer.shape[2] < cache.max_length)
        return on_each_shard(on_shard, cache.mesh, buffer, chunk, cache.lengths, counts)

    stored = tuple(chunk.quantized() if cache.quantize else chunk for chunk in chunks)
    lengths = cache.lengths + counts
    return cache.replace(
        layers=jax.tree.map(write_slots, cache.layers, stored),
        lengths=lengths,
        furthest=jnp.maximum(cache.furthest, lengths),
        valid=valid,
    )


def is_behind(cache: KVCache, lengths: Int[Array, " batch"]) -> Bool[Array, ""]:
    """Whether any valid row has yet to reach `lengths`."""
    return (cache.valid & (cache.lengths < lengths)).any()


def can_rewind_to(cache: KVCache, lengths: Int[Array, " batch"]) -> Bool[Array, " batch"]:
    if LOCAL not in cache.config.layer_types:
        return jnp.ones_like(cache.valid)
    return ring.holds_window(lengths, cache.furthest, cache.config.sliding_window, cache.ring_size)


def truncate(cache: KVCache, lengths: Int[Array, " batch"]) -> KVCache:
    """Rewind to lengths that are known to be within reach. An emptied row starts afresh."""
    lengths = lengths.astype(jnp.int32)
    return cache.replace(lengths=lengths, furthest=jnp.where(lengths == 0, 0, cache.furthest))


@partial(jax.jit, static_argnames="max_length")
def extend(cache: KVCache, max_length: int) -> KVCache:
    # A ring that gains slots was as long as the whole cache, so it has not wrapped: padding is all.
    capacities = _capacities(cache.config, max_length, cache.ring_size)
    layers = tuple(
        jax.tree.map(partial(pad_axis, size=capacity, axis=2), layer)
        for layer, capacity in zip(cache.layers, capacities, strict=True)
    )
    tokens = pad_axis(cache.tokens, max_length, axis=1)
    return constrain(cache.replace(layers=layers, tokens=tokens), cache.mesh)


def trimmed(cache: KVCache) -> KVCache:
    """Without the spare slots that round a buffer up, as it is stored. `padded` undoes this."""
    layers = jax.tree.map(lambda part: part[:, :, : cache.max_length], cache.layers)
    return cache.replace(layers=layers)


def padded(cache: KVCache) -> KVCache:
    return extend(cache, cache.max_length) if cache.max_length % SLOT_MULTIPLE else cache


@jax.jit
def copy(cache: KVCache) -> KVCache:
    """The same contents in buffers of its own, which may be donated."""
    return constrain(jax.tree.map(jnp.copy, cache), cache.mesh)


@jax.jit
def _take(cache: KVCache, index: Int[Array, " rows"], exists: Bool[Array, " rows"]) -> KVCache:
    taken = jax.tree.map(lambda leaf: leaf[index], cache)
    return constrain(taken.replace(valid=taken.valid & exists), cache.mesh)


def require(cache: KVCache, ok: Bool[Array, " batch"], problem: Callable[[int], str]) -> KVCache:
    """Raise `problem(row)` for a row that is not `ok`; under a trace, mark such rows invalid."""
    if is_traced(ok, cache.valid):
        return cache.replace(valid=cache.valid & ok)
    for row in np.flatnonzero(np.asarray(cache.valid) & ~np.asarray(ok)):
        raise CacheError(problem(int(row)))
    return cache


def check_max_length(config: Config, max_length: int) -> int:
    if check_count("max_length", max_length, 1) > config.max_position_embeddings:
        raise CacheError(
            f"A context of {max_length} tokens is beyond this model's limit of "
            f"{config.max_position_embeddings} (max_position_embeddings). Use a shorter one."
        )
    return int(max_length)


def is_consumed(cache: KVCache) -> bool:
    leaves = jax.tree.leaves(cache)
    return any(isinstance(x, jax.Array) and not is_traced(x) and x.is_deleted() for x in leaves)


def check_alive(cache: KVCache) -> None:
    if is_consumed(cache):
        raise CacheError(
            "This cache was consumed by a call with donate=True. Use the cache that the call "
            "returned, or leave donate out to keep both."
        )
