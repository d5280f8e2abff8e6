"""The tool calls in a reply, in FunctionGemma's format.

<start_function_call>call:get_weather{city:<escape>Oslo<escape>,days:2}<end_function_call>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from jaxslide.text.values import from_json
from jaxslide.text.vocabulary import CALL_MARKERS, Vocabulary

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
