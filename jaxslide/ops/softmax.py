"""The online softmax, which absorbs keys and values one piece at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxslide.ops.kv import KV
from jaxslide.ops.products import dot_with_cache, sum_rows

MASKED = -1e30  # finite, so that a piece with no visible key gives no NaN


class QueryRows(NamedTuple):
    """The heads that share a KV head are rows of one product, which reads the cache once."""

    vectors: Float[Array, "batch kv_heads rows head_dim"]
    positions: Int[Array, "batch rows"]


class Softmax(NamedTuple):
    """A softmax-weighted sum of values over the keys absorbed so far."""

    peak: Float[Array, "batch kv_heads rows 1"]
    total: Float[Array, "batch kv_heads rows 1"]
    weighted: Float[Array, "batch kv_heads rows head_dim"]


def absorb(
    softmax: Softmax | None,
    queries: QueryRows,
    kv: KV,
    visible: Bool[Array, "batch rows_or_1 slots"],
) -> Softmax:
    """Add the visible slots of `kv` to `softmax`, or begin with them."""
    scores = _scaled(dot_with_cache(queries.vectors, kv.keys, kv.dtype, axis=-1), kv.key_scales)
    scores = jnp.where(visible[:, None], scores, MASKED)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    if softmax is not None:
        peak = jnp.maximum(peak, softmax.peak)
    weights = jnp.exp(scores - peak)
    total = sum_rows(weights, kv.dtype)
    weighted = dot_with_cache(_scaled(weights, kv.value_scales), kv.values, kv.dtype, axis=-2)
    if softmax is None:
        return Softmax(peak, total, weighted)
    decay = jnp.exp(softmax.peak - peak)
    return Softmax(peak, total + decay * softmax.total, weighted + decay * softmax.weighted)


def _scaled(
    x: Float[Array, "batch kv_heads rows slots"],
    scales: Float[Array, "batch kv_heads slots"] | None,
) -> Float[Array, "batch kv_heads rows slots"]:
    """An int8 cache's scales go on the scores and weights, so the cache is read as it is stored."""
    return x if scales is None else x * scales[:, :, None]
