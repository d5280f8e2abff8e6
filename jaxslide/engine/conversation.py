"""The turns of a conversation, as a `Chat` keeps them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.core.errors import CheckpointError
from jaxslide.engine.options import TextSettings
from jaxslide.engine.replies import Reply
from jaxslide.engine.snapshots import Snapshot
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision import Features, encode_images
from jaxslide.storage.paths import PathLike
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


KIND, VERSION = "conversation", 3


class SavedChat(NamedTuple):
    """`options` are those that shape the prompt: `tools` and `chat_template_kwargs`."""

    turns: tuple[Turn, ...]
    snapshot: Snapshot
    regenerations: int
    options: dict[str, Any]


def write_chat(model: Gemma, chat: SavedChat, path: PathLike, overwrite: bool) -> None:
    images = features_of(chat.turns)
    details = {
        # A field that is only bookkeeping may hold any object, such as a date.
        "messages": json.loads(json.dumps([turn.message for turn in chat.turns], default=str)),
        "views": [[len(image) for image in turn.images] for turn in chat.turns],
        "options": chat.options,
        "regenerations": chat.regenerations,
        "cached_images": chat.snapshot.num_shared_images(images),
    }
    write_with_cache(model, chat.snapshot.cache, path, KIND, VERSION, overwrite, images, **details)


def read_chat(model: Gemma, path: PathLike) -> SavedChat:
    cache, features, manifest = read_with_cache(model, path, KIND, VERSION)
    unassigned = iter(features)
    try:
        if manifest["version"] == 1:
            manifest = _from_version_1(manifest)
        messages = read_messages(manifest["messages"]) if manifest["messages"] else []
        turns = []
        for message, views in zip(messages, manifest["views"], strict=True):
            turns.append(Turn(message, [[next(unassigned) for _ in range(n)] for n in views]))
        snapshot = Snapshot(cache, None, features[: manifest.get("cached_images", 0)])
        options = dict(manifest["options"])
        return SavedChat(tuple(turns), snapshot, int(manifest["regenerations"]), options)
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise CheckpointError(f"The messages in {path} are damaged: {error!r}.") from None


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """There, a message was its role, its text, and the views of the images before that text."""
    messages, all_views = [], []
    for stored in manifest["messages"]:
        content, views = stored["content"], stored.get("views", [])
        if views:
            content = [*({"type": "image"} for _ in views), {"type": "text", "text": content}]
        messages.append({"role": stored["role"], "content": content})
        all_views.append(views)
    return manifest | {"messages": messages, "views": all_views, "options": {}}
