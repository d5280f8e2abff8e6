"""Prompts with images: where each image goes, and the tokens that stand for it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision.encoder import require_vision
from jaxslide.text.control_tokens import control_tokens
from jaxslide.text.encoding import encode_rendered
from jaxslide.text.images import Picture, preprocess
from jaxslide.text.messages import Message, TextPrompt, check_messages
from jaxslide.text.templates import is_rendered, render

Pictures = Picture | Sequence[Picture]
IMAGE = "<start_of_image>"
_WITH_CROPS = "Here is the original image {} and here are some crops to help you see better {}"


def encode_with_images(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: TextPrompt,
    images: Pictures = (),
    *,
    pan_and_scan: bool = False,
) -> tuple[list[int], Float[np.ndarray, "images 3 size size"] | None]:
    """The ids of a prompt, and the pixels that `generate` takes with them; None without images.

    Args:
        model: A model loaded with `vision=True`.
        tokenizer: Its tokenizer.
        prompt: As for `encode`. A message's content may be a list of parts, with
            `{"type": "image", "image": picture}` among them.
        images: Paths or PIL images. They fill the image parts that have no picture, or the
            `<start_of_image>` markers of a rendered prompt. If there are none, they come before
            the text of the last message.
        pan_and_scan: Also show the model crops of a long or tall image.
    """
    prompt, pictures = _with_places(tokenizer, prompt, as_list(images))
    views = [
        preprocess(each, require_vision(model.vision).config, pan_and_scan) for each in pictures
    ]
    ids = encode_with_views(model, tokenizer, prompt, [len(each) for each in views])
    return ids, np.concatenate(views) if views else None


def as_list(images: Any) -> list[Any]:
    if isinstance(images, Sequence) and not isinstance(images, str | bytes):
        return list(images)
    return [] if images is None else [images]


def _image_parts(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    parts: list[Any] = []
    for message in messages:
        if isinstance(content := message.get("content"), list | tuple):
            parts += content
    return [part for part in parts if isinstance(part, Mapping) and part.get("type") == "image"]


def _with_places(
    tokenizer: Tokenizer, prompt: TextPrompt, given: list[Any]
) -> tuple[TextPrompt, list[Any]]:
    """The prompt with a place for each image, and all the images in order."""
    if isinstance(prompt, str):
        if not given or is_rendered(tokenizer, prompt):
            return prompt, given
        if IMAGE in prompt:
            raise ValueError(
                f"In plain text, {IMAGE} is only text. To place images with it, begin the prompt "
                f"with {tokenizer.bos_token}; or leave it out, and they come first."
            )
        plain = render(tokenizer, prompt)
        return f"{tokenizer.bos_token}{IMAGE * len(given)}{plain}", given

    check_messages(prompt)
    has_empty_place = any(_own_picture(part) is None for part in _image_parts(prompt))
    if given and not has_empty_place and not _image_parts(prompt[-1:]):
        prompt = [*prompt[:-1], _with_images_first(prompt[-1], len(given))]
    own_pictures = [_own_picture(part) for part in _image_parts(prompt)]
    _check_count(sum(own is None for own in own_pictures), len(given))
    unplaced = iter(given)
    return prompt, [next(unplaced) if own is None else own for own in own_pictures]


def _with_images_first(message: Message, num_images: int) -> Message:
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return {**message, "content": [{"type": "image"}] * num_images + list(parts)}


def _own_picture(part: Mapping[str, Any]) -> Any:
    """The picture that an image part brings with it, or None."""
    for key in ("image", "path", "url"):
        if part.get(key) is not None:
            return part[key]
    return None


def _check_count(places: int, images: int) -> None:
    if places != images:
        raise ValueError(
            f"The prompt has places for {places} images, and {images} were given. Pass one for "
            f"each image part or {IMAGE}, with a chat template that keeps them."
        )


def encode_with_views(
    model: Gemma, tokenizer: Tokenizer, prompt: TextPrompt, views: Sequence[int]
) -> list[int]:
    """The ids of a prompt whose images have so many views each: the image, then its crops."""
    text = render(tokenizer, prompt)
    if not views:
        if model.vision and IMAGE in text and "<image_soft_token>" not in text:
            _check_count(text.count(IMAGE), 0)
        return encode_rendered(tokenizer, text)
    config = require_vision(model.vision).config
    spellings = {index: token for token, index in control_tokens(tokenizer).items()}
    ids = (config.boi_token_index, config.image_token_index, config.eoi_token_index)
    if not spellings.keys() >= set(ids):
        raise ValueError(f"This tokenizer lacks the image tokens {ids}. Use the model's own.")
    begin, soft, end = (spellings[each] for each in ids)
    _check_count(text.count(begin), len(views))
    # Expanded as text, since these newlines merge with their neighbours into other tokens.
    one = f"\n\n{begin}{soft * config.mm_tokens_per_image}{end}\n\n"
    expansions = (
        one if n == 1 else _WITH_CROPS.format(one, " ".join([one] * (n - 1))) for n in views
    )
    return encode_rendered(tokenizer, re.sub(re.escape(begin), lambda _: next(expansions), text))
