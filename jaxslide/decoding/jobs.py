"""`Job`: one request as the scheduler sees it, in ids."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxslide.decoding.row_settings import RowSettings
from jaxslide.decoding.state import FinishReason, TopTokens
from jaxslide.model.prompt import image_starts
from jaxslide.model.vision.encoder import Pixels

PrefixKeys = Int[np.ndarray, " length"]
"""What tells one context from another: its ids, with a hash of the pixels at an image's tokens."""


class Token(NamedTuple):
    """An id, the model's log-probability of it, and those of the likeliest ids in its place."""

    id: int
    logprob: float
    top: dict[int, float]


@dataclasses.dataclass(eq=False)
class Job:
    """A checked prompt, and what has become of it so far.

    Attributes:
        ids: The prompt.
        settings: Those of one row.
        pixels: The prompt's images, if it has any.
        image_token: The id that they fill.
        shared_length: How much of the prompt later ones are likely to share.
        scores_prompt: Whether to fill in `prompt_scores`. Then no prefix is reused.
        prompt_scores: Each token of the prompt but the first.
        tokens: The reply so far.
        finish_reason: None until the reply has ended.
    """

    ids: list[int]
    settings: RowSettings
    pixels: Pixels | None = None
    image_token: int | None = None
    shared_length: int = 0
    scores_prompt: bool = False

    prompt_scores: list[Token] = dataclasses.field(default_factory=list)
    tokens: list[Token] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    @functools.cached_property
    def images(self) -> dict[int, int]:
        """The index in `pixels` of the image that begins at each position."""
        return {start: i for i, start in enumerate(image_starts(self.ids, self.image_token))}

    @functools.cached_property
    def keys(self) -> PrefixKeys:
        keys = np.array(self.ids, np.int64)
        if self.pixels is not None:
            digests = [hashlib.sha256(image.tobytes()).digest() for image in self.pixels]
            hashes = [-1 - (int.from_bytes(digest[:8]) >> 1) for digest in digests]  # never an id
            is_image = keys == self.image_token
            keys[is_image] = np.repeat(hashes, is_image.sum() // len(hashes))
        return keys

    @property
    def num_top(self) -> int:
        wanted = self.settings.top_logprobs
        return 0 if wanted is None else int(wanted[0])

    def as_tokens(self, ids: np.ndarray, logprobs: np.ndarray, top: TopTokens) -> list[Token]:
        """From one row's arrays on the host. There are as many as `ids`."""
        best_ids, best = (ranks[: self.num_top].T.tolist() for ranks in top)
        tops = [dict(zip(*pair, strict=True)) for pair in zip(best_ids, best, strict=True)]
        return [Token(*each) for each in zip(ids.tolist(), logprobs.tolist(), tops, strict=False)]
