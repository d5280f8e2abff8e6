"""The nested values that messages, tools and records are made of, and their fields.

They come from JSON, pandas, Arrow and Pydantic. The rest of the package sees only JSON's dicts,
lists and scalars.
"""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxslide.core.limits import MAX_NESTING

TOO_DEEP = f"The value is nested deeper than the limit of {MAX_NESTING} levels."
_SCALARS = (str, int, float, bool, type(None))
_MAX_LISTED_NAMES = 8

# Fields that say where a record or a message came from, and nothing that a model should read.
# A name that only looks like these is not among them: `position_ids` decides what is learned.
_BOOKKEEPING = re.compile(
    r"_?id|uid|uuid|index|idx|hash"
    r"|(call|tool_call|message|parent|conversation|thread|session|user)_id"
    r"|(prompt|example|sample|task|request)_id"
    r"|meta|metadata|source|split|category|model|status"
    r"|time|timestamp|date|created|created_at|updated_at"
    r"|annotations|logprobs|cache_control|prompt_cache_breakpoint|detail"
    r"|unnamed: 0|__index_level_0__"  # the index of a table from pandas
)


def to_plain(value: Any, depth: int = 0) -> Any:
    """A deep copy in which containers are dicts and lists. Objects such as images are kept."""
    if isinstance(value, _SCALARS):
        return value
    if depth >= MAX_NESTING:
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict | Mapping):  # a dict is much quicker to recognize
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


def from_json(value: Any, name: str) -> Any:
    """Parse `value` if it is a string, and return anything else as it is. Errors say `name`."""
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
    """Return `value`, or raise if some of it cannot be written as JSON."""
    try:
        json.dumps(value)
    except TypeError as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}.") from None
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that have a value. A table fills the columns that a row lacks with null or NaN."""
    return {key: value for key, value in fields.items() if not _is_null(value)}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def meaningful_fields(fields: Mapping[Any, Any], excluding: Collection[str] = ()) -> list[str]:
    """The names of the fields that are neither empty nor bookkeeping, such as `id`."""
    names = []
    for name, value in fields.items():
        is_empty = isinstance(value, str | list | dict) and not value
        if name not in excluding and not is_empty and not _BOOKKEEPING.fullmatch(str(name).lower()):
            names.append(str(name))
    return names


def list_names(names: Sequence[str]) -> str:
    """Names from a user's data as a short, printable list for a notice, such as "`a`, `b`"."""
    printable = [repr(name[:40])[1:-1] for name in names[:_MAX_LISTED_NAMES]]
    listed = ", ".join(f"`{name}`" for name in printable)
    return f"{listed} and others" if len(names) > _MAX_LISTED_NAMES else listed
