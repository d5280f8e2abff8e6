"""Finding out whether, and where, a chat template writes each value of a conversation.

Templates silently leave out what they do not expect. Searching their output for a value proves
little, since "Yes" may be there for another reason. So the conversation is rendered a second time
with a sentinel at the end of each value: a number that occurs nowhere else.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxslide.text.messages import THOUGHT_FIELDS, parts_of, thought_of
from jaxslide.text.templates import ChatTemplate, Conversation, Ending
from jaxslide.text.tools import signature_of

# Digits survive whatever a template does to text: upper case, JSON, HTML and Python's repr.
_PREFIX = f"9{secrets.randbelow(10**16):016}"
_SENTINEL = re.compile(rf"{_PREFIX}(\d{{8}})")


class Anchor(NamedTuple):
    """The last sentinel of a message, and the position that it would have in the real text."""

    sentinel: str
    position: int


class MessagePositions(NamedTuple):
    """Where the messages of a conversation end in its text.

    Attributes:
        with_sentinels: The conversation with the sentinels in it.
        anchors: The anchor of each message, by its index. There are none if the sentinels changed
            what else the template writes.
    """

    with_sentinels: Conversation
    anchors: dict[int, Anchor]


class _Field(NamedTuple):
    """A value that the template must write, which is `parent[key]`.

    Attributes:
        message: The index of its message, or None for a tool's name.
        description: What an error calls it.
    """

    message: int | None
    description: str
    parent: dict[str, Any]
    key: str


def locate_messages(
    template: ChatTemplate, conversation: Conversation, ending: Ending, text: str
) -> MessagePositions:
    """Find each message in `text`, the conversation's rendering. Raises if a value is missing."""
    trial = conversation.copy()
    fields = _fields_with_text(trial)
    for number, field in enumerate(fields):
        field.parent[field.key] = _with_sentinel(field.parent[field.key], _sentinel(number))
    rendered = template.try_render(trial, ending) or ""

    positions: dict[int, int] = {}
    for num_earlier, match in enumerate(_SENTINEL.finditer(rendered)):
        positions.setdefault(int(match[1]), match.start() - num_earlier * len(match[0]))
    for number, field in enumerate(fields):
        if number not in positions and not _is_used(template, conversation, ending, number):
            raise ValueError(
                f"The chat template leaves out {field.description}, or the end of it. Take that "
                "out, merge it into a message that the template keeps, or use another template."
            )

    anchors = {}
    if without_sentinels(rendered) == text:
        for number, position in positions.items():
            message = fields[number].message
            if message is not None:
                anchors[message] = Anchor(_sentinel(number), position)
    return MessagePositions(trial, anchors)


def dropped_thoughts(
    template: ChatTemplate, conversation: Conversation, ending: Ending
) -> set[int]:
    """The indices of the messages that have a thought, which the template leaves out."""
    trial = conversation.copy()
    thinkers = {index for index, message in enumerate(trial.messages) if thought_of(message)}
    if not thinkers:
        return set()
    for index in thinkers:
        message = trial.messages[index]
        for name in message.keys() & THOUGHT_FIELDS:
            message[name] = _sentinel(index)
    rendered = template.try_render(trial, ending) or ""
    return thinkers - set(map(int, _SENTINEL.findall(rendered)))


def without_sentinels(text: str) -> str:
    return _SENTINEL.sub("", text)


class Sentinels:
    """Numbers the values of nested data for one trial rendering, and finds them in its text."""

    def __init__(self) -> None:
        self._count = 0

    def add_to_every_value(self, parent: dict[str, Any], key: str) -> set[int]:
        """Give each scalar in `parent[key]` a sentinel, in place, and return their numbers."""
        first = self._count
        parent[key] = self._with_sentinels(parent[key])
        return set(range(first, self._count))

    def found_in(self, rendered: str | None) -> set[int]:
        """The numbers of the sentinels that the template wrote."""
        if rendered is None:  # it refused the trial, which shows no loss
            return set(range(self._count))
        return set(map(int, _SENTINEL.findall(rendered)))

    def _with_sentinels(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_sentinels(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_sentinels(item) for item in value]
        sentinel = _sentinel(self._count)
        self._count += 1
        return _with_sentinel(value, sentinel) if isinstance(value, str) else int(sentinel)


def _is_used(
    template: ChatTemplate, conversation: Conversation, ending: Ending, number: int
) -> bool:
    """Try one field alone, whose sentinel went missing when every field had one."""
    trial = conversation.copy()
    field = _fields_with_text(trial)[number]
    value = field.parent[field.key]
    sentinel = _sentinel(number)
    replacements = [_with_sentinel(value, sentinel)]
    if isinstance(value, str) and any(tag in value for tag in template.tags):
        replacements.append(sentinel)  # it may cut this text at a tag on purpose, and keep others
    for replacement in replacements:
        field.parent[field.key] = replacement
        rendered = template.try_render(trial, ending)
        if rendered is None or sentinel in rendered:  # to refuse a value, it must have read it
            return True
    return False


def _fields_with_text(conversation: Conversation) -> list[_Field]:
    return [field for field in _fields(conversation) if _has_text(field.parent.get(field.key))]


def _fields(conversation: Conversation) -> Iterator[_Field]:
    for index, message in enumerate(conversation.messages):
        name = f"message {index + 1} ({message['role']})"
        parts = parts_of(message)
        for number, part in enumerate(parts, 1):
            yield _Field(index, f"part {number} of {name}", part, "text")
        if not parts:
            yield _Field(index, f"the content of {name}", message, "content")
        for call in map(signature_of, message.get("tool_calls", ())):
            yield _Field(index, f"one of the tool_calls of {name}", call, "name")
            yield _Field(index, f"the arguments of a call in {name}", call, "arguments")
    for tool in map(signature_of, conversation.tools):
        yield _Field(None, f"`{tool['name']}` of the tools", tool, "name")


def _has_text(value: Any) -> bool:
    """Whether `value` ends in a string or a key that can take a sentinel."""
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, list):
        return bool(value) and _has_text(value[-1])
    return isinstance(value, dict) and bool(value)


def _with_sentinel(value: Any, sentinel: str) -> Any:
    """The sentinel goes after the last string or key, and before any space that may be trimmed."""
    if isinstance(value, list):
        return [*value[:-1], _with_sentinel(value[-1], sentinel)]
    if isinstance(value, dict):
        others = dict(value)
        key, item = others.popitem()
        if _has_text(item):
            return others | {key: _with_sentinel(item, sentinel)}
        return others | {f"{key}{sentinel}": item}
    end = len(value.rstrip())
    return value[:end] + sentinel + value[end:]


def _sentinel(number: int) -> str:
    return f"{_PREFIX}{number:08}"
