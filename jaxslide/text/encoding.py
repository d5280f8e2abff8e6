"""Prompts to ids and pixels. What a user wrote stays text, whatever it spells."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import CacheError
from jaxslide.core.limits import MAX_CHARACTERS_PER_TOKEN
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision import require_vision
from jaxslide.text.images import Picture, preprocess
from jaxslide.text.messages import TextPrompt, image_parts, parts_of, read_messages
from jaxslide.text.rendering import render_messages
from jaxslide.text.templates import Ending
from jaxslide.text.tools import Tools
from jaxslide.text.vocabulary import Rendered, Vocabulary, vocabulary_of

_MOST_NAMED = 8


def encode(
    tokenizer: Tokenizer,
    prompt: TextPrompt,
    *,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids of a prompt, with exactly one BOS.

    Args:
        tokenizer: The model's tokenizer.
        prompt: A list of messages goes through the chat template, ready for the model's reply. A
            final assistant message is left open, to be continued. A string is plain text, unless
            it begins with the BOS token: then it counts as already rendered by a template, and
            the control tokens in it are real.
        tools: What the model may call: JSON schemas, or functions with type hints and a docstring.
        chat_template_kwargs: Other arguments of the template, such as `documents`.
    """
    vocabulary = vocabulary_of(tokenizer)
    if not isinstance(prompt, str) and any(
        "image" in p for p in image_parts(read_messages(prompt))
    ):
        raise ValueError(
            "A message has an image, and `encode` has no model to make its tokens and pixels. Use "
            "encode_with_images."
        )
    return encode_rendered(vocabulary, render(vocabulary, prompt, tools, chat_template_kwargs))


def render(
    vocabulary: Vocabulary,
    prompt: TextPrompt,
    tools: Tools | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Rendered:
    if isinstance(prompt, str):
        if tools or arguments:
            raise ValueError(
                "tools and chat_template_kwargs need the chat template, which plain text does not "
                "go through. Give the prompt as messages."
            )
        return (
            Rendered(prompt, prompt)
            if is_rendered(vocabulary, prompt)
            else vocabulary.plain(prompt)
        )

    messages = read_messages(prompt)
    if "tool_calls" in messages[-1]:
        raise ValueError("The last message calls a tool. Add its result, with the role 'tool'.")
    ending: Ending = "continued" if messages[-1]["role"] == "assistant" else "prompted"
    return render_prompt(vocabulary, messages, ending, tools, arguments)


def render_prompt(
    vocabulary: Vocabulary,
    messages: list[dict[str, Any]],
    ending: Ending,
    tools: Tools | None,
    arguments: Mapping[str, Any] | None,
) -> Rendered:
    """`render_messages`, with a warning that names the fields that play no part."""
    rendering = render_messages(vocabulary, messages, ending, tools, arguments)
    if names := sorted(rendering.unused_fields):
        shown = [f"`{name[:40].encode('unicode_escape').decode()}`" for name in names[:_MOST_NAMED]]
        listed = ", ".join(shown) + " and others" * (len(names) > _MOST_NAMED)
        warnings.warn(
            f"The chat template has no use for the field {listed} of a message, so the model does "
            "not see it.",
            stacklevel=2,
        )
    return rendering.rendered


def is_rendered(vocabulary: Vocabulary, text: str) -> bool:
    return bool(vocabulary.bos) and text.startswith(vocabulary.bos)


def encode_rendered(vocabulary: Vocabulary, rendered: Rendered) -> list[int]:
    ids = vocabulary.encode(rendered).ids
    bos, skipped = leading_bos(vocabulary, ids)
    return bos + ids[skipped:]


def leading_bos(vocabulary: Vocabulary, ids: list[int]) -> tuple[list[int], int]:
    """The one BOS to begin with, if the tokenizer has one, and how many `ids` begin with."""
    if (bos := vocabulary.controls.get(vocabulary.bos)) is None:
        return [], 0
    return [bos], next((i for i, token in enumerate(ids) if token != bos), len(ids))


Pictures = Picture | Sequence[Picture]
"""One image or a list of them."""
_WITH_CROPS = "Here is the original image {} and here are some crops to help you see better {}"


def encode_with_images(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: TextPrompt,
    images: Pictures = (),
    *,
    pan_and_scan: bool = False,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> tuple[list[int], Float[np.ndarray, "images 3 size size"] | None]:
    """The ids of a prompt, and the pixels that `generate` takes with them; None without images.

    Args:
        model: A model loaded with `vision=True`.
        tokenizer: Its tokenizer.
        prompt: As for `encode`. A message's content may be a list of parts, with
            `{"type": "image", "image": picture}` or OpenAI's `image_url` parts among them.
        images: Paths or PIL images. They fill the image parts that have no picture, or the
            `<start_of_image>` markers of a rendered prompt. If there are none, they come before
            the text of the last message.
        pan_and_scan: Also show the model crops of a long or tall image.
        tools: As for `encode`.
        chat_template_kwargs: As for `encode`.
    """
    vocabulary, pictures = vocabulary_of(tokenizer), as_list(images)
    if not isinstance(prompt, str):
        prompt = with_pictures(read_messages(prompt), pictures)
        pictures = [part["image"] for part in image_parts(prompt)]
    rendered = render(vocabulary, prompt, tools, chat_template_kwargs)
    if isinstance(prompt, str) and pictures and not is_rendered(vocabulary, prompt):
        rendered = _after_images(vocabulary, rendered, len(pictures))
    views = views_of(model, pictures, pan_and_scan)
    ids = encode_with_views(model, vocabulary, rendered, [len(each) for each in views])
    return ids, np.concatenate(views) if views else None


def as_list(images: Any) -> list[Any]:
    if isinstance(images, Sequence) and not isinstance(images, str | bytes):
        return list(images)
    return [] if images is None else [images]


def images_for_each_prompt(images: Sequence[Pictures] | None, num_prompts: int) -> list[Pictures]:
    if images is None:
        return [()] * num_prompts
    given = as_list(images)
    if len(given) == num_prompts:
        return given
    if num_prompts == 1:  # they can only be that prompt's own
        return [given]
    raise ValueError(
        f"images needs one list for each of {num_prompts} prompts, and has {len(given)}."
    )


def with_pictures(messages: list[dict[str, Any]], pictures: list[Any]) -> list[dict[str, Any]]:
    """Put `pictures` into messages from `read_messages`, so that every image part has one."""
    empty = [part for part in image_parts(messages) if "image" not in part]
    # A final assistant message is the start of the reply, and the images are for the question.
    last = next((m for m in reversed(messages) if m["role"] != "assistant"), messages[-1])
    if pictures and not empty and not image_parts([last]):
        content = last.get("content")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else parts_of(last)
        if parts:
            empty = [{"type": "image"} for _ in pictures]
            last["content"] = empty + parts
    _check_count(len(empty), len(pictures), "image marker")
    for part, picture in zip(empty, pictures, strict=True):
        part["image"] = picture
    return messages


def views_of(
    model: Gemma, pictures: Sequence[Picture], pan_and_scan: bool
) -> list[Float[np.ndarray, "_views 3 size size"]]:
    if not pictures:
        return []
    config, limit = require_vision(model.vision).config, model.config.max_position_embeddings
    if len(pictures) * config.mm_tokens_per_image > limit:
        raise CacheError(
            f"{len(pictures)} images take {len(pictures) * config.mm_tokens_per_image} tokens, "
            f"and the model's limit is {limit}. Give fewer."
        )
    return [preprocess(picture, config, pan_and_scan) for picture in pictures]


def encode_with_views(
    model: Gemma, vocabulary: Vocabulary, rendered: Rendered, views: Sequence[int]
) -> list[int]:
    """The ids of a prompt whose images have so many views each: the image, then its crops."""
    limit = model.config.max_position_embeddings
    if len(rendered.text) > MAX_CHARACTERS_PER_TOKEN * limit:  # tokenizing it could take a minute
        raise CacheError(
            f"The prompt has {len(rendered.text):,} characters, far more than fit in the model's "
            f"limit of {limit} tokens. Shorten it."
        )
    if views:
        rendered = _with_image_tokens(model, vocabulary, rendered, views)
    elif model.vision and vocabulary.chat_format.image_token not in rendered.guarded:
        marker = vocabulary.chat_format.start_of_image
        _check_count(rendered.guarded.count(marker), 0, marker)
    return encode_rendered(vocabulary, rendered)


def _with_image_tokens(
    model: Gemma, vocabulary: Vocabulary, rendered: Rendered, views: Sequence[int]
) -> Rendered:
    config = require_vision(model.vision).config
    spellings = {index: token for token, index in vocabulary.controls.items()}
    ids = (config.boi_token_index, config.image_token_index, config.eoi_token_index)
    if not spellings.keys() >= set(ids):
        raise ValueError(f"This tokenizer lacks the image tokens {ids}. Use the model's own.")
    begin, soft, end = (spellings[each] for each in ids)
    between = rendered.guarded.split(begin)
    _check_count(len(between) - 1, len(views), begin)

    # Expanded as text, since these newlines merge with their neighbours into other tokens.
    one = f"\n\n{begin}{soft * config.mm_tokens_per_image}{end}\n\n"
    images = [one if n == 1 else _WITH_CROPS.format(one, " ".join([one] * (n - 1))) for n in views]
    text, guarded, start = "", "", 0
    for before, image in zip(between, [*images, ""], strict=True):
        text += rendered.text[start : start + len(before)] + image
        guarded += before + image
        start += len(before) + len(begin)
    return Rendered(text, guarded)


def _after_images(vocabulary: Vocabulary, plain: Rendered, num_images: int) -> Rendered:
    marker = vocabulary.chat_format.start_of_image
    if marker in plain.text:
        raise ValueError(
            f"In plain text, {marker} is only text. To place images with it, begin the prompt "
            f"with {vocabulary.bos}; or leave it out, and they come first."
        )
    return Rendered(marker * num_images + plain.text, marker * num_images + plain.guarded)


def _check_count(places: int, images: int, marker: str) -> None:
    if places != images:
        raise ValueError(
            f"The prompt has places for {places} images, and {images} were given. Pass one for "
            f"each image part or {marker}, with a chat template that keeps them."
        )
