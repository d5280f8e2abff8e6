"""Finding the fields of messages that the chat template would drop without an error."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxslide.text.messages import parts_of
from jaxslide.text.templates import ChatTemplate, Conversation

# Each is known to say where a record or a message came from, and nothing that a model should read.
# A name that only looks like these is not among them: `position_ids` decides what is learned.
_BOOKKEEPING = {
    *("id", "_id", "uid", "uuid", "index", "idx", "hash", "call_id", "tool_call_id"),
    *("message_id", "parent_id", "conversation_id", "thread_id", "session_id", "user_id"),
    *("prompt_id", "example_id", "sample_id", "task_id", "request_id"),
    *("meta", "metadata", "source", "split", "category", "model", "status"),
    *("time", "timestamp", "date", "created", "created_at", "updated_at"),
    *("annotations", "logprobs", "cache_control", "detail"),
    *("unnamed: 0", "__index_level_0__"),  # the index of a table from pandas
}
# These say what to learn, so they change nothing in a prompt.
LEARNING_FLAGS = ("weight", "train", "loss")
# These are known to hold content. Any other unknown field of a message may be a mere note on it.
_CONTENT = re.compile(
    r"tool_\w+|function_\w+|reasoning\w*|thinking|refusal|text|value|parts|context|documents|tools"
    r"|(image|audio|video|file|attachment)(s|_url|_ids?)?|\w+_lang_code"
)


def unused_fields(template: ChatTemplate, conversation: Conversation) -> set[str]:
    """The unknown fields of messages that the template never names. Raises for known content."""
    for name in [*map(str, conversation.arguments), *(["tools"] if conversation.tools else [])]:
        if name not in template.words:
            raise _no_use_for(f"`{name:.60}`")

    def not_named(fields: Mapping[str, Any], read: Collection[str]) -> list[str]:
        return [name for name in meaningful_fields(fields, read) if name not in template.words]

    unused = set()
    for number, message in enumerate(conversation.messages, 1):
        for name in not_named(message, ("role", "content", *LEARNING_FLAGS)):
            if _CONTENT.fullmatch(name):
                raise _no_use_for(f"`{name:.60}`, which message {number} has")
            if (message["role"], name) != ("tool", "name"):
                unused.add(name)
        for part in parts_of(message):
            if part["type"] == "image" and not any("image" in word for word in template.words):
                raise _no_use_for(f"the image in message {number}")
            if names := not_named(part, ("type", "text")):
                raise _no_use_for(f"`{names[0]:.60}`, which a part of message {number} has")
    return unused


def meaningful_fields(fields: Mapping[Any, Any], read: Collection[str]) -> Iterator[str]:
    """The names of the fields that are not `read`, not empty, and not bookkeeping such as `id`."""
    for name, value in fields.items():
        is_empty = isinstance(value, str | list | dict) and not value
        if name not in read and not is_empty and str(name).lower() not in _BOOKKEEPING:
            yield str(name)


def _no_use_for(what: str) -> ValueError:
    return ValueError(
        f"The chat template has no use for {what}, so the model would never see it. Leave it out, "
        "put it in a message's text, or use a model whose template takes it."
    )
