"""The stored form of a conversation: its messages, its tools, its encoded images and its cache."""

import json
from typing import Any, NamedTuple

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.core.errors import CheckpointError
from jaxslide.engine.snapshots import Snapshot
from jaxslide.engine.turns import Turn, features_of
from jaxslide.model.gemma import Gemma
from jaxslide.storage.paths import PathLike
from jaxslide.text.messages import read_messages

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
