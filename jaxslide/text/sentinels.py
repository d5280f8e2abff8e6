"""Where each piece of a conversation is in the template's text, and whether it is there at all.

Templates leave out what they do not expect, without a word. Searching their text for a piece proves
little, since "Yes" may be there for another reason. So a second rendering has a label, a number
that occurs nowhere else, at the end of every piece.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxslide.text.messages import parts_of
from jaxslide.text.templates import ChatTemplate, Conversation, Ending
from jaxslide.text.tools import signature_of
from jaxslide.text.values import to_plain

# Digits survive whatever a template does to text: upper case, JSON, HTML and Python's repr.
_PREFIX = f"9{secrets.randbelow(10**16):016}"
_LABEL = re.compile(rf"{_PREFIX}(\d{{8}})")


class Trace(NamedTuple):
    """A conversation's labels.

    Attributes:
        labelled: The conversation with the labels in it.
        anchors: By a message's index, its last label and where that would be in the real text.
            Empty if the labels changed what the template writes.
    """

    labelled: Conversation
    anchors: dict[int, tuple[str, int]]


class _Piece(NamedTuple):
    """A value of the conversation, which is `holder[key]`."""

    message: int | None
    name: str
    holder: dict[str, Any]
    key: str


def trace(template: ChatTemplate, conversation: Conversation, ending: Ending, text: str) -> Trace:
    """Find each piece of `conversation` in its rendering, `text`. Raises if one is missing."""
    labelled, pieces = _copy(conversation)
    for number, piece in enumerate(pieces):
        piece.holder[piece.key] = _with_label(piece.holder[piece.key], _label(number))
    rendered = template.try_render(labelled, ending) or ""

    positions: dict[int, int] = {}
    for earlier, match in enumerate(_LABEL.finditer(rendered)):
        positions.setdefault(int(match[1]), match.start() - earlier * len(match[0]))
    for number, piece in enumerate(pieces):
        if number not in positions and not _is_read(template, conversation, ending, number):
            raise ValueError(
                f"The chat template leaves out {piece.name}, or the end of it. Take that out, "
                "merge it into a message that the template keeps, or use another template."
            )

    anchors = {}
    if without_labels(rendered) == text:
        for number, position in positions.items():
            if (message := pieces[number].message) is not None:
                anchors[message] = (_label(number), position)
    return Trace(labelled, anchors)


class Labels:
    """The labels of one trial rendering, which finds out which values a template writes."""

    def __init__(self) -> None:
        self._count = 0

    def put_in_every_value(self, holder: dict[str, Any], key: str) -> set[int]:
        """Label each string and number in `holder[key]`. Returns the labels' numbers."""
        first = self._count
        holder[key] = self._labelled(holder[key])
        return set(range(first, self._count))

    def found(self, rendered: str | None) -> set[int]:
        """A template that refuses the labels has shown no loss, so then all count as found."""
        if rendered is None:
            return set(range(self._count))
        return set(map(int, _LABEL.findall(rendered)))

    def _labelled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._labelled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._labelled(item) for item in value]
        label, self._count = _label(self._count), self._count + 1
        return _with_label(value, label) if isinstance(value, str) else int(label)


def without_labels(text: str) -> str:
    return _LABEL.sub("", text)


def _is_read(
    template: ChatTemplate, conversation: Conversation, ending: Ending, number: int
) -> bool:
    """Whether the template uses a piece whose label went missing among the others."""
    trial, pieces = _copy(conversation)
    _, _, holder, key = pieces[number]
    value, label = holder[key], _label(number)
    changes = [_with_label(value, label)]
    if isinstance(value, str) and any(tag in value for tag in template.tags):
        changes.append(label)  # it may cut this text at a tag on purpose, and keep any other
    for holder[key] in changes:
        rendered = template.try_render(trial, ending)
        if rendered is None or label in rendered:
            return True
    return False


def _copy(conversation: Conversation) -> tuple[Conversation, list[_Piece]]:
    copy = Conversation(*map(to_plain, conversation))
    has_text = (piece for piece in _pieces(copy) if _has_text(piece.holder.get(piece.key)))
    return copy, list(has_text)


def _pieces(conversation: Conversation) -> Iterator[_Piece]:
    for index, message in enumerate(conversation.messages):
        name = f"message {index + 1} ({message['role']})"
        for number, part in enumerate(parts := parts_of(message), 1):
            yield _Piece(index, f"part {number} of {name}", part, "text")
        if not parts:
            yield _Piece(index, f"the content of {name}", message, "content")
        for call in map(signature_of, message.get("tool_calls", ())):
            yield _Piece(index, f"one of the tool_calls of {name}", call, "name")
            yield _Piece(index, f"the arguments of a call in {name}", call, "arguments")
    for tool in map(signature_of, conversation.tools):
        yield _Piece(None, f"`{tool['name']}` of the tools", tool, "name")


def _has_text(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _has_text(value[-1])
    return bool(value.strip() if isinstance(value, str) else isinstance(value, dict) and value)


def _with_label(value: Any, label: str) -> Any:
    """The label goes after the last string or key, and before any space that may be trimmed."""
    if isinstance(value, list):
        return [*value[:-1], _with_label(value[-1], label)]
    if isinstance(value, dict):
        *others, (key, item) = value.items()
        last = (key, _with_label(item, label)) if _has_text(item) else (f"{key}{label}", item)
        return dict([*others, last])
    end = len(value.rstrip())
    return value[:end] + label + value[end:]


def _label(number: int) -> str:
    return f"{_PREFIX}{number:08}"
