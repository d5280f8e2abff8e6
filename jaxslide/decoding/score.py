"""The log-probabilities of given tokens, without ever holding the logits of a whole sequence."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core.buckets import bucket, resize_columns, round_up
from jaxslide.core.checks import is_traced
from jaxslide.core.sharding import constrain
from jaxslide.decoding.sampling import log_probability
from jaxslide.model.cache import KVCache, check_max_length
from jaxslide.model.gemma import Gemma, check_compatible, forward, to_logits
from jaxslide.model.prompt import Ids, Padded, as_padded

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
    before = as_padded(prompts, mask, model.config.vocab_size)
    after = as_padded(continuations, continuation_mask, model.config.vocab_size)
    num_rows, time = after.ids.shape
    if len(before.ids) != num_rows:
        raise ValueError(f"There are {len(before.ids)} prompts for {num_rows} continuations.")
    xp: Any = jnp if is_traced(before, after) else np
    real = xp.concatenate([before.mask, after.mask], axis=1)
    ids = xp.concatenate([before.ids, after.ids], axis=1)
    targets = real & (np.arange(real.shape[1]) >= before.ids.shape[1])
    longest = _check(model, before, after, cache) or real.shape[1]
    # Padding moves to the end, where it can be cut off.
    order = xp.argsort(~real, axis=1, stable=True)
    width = round_up(longest, bucket(longest, minimum=64) // 4)
    ids, real, targets = (
        resize_columns(xp.take_along_axis(part, order, axis=1), width)
        for part in (ids, real, targets)
    )

    group = min(bucket(num_rows), max(_TOKENS_PER_PASS // width, 1))
    parts = []
    for first in range(0, num_rows, group):
        rows = np.minimum(np.arange(first, first + group), num_rows - 1)
        past = cache and cache.take(rows % cache.batch_size)
        parts.append(target_logprobs(model, Padded(ids[rows], real[rows]), targets[rows], past))
    xp = jnp if is_traced(parts) else np
    logprobs = resize_columns(xp.concatenate(parts)[:num_rows], time)
    return jax.device_put(xp.where(before.counts[:, None] > 0, logprobs, np.float32("nan")))


def _check(model: Gemma, before: Padded, after: Padded, cache: KVCache | None) -> int | None:
    """Returns the length of the longest row, where that is known."""
    if cache is not None:
        check_compatible(cache, model)
        if cache.batch_size not in (1, len(before.ids)):
            raise ValueError(f"The cache must have one row, or {len(before.ids)}.")
    if is_traced(before, after):
        return None
    if model.vision and any(model.image_token in ids[mask] for ids, mask in (before, after)):
        raise ValueError("score takes no images. Read them into a cache first, and pass cache=.")
    if not before.counts.all():
        raise ValueError("Each prompt needs a token for the first score to follow, such as BOS.")
    lengths = before.counts + after.counts
    past = 0 if cache is None or is_traced(cache) else np.asarray(cache.lengths)
    check_max_length(model.config, int((past + lengths).max()))
    return int(lengths.max())


@partial(jax.jit, static_argnames="remat")
def target_logprobs(
    model: Gemma,
    tokens: Padded,
    targets: Bool[Array, "batch time"],
    cache: KVCache | None = None,
    remat: bool = True,
) -> Float[Array, "batch time"]:
    """The log-probabilities of each row's targets, moved to the front of the row, then zeros."""
    ids = tokens.packed()
    hidden, _ = forward(model, ids, cache, remat=remat)
    # With the targets at the front, the head skips every chunk of prompt and padding.
    ranks = jnp.cumsum(tokens.mask, axis=1) - 1
    wanted = Padded(ranks, targets & tokens.mask & (ranks > 0))
    batch, time = ids.shape
    chunk = min(max(_LOGIT_ROWS // batch, 1), time)
    places = resize_columns(wanted.packed(), round_up(time, chunk))

    name = "embed_tokens" if model.config.tie_word_embeddings else "lm_head"
    head = model.replace(params={name: model.params[name]}, adapter=None)

    def score_chunk(places: Array) -> Array:
        before = jnp.take_along_axis(hidden, places[:, :, None] - 1, axis=1, mode="clip")
        logprobs = _predict_if(places.any(), jnp.take_along_axis(ids, places, 1), head, before)
        return jnp.where(places > 0, logprobs, 0)

    logprobs = lax.map(score_chunk, places.reshape(batch, -1, chunk).swapaxes(0, 1))
    valid = tokens.in_vocabulary(model.config.vocab_size) & (cache is None or cache.valid)
    logprobs = logprobs.swapaxes(0, 1).reshape(batch, -1)[:, :time]
    return constrain(jnp.where(valid[:, None], logprobs, jnp.nan), model.mesh)


def _predict(
    tokens: Int[Array, "batch time"], head: Gemma, hidden: Float[Array, "batch time hidden"]
) -> Float[Array, "batch time"]:
    return log_probability(to_logits(head, hidden), tokens)


@jax.custom_vjp
def _predict_if(needed: Bool[Array, ""], tokens: Array, head: Gemma, hidden: Array) -> Array:
    """`_predict`, or zeros. The backward pass makes the logits again instead of keeping them."""
    nothing = jnp.zeros(tokens.shape, jnp.float32)
    return lax.cond(needed, lambda: _predict(tokens, head, hidden), lambda: nothing)


def _pull_back_if(inputs: tuple, cotangent: Array) -> tuple:
    # JAX's own derivative of a `cond` would copy the head's weights from one branch to the next.
    needed, tokens, *primals = inputs
    grads = lax.cond(
        needed,
        lambda: jax.vjp(partial(_predict, tokens), *primals)[1](cotangent),
        lambda: jax.tree.map(jax.custom_derivatives.zero_from_primal, tuple(primals)),
    )
    return None, None, *grads


_predict_if.defvjp(lambda *inputs: (_predict_if.fun(*inputs), inputs), _pull_back_if)
