"""Tool calling: the tools and earlier calls that a caller gives, and what a reply may call.

A caller describes them as transformers or OpenAI does.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxslide.text.values import check_json, from_json, list_names, to_plain, without_nulls

Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
"""JSON schemas, or functions with type hints and a Google-style docstring."""
ToolChoice = str | Mapping[str, Any]
"""One of "auto", "none" and "required", a tool's name, or one of OpenAI's objects."""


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
    for misnamed in ("args", "parameters", "input"):
        if misnamed in without_nulls(signature):
            raise ValueError(f"A tool call has `{misnamed}`. Name them `arguments`.")
    return check_json(call, "A tool call")


def signature_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """The object with the `name`, whether or not it is wrapped in {"function": ...}."""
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


@dataclasses.dataclass(frozen=True)
class CallRules:
    """What a reply may call, and what it must.

    Attributes:
        offered: The tools that the prompt describes.
        tools: By name, the signature of each that may be called.
        mode: "auto", "none" or "required".
        is_single: Whether the reply ends with its first call.
    """

    offered: list[dict[str, Any]]
    tools: dict[str, dict[str, Any]]
    mode: str
    is_single: bool

    @classmethod
    def read(
        cls, tools: list[dict[str, Any]], choice: ToolChoice | None, parallel: bool
    ) -> "CallRules":
        """From `read_tools`, `tool_choice` and `parallel_tool_calls`."""
        if not isinstance(parallel, bool):
            raise ValueError(f"parallel_tool_calls is True or False, not {parallel!r:.40}.")
        declared = _by_name(tools)
        match "auto" if choice is None else choice:
            case "none":
                return cls([], {}, "none", is_single=False)
            case "auto" | "required" as mode:
                offered = tools
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": [*allowed]},
            } if mode in ("auto", "required"):
                names = [_chosen_name(each, declared) for each in allowed]
                offered = [tool for tool in tools if signature_of(tool)["name"] in names]
            case _:
                name = _chosen_name(choice, declared)
                return cls(tools, {name: declared[name]}, "required", is_single=True)
        if mode == "required" and not offered:
            raise ValueError("tool_choice requires a call, and there are no tools. Give some.")
        return cls(offered, _by_name(offered), mode, is_single=not parallel)

    @property
    def is_forced(self) -> bool:
        return self.mode == "required"

    @property
    def held(self) -> list[str]:
        """The names of the tools whose calls have to fit their schemas."""
        return [name for name, tool in self.tools.items() if self.is_forced or tool.get("strict")]


def _by_name(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    signatures: dict[str, dict[str, Any]] = {}
    for tool in tools:
        signature = signature_of(tool)
        if tool.get("strict"):  # some clients put it beside the function
            signature = signature | {"strict": True}
        if signatures.setdefault(signature["name"], signature) != signature:
            raise ValueError(f"Two tools are named {signature['name']!r:.60}. Rename one.")
    return signatures


def _chosen_name(choice: Any, declared: dict[str, Any]) -> str:
    match choice:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)} if (
            name in declared
        ):
            return name
    tools = list_names(list(declared)) or "none"
    raise ValueError(
        f'tool_choice is "auto", "none", "required" or a tool, and not {choice!r:.80}. The tools '
        f"are: {tools}."
    )
