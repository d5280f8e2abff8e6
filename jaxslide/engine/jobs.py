"""`Job`: one request as the scheduler sees it, in ids."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxslide.decoding.settings import RowSettings
from jaxslide.decoding.state import FinishReason, TopTokens
from jaxslide.model.prompt import image_starts
from jaxslide.model.vision import Pixels


class Owner(NamedTuple):
    """Whose a text is, which decides who may reuse it. In a program of one's own, all are equal.

    Attributes:
        scope: Texts of different scopes share nothing.
        call: Tells apart the calls within a scope.
    """

    scope: Hashable = None
    call: Hashable = None


class Context(NamedTuple):
    """A text, as the prefix store knows it.

    Attributes:
        keys: Its ids, with a negative hash of the pixels at an image's tokens.
        owner: Whose it is.
        message_ends: Its lengths that end with a whole message.
    """

    keys: Int[np.ndarray, " length"]
    owner: Owner = Owner()
    message_ends: frozenset[int] = frozenset()

    def up_to(self, length: int) -> "Context":
        ends = frozenset(end for end in self.message_ends if end <= length)
        return Context(self.keys[:length], self.owner, ends)

    def with_ends(self, ends: Iterable[int]) -> "Context":
        return self._replace(message_ends=self.message_ends.union(ends))


def keys_of(
    ids: list[int], pixels: Pixels | None, image_token: int | None
) -> Int[np.ndarray, " length"]:
    keys = np.array(ids, np.int64)
    if pixels is not None:
        digests = [hashlib.sha256(image.tobytes()).digest() for image in pixels]
        hashes = [-1 - (int.from_bytes(digest[:8]) >> 1) for digest in digests]  # never an id
        is_image = keys == image_token
        keys[is_image] = np.repeat(hashes, is_image.sum() // len(hashes))
    return keys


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
        context: The same, for the prefix store.
        settings: Those of one row.
        pixels: The prompt's images, if it has any.
        image_token: The id that they fill.
        shared_length: How much of the prompt later ones are likely to share.
        scores_prompt: Whether to fill in `prompt_scores`. Then no prefix is reused.
        is_blank: Whether an id adds nothing to the end of a message, as white space does.
        prompt_scores: Each token of the prompt but the first.
        tokens: The reply so far.
        finish_reason: None until the reply has ended.
    """

    ids: list[int]
    context: Context
    settings: RowSettings
    pixels: Pixels | None = None
    image_token: int | None = None
    shared_length: int = 0
    scores_prompt: bool = False
    is_blank: Callable[[int], bool] = lambda token: False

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

    def context_with_reply(self) -> Context:
        """The reply is a message too, which a next turn repeats with or without its blank end."""
        reply, keys = [token.id for token in self.tokens], self.context.keys
        keys = np.concatenate([keys, np.array(reply, np.int64)])
        num_blank = len(list(itertools.takewhile(self.is_blank, reversed(reply))))
        ends = range(len(keys) - num_blank, len(keys) + 1)
        return self.context._replace(keys=keys).with_ends(ends)

    @property
    def num_top(self) -> int:
        wanted = self.settings.top_logprobs
        return 0 if wanted is None else int(wanted[0])

    def as_tokens(self, ids: np.ndarray, logprobs: np.ndarray, top: TopTokens) -> list[Token]:
        """From one row's arrays on the host. There are as many as `ids`."""
        best_ids, best = (ranks[: self.num_top].T.tolist() for ranks in top)
        tops = [dict(zip(*pair, strict=True)) for pair in zip(best_ids, best, strict=True)]
        return [Token(*each) for each in zip(ids.tolist(), logprobs.tolist(), tops, strict=False)]
