"""Tool calling: the tools and calls that a caller gives, and the calls in a model's reply.

A caller describes tools and earlier calls as transformers or OpenAI does. The model writes a call
between the markers of its chat format, with each string between two `quote` markers:

    [start_of_call]call:get_weather{city:[quote]Oslo[quote],days:2}[end_of_call]
"""

import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxslide.core.chat_format import ToolMarkers
from jaxslide.text.values import check_json, from_json, to_plain, without_nulls
from jaxslide.text.vocabulary import Vocabulary

Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
"""JSON schemas, or functions with type hints and a Google-style docstring."""

_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
# Put inside text that only spells a marker, so that no pattern takes it for one. It is a lone
# surrogate, which decoded text never has.
_BREAK = "\ud800"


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


def split_tool_calls(
    vocabulary: Vocabulary, ids: Sequence[int]
) -> tuple[str, list[dict[str, Any]]]:
    """The text around a reply's calls, and the calls. A cut or malformed call stays in the text."""
    parser = _parser_for(vocabulary.chat_format.tools)
    return parser.split(_decode_with_markers(vocabulary, ids))


def text_around_calls(vocabulary: Vocabulary, ids: Sequence[int], text: str) -> str:
    """A reply's `text` without its calls. The `ids` may go on past `text`, into a stop string."""
    after_text = vocabulary.decode(ids)[len(text) :]
    around_calls, _ = split_tool_calls(vocabulary, ids)
    return around_calls.removesuffix(after_text)


def _decode_with_markers(vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    """The text of a reply. If a marker has a token, any other way to spell it gets a `_BREAK`."""
    markers = {
        vocabulary.controls[marker]: marker
        for marker in vocabulary.chat_format.tools.in_replies
        if marker in vocabulary.controls
    }
    decoded = ""
    for is_marker, run in itertools.groupby(ids, markers.__contains__):
        if is_marker:
            decoded += "".join(markers[token] for token in run)
            continue
        text = vocabulary.decode(list(run))
        for marker in markers.values():
            text = text.replace(marker, marker[0] + _BREAK + marker[1:])
        decoded += text
    return decoded


class _CallParser:
    """Reads the calls that are written with one chat format's markers."""

    def __init__(self, markers: ToolMarkers) -> None:
        start = re.escape(markers.start_of_call)
        end = re.escape(markers.end_of_call)
        quote = re.escape(markers.quote)
        first_characters = re.escape("".join({marker[0] for marker in markers.in_replies}))

        string = rf"{quote}(?:(?!{quote}).)*+{quote}"
        name = rf"[^\s{{{first_characters}]+"
        arguments = rf"\{{(?:{string}|(?!{start}|{end}).)*+"
        bare_word = r"[^\s{}\[\],:][^{}\[\],:]*"
        self._call = re.compile(
            rf"{start}\s*call:\s*(?P<name>{name})\s*(?P<arguments>{arguments}){end}", re.DOTALL
        )
        self._word = re.compile(rf"(?P<word>{string}|{bare_word})(?P<colon>\s*:)?", re.DOTALL)
        self._quote = markers.quote

    def split(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        calls = []

        def take_call(match: re.Match[str]) -> str:
            as_json = self._word.sub(self._word_as_json, match["arguments"])
            try:
                function = {"name": match["name"], "arguments": from_json(as_json, "A call")}
            except ValueError:
                return match[0]
            calls.append({"type": "function", "function": function})
            return ""

        rest = self._call.sub(take_call, text)
        return rest.replace(_BREAK, ""), calls

    def _word_as_json(self, match: re.Match[str]) -> str:
        """A key or a value as JSON writes it. The punctuation between them is JSON's already."""
        word = match["word"].strip()
        colon = match["colon"] or ""
        if not colon and word == "None":  # how the template writes a null
            return "null"
        if not colon and _JSON_LITERAL.fullmatch(word):
            return word
        text = word.removeprefix(self._quote).removesuffix(self._quote)
        return json.dumps(text.replace(_BREAK, "")) + colon


_parser_for = functools.cache(_CallParser)
