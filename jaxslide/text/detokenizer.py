"""Ids to text as they arrive, in chunks that join to exactly the text of all the ids at once."""

import bisect
import functools
import re
from collections.abc import Sequence

from jaxslide.core.limits import MAX_STOP_STRINGS
from jaxslide.text.vocabulary import Vocabulary, any_of

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A marker has no text, and a stop string may still name it. For the search, it is written as a lone
# surrogate, which decoded text never has.
_SURROGATES = range(0xD800, 0xE000)
_WITHOUT_SURROGATES = dict.fromkeys(_SURROGATES)


def check_stop_strings(stop: str | Sequence[str]) -> list[str]:
    strings = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop must be non-empty strings, not {stop!r:.200}.")
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"stop has {len(strings)} strings, and the limit is {MAX_STOP_STRINGS}.")
    return strings


class _StopStrings:
    """Searches for stop strings, in a time that does not grow with their number.

    Attributes:
        markers: The surrogate for each marker that some string names.
    """

    def __init__(self, vocabulary: Vocabulary, strings: tuple[str, ...]) -> None:
        surrogates = dict(zip(vocabulary.unseen.values(), map(chr, _SURROGATES), strict=False))
        pattern = any_of(surrogates)
        named = {marker for string in strings for marker in pattern.findall(string)}
        self.markers = {vocabulary.controls[marker]: surrogates[marker] for marker in named}
        hidden = (pattern.sub(lambda match: surrogates[match[0]], string) for string in strings)
        self._strings = {*strings, *hidden}
        self._in_order = sorted(self._strings)

    def search(self, text: str, known: int) -> tuple[int | None, int]:
        """Look for strings that end after the first `known` characters of `text`.

        Returns where the first whole one begins, or None. Also returns the offset from which the
        rest of `text` could still grow into one.
        """
        found = None
        possible = len(text)
        for start in reversed(range(len(text))):
            for end in range(max(known, start) + 1, len(text) + 1):
                if not self._is_start_of_one(text[start:end]):
                    break
                if text[start:end] in self._strings:
                    found = start
                if end == len(text):
                    possible = start
        return found, possible

    def _is_start_of_one(self, text: str) -> bool:
        place = bisect.bisect_left(self._in_order, text)
        return place < len(self._in_order) and self._in_order[place].startswith(text)


_stop_strings = functools.lru_cache(maxsize=8)(_StopStrings)  # the choices of a call share one


class Detokenizer:
    """Holds back what may yet change: a run of bytes, or what could begin a stop string.

    Attributes:
        stop: The stop strings. They count only after the first `min_tokens` ids.
        stopped: Whether a stop string has appeared.
        num_tokens: How many ids it has taken, up to the one that completed a stop string.
        decoded: All their text that is known, with what is held back and any stop string.
    """

    def __init__(
        self, vocabulary: Vocabulary, stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self._vocabulary = vocabulary
        self._min_tokens = min_tokens
        self._stop = _stop_strings(vocabulary, tuple(stop))
        self.stop = stop
        self.stopped = False
        self.num_tokens = 0
        self.decoded = ""
        self._context: list[int] = []  # some tokenizers drop a space at the very start
        self._waiting: list[int] = []  # ids that are not yet decoded
        self._held = ""  # decoded text that could begin a stop string

    def add(self, ids: Sequence[int], *, final: bool = False) -> str:
        """The new text that can no longer change. After a stop string there is no more."""
        text = ""
        for token in ids:  # one by one, so that how they are grouped cannot matter
            if self.stopped:
                break
            self.num_tokens += 1
            self._waiting.append(token)
            if token in self._stop.markers:
                text += self._release(final=False, marker=self._stop.markers[token])
            elif self._ends_a_character(token):
                text += self._release(final=False)
        if final and not self.stopped:
            text += self._release(final=True)
        return text.translate(_WITHOUT_SURROGATES)

    def skip(self) -> None:
        """Count an id that is no part of this text."""
        self.num_tokens += 1

    def _ends_a_character(self, token: int) -> bool:
        # One bad byte turns its whole run into U+FFFD, so a run counts only once it has ended.
        is_byte = _BYTE_TOKEN.fullmatch(self._vocabulary.piece(token))
        return bool(self._vocabulary.decode([token])) and not is_byte

    def _release(self, final: bool, marker: str = "") -> str:
        """Decode the waiting ids, and return as much text as no stop string could claim."""
        decode = self._vocabulary.decode
        settled = decode(self._context + self._waiting)[len(decode(self._context)) :]
        self._context = self._waiting[-1:]
        self._waiting = []
        self.decoded += settled
        text = self._held + settled + marker
        if text == self._held and not final:
            return ""
        # A stop string that lies wholly in the held text came before `min_tokens`.
        found, possible = self._stop.search(text, known=len(self._held))
        if found is not None and self.num_tokens > self._min_tokens:
            self.stopped = True
            return text[:found]
        cut = len(text) if final else possible
        self._held = text[cut:]
        return text[:cut]
