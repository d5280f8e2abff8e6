"""`Chat`: a conversation. Its messages decide each reply, and its cache only saves time."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.checks import check_assignment, check_count, is_deleted
from jaxslide.core.errors import CacheError
from jaxslide.decoding.generate import Generation
from jaxslide.decoding.loop import capacity_for, start
from jaxslide.engine.conversation import (
    NewMessages,
    SavedChat,
    Turn,
    as_messages,
    encode_turns,
    features_of,
    read_chat,
    read_turns,
    reply_turn,
    write_chat,
)
from jaxslide.engine.options import Options, TextSettings
from jaxslide.engine.replies import Reply, ReplyStream
from jaxslide.engine.snapshots import Snapshot
from jaxslide.engine.stream_lock import StreamLock
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.model.vision import is_same_vision
from jaxslide.storage.paths import PathLike
from jaxslide.text.encoding import Pictures
from jaxslide.text.messages import Message
from jaxslide.text.values import to_plain
from jaxslide.text.vocabulary import vocabulary_of


class Chat:
    """A conversation that reads only what is new in each turn.

    The model's context is always what the chat template gives for all the messages. Threads may
    share a chat: while a reply is being written, the others wait.

    Args:
        model: The model.
        tokenizer: Its tokenizer, with a chat template.
        system: The system prompt.
        messages: The conversation so far. A final assistant message is a finished turn.
        max_rewind: How many tokens the cache can go back without reading the conversation again.
        **options: The `**options` of `complete`, for every reply. A single reply can override them.

    Attributes:
        tokenizer: The tokenizer.
    """

    def __init__(
        self,
        model: Gemma,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        messages: Sequence[Message] | None = None,
        max_rewind: int = 64,
        **options: Unpack[Options],
    ) -> None:
        self._model, self.tokenizer = model, tokenizer
        self._last: Generation | None = None
        self._settings = settings = TextSettings().with_options(options)
        self._max_rewind, self._regenerations, self._lock = max_rewind, 0, StreamLock()

        self._turns = read_turns(model, messages, (), settings.pan_and_scan) if messages else ()
        if system:
            if self._turns and self._turns[0].role in ("system", "developer"):
                raise ValueError("These messages have a system prompt already. Leave out system=.")
            first = read_turns(model, [{"role": "system", "content": system}], (), False)
            self._turns = first + self._turns
        # The latest snapshot comes last. The one from before the latest reply is kept as well: a
        # reply's text can encode to other ids than were generated, further back than a rewind goes.
        self._snapshots: tuple[Snapshot, ...] = (self._empty(model, settings.quantize_cache),)

    def __setattr__(self, name: str, value: object) -> None:
        check_assignment(self, name, ("system", "max_rewind", *Options.__annotations__))
        super().__setattr__(name, value)

    @property
    def model(self) -> Gemma:
        """The model. Assign another one, and it reads the conversation afresh."""
        return self._model

    @model.setter
    def model(self, model: Gemma) -> None:
        with self._lock.held():
            if features_of(self._turns) and not is_same_vision(model.vision, self._model.vision):
                raise ValueError(
                    "The conversation's images were encoded by another vision tower. Start a "
                    "new one with Chat(model, tokenizer, messages=...), and give the images again."
                )
            self._snapshots = (self._empty(model, self.cache.quantize),)
            self._model, self._last = model, None

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far, system prompt included. Images are bare parts."""
        return [to_plain(turn.message) for turn in self._turns]

    @property
    def reply(self) -> Reply | None:
        """The details of the latest reply. None if it was not read to its end, or was loaded."""
        return self._turns[-1].reply if self._turns else None

    @property
    def last(self) -> Generation | None:
        """The `Generation` behind the latest finished reply. `reply` is easier to read."""
        return self._last

    @property
    def cache(self) -> KVCache:
        """The latest cache. If you donate it, the conversation is read again."""
        return self._live_snapshots()[-1].cache

    def send(
        self, message: NewMessages, *, images: Pictures = (), **options: Unpack[Options]
    ) -> str:
        """Add a message to the conversation, and return the reply.

        After an error or Ctrl-C, the conversation is as it was.

        Args:
            message: The user's text or content parts, or one or more whole messages, such as the
                results of tools.
            images: Files or PIL images, which come before the text unless the message has image
                parts for them.
            **options: The `**options` of `complete`. They override the chat's own for this reply.
        """
        return self._read_all_or_nothing(lambda: self.stream(message, images=images, **options))

    def stream(
        self, message: NewMessages, *, images: Pictures = (), **options: Unpack[Options]
    ) -> Iterator[str]:
        """What `send` gives, piece by piece.

        If you stop early, the conversation keeps what you have read.

        Args:
            message: The user's text or content parts, or one or more whole messages, such as the
                results of tools.
            images: Files or PIL images, which come before the text unless the message has image
                parts for them.
            **options: The `**options` of `complete`. They override the chat's own for this reply.
        """
        settings = self._settings.with_options(options)
        with self._lock.held():
            new = read_turns(self._model, as_messages(message), images, settings.pan_and_scan)
            if new[-1].role == "assistant":
                raise ValueError("A Chat does not continue an assistant message. Use `complete`.")
            return self._reply_to(self._turns + new, settings)

    def regenerate(self, **options: Unpack[Options]) -> str:
        """Replace the latest reply with a new sample, and return it.

        A greedy reply comes out the same. If the last message has no reply yet, it is answered.

        Args:
            **options: The `**options` of `complete`. They override the chat's own for this reply.
        """
        return self._read_all_or_nothing(lambda: self.stream_again(**options))

    def stream_again(self, **options: Unpack[Options]) -> Iterator[str]:
        """What `regenerate` gives, piece by piece.

        Args:
            **options: The `**options` of `complete`. They override the chat's own for this reply.
        """
        with self._lock.held():
            turns = self._turns
            if not any(turn.role == "user" for turn in turns):
                raise ValueError("There is no reply to regenerate yet.")
            if turns[-1].role == "assistant":
                turns = turns[:-1]
                self._regenerations += 1
            return self._reply_to(turns, self._settings.with_options(options))

    def undo(self, turns: int = 1) -> None:
        """Forget the latest messages of the user, and all that followed them.

        Args:
            turns: How many of the user's messages to forget.
        """
        with self._lock.held():
            starts = [i for i, turn in enumerate(self._turns) if turn.role == "user"]
            if check_count("turns", turns, 0) > len(starts):
                raise ValueError(f"Cannot undo {turns} of a conversation with {len(starts)} turns.")
            if turns:
                self._turns = self._turns[: starts[-turns]]

    def fork(self) -> "Chat":
        """An independent conversation from this point on. Nothing is copied on the device."""
        with self._lock.held():
            fork = copy.copy(self)
        fork._lock = StreamLock()
        return fork

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the messages, tools, encoded images and cache to a folder, whole or not at all.

        Args:
            path: A new or empty folder, which may be in a bucket (gs://).
            overwrite: Replace the saved conversation at `path`.
        """
        options = {
            name: getattr(self._settings, name) for name in ("tools", "chat_template_kwargs")
        }
        with self._lock.held():
            saved = SavedChat(self._turns, self._live_snapshots()[-1], self._regenerations, options)
            write_chat(self._model, saved, path, overwrite)

    @classmethod
    def load(
        cls, model: Gemma, tokenizer: Tokenizer, path: PathLike, **options: Unpack[Options]
    ) -> "Chat":
        """Resume the conversation that `save` wrote.

        Args:
            model: The model that the conversation was saved with, in the same dtype.
            tokenizer: Its tokenizer.
            path: The folder.
            **options: As for `Chat`. Only `tools` and `chat_template_kwargs` are stored, so give
                any others again.

        Raises:
            CacheError: The conversation was saved with another model.
        """
        saved = read_chat(model, path)
        all_options: dict[str, Any] = {**saved.options, **options}
        chat = cls(model, tokenizer, **all_options)
        chat._turns, chat._regenerations = saved.turns, saved.regenerations
        chat._snapshots = (saved.snapshot._replace(draft=chat._settings.draft),)
        return chat

    def _read_all_or_nothing(self, start_stream: Callable[[], Iterator[str]]) -> str:
        with self._lock.held():
            before = self._turns
            try:
                return "".join(start_stream())
            except BaseException:
                self._turns = before
                raise

    def _reply_to(self, turns: tuple[Turn, ...], settings: TextSettings) -> Iterator[str]:
        """Prefill `turns` now. The conversation changes only as the pieces are read."""
        model, vocabulary = self._model, vocabulary_of(self.tokenizer)
        ids = encode_turns(model, vocabulary, turns, settings)
        settings, stop_strings = settings.for_replies(model, vocabulary, [True])
        if self._regenerations:
            settings = settings.with_new_noise(self._regenerations)

        prefilled, cached_tokens = self._prefill(ids, turns, settings.longest_reply)
        uses_own_draft = settings.draft is self._settings.draft
        if uses_own_draft:  # the snapshot's copy of it has read the conversation
            settings = dataclasses.replace(settings, draft=prefilled.draft)
        state = start(model, make_prompt(model, [[]]), settings, cache=prefilled.cache)
        replies = ReplyStream(model, vocabulary, state, settings, stop_strings, [cached_tokens])

        def pieces(expected_turns: tuple[Turn, ...]) -> Iterator[str]:
            def check_still_current() -> None:
                if self._turns is not expected_turns or self._model is not model:
                    raise ValueError("The conversation has moved on since this reply began.")

            text = ""
            for (piece,) in replies.pieces():
                check_still_current()
                if piece:
                    text += piece
                    so_far = Turn({"role": "assistant", "content": text})
                    self._turns = expected_turns = (*turns, so_far)
                    yield piece
            check_still_current()
            (reply,), self._last = replies.finish()
            self._turns = (*turns, reply_turn(vocabulary, reply))
            draft = self._last.draft if uses_own_draft else prefilled.draft
            self._snapshots = (prefilled, Snapshot(self._last.cache, draft, prefilled.images))

        return self._lock.held_for(pieces(self._turns))

    def _prefill(self, ids: list[int], turns: Sequence[Turn], room: int) -> tuple[Snapshot, int]:
        """Bring the most useful snapshot up to `ids`. Also returns how many tokens it reused."""
        images, limit = features_of(turns), self._model.config.max_position_embeddings
        if len(ids) >= limit:
            raise CacheError(
                f"With this message the conversation would be {len(ids)} tokens, and the model's "
                f"limit is {limit}. It is kept as it was: shorten the message, undo some turns "
                "or start a new one."
            )
        best = max(self._live_snapshots(), key=lambda each: each.reusable_length(ids, images))
        self._snapshots, self._last = (best,), None  # frees the other cache before a copy is made
        reused = best.reusable_length(ids, images)
        self._snapshots = (best.prefilled(self._model, ids, images, reused, room),)
        return self._snapshots[0], reused

    def _live_snapshots(self) -> tuple[Snapshot, ...]:
        """Those whose cache the caller has not donated, or else an empty one."""
        snapshots = self._snapshots
        live = tuple(snapshot for snapshot in snapshots if not is_deleted(snapshot.cache))
        return live or (self._empty(self._model, snapshots[-1].cache.quantize),)

    def _empty(self, model: Gemma, quantize: str | None) -> Snapshot:
        capacity = capacity_for(model, 0)
        cache = model.init_cache(1, capacity, max_rewind=self._max_rewind, quantize=quantize)
        return Snapshot(cache, self._settings.draft)
