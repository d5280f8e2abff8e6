"""A conversation. The messages are the truth; the cache only saves reading them again."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.buckets import resize_columns
from jaxslide.core.checks import check_count, check_key
from jaxslide.core.errors import CacheError, CheckpointError
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.generate import MAX_NEW_TOKENS, Generation, Run, capacity_for
from jaxslide.decoding.prefill import reusable_lengths
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision.encoder import Features, encode_images, require_vision
from jaxslide.storage.files import PathLike
from jaxslide.text.completion import Options, Replies, check_options
from jaxslide.text.control_tokens import turn_stop_tokens
from jaxslide.text.images import preprocess
from jaxslide.text.messages import Message
from jaxslide.text.multimodal import Pictures, as_list, encode_with_views

KIND, VERSION = "conversation", 1


class _Turn(NamedTuple):
    """A message. Each of its images is kept encoded, as a list of views: itself, then any crops."""

    role: str
    text: str
    images: Sequence[Sequence[Features]]

    def as_message(self) -> Message:
        parts = [*({"type": "image"} for _ in self.images), {"type": "text", "text": self.text}]
        return {"role": self.role, "content": parts if self.images else self.text}


class _Snapshot(NamedTuple):
    cache: KVCache
    draft: Draft | None
    features: Sequence[Features] = ()  # of the images in the cache, whose ids are all alike


class Chat:
    """A conversation whose context is always what the chat template gives for all its messages.

    Args:
        model: The model.
        tokenizer: Its tokenizer, with a chat template.
        system: The system prompt.
        max_rewind: How far the cache can go back without reading the conversation again.
        **options: Those of `complete`, for every reply. A single reply can override them.

    Attributes:
        last: The `Generation` of the latest finished reply, with its finish reason.
    """

    def __init__(
        self,
        model: Gemma,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        max_rewind: int = 64,
        **options: Unpack[Options],
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.last: Generation | None = None
        self._options = check_options(options)
        self._messages: tuple[_Turn, ...] = (_turn("system", system),) if system else ()
        self._regenerations = 0
        quantize = options.get("quantize_cache")
        empty = model.init_cache(
            1, capacity_for(model, 0), max_rewind=max_rewind, quantize=quantize
        )
        # The latest state comes last. The one from before the latest reply is kept as well, since
        # a reply's text can encode to other ids than were generated, further back than a rewind.
        self._snapshots: tuple[_Snapshot, ...] = (_Snapshot(empty, options.get("draft")),)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far, system prompt included. Images are bare parts."""
        return [turn.as_message() for turn in self._messages]

    @property
    def cache(self) -> KVCache:
        return self._snapshots[-1].cache

    def send(self, message: str, *, images: Pictures = (), **options: Unpack[Options]) -> str:
        """The reply to `message`, which follows any `images`: files or PIL images.

        After an error or Ctrl-C, the conversation is as it was.
        """
        return self._whole(self.stream(message, images=images, **options))

    def stream(
        self, message: str, *, images: Pictures = (), **options: Unpack[Options]
    ) -> Iterator[str]:
        """The reply, piece by piece. If you stop early, the conversation keeps what you read."""
        model, pan_and_scan = self.model, {**self._options, **options}.get("pan_and_scan", False)
        pixels = [
            preprocess(picture, require_vision(model.vision).config, bool(pan_and_scan))
            for picture in as_list(images)
        ]
        encoded = [encode_images(model.vision, views, model.mesh) for views in pixels]
        return self._reply((*self._messages, _turn("user", message, encoded)), options)

    def regenerate(self, **options: Unpack[Options]) -> str:
        """Replace the latest reply with one drawn with new noise."""
        return self._whole(self._reply_again(options))

    def undo(self, turns: int = 1) -> None:
        """Forget the latest `turns` messages of the user, and their replies."""
        held = len(self._messages) // 2
        if check_count("turns", turns, 0) > held:
            raise ValueError(f"Cannot undo {turns} of a conversation with {held} turns.")
        self._messages = self._messages[: len(self._messages) - 2 * turns]

    def fork(self) -> "Chat":
        """An independent conversation from this point on. Nothing is copied on the device."""
        return copy.copy(self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the messages, the encoded images and the cache to a folder, whole or not at all."""
        messages = [
            {"role": role, "content": text, "views": list(map(len, images))}
            for role, text, images in self._messages
        ]
        features = _features(self._messages)
        details = {"messages": messages, "regenerations": self._regenerations}
        details["cached_images"] = _shared(self._snapshots[-1].features, features)
        write_with_cache(
            self.model, self.cache, path, KIND, VERSION, overwrite, features, **details
        )

    @classmethod
    def load(
        cls, model: Gemma, tokenizer: Tokenizer, path: PathLike, **options: Unpack[Options]
    ) -> "Chat":
        """Resume what `save` wrote. Raises `CacheError` if `model` is a different one."""
        cache, features, manifest = read_with_cache(model, path, KIND, VERSION)
        chat = cls(model, tokenizer, **options)
        rest = iter(features)
        try:
            for each in manifest["messages"]:
                images = [[next(rest) for _ in range(views)] for views in each.get("views", ())]
                chat._messages += (_turn(each["role"], each["content"], images),)
            cached = features[: manifest.get("cached_images", 0)]
            chat._regenerations = int(manifest["regenerations"])
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise CheckpointError(f"The messages in {path} are damaged: {error!r}.") from None
        chat._snapshots = (_Snapshot(cache, options.get("draft"), cached),)
        return chat

    def _whole(self, pieces: Iterator[str]) -> str:
        before = self._messages
        try:
            return "".join(pieces)
        except BaseException:
            self._messages = before
            raise

    def _reply_again(self, options: Options) -> Iterator[str]:
        if len(self._messages) < 2:
            raise ValueError("There is no reply to regenerate yet.")
        self._regenerations += 1
        return self._reply(self._messages[:-1], options)

    def _reply(self, messages: tuple[_Turn, ...], overrides: Options) -> Iterator[str]:
        options: dict[str, Any] = {**self._options, **check_options(overrides)}
        if options.get("stop_tokens") is None:
            options["stop_tokens"] = turn_stop_tokens(self.tokenizer, self.model.stop_tokens)
        if self._regenerations:
            options["key"] = jax.random.fold_in(check_key(options.get("key")), self._regenerations)
        budget = check_count("max_new_tokens", options.get("max_new_tokens", MAX_NEW_TOKENS), 0)
        options.pop("pan_and_scan", None)
        views = [len(image) for turn in messages for image in turn.images]
        ids = encode_with_views(
            self.model, self.tokenizer, [turn.as_message() for turn in messages], views
        )
        primed = self._prefill(ids, _features(messages), budget)
        options["draft"] = overrides.get("draft", primed.draft)
        replies = Replies(self.model, self.tokenizer, [[]], cache=primed.cache, **options)

        def pieces(expected: tuple[_Turn, ...]) -> Iterator[str]:
            text = ""
            for (piece,) in replies.pieces():
                if self._messages is not expected:
                    raise ValueError("The conversation has moved on since this reply began.")
                text += piece
                if piece:
                    expected = self._messages = (*messages, _turn("assistant", text))
                    yield piece
            self._messages = (*messages, _turn("assistant", text))
            self.last = replies.run.result()
            draft = primed.draft if "draft" in overrides else self.last.draft
            self._snapshots = (primed, _Snapshot(self.last.cache, draft, primed.features))

        return pieces(self._messages)

    def _prefill(self, ids: list[int], features: list[Features], budget: int) -> _Snapshot:
        """Bring the snapshot that shares most with `ids` up to them, with room for a reply."""
        limit = self.model.config.max_position_embeddings
        if len(ids) >= limit:
            raise CacheError(
                f"With this message the conversation would be {len(ids)} tokens, and the model's "
                f"limit is {limit}. It is kept as it was: shorten the message, undo some turns "
                "or start a new one."
            )

        image_starts = _run_starts(ids, self.model.image_token)

        def reusable(snapshot: _Snapshot) -> int:
            # With images, the last token is read here: the reply could not read them all again.
            ends = [*image_starts, len(ids) - bool(features)]
            limit = np.array([ends[_shared(snapshot.features, features)]], np.int32)
            tokens = resize_columns(np.array([ids], np.int32), snapshot.cache.max_length)
            return int(reusable_lengths(snapshot.cache, tokens, limit)[0])

        cache, draft, _ = best = max(self._snapshots, key=reusable)
        kept = reusable(best)
        self._snapshots, self.last = (best,), None  # frees the other cache before a copy is made
        if (capacity := capacity_for(self.model, len(ids) + budget)) > cache.max_length:
            cache = cache.grow(capacity)
        cache = cache.rewind(cache.lengths - kept)
        new = features[sum(start < kept for start in image_starts) :]
        out = Run(
            self.model, [ids[kept:]], features=new, max_new_tokens=0, cache=cache, draft=draft
        ).result()
        self._snapshots = (_Snapshot(out.cache, out.draft, features),)
        return self._snapshots[0]


def _turn(role: str, text: str, images: Sequence[Sequence[Features]] = ()) -> _Turn:
    if not isinstance(text, str):
        raise ValueError(f"A message is a string, not a {type(text).__name__}.")
    return _Turn(role, text, images)


def _features(turns: Sequence[_Turn]) -> list[Features]:
    return [view for turn in turns for image in turn.images for view in image]


def _run_starts(ids: list[int], token: int | None) -> list[int]:
    return [i for i in range(1, len(ids)) if ids[i] == token != ids[i - 1]]


def _shared(ours: Sequence[Features], theirs: Sequence[Features]) -> int:
    """How many images both lists begin with."""
    same = [a is b for a, b in zip(ours, theirs, strict=False)]
    return [*same, False].index(False)
