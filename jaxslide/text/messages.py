"""Messages, as callers give them."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
TextPrompt = str | Sequence[Message]
"""Text to continue, or a conversation to reply to."""


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ValueError(
            "A prompt is a string or a list of messages like {'role': 'user', 'content': 'Hi'}."
        )


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)
