"""`generate`: checks and buckets on the host, around a compiled prefill and a compiled loop."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import quantization, ring
from jaxslide.core.buckets import bucket, resize_columns
from jaxslide.core.checks import check_count, is_traced
from jaxslide.core.errors import CacheError
from jaxslide.core.sampler import Sampler
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Draft, ModelDraft
from jaxslide.decoding.loop import Rules, State, decode
from jaxslide.decoding.prefill import can_resume, catch_up, reusable_lengths
from jaxslide.decoding.sampling import Chooser
from jaxslide.model.cache import (
    KVCache,
    check_max_length,
    copy,
    require,
    truncate,
)
from jaxslide.model.gemma import Gemma, check_compatible, holds_images
from jaxslide.model.prompt import Ids, Padded, admit, as_padded
from jaxslide.model.vision.encoder import Features, Pixels, encode_images
from jaxslide.model.vision.placement import Images, place_images, stacked
from jaxslide.ops.writes import write

MAX_NEW_TOKENS = 256
_SMALLEST_CACHE = 512  # leaves room for a next turn, and lets short requests share a program
_NO_LIMIT = 2**30


class FinishReason(enum.IntEnum):
    """Why a row ended."""

    STOP = 0
    LENGTH = 1
    CACHE_FULL = 2
    INVALID = 3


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


def generate(
    model: Gemma,
    prompts: Ids,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    mask: Ids | None = None,
    images: Pixels | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    sampler: Sampler | None = None,
    key: Array | None = None,
    stop_tokens: Iterable[int] | None = None,
    draft: Draft | None = None,
    quantize_cache: str | None = None,
) -> Generation:
    """Continue each prompt, in one compiled loop on the device. Also works inside `jax.jit`.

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
        key: The randomness of sampling; None is `jax.random.key(0)`.
        stop_tokens: The ids that end a row. None takes the checkpoint's; () never stops.
        draft: Speeds decoding up by guessing, without changing the result.
        quantize_cache: "int8" makes the new cache as `init_cache(quantize="int8")` does.
    """
    run = Run(
        model,
        prompts,
        mask=mask,
        features=encode_images(model.vision, images, model.mesh),
        max_new_tokens=max_new_tokens,
        cache=cache,
        donate=donate,
        sampler=sampler,
        key=key,
        stop_tokens=stop_tokens,
        draft=draft,
        quantize_cache=quantize_cache,
    )
    run.advance()
    return run.result()


class Run:
    """One generation, prefilled and ready to decode: at once for `generate`, or piece by piece."""

    def __init__(
        self,
        model: Gemma,
        ids: Ids,
        *,
        mask: Ids | None = None,
        features: Sequence[Features] = (),
        max_new_tokens: int = MAX_NEW_TOKENS,
        cache: KVCache | None = None,
        donate: bool = False,
        sampler: Sampler | None = None,
        key: Array | None = None,
        stop_tokens: Iterable[int] | None = None,
        draft: Draft | None = None,
        quantize_cache: str | None = None,
    ) -> None:
        # Every check comes before the first donation, so that an error costs the caller nothing.
        prompts = as_padded(ids, mask, model.config.vocab_size, model.image_token)
        intact = holds_images(model, prompts, features)
        self.max_new_tokens = check_count("max_new_tokens", max_new_tokens, 0)
        choose, stops = Chooser.create(sampler, key), _as_stop_array(model, stop_tokens)
        _check_draft(draft, model)
        quantization.check(quantize_cache, "quantize_cache")
        longest = prompts.ids.shape[1] if is_traced(prompts) else int(prompts.counts.max())
        if cache is None:
            if not is_traced(prompts):
                check_max_length(model.config, max(longest, 1))
            capacity = capacity_for(model, longest + self.max_new_tokens)
            cache = model.init_cache(len(prompts.ids), capacity, quantize=quantize_cache)
            owned = True
        else:
            check_compatible(cache, model)
            if quantize_cache and not cache.quantize:
                raise CacheError("This cache is not int8. Leave quantize_cache out, or the cache.")
            owned = donate
        cache = admit(cache, prompts)
        cache = require(
            cache,
            (cache.lengths + prompts.counts > 0) | (self.max_new_tokens == 0),
            lambda row: (
                f"Prompt {row} is empty and has no cached tokens to continue. "
                "Give it at least the BOS token."
            ),
        )
        prompts = prompts.widen(bucket(prompts.ids.shape[1], minimum=16))
        if model.vision and self.max_new_tokens:
            cache = require(
                cache,
                can_resume(cache, prompts),
                lambda row: (
                    f"Row {row} would have to read part of an image again as text. End its prompt "
                    "with a token of text, such as <end_of_image>."
                ),
            )

        cache, limit = cache if owned else copy(cache), min(self.max_new_tokens, _NO_LIMIT)
        state, prefilled, images = _begin(cache, prompts, stacked(features), intact, limit)
        cache = catch_up(model, state.cache, prefilled, longest, images)
        draft, draft_cache = draft._catch_up(cache, longest, donate) if draft else (None, None)
        self.rules = Rules(model, choose, stops, draft)
        self.state = state._replace(cache=cache, draft_cache=draft_cache)

    def advance(self, max_steps: int = _NO_LIMIT) -> None:
        if self.max_new_tokens:
            self.state = decode(self.rules, self.state, max_steps)

    def pieces(self, steps: int | None) -> Iterator[tuple[list[list[int]], bool]]:
        """Every `steps` steps: each row's new ids, and whether all rows have ended."""
        shown, finished = np.array(self.state.starts), False
        while not finished:
            self.advance(steps or _NO_LIMIT)
            cache = self.state.cache
            # Copies, because a buffer that NumPy still looks at cannot be donated.
            tokens, lengths, ends, valid = map(
                np.array, (cache.tokens, cache.lengths, self.state.ends, cache.valid)
            )
            if not valid.all():
                raise ValueError("The model's output is not finite. Check its weights.")
            known, finished = np.minimum(lengths + 1, ends), bool((lengths >= ends).all())
            yield (
                [row[a:b].tolist() for row, a, b in zip(tokens, shown, known, strict=True)],
                finished,
            )
            shown = known

    def end_rows(self, rows: Sequence[bool]) -> None:
        """Choose no more tokens for these rows."""
        ends = self.state.ends
        sooner = jnp.minimum(ends, self.state.cache.lengths + 1)
        self.state = self.state._replace(ends=jnp.where(np.array(rows), sooner, ends))

    def result(self) -> Generation:
        """The outcome, once every row has ended."""
        state, draft = self.state, self.rules.draft
        limit = min(self.max_new_tokens, _NO_LIMIT)
        width = min(bucket(limit, minimum=16), state.cache.max_length)
        tokens, logprobs, lengths, reasons = _collect(state, self.rules.stop_tokens, limit, width)
        if isinstance(draft, ModelDraft):
            draft = draft.replace(cache=state.draft_cache)
        return Generation(
            tokens=jax.device_put(resize_columns(tokens, self.max_new_tokens)),
            lengths=lengths,
            logprobs=jax.device_put(resize_columns(logprobs, self.max_new_tokens)),
            finish_reason=reasons,
            cache=state.cache,
            draft=draft,
            drafted=state.drafted,
            accepted=state.accepted,
        )


def capacity_for(model: Gemma, num_tokens: int) -> int:
    """The bucket for a cache of `num_tokens`, within the model's limit."""
    return min(bucket(num_tokens, _SMALLEST_CACHE), model.config.max_position_embeddings)


def _check_draft(draft: Draft | None, model: Gemma) -> None:
    if not isinstance(draft, Draft | None):
        raise ValueError(
            f"draft must be a ModelDraft or a LookupDraft, not a {type(draft).__name__}."
        )
    if isinstance(draft, ModelDraft) and draft.model.mesh != model.mesh:
        raise ValueError("The draft is on other devices. Load it with mesh=model.mesh.")


def _as_stop_array(model: Gemma, stop_tokens: Any) -> Any:
    ids: Any = np.array([model.stop_tokens], np.int32)
    if stop_tokens is not None:
        try:
            row = list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens]
            ids = as_padded([row], None, model.config.vocab_size).ids
        except ValueError as error:
            raise ValueError(f"stop_tokens must be a list of token ids. {error}") from None
    return resize_columns(ids + 1, bucket(ids.shape[1], minimum=8))[0] - 1  # pads with -1


@partial(jax.jit, donate_argnames="cache")
def _begin(
    cache: KVCache,
    prompts: Padded,
    features: Float[Array, "images tokens hidden"] | None,
    intact: Bool[Array, ""],
    max_new_tokens: int,
) -> tuple[State, Array, Images | None]:
    """Queue the prompts in `cache.tokens`. Also returns the lengths and images for prefill."""
    cache, ids = cache.replace(valid=cache.valid & intact), prompts.packed()
    counts = jnp.where(cache.valid, prompts.counts, 0)
    tokens = write(cache.tokens, ids, cache.lengths, counts)
    if images := place_images(ids, cache.image_token, features):
        index = write(jnp.full_like(tokens, -1), images.index, cache.lengths, counts)
        images = images.replace(index=index)
    starts = cache.lengths + counts
    ends = jnp.where(cache.valid, jnp.minimum(starts + max_new_tokens, cache.max_length), starts)
    # The last token stays pending, so prefill needs no logits. After an empty prompt that token
    # is in the cache already, and is taken back out.
    prefilled = starts - (ends > starts)
    kept = jnp.where(cache.valid, reusable_lengths(cache, cache.tokens, prefilled), cache.lengths)
    cache = truncate(cache.replace(tokens=tokens), kept)
    logprobs, none = jnp.zeros(tokens.shape, jnp.float32), jnp.zeros_like(starts)
    state = State(cache, None, starts, ends, logprobs, none, none)
    return constrain((state, prefilled, images), cache.mesh)


@partial(jax.jit, static_argnames="width")
def _collect(
    state: State, stop_tokens: Int[Array, " stops"], max_new_tokens: int, width: int
) -> tuple[Array, Array, Array, Array]:
    cache = state.cache
    lengths = jnp.where(cache.valid, state.ends - state.starts, 0)
    generated = jnp.arange(width) < lengths[:, None]
    tokens = jnp.where(generated, ring.read(cache.tokens, state.starts, width), 0)
    logprobs = jnp.where(generated, ring.read(state.logprobs, state.starts, width), 0)
    stopped = (lengths > 0) & (ring.read(cache.tokens, state.ends - 1, 1) == stop_tokens).any(1)
    reasons = jnp.select(
        [~cache.valid, stopped, lengths == max_new_tokens],
        [int(FinishReason.INVALID), int(FinishReason.STOP), int(FinishReason.LENGTH)],
        int(FinishReason.CACHE_FULL),
    )
    return constrain((tokens, logprobs, lengths, reasons.astype(jnp.int32)), cache.mesh)
