"""A conversation as a `Chat` keeps it, and its stored form."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.core.errors import CheckpointError
from jaxslide.engine.options import Options
from jaxslide.engine.prefixes import Context, shared_length
from jaxslide.engine.prompts import EncodedPrompt, ImageInput, keys_of
from jaxslide.engine.request import Reply
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import image_starts
from jaxslide.model.vision import encode_images
from jaxslide.storage.paths import PathLike
from jaxslide.text.encoding import (
    Pictures,
    as_list,
    encode_with_views,
    render_prompt,
    views_of,
    with_pictures,
)
from jaxslide.text.messages import THOUGHT_FIELDS, Message, image_parts, read_messages
from jaxslide.text.values import to_plain
from jaxslide.text.vocabulary import Vocabulary

KIND, VERSION = "conversation", 3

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
    images: Sequence[Sequence[ImageInput]] = ()
    reply: Reply | None = None

    @property
    def role(self) -> str:
        return self.message["role"]


class History(NamedTuple):
    """All that decides a chat's next reply. Each regeneration changes the noise from then on."""

    turns: tuple[Turn, ...] = ()
    regenerations: int = 0

    def followed_by(self, *turns: Turn) -> "History":
        return self._replace(turns=self.turns + turns)


def as_messages(given: NewMessages) -> list[Any]:
    items = as_list(given)
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        return items
    return [{"role": "user", "content": given}]


def read_turns(
    model: Gemma,
    vocabulary: Vocabulary,
    given: Sequence[Message],
    pictures: Pictures = (),
    pan_and_scan: bool = False,
) -> tuple[Turn, ...]:
    messages = with_pictures(read_messages(given), as_list(pictures))
    if image_parts(messages):
        vocabulary.check_reads_images()
    turns = []
    for message in messages:
        own_pictures = [part.pop("image") for part in image_parts([message])]
        images = []
        for views in views_of(model, own_pictures, pan_and_scan):
            features = encode_images(model.vision, views, model.mesh)
            images.append([ImageInput(each, is_encoded=True) for each in features])
        turns.append(Turn(message, images))
    return tuple(turns)


def reply_message(vocabulary: Vocabulary, text: str, reasoning: str | None) -> dict[str, Any]:
    """What the model has written, with its thought if the template takes one back."""
    message = {"role": "assistant", "content": text}
    if reasoning and not vocabulary.template.words.isdisjoint(THOUGHT_FIELDS):
        message["reasoning"] = reasoning
    return message


def reply_turn(vocabulary: Vocabulary, reply: Reply, options: Options) -> Turn:
    """A finished reply, with its calls as `tool_calls` if the template writes those as it did."""
    message = reply_message(vocabulary, reply.text, reply.reasoning)
    template = vocabulary.template
    takes_calls = options.tools if template.lacks_tools else "tool_calls" in template.words
    if reply.tool_calls and takes_calls:
        message["content"] = reply.text_without_calls
        message["tool_calls"] = to_plain(reply.tool_calls)
    return Turn(message, reply=reply)


def encode_turns(
    model: Gemma, vocabulary: Vocabulary, turns: Sequence[Turn], options: Options
) -> EncodedPrompt:
    """The conversation, ready for a new reply."""
    messages = read_messages([turn.message for turn in turns])
    rendered = render_prompt(
        vocabulary, messages, "prompted", options.tools, options.chat_template_kwargs
    )
    views = [len(image) for turn in turns for image in turn.images]
    ids = encode_with_views(model, vocabulary, rendered, views)
    prompt = EncodedPrompt.create(model, ids, images_of(turns), is_turn=True)
    return prompt.with_lasting_length(vocabulary)


def images_of(turns: Sequence[Turn]) -> list[ImageInput]:
    """Every view of every image, in order of appearance."""
    return [view for turn in turns for image in turn.images for view in image]


class SavedChat(NamedTuple):
    """What a folder holds of a `Chat`.

    Attributes:
        history: Its messages and their encoded images.
        cache: The cache from which it will go on.
        context: The text of that cache.
        keywords: Those that shape the prompt, which are `tools` and `chat_template_kwargs`.
    """

    history: History
    cache: KVCache
    context: Context
    keywords: dict[str, Any]


def write_chat(model: Gemma, chat: SavedChat, path: PathLike, overwrite: bool) -> None:
    turns, regenerations = chat.history
    images = images_of(turns)
    keys_in_cache = chat.context.keys[image_starts(_ids_in(chat.cache), model.image_token)]
    details = {
        # A field that is only bookkeeping may hold any object, such as a date.
        "messages": json.loads(json.dumps([turn.message for turn in turns], default=str)),
        "views": [[len(image) for image in turn.images] for turn in turns],
        "options": chat.keywords,
        "regenerations": regenerations,
        "cached_images": shared_length(keys_in_cache, [image.key for image in images]),
    }
    features = [image.features(model) for image in images]
    write_with_cache(model, chat.cache, path, KIND, VERSION, overwrite, features, **details)


def read_chat(model: Gemma, path: PathLike) -> SavedChat:
    cache, features, manifest = read_with_cache(model, path, KIND, VERSION)
    images = [ImageInput(each, is_encoded=True) for each in features]
    unassigned = iter(images)
    try:
        if manifest["version"] == 1:
            manifest = _from_version_1(manifest)
        messages = read_messages(manifest["messages"]) if manifest["messages"] else []
        turns = []
        for message, views in zip(messages, manifest["views"], strict=True):
            turns.append(Turn(message, [[next(unassigned) for _ in range(n)] for n in views]))
        history = History(tuple(turns), int(manifest["regenerations"]))
        keywords = dict(manifest["options"])
        # The cache may have read other images than these, before an undo. Those are not reused.
        known = images[: manifest.get("cached_images", 0)]
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise CheckpointError(f"The messages in {path} are damaged: {error!r}.") from None
    ids = _ids_in(cache)
    keys = keys_of(ids, dict(zip(image_starts(ids, model.image_token), known, strict=False)))
    return SavedChat(history, cache, Context(keys), keywords)


def _ids_in(cache: KVCache) -> list[int]:
    return np.array(cache.tokens)[0, : np.array(cache.lengths)[0]].tolist()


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
