"""`EncodedPrompt`: the checked ids and images that a request begins with."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import PromptTooLongError
from jaxslide.engine.options import Options
from jaxslide.engine.prefixes import Context, Owner, shared_length
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import check_sequence, image_starts
from jaxslide.model.vision import Features, encode_images
from jaxslide.text.encoding import Pictures, as_list, encode, encode_with_images
from jaxslide.text.messages import TextPrompt, image_parts, read_messages
from jaxslide.text.vocabulary import EscapedText, Vocabulary, vocabulary_of

AnyPrompt = TextPrompt | Sequence[int] | Int[np.ndarray | Array, " length"]
"""Text, messages or ids."""


@dataclasses.dataclass(frozen=True, eq=False)
class ImageInput:
    """What fills one run of image tokens: pixels, or the features that were made of them."""

    values: Float[np.ndarray, "3 size size"] | Features
    is_encoded: bool = False

    @functools.cached_property
    def key(self) -> int:
        """A hash of the contents. It is negative, and so never an id."""
        digest = hashlib.sha256(np.asarray(self.values).tobytes()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)

    def features(self, model: Gemma) -> Any:
        if self.is_encoded:
            return self.values
        return encode_images(model.vision, self.values[None], model.mesh)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """A checked prompt, which any number of requests can share.

    Attributes:
        ids: Its ids.
        images: By the position of its first token, each image.
        is_turn: Whether it came as messages.
        owner: Whose it is. One with the default owner shares prefixes to the token.
        message_ends: Its lengths that end with a whole message, if it has an owner.
        shared_length: How much of it other conversations are likely to share.
        lasting_length: How much of it the conversation keeps after the user's next message, if the
            template may rewrite the rest then. Otherwise 0.
    """

    ids: list[int]
    images: dict[int, ImageInput]
    is_turn: bool
    owner: Owner = dataclasses.field(default_factory=Owner)
    message_ends: frozenset[int] = frozenset()
    shared_length: int = 0
    lasting_length: int = 0

    @classmethod
    def create(
        cls, model: Gemma, ids: Any, images: Sequence[ImageInput] = (), is_turn: bool = False
    ) -> "EncodedPrompt":
        vision = None if model.vision is None else model.vision.config
        ids = check_sequence(ids, model.config.vocab_size, vision, len(images))
        starts = image_starts(ids, model.image_token)
        return cls(ids, dict(zip(starts, images, strict=True)), is_turn)

    @functools.cached_property
    def context(self) -> Context:
        return Context(keys_of(self.ids, self.images), self.owner, self.message_ends)

    def up_to(self, length: int) -> "EncodedPrompt":
        images = {start: image for start, image in self.images.items() if start < length}
        return EncodedPrompt(self.ids[:length], images, self.is_turn)

    def with_lasting_length(self, vocabulary: Vocabulary) -> "EncodedPrompt":
        """A template drops thoughts, so of the model's last turn only the header will last."""
        start_of_turn = vocabulary.controls.get(vocabulary.chat_format.start_of_turn)
        if vocabulary.chat_format.thoughts is None or start_of_turn not in self.ids:
            return self
        header = vocabulary.encode(EscapedText.trusted(vocabulary.header_of_reply)).ids
        start = max(index for index, token in enumerate(self.ids) if token == start_of_turn)
        length = start + shared_length(self.ids[start:], header)
        return dataclasses.replace(self, lasting_length=length)


def keys_of(ids: list[int], images: dict[int, ImageInput]) -> Int[np.ndarray, " length"]:
    """`ids`, with the key of each of the `images` in place of its run of tokens."""
    keys = np.array(ids, np.int64)
    for start, image in images.items():
        is_past_the_run = np.append(keys[start:] != keys[start], True)
        keys[start : start + is_past_the_run.argmax()] = image.key
    return keys


def check_prompt_length(length: int, limit: int, advice: str) -> None:
    if length >= limit:
        raise PromptTooLongError(
            f"The prompt is {length} tokens, and the limit is {limit} for a prompt and its reply "
            f"together. {advice}"
        )


def encode_prompt(
    model: Gemma, tokenizer: Tokenizer, prompt: Any, images: Pictures, options: Options
) -> EncodedPrompt:
    """From text, messages or ids."""
    if _is_ids(prompt):
        if as_list(images) or options.tools or options.chat_template_kwargs:
            raise ValueError("A prompt of ids takes no images, tools or chat_template_kwargs.")
        return EncodedPrompt.create(model, prompt)
    ids, pixels = encode_with_images(
        model,
        tokenizer,
        prompt,
        images,
        pan_and_scan=options.pan_and_scan,
        tools=options.tools,
        chat_template_kwargs=options.chat_template_kwargs,
    )
    inputs = [] if pixels is None else [ImageInput(each) for each in pixels]
    return EncodedPrompt.create(model, ids, inputs, is_turn=not isinstance(prompt, str))


def encode_for_sharing(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: AnyPrompt,
    images: Pictures,
    options: Options,
    owner: Owner | None = None,
) -> EncodedPrompt:
    """`encode_prompt`, with the places at which other prompts may reuse it."""
    vocabulary = vocabulary_of(tokenizer)
    encoded = encode_prompt(model, tokenizer, prompt, images, options)
    encoded = encoded.with_lasting_length(vocabulary)
    ids = encoded.ids
    shared = _length_of_instructions(tokenizer, prompt, options, ids) if encoded.is_turn else 0
    if owner is None:
        return dataclasses.replace(encoded, shared_length=shared)
    is_end = np.isin(ids, list(vocabulary.stop_tokens))
    after_stops = (np.flatnonzero(is_end) + 1).tolist()
    ends = frozenset({shared, encoded.lasting_length, len(ids), *after_stops})
    return dataclasses.replace(encoded, owner=owner, message_ends=ends, shared_length=shared)


def _is_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return not prompt or isinstance(prompt[0], int | float | np.number)
    return isinstance(prompt, np.ndarray | Array) and prompt.dtype.kind in "iuf"


def _length_of_instructions(
    tokenizer: Tokenizer, messages: Any, options: Options, ids: list[int]
) -> int:
    """How many ids a first question has in common with any other after the same system prompt."""
    *before, last = read_messages(messages)
    is_first_question = last["role"] == "user" and all(m["role"] != "user" for m in before)
    if not is_first_question or not (before or options.tools) or image_parts(before):
        return 0
    other = encode(
        tokenizer,
        [*before, {"role": "user", "content": "?"}],
        tools=options.tools,
        chat_template_kwargs=options.chat_template_kwargs,
    )
    return shared_length(ids, other)
