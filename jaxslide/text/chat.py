"""A conversation. The messages are the truth; the cache only saves reading them again."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from jaxslide.checkpoints.caches import read_with_cache, write_with_cache
from jaxslide.checkpoints.files import PathLike
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.arrays import check_count, resize_columns
from jaxslide.core.errors import CacheError, CheckpointError
from jaxslide.core.sampling import check_key
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.generate import MAX_NEW_TOKENS, Generation, capacity_for, generate
from jaxslide.decoding.prefill import reusable_lengths
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma
from jaxslide.text.completion import Options, Replies, check_options
from jaxslide.text.encoding import Message, encode, turn_stop_tokens

KIND, VERSION = "conversation", 1


class _Snapshot(NamedTuple):
    cache: KVCache
    draft: Draft | None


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
        self._messages: tuple[Message, ...] = (_message("system", system),) if system else ()
        self._regenerations = 0
        empty = model.init_cache(1, capacity_for(model, 0), max_rewind=max_rewind)
        # The latest state comes last. The one from before the latest reply is kept as well, since
        # a reply's text can encode to other ids than were generated, further back than a rewind.
        self._snapshots: tuple[_Snapshot, ...] = (_Snapshot(empty, options.get("draft")),)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far, system prompt included."""
        return copy.deepcopy(list(self._messages))

    @property
    def cache(self) -> KVCache:
        return self._snapshots[-1].cache

    def send(self, message: str, **options: Unpack[Options]) -> str:
        """The reply to `message`. After an error or Ctrl-C, the conversation is as it was."""
        return self._whole(self.stream(message, **options))

    def stream(self, message: str, **options: Unpack[Options]) -> Iterator[str]:
        """The reply, piece by piece. If you stop early, the conversation keeps what you read."""
        return self._reply((*self._messages, _message("user", message)), options)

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
        """Write the messages and the cache to a folder, whole or not at all."""
        details = {"messages": self.messages, "regenerations": self._regenerations}
        write_with_cache(self.model, self.cache, path, KIND, VERSION, overwrite, **details)

    @classmethod
    def load(
        cls, model: Gemma, tokenizer: Tokenizer, path: PathLike, **options: Unpack[Options]
    ) -> "Chat":
        """Resume what `save` wrote. Raises `CacheError` if `model` is a different one."""
        cache, manifest = read_with_cache(model, path, KIND, VERSION)
        chat = cls(model, tokenizer, **options)
        try:
            chat._messages = tuple(_message(**message) for message in manifest["messages"])
            chat._regenerations = int(manifest["regenerations"])
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"The messages in {path} are damaged: {error!r}.") from None
        chat._snapshots = (_Snapshot(cache, options.get("draft")),)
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

    def _reply(self, messages: tuple[Message, ...], overrides: Options) -> Iterator[str]:
        options: dict[str, Any] = {**self._options, **check_options(overrides)}
        if options.get("stop_tokens") is None:
            options["stop_tokens"] = turn_stop_tokens(self.tokenizer, self.model.stop_tokens)
        if self._regenerations:
            options["key"] = jax.random.fold_in(check_key(options.get("key")), self._regenerations)
        budget = check_count("max_new_tokens", options.get("max_new_tokens", MAX_NEW_TOKENS), 0)
        primed = self._prefill(encode(self.tokenizer, messages), budget)
        options["draft"] = overrides.get("draft", primed.draft)
        replies = Replies(self.model, self.tokenizer, [[]], cache=primed.cache, **options)

        def pieces(expected: tuple[Message, ...]) -> Iterator[str]:
            text = ""
            for (piece,) in replies.pieces():
                if self._messages is not expected:
                    raise ValueError("The conversation has moved on since this reply began.")
                text += piece
                if piece:
                    expected = self._messages = (*messages, _message("assistant", text))
                    yield piece
            self._messages = (*messages, _message("assistant", text))
            self.last = replies.run.result()
            draft = primed.draft if "draft" in overrides else self.last.draft
            self._snapshots = (primed, _Snapshot(self.last.cache, draft))

        return pieces(self._messages)

    def _prefill(self, ids: list[int], budget: int) -> _Snapshot:
        """Bring the snapshot that shares most with `ids` up to them, with room for a reply."""
        limit = self.model.config.max_position_embeddings
        if len(ids) >= limit:
            raise CacheError(
                f"With this message the conversation would be {len(ids)} tokens, and the model's "
                f"limit is {limit}. It is kept as it was: shorten the message, undo some turns "
                "or start a new one."
            )

        def reusable(snapshot: _Snapshot) -> int:
            tokens = resize_columns(np.array([ids], np.int32), snapshot.cache.max_length)
            return int(reusable_lengths(snapshot.cache, tokens, np.array([len(ids)], np.int32))[0])

        cache, draft = best = max(self._snapshots, key=reusable)
        kept = reusable(best)
        self._snapshots, self.last = (best,), None  # frees the other cache before a copy is made
        if (capacity := capacity_for(self.model, len(ids) + budget)) > cache.max_length:
            cache = cache.grow(capacity)
        cache = cache.rewind(cache.lengths - kept)
        out = generate(self.model, [ids[kept:]], max_new_tokens=0, cache=cache, draft=draft)
        self._snapshots = (_Snapshot(out.cache, out.draft),)
        return self._snapshots[0]


def _message(role: str, content: str) -> Message:
    if not isinstance(content, str):
        raise ValueError(f"A message is a string, not a {type(content).__name__}.")
    return {"role": role, "content": content}
