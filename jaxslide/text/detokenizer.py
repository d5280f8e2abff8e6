"""Ids to text as they arrive, in pieces that join to exactly the text of all the ids at once."""

import re
from collections.abc import Sequence

from jaxslide.core.limits import MAX_STOP_STRINGS
from jaxslide.text.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A marker has no text, and a stop string may still name it. For the search, it is written as a lone
# surrogate, which decoded text never has.
_SURROGATES = range(0xD800, 0xE000)
_WITHOUT_SURROGATES = dict.fromkeys(_SURROGATES)


def check_stop_strings(stop: str | Sequence[str]) -> list[str]:
    strings = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop must be non-empty strings, not {stop!r}.")
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"stop has {len(strings)} strings, and the limit is {MAX_STOP_STRINGS}.")
    return strings


class Detokenizer:
    """Holds back what may yet change: a run of bytes, or what could begin a stop string.

    Attributes:
        stop: The stop strings. They count only after the first `min_tokens` ids.
        stopped: Whether a stop string has appeared.
        num_tokens: How many ids it has taken, up to the one that completed a stop string.
    """

    def __init__(
        self, vocabulary: Vocabulary, stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self._vocabulary, self._min_tokens = vocabulary, min_tokens
        self._named_markers: dict[int, str] = {}
        self.stop = list(stop)
        for surrogate, (token, marker) in zip(_SURROGATES, vocabulary.unseen.items(), strict=False):
            if naming := [string for string in self.stop if marker in string]:
                self._named_markers[token] = chr(surrogate)
                self.stop += [string.replace(marker, chr(surrogate)) for string in naming]
        self.stopped = False
        self.num_tokens = 0
        self._context: list[int] = []  # some tokenizers drop a space at the very start
        self._waiting: list[int] = []
        self._held = ""

    def add(self, ids: Sequence[int], *, final: bool = False) -> str:
        """The text that `ids` settle. After a stop string there is no more."""
        text = ""
        for token in ids:  # one by one, so that how they are grouped cannot matter
            if self.stopped:
                break
            self.num_tokens += 1
            self._waiting.append(token)
            if token in self._named_markers:
                text += self._release(final=False, marker=self._named_markers[token])
            elif self._ends_a_character(token):
                text += self._release(final=False)
        if final and not self.stopped:
            text += self._release(final=True)
        return text.translate(_WITHOUT_SURROGATES)

    def _ends_a_character(self, token: int) -> bool:
        # One bad byte turns its whole run into U+FFFD, so a run counts only once it has ended.
        is_byte = _BYTE_TOKEN.fullmatch(self._vocabulary.piece(token))
        return bool(self._vocabulary.decode([token])) and not is_byte

    def _release(self, final: bool, marker: str = "") -> str:
        decode = self._vocabulary.decode
        settled = decode(self._context + self._waiting)[len(decode(self._context)) :]
        self._context, self._waiting = self._waiting[-1:], []
        text = self._held + settled + marker
        # One that lies wholly in the held text came too early.
        places = [text.find(each, max(len(self._held) - len(each) + 1, 0)) for each in self.stop]
        found = [place for place in places if place >= 0]
        if found and self.num_tokens > self._min_tokens:
            self.stopped = True
            return text[: min(found)]
        cut = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self.stop):
                return start
        return len(text)
