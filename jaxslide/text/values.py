"""Nested values from other libraries, as the dicts, lists and scalars of JSON."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxslide.core.limits import MAX_NESTING

TOO_DEEP = f"The value is nested deeper than the limit of {MAX_NESTING} levels."
_SCALARS = (str, int, float, bool, type(None))


def to_plain(value: Any, depth: int = 0) -> Any:
    """A deep copy in which containers are dicts and lists. Objects such as images are kept."""
    if isinstance(value, _SCALARS):
        return value
    if depth >= MAX_NESTING:
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict | Mapping):
        return {key: to_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, depth + 1) for item in value]
    if hasattr(value, "model_dump"):  # OpenAI's client returns Pydantic models
        return to_plain(value.model_dump(), depth)
    if hasattr(value, "tolist") and getattr(value, "ndim", 2) < 2:  # pandas' lists; not pixels
        return to_plain(value.tolist(), depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_plain(vars(value), depth)
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row every column. Those that a row lacks are null, or NaN in pandas."""
    return {key: value for key, value in fields.items() if not _is_null(value)}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def from_json(value: Any, name: str) -> Any:
    """What a JSON string holds. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except ValueError as error:
        raise ValueError(f"{name} is a string that is not valid JSON ({error}).") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return to_plain(parsed)


def check_json(value: Any, name: str) -> Any:
    """`value`, if a template can write all of it out."""
    try:
        json.dumps(value)
    except TypeError as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}.") from None
    return value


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


def meaningful_fields(fields: Mapping[Any, Any], read: Collection[str]) -> Iterator[str]:
    """The names of the fields that are not `read`, not empty, and not bookkeeping such as `id`."""
    for name, value in fields.items():
        is_empty = isinstance(value, str | list | dict) and not value
        if name not in read and not is_empty and str(name).lower() not in _BOOKKEEPING:
            yield str(name)
