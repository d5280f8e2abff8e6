"""Nested values from other libraries, as the dicts, lists and scalars of JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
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
