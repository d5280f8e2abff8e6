"""Ids to text as they arrive, in pieces that join to exactly the text of all the ids at once."""

import re
from collections.abc import Sequence

from jaxslide.checkpoints.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def check_stop_strings(stop: str | Sequence[str]) -> list[str]:
    strings = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop must be non-empty strings, not {stop!r}.")
    return strings


class Detokenizer:
    """Holds back what may yet change: a run of bytes, or what could begin a stop string.

    Attributes:
        stopped: Whether a stop string has appeared.
        num_tokens: How many ids it has taken, up to the one that completed a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: str | Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.stop = check_stop_strings(stop)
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
            if self._ends_a_character(token):
                text += self._release(final=False)
        if final and not self.stopped:
            text += self._release(final=True)
        return text

    def _ends_a_character(self, token: int) -> bool:
        # One bad byte turns its whole run into U+FFFD, so a run counts only once it has ended.
        text = self._decode([token])
        is_byte = _BYTE_TOKEN.fullmatch(self.tokenizer.convert_ids_to_tokens(token) or "")
        return bool(text) and not is_byte

    def _release(self, final: bool) -> str:
        settled = self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]
        self._context, self._waiting = self._waiting[-1:], []
        text = self._held + settled
        if found := [text.index(string) for string in self.stop if string in text]:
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

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)
