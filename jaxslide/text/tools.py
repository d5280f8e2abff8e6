"""Tools and calls of them, as callers give them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxslide.text.values import check_json, from_json, to_plain, without_nulls

Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
"""JSON schemas, or functions with type hints and a Google-style docstring."""


def read_tools(tools: Tools | None) -> list[dict[str, Any]]:
    """The JSON schema of each tool."""
    if tools is None:
        return []
    if isinstance(tools, str | Mapping) or callable(tools):
        raise ValueError("tools is a list of JSON schemas or functions. For one, pass [tool].")
    schemas = [_schema_of(tool) if inspect.isroutine(tool) else to_plain(tool) for tool in tools]
    for schema in schemas:
        _check_name(schema, "A tool")
    return check_json(schemas, "tools")


def read_tool_call(call: Any) -> dict[str, Any]:
    """The call with its arguments as an object. OpenAI gives them as a string of JSON."""
    _check_name(call, "A tool call")
    call = without_nulls(call)
    signature = signature_of(call)
    arguments = from_json(signature.get("arguments") or {}, "`arguments`")
    if not isinstance(arguments, dict):
        raise ValueError(f"A call's `arguments` are an object, not {arguments!r:.40}.")
    signature["arguments"] = arguments
    if other := {"args", "parameters", "input"} & without_nulls(signature).keys():
        raise ValueError(f"A tool call has `{other.pop()}`. Name them `arguments`.")
    return check_json(call, "A tool call")


def signature_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """The object that has the name. It may be wrapped in {"type": "function", "function": ...}."""
    return tool_or_call.get("function") or tool_or_call


def _check_name(value: Any, what: str) -> None:
    signature = signature_of(value) if isinstance(value, dict) else None
    if not isinstance(signature, dict) or not isinstance(signature.get("name"), str):
        raise ValueError(
            f"{what} is like {{'type': 'function', 'function': {{'name': ...}}}}, and not "
            f"{value!r:.60}."
        )


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as utils  # slow to import

    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise ValueError(f"Cannot describe the tool {function.__name__}: {error}") from None
