"""A conversation. The messages are the truth; the cache only saves reading them again."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Unpack

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.checks import check_count
from jaxslide.core.errors import CacheError
from jaxslide.decoding.generate import Generation
from jaxslide.decoding.settings import default_stop_tokens
from jaxslide.decoding.start import capacity_for, start
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.storage.files import PathLike
from jaxslide.text.control_tokens import with_end_of_turn
from jaxslide.text.messages import Message
from jaxslide.text.multimodal import Pictures
from jaxslide.text.replies import Reply, ReplyStream
from jaxslide.text.saved_chats import SavedChat, read_chat, write_chat
from jaxslide.text.settings import Options, TextSettings
from jaxslide.text.snapshots import Snapshot
from jaxslide.text.turns import Turn, encode_turns, features_of, user_turn


class Chat:
    """A conversation whose context is always what the chat template gives for all its messages.

    Args:
        model: The model.
        tokenizer: Its tokenizer, with a chat template.
        system: The system prompt.
        max_rewind: How far the cache can go back without reading the conversation again.
        **options: Those of `complete`, for every reply. A single reply can override them.

    Attributes:
        last: The `Generation` behind the latest finished reply. `reply` is easier to read.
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
        self._settings = settings = TextSettings().with_options(options)
        self._turns: tuple[Turn, ...] = (Turn("system", system),) if system else ()
        self._regenerations = 0
        empty = model.init_cache(
            1, capacity_for(model, 0), max_rewind=max_rewind, quantize=settings.quantize_cache
        )
        # The latest snapshot comes last. The one from before the latest reply is kept as well: a
        # reply's text can encode to other ids than were generated, further back than a rewind goes.
        self._snapshots: tuple[Snapshot, ...] = (Snapshot(empty, settings.draft),)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far, system prompt included. Images are bare parts."""
        return [turn.as_message() for turn in self._turns]

    @property
    def reply(self) -> Reply | None:
        """The details of the latest reply. None if it was not read to its end, or was loaded."""
        return self._turns[-1].reply if self._turns else None

    @property
    def cache(self) -> KVCache:
        return self._snapshots[-1].cache

    def send(self, message: str, *, images: Pictures = (), **options: Unpack[Options]) -> str:
        """The reply to `message`, which follows any `images`: files or PIL images.

        After an error or Ctrl-C, the conversation is as it was.
        """
        return self._read_all_or_nothing(self.stream(message, images=images, **options))

    def stream(
        self, message: str, *, images: Pictures = (), **options: Unpack[Options]
    ) -> Iterator[str]:
        """The reply, piece by piece. If you stop early, the conversation keeps what you read."""
        settings = self._settings.with_options(options)
        turn = user_turn(self.model, message, images, settings.pan_and_scan)
        return self._reply_to((*self._turns, turn), settings)

    def regenerate(self, **options: Unpack[Options]) -> str:
        """Replace the latest reply with one drawn with new noise."""
        return self._read_all_or_nothing(self.stream_again(**options))

    def stream_again(self, **options: Unpack[Options]) -> Iterator[str]:
        """What `regenerate` gives, piece by piece."""
        if len(self._turns) < 2:
            raise ValueError("There is no reply to regenerate yet.")
        self._regenerations += 1
        return self._reply_to(self._turns[:-1], self._settings.with_options(options))

    def undo(self, turns: int = 1) -> None:
        """Forget the latest `turns` messages of the user, and their replies."""
        held = len(self._turns) // 2
        if check_count("turns", turns, 0) > held:
            raise ValueError(f"Cannot undo {turns} of a conversation with {held} turns.")
        self._turns = self._turns[: len(self._turns) - 2 * turns]

    def fork(self) -> "Chat":
        """An independent conversation from this point on. Nothing is copied on the device."""
        return copy.copy(self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the messages, the encoded images and the cache to a folder, whole or not at all."""
        saved = SavedChat(self._turns, self._snapshots[-1], self._regenerations)
        write_chat(self.model, saved, path, overwrite)

    @classmethod
    def load(
        cls, model: Gemma, tokenizer: Tokenizer, path: PathLike, **options: Unpack[Options]
    ) -> "Chat":
        """Resume what `save` wrote. Raises `CacheError` if `model` is a different one."""
        saved = read_chat(model, path)
        chat = cls(model, tokenizer, **options)
        chat._turns, chat._regenerations = saved.turns, saved.regenerations
        chat._snapshots = (saved.snapshot._replace(draft=chat._settings.draft),)
        return chat

    def _read_all_or_nothing(self, pieces: Iterator[str]) -> str:
        before = self._turns
        try:
            return "".join(pieces)
        except BaseException:
            self._turns = before
            raise

    def _reply_to(self, turns: tuple[Turn, ...], settings: TextSettings) -> Iterator[str]:
        """Prefill `turns` now. The conversation changes only as the pieces are read."""
        model = self.model
        if settings.stop_tokens is None:
            stop_tokens = with_end_of_turn(self.tokenizer, default_stop_tokens(model))
            settings = dataclasses.replace(settings, stop_tokens=stop_tokens)
        if self._regenerations:
            settings = settings.with_new_noise(self._regenerations)

        prefilled, cached_tokens = self._prefill(turns, settings.longest_reply)
        uses_own_draft = settings.draft is self._settings.draft
        if uses_own_draft:  # the snapshot's copy of it has read the conversation
            settings = dataclasses.replace(settings, draft=prefilled.draft)
        state = start(model, make_prompt(model, [[]]), settings, cache=prefilled.cache)
        replies = ReplyStream(model, self.tokenizer, state, settings)

        def pieces(expected_turns: tuple[Turn, ...]) -> Iterator[str]:
            text = ""
            for (piece,) in replies.pieces():
                if self._turns is not expected_turns:
                    raise ValueError("The conversation has moved on since this reply began.")
                if piece:
                    text += piece
                    self._turns = expected_turns = (*turns, Turn("assistant", text))
                    yield piece
            (reply,), self.last = replies.finish(cached_tokens)
            self._turns = (*turns, Turn("assistant", text, reply=reply))
            draft = self.last.draft if uses_own_draft else prefilled.draft
            self._snapshots = (prefilled, Snapshot(self.last.cache, draft, prefilled.images))

        return pieces(self._turns)

    def _prefill(self, turns: tuple[Turn, ...], room: int) -> tuple[Snapshot, int]:
        """Bring the most useful snapshot up to `turns`. Also returns how many tokens it reused."""
        ids, images = encode_turns(self.model, self.tokenizer, turns), features_of(turns)
        limit = self.model.config.max_position_embeddings
        if len(ids) >= limit:
            raise CacheError(
                f"With this message the conversation would be {len(ids)} tokens, and the model's "
                f"limit is {limit}. It is kept as it was: shorten the message, undo some turns "
                "or start a new one."
            )
        best = max(self._snapshots, key=lambda snapshot: snapshot.reusable_length(ids, images))
        self._snapshots, self.last = (best,), None  # frees the other cache before a copy is made
        reused = best.reusable_length(ids, images)
        self._snapshots = (best.prefilled(self.model, ids, images, reused, room),)
        return self._snapshots[0], reused
