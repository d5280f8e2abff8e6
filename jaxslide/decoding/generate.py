"""`generate`: ids in, ids out."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxslide.core import ring
from jaxslide.core.buckets import bucket, resize_columns
from jaxslide.core.limits import MAX_CONTEXT, when_out_of_memory
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.loop import advance
from jaxslide.decoding.settings import (
    MAX_NEW_TOKENS,
    Keys,
    Samplers,
    Settings,
    StopTokens,
    TokenLimits,
)
from jaxslide.decoding.start import start
from jaxslide.decoding.state import DecodeState
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.model.prompt import Ids
from jaxslide.model.vision.encoder import Pixels, encode_images


class Generation(struct.PyTreeNode):
    """What `generate` returns.

    Attributes:
        tokens: The new ids. Row b is valid up to `lengths[b]`, stop token included, then 0.
        lengths: How many tokens each row generated.
        logprobs: The model's own log-softmax of each token, before the sampler; 0 past the length.
        finish_reason: A `FinishReason` for each row.
        cache: Holds the prompt and every returned token: pass it back for the next turn.
        draft: The draft with its own cache: pass it back too.
        drafted: How many tokens the draft guessed for each row.
        accepted: How many of those were right.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_new_tokens"]
    finish_reason: Int[Array, " batch"]
    cache: KVCache
    draft: Draft | None
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]

    @property
    def acceptance_rate(self) -> Float[Array, ""]:
        """The share of all guesses that were right; 0 if there were none."""
        return self.accepted.sum() / jnp.maximum(self.drafted.sum(), 1)


@when_out_of_memory("Give fewer or shorter prompts, lower max_new_tokens, or quantize the cache.")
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
) -> Generation:
    """Continue each prompt, in one compiled loop on the device. Also works inside `jax.jit`.

    `max_new_tokens`, `sampler`, `key` and `stop_tokens` each take one value for all rows, or a list
    with one for each row.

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
        key: The randomness of sampling; None is `jax.random.key(0)`. One key gives each row other
            noise. With one key for each row, a row is what it would be alone with its key.
        stop_tokens: The ids that end a row. None takes the checkpoint's; () never stops.
        draft: Speeds decoding up by guessing, without changing the result.
        quantize_cache: "int8" makes the new cache as `init_cache(quantize="int8")` does.
    """
    prompt = make_prompt(model, prompts, mask, encode_images(model.vision, images, model.mesh))
    settings = Settings(
        max_new_tokens=max_new_tokens,
        sampler=sampler,
        key=key,
        stop_tokens=stop_tokens,
        draft=draft,
        quantize_cache=quantize_cache,
    )
    state = start(model, prompt, settings, cache=cache, donate=donate)
    state = advance(model, state)
    width = settings.longest_reply
    if width > MAX_CONTEXT:  # such a number means "no limit", and is no width to allocate
        width = min(width, model.config.max_position_embeddings)
    return to_generation(state, width)


def to_generation(state: DecodeState, width: int) -> Generation:
    """The outcome once every row has ended, with `width` columns for the tokens."""
    bucketed_width = min(bucket(width, minimum=16), state.cache.max_length)
    tokens, logprobs, lengths, reasons = _read_replies(state.replace(draft=None), bucketed_width)
    return Generation(
        tokens=jax.device_put(resize_columns(tokens, width)),
        lengths=lengths,
        logprobs=jax.device_put(resize_columns(logprobs, width)),
        finish_reason=reasons,
        cache=state.cache,
        draft=None if state.draft is None else state.draft.finish(state.draft_cache),
        drafted=state.drafted,
        accepted=state.accepted,
    )


@partial(jax.jit, static_argnames="width")
def _read_replies(state: DecodeState, width: int) -> tuple[Array, Array, Array, Array]:
    """The tokens, log-probabilities, lengths and finish reasons of a `Generation`."""
    lengths = state.reply_lengths()
    is_generated = jnp.arange(width) < lengths[:, None]
    tokens = jnp.where(is_generated, ring.read(state.cache.tokens, state.starts, width), 0)
    logprobs = jnp.where(is_generated, ring.read(state.logprobs, state.starts, width), 0)
    return constrain((tokens, logprobs, lengths, state.finish_reasons()), state.cache.mesh)
