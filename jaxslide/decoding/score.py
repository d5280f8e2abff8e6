"""The log-probabilities of given tokens, without ever holding the logits of a whole sequence."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core.buckets import bucket, pad_axis, resize_columns, round_up
from jaxslide.core.checks import as_array, known_max, require
from jaxslide.core.sharding import constrain
from jaxslide.decoding.sampling import log_probability
from jaxslide.model.cache import KVCache, check_max_length
from jaxslide.model.gemma import Gemma, check_compatible, forward, to_logits
from jaxslide.model.prompt import Ids, Prompt, pack
from jaxslide.ops.backend import or_zeros

_LOGIT_ROWS = 256  # tokens whose logits exist at once: 256 MiB with Gemma's vocabulary
_TOKENS_PER_PASS = 4096


def score(
    model: Gemma,
    prompts: Ids,
    continuations: Ids,
    *,
    mask: Ids | None = None,
    continuation_mask: Ids | None = None,
    cache: KVCache | None = None,
) -> Float[Array, "batch time"]:
    """The log-probability of each token of each continuation, laid out as `generate`'s `logprobs`.

    Works under `jit` and `grad`. Rows are scored a few at a time, so memory does not grow with
    their number.

    Args:
        model: The model.
        prompts: At least one id for each row, as for `generate`.
        continuations: The ids to score. Each row of the result has theirs first, then zeros.
        mask: False where `prompts` is padding.
        continuation_mask: False where `continuations` is padding.
        cache: What came before the prompts; it is only read. One row serves all rows.
    """
    before = Prompt.create(prompts, mask, model.config.vocab_size)
    after = Prompt.create(continuations, continuation_mask, model.config.vocab_size)
    rows = _join(model, before, after, cache)
    longest = known_max(rows.lengths, default=rows.width)
    rows = rows.resized(round_up(longest, bucket(longest, minimum=64) // 4))
    targets = np.arange(rows.width) >= before.lengths[:, None]

    rows_per_pass = min(bucket(rows.batch_size), max(_TOKENS_PER_PASS // rows.width, 1))
    passes = []
    for first in range(0, rows.batch_size, rows_per_pass):
        # The last pass repeats its last row, so that every pass has the same shape.
        index = np.minimum(np.arange(first, first + rows_per_pass), rows.batch_size - 1)
        past = None if cache is None else cache.take(index % cache.batch_size)
        these = jax.tree.map(operator.itemgetter(index), rows)
        passes.append(target_logprobs(model, these, targets[index], past))
    logprobs = as_array(passes).reshape(-1, rows.width)[: rows.batch_size]
    return jax.device_put(resize_columns(logprobs, after.width))


def _join(model: Gemma, before: Prompt, after: Prompt, cache: KVCache | None) -> Prompt:
    """Each prompt followed by its continuation, once they are checked."""
    if before.batch_size != after.batch_size:
        raise ValueError(
            f"There are {before.batch_size} prompts for {after.batch_size} continuations."
        )
    if cache is not None:
        check_compatible(cache, model)
        if cache.batch_size not in (1, before.batch_size):
            raise ValueError(f"The cache must have one row, or {before.batch_size}.")
    rows = before.followed_by(after)
    has_no_image = require(
        ~(rows.mask & (rows.ids == (model.image_token or -1))).any(axis=1),
        lambda _: ValueError(
            "score takes no images. Read them into a cache first, and pass cache=."
        ),
    )
    has_prompt = require(
        before.lengths > 0,
        lambda _: ValueError(
            "Each prompt needs a token for the first score to follow, such as BOS."
        ),
    )
    cached = 0 if cache is None else as_array(cache.lengths)
    for lengths in (rows.lengths, cached + rows.lengths):  # under a trace, only one may be known
        check_max_length(model.config, known_max(lengths, default=1))
    return Prompt(rows.ids, rows.mask, rows.valid & has_no_image & has_prompt)


@partial(jax.jit, static_argnames="remat")
def target_logprobs(
    model: Gemma,
    rows: Prompt,
    targets: Bool[Array, "batch time"],
    cache: KVCache | None = None,
    remat: bool = True,
) -> Float[Array, "batch time"]:
    """The log-probabilities of each row's targets, moved to the front of the row, then zeros."""
    ids = rows.packed_ids()
    hidden, _ = forward(model, ids, cache, remat=remat)

    # The targets' places in `ids`. With those at the front, the head can skip every later chunk.
    packed_places = jnp.cumsum(rows.mask, axis=1) - 1
    places = pack(packed_places, targets & rows.mask & (packed_places > 0))
    batch, time = ids.shape
    chunk = min(max(_LOGIT_ROWS // batch, 1), time)
    places = pad_axis(places, round_up(time, chunk), axis=1)

    name = "embed_tokens" if model.config.tie_word_embeddings else "lm_head"
    head = model.replace(params={key: model.params[key] for key in (name, "norm")}, adapter=None)

    def score_chunk(places: Array) -> Array:
        before = jnp.take_along_axis(hidden, places[:, :, None] - 1, axis=1, mode="clip")
        logprobs = _predict_if(places.any(), jnp.take_along_axis(ids, places, 1), head, before)
        return jnp.where(places > 0, logprobs, 0)

    logprobs = lax.map(score_chunk, places.reshape(batch, -1, chunk).swapaxes(0, 1))
    logprobs = logprobs.swapaxes(0, 1).reshape(batch, -1)[:, :time]
    valid = rows.valid if cache is None else rows.valid & cache.valid
    return constrain(jnp.where(valid[:, None], logprobs, jnp.nan), model.mesh)


def _predict(
    tokens: Int[Array, "batch time"], head: Gemma, hidden: Float[Array, "batch time hidden"]
) -> Float[Array, "batch time"]:
    return log_probability(to_logits(head, hidden), tokens)


@jax.custom_vjp
def _predict_if(needed: Bool[Array, ""], tokens: Array, head: Gemma, hidden: Array) -> Array:
    """`_predict`, or zeros. The logits are not kept for the backward pass."""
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
