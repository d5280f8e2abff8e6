"""`Transcript`: the tokens that a response lists beside their log-probabilities."""

import functools
import re
from typing import NamedTuple

from jaxslide.decoding.state import FinishReason
from jaxslide.engine.jobs import Token
from jaxslide.engine.request import Event
from jaxslide.text.vocabulary import Vocabulary


class Spelling(NamedTuple):
    """How a token is listed. Part of a character is named as OpenAI names it."""

    name: str
    data: bytes


Listed = list[tuple[Token, Spelling]]


@functools.lru_cache(maxsize=2**16)
def spelling_of(vocabulary: Vocabulary, token: int) -> Spelling:
    if byte := re.fullmatch(r"<0x([89A-F][0-9A-F])>", vocabulary.piece(token)):
        return Spelling(f"bytes:\\x{byte[1].lower()}", bytes.fromhex(byte[1]))
    return _as_text(vocabulary.spell([token]))


class Transcript:
    """Lists a reply's tokens so that they spell its text.

    So a token waits while it may be part of a stop string, and a marker is listed as empty.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens: list[Token] = []
        self._text = ""

    def add(self, event: Event) -> Listed:
        """The tokens that are now known to be in the text."""
        self._tokens += event.tokens
        self._text += event.text
        if event.reply is None and (not event.text or self._decoded(None) != self._text):
            return []
        listed = [(token, self._spelling(token.id)) for token in self._tokens]
        if event.reply is not None and event.reply.finish_reason == FinishReason.STOP:
            listed = self._without_the_stop(listed)
        self._tokens, self._text = [], ""
        return listed

    def _without_the_stop(self, listed: Listed) -> Listed:
        """A token that a stop string cuts keeps its part before that."""
        count, text = len(listed), self._text
        for fewer in reversed(range(count)):
            if (before := self._decoded(fewer)).startswith(text):
                count = fewer
            elif len(before) < len(text):
                break
        if count and self._decoded(count) != text:
            kept = _as_text(text[len(self._decoded(count - 1)) :])
            listed[count - 1] = (listed[count - 1][0], kept)
        return listed[:count]

    def _decoded(self, count: int | None) -> str:
        return self._vocabulary.decode([token.id for token in self._tokens[:count]])

    def _spelling(self, token: int) -> Spelling:
        is_hidden = token in self._vocabulary.unseen
        return _as_text("") if is_hidden else spelling_of(self._vocabulary, token)


def _as_text(text: str) -> Spelling:
    return Spelling(text, text.encode())
