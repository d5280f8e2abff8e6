"""Tools, calls and results as ordinary messages, for a chat template that knows none of them.

As in Google's guide to function calling with Gemma 3, the prompt says how to write a call and then
lists the tools, and a call is a JSON object with a `name` and `parameters`. Models are tuned on
this text, so a change to it changes what they have learned.
"""

import contextlib
import json
from typing import Any

from jaxslide.text.messages import joined_content, parts_of
from jaxslide.text.tools import signature_of
from jaxslide.text.values import without_nulls

_INSTRUCTIONS = (
    "You can call the functions below. To call one, reply with "
    '{"name": function name, "parameters": object of its arguments} and no other text. For '
    "several calls, write one on each line. You will then get their results. If no function is "
    "needed, reply as usual."
)


def with_tools_as_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The tools follow the system prompt, a call is a line of a reply, and a result is a user's."""
    if not tools and not any("tool_calls" in message for message in messages):
        return messages
    rewritten = [_as_text(message) for message in messages]
    if not tools:
        return rewritten

    definitions = [_without_strict(signature_of(tool)) for tool in tools]
    listed = ",\n".join(map(_json, definitions))
    description = f"{_INSTRUCTIONS}\n\n[\n{listed}\n]"
    first = rewritten[0]
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": description}, *rewritten]
    return [first | {"content": joined_content(first["content"], description)}, *rewritten[1:]]


def parsed_result(content: Any) -> Any:
    """The object that a result spells, as it does from an OpenAI client, if no detail is lost."""
    if not isinstance(content, str) or not content.lstrip().startswith(("{", "[")):
        return content
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(content)
        copies = [json.dumps(parsed, ensure_ascii=each) for each in (False, True)]
        is_exact = "".join(content.split()) in ["".join(copy.split()) for copy in copies]
        if is_exact and not parts_of({"content": parsed}):
            return parsed
    return content


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": _result_as_text(message)}
    if "tool_calls" not in message:
        return message
    reply = dict(message)
    calls = map(signature_of, reply.pop("tool_calls"))
    lines = [_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls]
    return reply | {"content": joined_content(reply.get("content", ""), "\n".join(lines))}


def _result_as_text(message: dict[str, Any]) -> str | list[dict[str, Any]]:
    """A line of JSON, out of which no result can break. Its images follow it."""
    result = message["content"]
    parts = parts_of(message)
    if parts:
        result = "\n".join(part["text"] for part in parts if part["type"] == "text")
    line = _json(without_nulls({"name": message.get("name"), "result": result}))
    images = [part for part in parts if part["type"] == "image"]
    return [{"type": "text", "text": line}, *images] if images else line


def _without_strict(signature: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in signature.items() if key != "strict"}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
