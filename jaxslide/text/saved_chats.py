"""The stored form of a conversation: its messages, its encoded images and its cache."""

from typing import NamedTuple

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.storage.files import PathLike
from jaxslide.text.snapshots import Snapshot
from jaxslide.text.turns import Turn, features_of

KIND, VERSION = "conversation", 1


class SavedChat(NamedTuple):
    turns: tuple[Turn, ...]
    snapshot: Snapshot
    regenerations: int


def write_chat(model: Gemma, chat: SavedChat, path: PathLike, overwrite: bool) -> None:
    images = features_of(chat.turns)
    messages = [
        {"role": turn.role, "content": turn.text, "views": [len(image) for image in turn.images]}
        for turn in chat.turns
    ]
    details = {
        "messages": messages,
        "regenerations": chat.regenerations,
        "cached_images": chat.snapshot.num_shared_images(images),
    }
    write_with_cache(model, chat.snapshot.cache, path, KIND, VERSION, overwrite, images, **details)


def read_chat(model: Gemma, path: PathLike) -> SavedChat:
    cache, features, manifest = read_with_cache(model, path, KIND, VERSION)
    unassigned = iter(features)
    try:
        turns = []
        for message in manifest["messages"]:
            images = [[next(unassigned) for _ in range(n)] for n in message.get("views", ())]
            turns.append(Turn(message["role"], message["content"], images))
        snapshot = Snapshot(cache, None, features[: manifest.get("cached_images", 0)])
        return SavedChat(tuple(turns), snapshot, int(manifest["regenerations"]))
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise CheckpointError(f"The messages in {path} are damaged: {error!r}.") from None
