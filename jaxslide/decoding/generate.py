"""`generate`: ids in, ids out."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxslide.core import axes
from jaxslide.core.buckets import bucket, resize_columns
from jaxslide.core.checks import as_array
from jaxslide.core.errors import when_out_of_memory
from jaxslide.core.limits import MAX_FIXED_WIDTH
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.loop import advance, start
from jaxslide.decoding.settings import (
    MAX_NEW_TOKENS,
    Keys,
    Processes,
    RowSettings,
    Samplers,
    StopTokens,
    TokenLimits,
)
from jaxslide.decoding.state import DecodeState, read_progress
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.model.prompt import Ids
from jaxslide.model.vision import Pixels, encode_images


class Generation(struct.PyTreeNode):
    """What `generate` returns.

    Attributes:
        tokens: The new ids. Row b is valid up to `lengths[b]`, stop token included, then 0.
        lengths: How many tokens each row generated.
        logprobs: The model's own log-softmax of each token, before the sampler; 0 past the length.
        finish_reason: A `FinishReason` for each row.
        cache: Holds the prompt and every returned token: pass it back for the next turn.
        draft: The draft with its own state, such as a cache: pass it back too.
        drafted: How many tokens the draft guessed for each row.
        accepted: How many of those were right.
        top_tokens: With `top_logprobs`, the model's likeliest ids at each step, the best first.
        top_logprobs: Their log-probabilities. Both are 0 past a row's length or its own count.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_new_tokens"]
    finish_reason: Int[Array, " batch"]
    cache: KVCache
    draft: Draft | None
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    top_tokens: Int[Array, "batch max_new_tokens top"] | None = None
    top_logprobs: Float[Array, "batch max_new_tokens top"] | None = None

    @property
    def acceptance_rate(self) -> Float[Array, ""]:
        """The share of all guesses that were right; 0 if there were none."""
        return self.accepted.sum() / jnp.maximum(self.drafted.sum(), 1)


@when_out_of_memory("Give fewer or shorter prompts, lower max_new_tokens, or quantize the cache.")
@axes.on_any_mesh
def generate(
    model: Gemma,
    prompts: Ids,
    *,
    max_new_tokens: TokenLimits = MAX_NEW_TOKENS,
    mask: Ids | None = None,
    images: Pixels | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    sampler: Samplers = None,
    key: Keys = None,
    stop_tokens: StopTokens = None,
    draft: Draft | None = None,
    quantize_cache: str | None = None,
    min_new_tokens: TokenLimits = 0,
    top_logprobs: TokenLimits = 0,
    process: Processes = None,
) -> Generation:
    """Continue each prompt, in one compiled loop on the device. Works under `jit` and `vmap`.

    The token counts, `sampler`, `key`, `stop_tokens` and `process` each take one value for all
    rows, or a list with one for each row. A row that is left with no token to choose is `INVALID`.

    Args:
        model: The model.
        prompts: Ids of shape [batch, time], or one list of ids for each row. An empty prompt
            continues a non-empty cache.
        max_new_tokens: The most tokens for a row; 0 only prefills.
        mask: False where `prompts` is padding.
        images: Preprocessed pixels for each run of image tokens, in order of appearance.
        cache: What came before the prompts. It is never grown: a row that fills it ends with
            `CACHE_FULL`. Without one, a cache that fits the prompts and replies is made.
        donate: Reuse the memory of `cache` and of the draft's cache, which become unusable.
        sampler: None is greedy.
        key: A key, or a seed for `jax.random.key`. None is 0. One key
            gives each row other noise. With one for each row, a row is what it would be alone.
        stop_tokens: The ids that end a row. None takes the checkpoint's; () never stops.
        draft: Speeds decoding up by guessing, without changing the result.
        quantize_cache: "int8" makes the new cache as `init_cache(quantize="int8")` does.
        min_new_tokens: Stop tokens are ruled out until a row has this many tokens.
        top_logprobs: How many of the likeliest tokens to report at each step.
        process: A pure `process(logits[vocab], tokens[max_length], length)`, which gives one row's
            logits for the sampler. The row's context is `tokens[:length]`. The arrays of a
            `jax.tree_util.Partial` change without a compilation.
    """
    prompt = make_prompt(model, prompts, mask, encode_images(model.vision, images, model.mesh))
    settings = RowSettings.from_keywords(
        model,
        prompt.batch_size,
        key,
        max_new_tokens=max_new_tokens,
        sampler=sampler,
        stop_tokens=stop_tokens,
        min_new_tokens=min_new_tokens,
        top_logprobs=top_logprobs,
        process=process,
    )
    state = start(
        model,
        prompt,
        settings,
        draft=draft,
        quantize_cache=quantize_cache,
        cache=cache,
        donate=donate,
    )
    width = int(settings.max_new_tokens.max())
    if width > MAX_FIXED_WIDTH:  # such a number means "no limit", and is no width to allocate
        width = min(width, model.config.max_position_embeddings)
    num_top = 0 if settings.top_logprobs is None else int(settings.top_logprobs.max())
    return to_generation(advance(model, state), width, num_top)


def to_generation(state: DecodeState, width: int, num_top: int) -> Generation:
    """The outcome once every row has ended, with `width` columns for the tokens."""
    progress = read_progress(state, state.starts, reply_width(state, width))

    def columns(array: Array) -> Array:
        return jax.device_put(resize_columns(array, width))

    def ranks(array: Array) -> Array:
        return columns(as_array(array)[:, :num_top].swapaxes(1, 2))

    top_tokens, top_logprobs = (None, None) if progress.top is None else map(ranks, progress.top)
    return Generation(
        tokens=columns(progress.tokens),
        lengths=progress.counts,
        logprobs=columns(progress.logprobs),
        finish_reason=progress.finish_reasons,
        cache=state.cache,
        draft=state.finished_draft(),
        drafted=state.drafted,
        accepted=state.accepted,
        top_tokens=top_tokens,
        top_logprobs=top_logprobs,
    )


def reply_width(state: DecodeState, num_tokens: int) -> int:
    """The bucket in which to read replies of up to `num_tokens`."""
    return min(bucket(num_tokens, minimum=16), state.cache.max_length)
