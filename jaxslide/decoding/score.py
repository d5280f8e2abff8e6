"""`score`: the log-probabilities of continuations, for any number of prompts."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxslide.core import axes, ring
from jaxslide.core.buckets import bucket, resize_columns, round_up
from jaxslide.core.checks import as_array, check_one_for_each_row, known_max, map_in_turn, require
from jaxslide.model.cache import KVCache, check_max_length
from jaxslide.model.gemma import Gemma, check_compatible
from jaxslide.model.logprobs import Scores, score_targets
from jaxslide.model.prompt import Ids, Prompt
from jaxslide.model.sequences import read_rows
from jaxslide.model.vision import Pixels, RowPixels, require_vision

_TOKENS_PER_PASS = 4096
_MAX_COPIES, _MAX_COPIED_BYTES = 8, 2**28  # each row of a pass needs its own row of the cache


@overload
def score(
    model: Gemma, prompts: Ids, continuations: Ids, *, details: Literal[True], **options: Any
) -> Scores: ...


@overload
def score(
    model: Gemma, prompts: Ids, continuations: Ids, **options: Any
) -> Float[Array, "batch time"]: ...


@axes.on_any_mesh  # type: ignore[misc]
def score(
    model: Gemma,
    prompts: Ids,
    continuations: Ids,
    *,
    mask: Ids | None = None,
    continuation_mask: Ids | None = None,
    cache: KVCache | None = None,
    images: Pixels | RowPixels | None = None,
    temperature: ArrayLike | Sequence[float] | None = None,
    details: bool = False,
) -> Float[Array, "batch time"] | Scores:
    """The log-probability of each token of each continuation, laid out as `generate`'s `logprobs`.

    Works under `jit` and `grad`. Rows are scored a few at a time, so memory does not grow with
    their number.

    Args:
        model: The model.
        prompts: Ids, as for `generate`. An empty prompt continues a non-empty cache.
        continuations: The ids to score. Each row of the result has theirs first, then zeros.
        mask: False where `prompts` is padding.
        continuation_mask: False where `continuations` is padding.
        cache: What came before the prompts; it is only read. One row serves all rows.
        images: Preprocessed pixels for each run of image tokens in `prompts`, in order of
            appearance, or padded for each row as in a `Batch`.
        temperature: Score the distribution of `logits / temperature`, which a sampler with no other
            option draws from. One value above 0, or one for each prompt. None is the model's own
            distribution, of which `generate` gives the `logprobs` at any temperature.
        details: Return `Scores`, which also has the entropy, and which tokens are greedy.
    """
    before = read_rows(model, prompts, mask, images)
    after = Prompt.create(continuations, continuation_mask, model.config.vocab_size)
    after = after.refusing_images(
        model.image_token, "A continuation has an image, which has no score. Put it in the prompt."
    )
    if before.batch_size != after.batch_size:
        raise ValueError(
            f"There are {before.batch_size} prompts for {after.batch_size} continuations."
        )
    num_reread: Any = np.zeros(before.batch_size, np.int32)
    if cache is not None:
        check_compatible(cache, model)
        if cache.batch_size not in (1, before.batch_size):
            raise ValueError(f"The cache must have one row, or {before.batch_size}.")
        last = _last_cached_token(cache, before)
        last = last.refusing_images(
            model.image_token, "The cache ends in an image. Give the prompt a token of text."
        )
        num_reread = last.lengths
        before = last.followed_by(before).replace(
            images=before.images, image_token=before.image_token
        )
    cached = 0 if cache is None else as_array(cache.lengths) - num_reread
    rows = _join(model, before, after, cached)
    if temperature is not None:
        temperature, is_positive = _for_each_row(temperature, rows.batch_size)
        rows = rows.valid_if(is_positive)
    longest = known_max(rows.lengths, default=rows.width)
    rows = rows.resized(round_up(longest, bucket(longest, minimum=64) // 4))
    targets = np.arange(rows.width) >= before.lengths[:, None]

    rows_per_pass = min(bucket(rows.batch_size), max(_TOKENS_PER_PASS // rows.width, 1))
    if cache is not None:
        affordable = _MAX_COPIED_BYTES * cache.batch_size // cache.nbytes
        rows_per_pass = min(rows_per_pass, _MAX_COPIES, max(affordable, 1))
    # The last pass repeats its last row, so that every pass has the same shape.
    index = np.arange(round_up(rows.batch_size, rows_per_pass)).reshape(-1, rows_per_pass)
    index = np.minimum(index, rows.batch_size - 1)
    features = rows.images
    first_images = None if features is None else _count_earlier_images(model, rows)
    by_row = (rows.replace(images=None), targets, num_reread, temperature, first_images)
    passes = jax.tree.map(lambda x: x[index], by_row)

    def score_pass(inputs: Any) -> Any:
        (these, wanted, reread, divisor, firsts), numbers = inputs
        if features is not None:  # those of this pass come first
            these = these.replace(images=jnp.roll(features, -jnp.asarray(firsts[0]), axis=0))
        past = None if cache is None else _rows_of(cache, numbers).rewind(reread)
        scores = score_targets(model, these, wanted, past, details=details, temperature=divisor)
        return jax.tree.map(as_array, scores)  # waits, or the next passes' copies would pile up

    def joined(parts: Any) -> Array:
        whole = parts.reshape(-1, rows.width)[: rows.batch_size]
        return jax.device_put(resize_columns(whole, after.width))

    return jax.tree.map(joined, map_in_turn(score_pass, (passes, index), (model, cache, features)))


def _for_each_row(
    temperature: Any, batch_size: int
) -> tuple[Float[Array | np.ndarray, " batch"], Bool[Array | np.ndarray, " batch"]]:
    """Each row's temperature, and whether it is one that logits can be divided by."""
    values = as_array(temperature)
    if values.dtype.kind not in "iuf" or values.ndim > 1:
        raise ValueError(
            f"temperature must be a number, or one for each prompt, not {temperature!r:.40}."
        )
    if values.ndim:
        check_one_for_each_row("temperature", len(values), batch_size)
    values = values.astype(np.float32) * np.ones(batch_size, np.float32)
    is_positive = require(
        (values > 0) & (values < np.inf),
        lambda row: ValueError(
            f"temperature must be above 0, not {values[row]}. For greedy decoding's choices, pass "
            "details=True and read `is_greedy`."
        ),
    )
    return values, is_positive


def _count_earlier_images(model: Gemma, rows: Prompt) -> Int[Array | np.ndarray, " batch"]:
    counts = rows.count_images(require_vision(model.vision).config)
    return counts.cumsum(dtype=np.int32) - counts


def _rows_of(cache: KVCache, numbers: Int[Array | np.ndarray, " rows"]) -> KVCache:
    is_enough = cache.batch_size == len(numbers) == 1
    return cache if is_enough else cache.take(numbers % cache.batch_size)


def _last_cached_token(cache: KVCache, prompt: Prompt) -> Prompt:
    """For each empty prompt. The first score needs its logits, so that token is read again."""
    is_needed = ((prompt.lengths == 0) & (as_array(cache.lengths) > 0))[:, None]
    ids = as_array(ring.read(cache.tokens, cache.lengths - 1, 1)) * is_needed
    return Prompt(ids, is_needed, np.ones(prompt.batch_size, bool))


def _join(model: Gemma, before: Prompt, after: Prompt, cached: Any) -> Prompt:
    """Each prompt followed by its continuation, checked for coming after `cached` tokens."""
    rows = before.followed_by(after)
    has_prompt = require(
        before.lengths > 0,
        lambda _: ValueError(
            "Each prompt needs a token for the first score to follow, such as BOS."
        ),
    )
    for lengths in (rows.lengths, cached + rows.lengths):  # under a trace, only one may be known
        check_max_length(model.config, known_max(lengths, default=1))
    return rows.valid_if(has_prompt)
