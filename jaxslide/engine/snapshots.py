"""Snapshots of a conversation's cache, and how much of one a later prompt can reuse."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.generate import to_generation
from jaxslide.decoding.loop import start
from jaxslide.decoding.settings import Settings
from jaxslide.engine.reuse import count_reusable, resume
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import image_starts
from jaxslide.model.vision import Features


class Snapshot(NamedTuple):
    """A cache of one row.

    Attributes:
        cache: The cache, which a `Chat` never donates.
        draft: The draft, with its own cache for the same tokens.
        images: The encoded images that it has read. Its ids cannot tell one from another.
    """

    cache: KVCache
    draft: Draft | None
    images: Sequence[Features] = ()

    def num_shared_images(self, images: Sequence[Features]) -> int:
        """How many of its images are the first of `images`."""
        count = 0
        for ours, theirs in zip(self.images, images, strict=False):
            if ours is not theirs:
                break
            count += 1
        return count

    def reusable_length(self, ids: list[int], images: Sequence[Features]) -> int:
        """How many of the first `ids` need not be read again."""
        shared = self.num_shared_images(images)
        if shared < len(images):
            limit = image_starts(ids, self.cache.image_token)[shared]
        elif images:
            # Decoding begins by rewinding one token, which is sure to work only if that token was
            # just read. If it failed, decoding would read everything again, without the images.
            limit = len(ids) - 1
        else:
            limit = len(ids)
        return count_reusable(self.cache, [ids], [limit])[0]

    def prefilled(
        self, model: Gemma, ids: list[int], images: Sequence[Features], reused: int, room: int
    ) -> "Snapshot":
        """A snapshot of `ids` that keeps `reused` tokens of this one, with `room` for a reply."""
        new_images = images[len(image_starts(ids[:reused], model.image_token)) :]
        cache, prompt = resume(model, self.cache, [ids], new_images, [reused], room)
        state = start(model, prompt, Settings(max_new_tokens=0, draft=self.draft), cache=cache)
        out = to_generation(state, width=0)
        return Snapshot(out.cache, out.draft, images)
