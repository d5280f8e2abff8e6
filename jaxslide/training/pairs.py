"""Records with `chosen` and `rejected`, each of which becomes two ordinary records.

DPO depends only on the difference between the two, in which whatever they share cancels. So a
prompt that is written out in both need not be told apart from the replies.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxslide.text.values import from_json, to_plain, without_nulls
from jaxslide.training.records import Record, form_of

_SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_OTHER_REPLIES = (*_CONVERSATIONS, "completion", "output", "text", "input_ids", "labels")
_ASSISTANT = ("assistant", "model", "gpt")


def split_pair(record: Record, always: bool) -> tuple[list[Record], list[str]] | None:
    """The record with each of its two replies and the fields left out, or None if it is no pair.

    A record that is also complete without its pair is a pair only if `always`.
    """
    if not isinstance(record, Mapping) or not all(side in record for side in _SIDES):
        return None
    fields = without_nulls(to_plain(record))
    if not all(side in fields for side in _SIDES):
        return None
    for name in _CONVERSATIONS:
        if _roles(fields.get(name))[-1:] in (["user"], ["human"]):
            fields["prompt"] = _parsed(fields.pop(name))
    if form_of(fields) != "pair" and not always:
        return None

    replies = [_parsed(fields.pop(side)) for side in _SIDES]
    others = {name: fields.pop(name) for name in _OTHER_REPLIES if name in fields}
    if "prompt" not in fields and "question" in fields:
        fields["prompt"] = fields.pop("question")
    unused = [name for name, value in others.items() if _parsed(value) != replies[0]]
    return [fields | _as_fields(reply, fields) for reply in replies], unused


def _as_fields(reply: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if (roles := _roles(reply)) and roles[0] not in _ASSISTANT:
        return {"messages": reply}
    if "prompt" in fields:
        return {"prompt": _parsed(fields["prompt"]), "completion": reply}
    if "instruction" in fields:
        return {"output": reply}
    return {"messages" if roles else "text": reply}


def _parsed(value: Any) -> Any:
    """Messages as a list, also from one message or from the JSON in a table's cell."""
    with contextlib.suppress(ValueError):
        found = from_json(value, "")
        found = [found] if isinstance(found, dict) else found
        is_list = isinstance(found, list) and all(isinstance(each, dict) for each in found)
        if is_list and found and all(each.keys() & {"role", "from"} for each in found):
            return found
    return value


def _roles(value: Any) -> list[Any]:
    messages = _parsed(value)
    if not isinstance(messages, list):
        return []
    return [each.get("role", each.get("from")) for each in messages if isinstance(each, dict)]
