"""`complete` and `stream`: text around the same loop that `generate` runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from jaxtyping import Array

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.sampler import Sampler
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.generate import Run
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision.encoder import encode_images
from jaxslide.ops import backend
from jaxslide.text.control_tokens import turn_stop_tokens
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.messages import TextPrompt
from jaxslide.text.multimodal import Pictures, as_list, encode_with_images


class Options(TypedDict, total=False):
    """The text functions' own options, and the arguments of `generate` that they pass on."""

    stop: str | Sequence[str]
    max_new_tokens: int
    sampler: Sampler | None
    key: Array | None
    stop_tokens: Iterable[int] | None
    draft: Draft | None
    quantize_cache: str | None
    pan_and_scan: bool


def check_options(options: Options) -> Options:
    for name in options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        hint = " Sampling settings go in sampler=Sampler(...)." if hasattr(Sampler, name) else ""
        raise TypeError(f"Unknown option {name!r}; there are {known}.{hint}")
    return options


def complete(
    model: Gemma,
    tokenizer: Tokenizer,
    prompts: Sequence[TextPrompt],
    *,
    images: Sequence[Pictures] | None = None,
    **options: Unpack[Options],
) -> list[str]:
    """The new text for each prompt, generated in one batch.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        prompts: A list. Each is text to continue, or a list of messages to reply to.
        images: For each prompt, its files or PIL images, placed as by `encode_with_images`.
        **options: `stop`, for strings that end a row and are left out of its text;
            `pan_and_scan`; and `max_new_tokens`, `sampler`, `key`, `stop_tokens`, `draft` and
            `quantize_cache`, as for `generate`.
    """
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise ValueError("complete takes a list of prompts. For one prompt, pass [prompt].")
    if not len(prompts):
        return []
    per_prompt = [()] * len(prompts) if images is None else as_list(images)
    if len(prompts) == 1 != len(per_prompt):
        per_prompt = [per_prompt]
    if len(per_prompt) != len(prompts):
        raise ValueError(
            f"images needs one list for each of {len(prompts)} prompts, and has {len(per_prompt)}."
        )
    replies = Replies.to_prompts(model, tokenizer, prompts, per_prompt, options)
    return [
        "".join(row) for row in zip(*replies.pieces(at_once=not options.get("stop")), strict=True)
    ]


def stream(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: TextPrompt,
    *,
    images: Pictures = (),
    **options: Unpack[Options],
) -> Iterator[str]:
    """The text that `complete` gives for one prompt, piece by piece as it is generated."""
    replies = Replies.to_prompts(model, tokenizer, [prompt], [images], options)
    return (piece for (piece,) in replies.pieces() if piece)


class Replies:
    """A generation under way, read as text."""

    def __init__(
        self, model: Gemma, tokenizer: Tokenizer, ids: list[list[int]], **options: Any
    ) -> None:
        stop = options.pop("stop", ())
        self.rows = [Detokenizer(tokenizer, stop) for _ in ids]
        self.run = Run(model, ids, **options)

    @classmethod
    def to_prompts(
        cls,
        model: Gemma,
        tokenizer: Tokenizer,
        prompts: Sequence[TextPrompt],
        images: Sequence[Pictures],
        options: Options,
    ) -> "Replies":
        settings: dict[str, Any] = dict(check_options(options))
        if settings.get("stop_tokens") is None and not all(isinstance(p, str) for p in prompts):
            settings["stop_tokens"] = turn_stop_tokens(tokenizer, model.stop_tokens)
        pan_and_scan = settings.pop("pan_and_scan", False)
        rows = [
            encode_with_images(model, tokenizer, prompt, pictures, pan_and_scan=pan_and_scan)
            for prompt, pictures in zip(prompts, images, strict=True)
        ]
        features = [
            f for _, pixels in rows for f in encode_images(model.vision, pixels, model.mesh)
        ]
        return cls(model, tokenizer, [ids for ids, _ in rows], features=features, **settings)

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
