"""`Slots`: a `DecodeState` of a fixed number of rows, which are filled and emptied one by one."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import axes, ring
from jaxslide.core.buckets import resize_columns
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.loop import advance, start
from jaxslide.decoding.prefill import prefill
from jaxslide.decoding.settings import Caps, RowSettings, Settings, stack
from jaxslide.decoding.state import DecodeState, TopTokens
from jaxslide.engine.jobs import Job
from jaxslide.model.cache import KVCache, append, copy, put_row, reuse_for, truncate
from jaxslide.model.gemma import Gemma, forward, make_prompt, to_logits
from jaxslide.model.vision import PlacedImages, encode_images
from jaxslide.ops import backend
from jaxslide.ops.sampling import log_probability


class RowCaches(NamedTuple):
    """What one sequence has on the device: caches of one row."""

    cache: KVCache
    draft_cache: KVCache | None = None


class Progress(NamedTuple):
    """What a burst of steps gave each slot: its first `counts` columns are new."""

    counts: Int[Array, " batch"]
    tokens: Int[Array, "batch time"]
    logprobs: Float[Array, "batch time"]
    top: TopTokens
    has_ended: Bool[Array, " batch"]
    finish_reasons: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]


class Slots:
    """The rows of `cache`, which it consumes. `shared` has the draft and the `process` of all."""

    def __init__(self, model: Gemma, cache: KVCache, shared: Settings, caps: Caps) -> None:
        self._model, self._caps = model, caps
        self._idle = shared.for_rows(model, 1)
        if shared.draft is not None:  # any cache that it comes with is the caller's
            shared = dataclasses.replace(shared, draft=shared.draft.finish(None))
        self._rows = [self._idle] * cache.batch_size
        self._stacked: RowSettings | None = None
        self._positions = np.zeros(cache.batch_size, np.int32)  # of each row's next new token

        nothing = make_prompt(model, [[]] * cache.batch_size)
        state = start(model, nothing, shared, cache=cache, donate=True)
        self._draft, self._processes = state.draft, state.settings.processes
        # The settings join it only for a burst, so that filling a slot is one program.
        self._state = state.replace(settings=None, draft=None)
        num_top = min(caps.top_logprobs, model.config.vocab_size)
        self._top = _no_top_tokens(cache=self._state.cache, count=num_top)

    def fill(self, slot: int, row: RowCaches, prompt_length: int, settings: RowSettings) -> None:
        """Start a reply from a copy of `row`, whose pending token is its prompt's last."""
        end = min(prompt_length + int(settings.max_new_tokens[0]), row.cache.max_length)
        self._state = fill_slot(self._state, slot, row, prompt_length, end)
        self._rows[slot], self._positions[slot], self._stacked = settings, prompt_length, None

    def take(self, slot: int) -> RowCaches:
        return take_slot(RowCaches(self._state.cache, self._state.draft_cache), slot)

    def vacate(self, slot: int) -> None:
        self._state = _vacate_slot(self._state, slot)
        self._rows[slot], self._positions[slot], self._stacked = self._idle, 0, None

    def advance(self) -> Progress:
        """Take a burst of steps. The result is on the host."""
        if self._stacked is None:
            vocab_size = self._model.config.vocab_size
            self._stacked = stack(self._rows, self._caps, vocab_size, self._processes)
        settings, steps = self._stacked, backend.steps_per_piece()
        top = self._top if settings.max_top_logprobs else None
        state = self._state.replace(settings=_expendable(settings), draft=self._draft, top=top)
        state = advance(self._model, state, steps)
        self._state = state.replace(settings=None, draft=None, top=None)
        self._top = state.top or self._top

        width = steps * (1 + (0 if self._draft is None else self._draft.num_tokens))
        state = self._state.replace(settings=state.settings, top=self._top)
        progress = jax.device_get(_read(state, self._positions, width))
        self._positions = self._positions + progress.counts
        return progress


def _expendable(settings: RowSettings) -> RowSettings:
    """The loop consumes its state, and with it the arrays that are on the device already."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, Array) else leaf, settings)


@partial(axes.jit, static_argnames="count")
def _no_top_tokens(cache: KVCache, count: int) -> TopTokens:
    return constrain(TopTokens.zeros(cache, count), cache.mesh)


@partial(axes.jit, donate_argnames="state")
def fill_slot(
    state: DecodeState, slot: Array | int, row: RowCaches, start: Array | int, end: Array | int
) -> DecodeState:
    if state.draft_cache is not None and row.draft_cache is not None:
        state = state.replace(draft_cache=put_row(state.draft_cache, row.draft_cache, slot))
    state = state.replace(
        cache=put_row(state.cache, row.cache, slot),
        starts=state.starts.at[slot].set(start),
        ends=state.ends.at[slot].set(end),
        drafted=state.drafted.at[slot].set(0),
        accepted=state.accepted.at[slot].set(0),
    )
    return constrain(state, state.cache.mesh)


@axes.jit
def take_slot(caches: RowCaches, slot: Array | int) -> RowCaches:
    # On a mesh, a gather moves only this row between devices, and a slice would move them all.
    row = jax.tree.map(lambda leaf: leaf[jnp.reshape(slot, 1)], caches)
    return constrain(row, caches.cache.mesh)


@partial(axes.jit, donate_argnames="state")
def _vacate_slot(state: DecodeState, slot: Array | int) -> DecodeState:
    """An empty row has length 0, since attention reads as far as the longest row reaches."""

    def emptied(cache: KVCache) -> KVCache:
        return truncate(cache, cache.lengths.at[slot].set(0))

    state = state.replace(
        cache=emptied(state.cache),
        draft_cache=state.draft_cache and emptied(state.draft_cache),
        starts=state.starts.at[slot].set(0),
        ends=state.ends.at[slot].set(0),
    )
    return constrain(state, state.cache.mesh)


@partial(axes.jit, static_argnames="width")
def _read(state: DecodeState, positions: Int[Array, " batch"], width: int) -> Progress:
    cache, read = state.cache, partial(ring.read, starts=positions, width=width)
    known = jnp.minimum(cache.lengths + 1, state.ends)  # the pending token is known too
    progress = Progress(
        counts=jnp.where(cache.valid, known - positions, 0),
        tokens=read(cache.tokens),
        logprobs=read(state.logprobs),
        top=jax.tree.map(jax.vmap(read, in_axes=1, out_axes=1), state.top),
        has_ended=(known == state.ends) | ~cache.valid,
        finish_reasons=state.finish_reasons(),
        drafted=state.drafted,
        accepted=state.accepted,
    )
    return constrain(progress, cache.mesh)


_SCORED_CHUNK = 64  # tokens whose logits exist at once


class JobPrefill:
    """Reads all of a job's prompt but its pending token, after `reused` tokens of `source`.

    Attributes:
        job: The job.
        row: The caches so far. The next piece consumes them.
        position: How many tokens they hold.
    """

    def __init__(
        self,
        model: Gemma,
        draft: Draft | None,
        job: Job,
        source: RowCaches,
        reused: int,
        num_top: int,
    ) -> None:
        self._model, self._draft, self._num_top = model, draft, num_top
        self.job, self.position = job, reused
        tokens = resize_columns(np.array([job.ids], np.int32), source.cache.max_length)
        self.row = copied(source)
        self._follow(reuse_for(self.row.cache, tokens, np.array([reused], np.int32)), 0)

    @property
    def is_done(self) -> bool:
        return self.position == len(self.job.ids) - 1

    def read_piece(self, limit: int) -> int:
        """Read one chunk of text or one image, up to position `limit`. Returns how many tokens."""
        job, model, cache = self.job, self._model, self.row.cache
        images = self._image_here()
        if images is not None:
            end = self.position + images.tokens_per_image
        else:
            chunk = _SCORED_CHUNK if job.scores_prompt else backend.prefill_chunk()
            next_images = [start for start in job.images if start > self.position]
            end = min(self.position + chunk, limit, *next_images)

        amount, lengths = end - self.position, jax.device_put(np.array([end], np.int32))
        if job.scores_prompt:
            cache, scores = _scored_prefill(model, cache, lengths, self._num_top)
            logprobs, top = jax.tree.map(lambda rows: rows[0], jax.device_get(scores))
            ids = np.array(job.ids[self.position + 1 : end + 1])
            job.prompt_scores += job.as_tokens(ids, logprobs, top)
        else:
            cache = prefill(model, cache, lengths, amount, images)
        self._follow(cache, amount)
        self.position = end
        return amount

    def _image_here(self) -> PlacedImages | None:
        """One at a time, so that their number changes no shape. Reused ones are never encoded."""
        model, number = self._model, self.job.images.get(self.position)
        if number is None or self.job.pixels is None:
            return None
        (features,) = encode_images(model.vision, self.job.pixels[number, None], model.mesh)
        index = np.full((1, self.row.cache.max_length), -1, np.int32)
        index[0, self.position : self.position + len(features)] = np.arange(len(features))
        return PlacedImages(features[None], jax.device_put(index))

    def _follow(self, cache: KVCache, amount: int) -> None:
        """Take the model's new cache, and let the draft catch up with it."""
        draft_cache = self.row.draft_cache
        if self._draft is not None:
            _, draft_cache = self._draft.finish(draft_cache).start(cache, amount, True)
        self.row = RowCaches(cache, draft_cache)


def copied(row: RowCaches) -> RowCaches:
    return RowCaches(copy(row.cache), row.draft_cache and copy(row.draft_cache))


@partial(axes.jit, static_argnames="num_top", donate_argnames="cache")
def _scored_prefill(
    model: Gemma, cache: KVCache, lengths: Int[Array, " batch"], num_top: int
) -> tuple[KVCache, tuple[Float[Array, "batch time"], TopTokens]]:
    """Read one chunk, and score the token that follows each of its tokens."""
    ids = ring.read(cache.tokens, cache.lengths, _SCORED_CHUNK + 1)
    hidden, chunks, _ = forward(model, ids[:, :-1], cache)
    logits = to_logits(model, hidden)
    scores = log_probability(logits, ids[:, 1:]), TopTokens.of(logits, num_top)
    cache = append(cache, chunks, hidden, lengths - cache.lengths)
    return constrain((cache, scores), model.mesh)
