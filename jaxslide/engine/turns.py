"""The turns of a conversation, as a `Chat` keeps them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxslide.engine.options import TextSettings
from jaxslide.engine.replies import Reply
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision import Features, encode_images
from jaxslide.text.encoding import (
    Pictures,
    as_list,
    encode_with_views,
    render_prompt,
    views_of,
    with_pictures,
)
from jaxslide.text.messages import Message, image_parts, read_messages
from jaxslide.text.tools import text_around_calls
from jaxslide.text.values import to_plain
from jaxslide.text.vocabulary import Vocabulary

NewMessages = str | Message | Sequence[Message]
"""A user's text or content parts, or whole messages, such as the results of tools."""


@dataclasses.dataclass(frozen=True)
class Turn:
    """One message.

    Attributes:
        message: As from `read_messages`, but with no pictures in its image parts.
        images: Each image, encoded, as a list of views: the whole of it, then any crops.
        reply: How it was generated, if the model wrote it to the end.
    """

    message: Message
    images: Sequence[Sequence[Features]] = ()
    reply: Reply | None = None

    @property
    def role(self) -> str:
        return self.message["role"]


def as_messages(given: NewMessages) -> list[Any]:
    items = as_list(given)
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        return items
    return [{"role": "user", "content": given}]


def read_turns(
    model: Gemma, given: Sequence[Message], pictures: Pictures, pan_and_scan: bool
) -> tuple[Turn, ...]:
    turns = []
    for message in with_pictures(read_messages(given), as_list(pictures)):
        own_pictures = [part.pop("image") for part in image_parts([message])]
        views = views_of(model, own_pictures, pan_and_scan)
        turns.append(Turn(message, [encode_images(model.vision, v, model.mesh) for v in views]))
    return tuple(turns)


def reply_turn(vocabulary: Vocabulary, reply: Reply) -> Turn:
    """A finished reply, with its calls in the form in which the template takes them back."""
    if not reply.tool_calls or "tool_calls" not in vocabulary.template.words:
        return Turn({"role": "assistant", "content": reply.text}, reply=reply)
    text = text_around_calls(vocabulary, reply.tokens, reply.text)
    calls = to_plain(reply.tool_calls)
    return Turn({"role": "assistant", "content": text, "tool_calls": calls}, reply=reply)


def encode_turns(
    model: Gemma, vocabulary: Vocabulary, turns: Sequence[Turn], settings: TextSettings
) -> list[int]:
    """The ids of the conversation, ready for a new reply."""
    messages = read_messages([turn.message for turn in turns])
    rendered = render_prompt(
        vocabulary, messages, "prompted", settings.tools, settings.chat_template_kwargs
    )
    views = [len(image) for turn in turns for image in turn.images]
    return encode_with_views(model, vocabulary, rendered, views)


def features_of(turns: Sequence[Turn]) -> list[Features]:
    """Every view of every image, in order of appearance."""
    return [view for turn in turns for image in turn.images for view in image]
