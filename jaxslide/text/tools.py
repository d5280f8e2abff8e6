"""Tools and calls as callers give them, and the calls in a reply.

FunctionGemma writes a call like this:

    <start_function_call>call:get_weather{city:<escape>Oslo<escape>,days:2}<end_function_call>
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxslide.core.chat_format import GEMMA_3
from jaxslide.text.values import check_json, from_json, to_plain, without_nulls
from jaxslide.text.vocabulary import Vocabulary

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


CALL_MARKERS = GEMMA_3.tools.in_replies
_START, _END, _QUOTE = CALL_MARKERS
_STRING = rf"{_QUOTE}(?:(?!{_QUOTE}).)*+{_QUOTE}"
_CALL = re.compile(
    rf"{_START}\s*call:\s*([^\s{{<]+)\s*(\{{(?:{_STRING}|(?!{_START}|{_END}).)*+){_END}", re.DOTALL
)
_WORD = re.compile(rf"({_STRING}|[^\s{{}}\[\],:][^{{}}\[\],:]*)(\s*:)?", re.DOTALL)
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
# Stands for the "<" of a marker that was only spelled out. Decoded text has no lone surrogates.
_INERT = "\ud800"


def split_tool_calls(
    vocabulary: Vocabulary, ids: Sequence[int]
) -> tuple[str, list[dict[str, Any]]]:
    """The text around a reply's calls, and the calls. A cut or malformed call stays in the text."""
    calls = []

    def take(match: re.Match[str]) -> str:
        try:
            arguments = from_json(_WORD.sub(_as_json, match[2]), "A call")
        except ValueError:
            return match[0]
        calls.append({"type": "function", "function": {"name": match[1], "arguments": arguments}})
        return ""

    return _CALL.sub(take, _decode(vocabulary, ids)).replace(_INERT, "<"), calls


def text_around_calls(vocabulary: Vocabulary, ids: Sequence[int], text: str) -> str:
    """A reply's `text` without its calls. Its `ids` go on to whatever stopped it."""
    stop = vocabulary.decode(ids)[len(text) :]
    return split_tool_calls(vocabulary, ids)[0].removesuffix(stop)


def _decode(vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    """Where the tokenizer has a token for a marker, only that token counts as the marker."""
    markers = {vocabulary.controls[m]: m for m in CALL_MARKERS if m in vocabulary.controls}
    ends = [i for i, token in enumerate(ids) if token in markers]
    text, start = "", 0
    for end in [*ends, len(ids)]:
        between = vocabulary.decode(ids[start:end])
        for marker in markers.values():
            between = between.replace(marker, _INERT + marker[1:])
        text += between + (markers[ids[end]] if end < len(ids) else "")
        start = end + 1
    return text


def _as_json(match: re.Match[str]) -> str:
    word, colon = match[1].strip(), match[2] or ""
    if not colon and word == "None":  # how the template writes a null
        return "null"
    if not colon and _LITERAL.fullmatch(word):
        return word
    text = word.removeprefix(_QUOTE).removesuffix(_QUOTE)
    return json.dumps(text.replace(_INERT, "<")) + colon
