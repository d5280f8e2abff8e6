"""`JobPrefill`: the prefill of one prompt in a cache of its own, a bounded piece at a time."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxslide.core import axes, ring
from jaxslide.core.buckets import resize_columns
from jaxslide.core.sharding import constrain
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.prefill import prefill
from jaxslide.decoding.state import TopTokens
from jaxslide.engine.jobs import Job
from jaxslide.engine.slots import RowCaches
from jaxslide.model.cache import KVCache, append, copy, reuse_for
from jaxslide.model.gemma import Gemma, forward, to_logits
from jaxslide.model.vision import PlacedImages, encode_images
from jaxslide.ops import backend
from jaxslide.ops.sampling import log_probability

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
    return constrain((append(cache, chunks, lengths - cache.lengths), scores), model.mesh)
