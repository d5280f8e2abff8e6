"""`complete` and `stream`: text around the same loop that `generate` runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from jaxtyping import Array

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.sampling import Sampler
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.generate import Run
from jaxslide.model import backend
from jaxslide.model.gemma import Gemma
from jaxslide.model.inputs import as_padded
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.encoding import Prompt, encode, turn_stop_tokens


class Options(TypedDict, total=False):
    """Stop strings, and the arguments of `generate` that the text functions pass on."""

    stop: str | Sequence[str]
    max_new_tokens: int
    sampler: Sampler | None
    key: Array | None
    stop_tokens: Iterable[int] | None
    draft: Draft | None


def check_options(options: Options) -> Options:
    for name in options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        hint = " Sampling settings go in sampler=Sampler(...)." if hasattr(Sampler, name) else ""
        raise TypeError(f"Unknown option {name!r}; there are {known}.{hint}")
    return options


def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    **options: Unpack[Options],
) -> list[str]:
    """The new text for each prompt, generated in one batch.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        prompts: A list. Each is text to continue, or a list of messages to reply to.
        **options: `stop`, for strings that end a row and are left out of its text; and
            `max_new_tokens`, `sampler`, `key`, `stop_tokens` and `draft`, as for `generate`.
    """
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise ValueError("complete takes a list of prompts. For one prompt, pass [prompt].")
    if not len(prompts):
        return []
    replies = Replies.to_prompts(model, tokenizer, prompts, options)
    return [
        "".join(row) for row in zip(*replies.pieces(at_once=not options.get("stop")), strict=True)
    ]


def stream(
    model: Gemma, tokenizer: Tokenizer, prompt: Prompt, **options: Unpack[Options]
) -> Iterator[str]:
    """The text that `complete` gives for one prompt, piece by piece as it is generated."""
    replies = Replies.to_prompts(model, tokenizer, [prompt], options)
    return (piece for (piece,) in replies.pieces() if piece)


class Replies:
    """A generation under way, read as text."""

    def __init__(
        self, model: Gemma, tokenizer: Tokenizer, ids: list[list[int]], **options: Any
    ) -> None:
        stop = options.pop("stop", ())
        self.rows = [Detokenizer(tokenizer, stop) for _ in ids]
        self.run = Run(model, as_padded(ids, None, model.config.vocab_size), **options)

    @classmethod
    def to_prompts(
        cls, model: Gemma, tokenizer: Tokenizer, prompts: Sequence[Prompt], options: Options
    ) -> "Replies":
        is_chat = any(not isinstance(prompt, str) for prompt in prompts)
        if check_options(options).get("stop_tokens") is None and is_chat:
            options = {**options, "stop_tokens": turn_stop_tokens(tokenizer, model.stop_tokens)}
        return cls(model, tokenizer, [encode(tokenizer, each) for each in prompts], **options)

    def pieces(self, *, at_once: bool = False) -> Iterator[list[str]]:
        """Each row's new text, every few steps, until all rows have ended."""
        stop_tokens = set(np.asarray(self.run.rules.stop_tokens).tolist())
        for new_ids, finished in self.run.pieces(None if at_once else backend.steps_per_piece()):
            yield [
                row.add([token for token in ids if token not in stop_tokens], final=finished)
                for row, ids in zip(self.rows, new_ids, strict=True)
            ]
            if any(stopped := [row.stopped for row in self.rows]):
                self.run.end_rows(stopped)
