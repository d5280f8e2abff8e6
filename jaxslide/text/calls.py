"""`CallReader`, which reads the tool calls in a reply as its tokens arrive."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import regex

from jaxslide.text.call_syntax import Syntax
from jaxslide.text.values import to_plain


class CallDelta(NamedTuple):
    """The next piece of a tool call.

    Attributes:
        number: Which of the reply's calls it belongs to, from 0.
        name: The tool's name in a call's first piece, and None in the others.
        arguments: More of the arguments. A call's pieces join to their JSON.
    """

    number: int
    name: str | None
    arguments: str


class CallReader:
    """Tells the calls of an answer from its other text. A malformed call counts as text.

    A call is given out once it is whole. But one that a grammar holds to its schema cannot turn out
    malformed, so it is given out as it grows.

    Args:
        syntax: How calls are written.
        held: The names of the tools whose calls a grammar holds.
        is_single: Whether the first call ends the reply.
        may_call: Says whether the answer's ids so far can be calls, and not an answer in JSON.

    Attributes:
        calls: The whole calls so far.
    """

    def __init__(
        self,
        syntax: Syntax,
        held: Sequence[str] = (),
        is_single: bool = False,
        may_call: Callable[[list[int]], bool] = lambda ids: True,
    ) -> None:
        self._syntax = syntax
        self._held = held
        self._is_single = is_single
        self._may_call = may_call
        self.calls: list[dict[str, Any]] = []
        self._ids: list[int] = []
        self._pending = ""  # the end of the text, which may yet become a call
        self._offset = 0  # where that begins in the answer
        self._line_break = syntax.line_break  # before it, until other text comes between
        self._follows_call = False
        self._other_text: list[tuple[int, int]] = []  # spans of the answer
        self._deltas: list[CallDelta] = []
        self._num_given: int | None = None  # characters of arguments, if a call has begun

    @property
    def has_ended(self) -> bool:
        """Whether the reply has made the one call that it may."""
        return self._is_single and bool(self.calls)

    def add(self, token: int, text: str) -> None:
        """Take the answer's next token, and the text that it completes."""
        self._ids.append(token)
        if marker := self._syntax.markers.get(token):
            text = text[: -len(marker)] + marker  # as a stop token, it has no text
        self._pending += text
        self._read(final=False)

    def finish(self, text: str) -> None:
        """Take the last of the answer's text."""
        self._pending += text
        self._read(final=True)

    def take_other_text(self, answer: str) -> str:
        """What is new of the text outside calls. `answer` is all that no stop string can claim."""
        spans = self._other_text
        length = len(answer)
        self._other_text = [(max(start, length), end) for start, end in spans if end > length]
        return "".join(answer[start:end] for start, end in spans)

    def take_deltas(self) -> list[CallDelta]:
        """What is new of the calls."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read(self, final: bool) -> None:
        while self._pending and not self.has_ended:
            if self._follows_call and not self._skip_end_of_call(final):
                return
            text = self._line_break + self._pending
            pattern = self._syntax.call
            # A call that has begun comes first, since its arguments may look like another.
            match = pattern.match(text, partial=not final)
            if match is None and self._num_given is None:
                match = pattern.search(text, partial=not final)
            if match is None:
                self._advance(len(self._pending), is_call=self._num_given is not None)
                return
            self._advance(match.start() - len(self._line_break), is_call=False)
            if match.partial:
                self._give_unfinished_call()
                return
            self._take_call(match)

    def _skip_end_of_call(self, final: bool) -> bool:
        """False while it is not known how much of the text belongs to the last call."""
        pattern = self._syntax.after_call
        if not final and pattern.fullmatch(self._pending, partial=True):
            return False
        match = pattern.match(self._pending)
        self._advance(match.end() if match else 0, is_call=True)
        self._line_break = self._syntax.line_break
        self._follows_call = False
        return True

    def _take_call(self, match: regex.Match[str]) -> None:
        as_json = self._syntax.as_json(match["arguments"])
        arguments = _parsed(as_json)
        length = len(match[0]) - len(self._line_break)
        if arguments is None or not self._may_call(self._ids):
            self._advance(length, is_call=False)
            self._num_given = None
            return
        self._give(match["name"], as_json)
        function = {"name": match["name"], "arguments": arguments}
        self.calls.append({"type": "function", "function": function})
        self._advance(length, is_call=True)
        self._num_given = None
        self._follows_call = True

    def _give_unfinished_call(self) -> None:
        text = self._line_break + self._pending
        head = self._syntax.head.match(text) if self._held else None
        if head and head["name"] in self._held:
            self._give(head["name"], self._syntax.start_of_json(text[head.end() :]))

    def _give(self, name: str, arguments: str) -> None:
        """Give out what is new of the next call, whose JSON begins with `arguments`."""
        if self._num_given is None:
            self._deltas.append(CallDelta(len(self.calls), name, ""))
            self._num_given = 0
        if new := arguments[self._num_given :]:
            self._deltas.append(CallDelta(len(self.calls), None, new))
            self._num_given = len(arguments)

    def _advance(self, count: int, is_call: bool) -> None:
        if count <= 0:
            return
        if not is_call:
            self._other_text.append((self._offset, self._offset + count))
        self._line_break = ""
        self._pending = self._pending[count:]
        self._offset += count


def _parsed(text: str) -> dict[str, Any] | None:
    """The object, or None unless it is JSON. A client's reader would not take Python's NaN."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return to_plain(json.loads(text, parse_constant=refuse))
    except (ValueError, RecursionError):
        return None
