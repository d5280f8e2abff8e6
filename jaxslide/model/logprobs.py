"""The log-probabilities of given tokens, without ever holding the logits of a whole sequence.

`score` and the training losses are both built on `score_targets`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import axes
from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.core.sharding import constrain
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, forward, to_logits
from jaxslide.model.prompt import Prompt, pack
from jaxslide.ops.backend import or_zeros
from jaxslide.ops.sampling import argmax, log_probability

LOGIT_ROWS = 256  # tokens whose logits exist at once: 256 MiB with Gemma's vocabulary


class Scores(struct.PyTreeNode):
    """What `score` returns with `details=True`. All are zero past the end of a continuation.

    Attributes:
        logprobs: The log-probability of each token.
        is_greedy: Whether it is the token that greedy decoding would choose there.
        entropy: That of the model's distribution there, in nats.
    """

    logprobs: Float[Array, "batch time"]
    is_greedy: Bool[Array, "batch time"]
    entropy: Float[Array, "batch time"]


@partial(axes.jit, static_argnames=("remat", "details"))
def score_targets(
    model: Gemma,
    rows: Prompt,
    targets: Bool[Array, "batch time"],
    cache: KVCache | None = None,
    remat: bool = True,
    details: bool = False,
) -> Any:
    """The targets' log-probabilities, or their `Scores`, at the front of each row, then zeros."""
    ids = rows.packed_ids()
    hidden = forward(model, ids, cache, remat=remat).hidden

    # The targets' places in `ids`. With those at the front, the head can skip every later chunk.
    packed_places = jnp.cumsum(rows.mask, axis=1) - 1
    places = pack(packed_places, targets & rows.mask & (packed_places > 0))
    batch, time = ids.shape
    chunk = min(max(LOGIT_ROWS // batch, 1), time)
    places = pad_axis(places, round_up(time, chunk), axis=1)

    # Just what makes logits. The norm's weight gives the dtype.
    name = "embed_tokens" if model.config.tie_word_embeddings else "lm_head"
    params = {key: model.params[key] for key in (name, "norm")}
    head = model.replace(params=params, adapter=None, hooks=())
    predict = _describe_if if details else _predict_if

    def score_chunk(places: Array) -> Any:
        before = jnp.take_along_axis(hidden, places[:, :, None] - 1, axis=1, mode="clip")
        scores = predict(places.any(), jnp.take_along_axis(ids, places, 1), head, before)
        return jax.tree.map(lambda x: jnp.where(places > 0, x, jnp.zeros_like(x)), scores)

    valid = rows.valid if cache is None else rows.valid & cache.valid

    def in_rows(chunks: Array) -> Array:
        x = chunks.swapaxes(0, 1).reshape(batch, -1)[:, :time]
        return jnp.where(valid[:, None], x, False if x.dtype == bool else jnp.nan)

    scores = lax.map(score_chunk, places.reshape(batch, -1, chunk).swapaxes(0, 1))
    return constrain(jax.tree.map(in_rows, scores), model.mesh)


@jax.checkpoint
def _describe_if(needed: Bool[Array, ""], tokens: Array, head: Gemma, hidden: Array) -> Scores:
    """The `Scores` of `tokens` if they are `needed`, or else zeros."""

    def describe() -> Scores:
        logits = to_logits(head, hidden)
        logprobs = jax.nn.log_softmax(logits)
        entropy = -(jnp.exp(logprobs) * logprobs).sum(axis=-1)
        return Scores(log_probability(logits, tokens), argmax(logits) == tokens, entropy)

    return or_zeros(needed, describe)


def _predict(
    tokens: Int[Array, "batch time"], head: Gemma, hidden: Float[Array, "batch time hidden"]
) -> Float[Array, "batch time"]:
    return log_probability(to_logits(head, hidden), tokens)


@jax.custom_vjp
def _predict_if(needed: Bool[Array, ""], tokens: Array, head: Gemma, hidden: Array) -> Array:
    """`_predict` if it is `needed`, or else zeros. No logits are kept for the backward pass."""
    return or_zeros(needed, lambda: _predict(tokens, head, hidden))


def _predict_with_slopes(needed: Array, tokens: Array, head: Gemma, hidden: Array) -> tuple:
    """Each result depends on one hidden state, so its gradient is taken while the logits exist."""

    def both() -> tuple[Array, Array]:
        logprobs, pull_back = jax.vjp(partial(_predict, tokens, head), hidden)
        return logprobs, pull_back(jnp.ones_like(logprobs))[0]

    logprobs, slopes = or_zeros(needed, both)
    return logprobs, (needed, tokens, head, hidden, slopes)


def _pull_back_if(saved: tuple, cotangent: Array) -> tuple:
    # JAX's own derivative of a `cond` would copy the head's weights from one branch to the next.
    # This makes the logits again, and the compiler drops it if the head is frozen, as under LoRA.
    needed, tokens, head, hidden, slopes = saved
    (for_head,) = lax.cond(
        needed,
        lambda: jax.vjp(lambda head: _predict(tokens, head, hidden), head)[1](cotangent),
        lambda: jax.tree.map(jax.custom_derivatives.zero_from_primal, (head,)),
    )
    return None, None, for_head, cotangent[..., None] * slopes


_predict_if.defvjp(_predict_with_slopes, _pull_back_if)
