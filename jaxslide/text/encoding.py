"""Prompts to ids. What a user wrote stays text, whatever it spells."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.text.messages import TextPrompt, image_parts, read_messages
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
