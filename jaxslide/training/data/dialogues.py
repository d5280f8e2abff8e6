"""The conversation in a training record, in OpenAI's form or ShareGPT's, with its tools."""

import contextlib
from typing import Any, NamedTuple

from jaxslide.text.messages import LEARNING_FLAGS, ROLES, image_parts, parts_of, read_messages
from jaxslide.text.tools import read_tools, signature_of
from jaxslide.text.values import from_json, without_nulls

_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class LeftOut(NamedTuple):
    """A record that asks not to be learned. `reason` follows a count of such records."""

    reason: str


def is_true(flag: Any, name: str) -> bool:
    if (truth := _TRUTH.get(str(flag).strip().lower())) is None:
        raise ValueError(f"{name} is {flag!r:.40}. Give 1 to learn, 0 not to, or remove it.")
    return truth


def check_string(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a non-empty string, not {value!r:.40}.")
    return value


def pop_system_prompt(fields: dict[str, Any]) -> str | None:
    for name in ("system", "system_prompt"):
        if str(value := fields.pop(name, "")).strip():
            return check_string(value, name)
    return None


class Dialogue(NamedTuple):
    """Messages, the indices of those to learn, and the template's other arguments."""

    messages: list[dict[str, Any]]
    learned: list[int]
    tools: list[dict[str, Any]]
    arguments: dict[str, Any]


def read_dialogue(
    fields: dict[str, Any], context: list[dict[str, Any]], turns: list[dict[str, Any]]
) -> Dialogue | LeftOut:
    """`context` and then `turns`, whose replies are learned unless they are marked otherwise.

    The fields that go with a conversation, such as `system` and `tools`, are taken out of `fields`.
    """
    messages: list[dict[str, Any]] = []
    learned, has_reply = [], False
    for index, message in enumerate(read_messages(context + turns)):
        if message["role"] == "system" and message["content"] == "":
            continue
        _check_message(message, index + 1)
        if message["role"] == "assistant" and index >= len(context):
            has_reply = True
            flags = [name for name in LEARNING_FLAGS if name in message]
            if all(is_true(message[name], f"`{name}` of message {index + 1}") for name in flags):
                learned.append(len(messages))
        messages.append(message)
    if not has_reply:
        raise ValueError("The conversation has no assistant turn to learn from.")
    if not learned:
        return LeftOut("with a `weight` of 0 on every reply")

    if system := pop_system_prompt(fields):
        if messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
            learned = [index + 1 for index in learned]
        elif messages[0]["content"] != system:
            raise ValueError("The record has `system` and another system message. Keep one.")
    arguments = from_json(fields.pop("chat_template_kwargs", {}), "`chat_template_kwargs`")
    if documents := from_json(fields.pop("documents", None), "`documents`"):
        arguments = {**arguments, "documents": documents}
    _drop_copies(fields, messages)
    return Dialogue(messages, learned, _tools(fields), _without_null_columns(arguments))


def messages_of(value: Any, name: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """`fields` are the others of the record, which may have its tools."""
    value = from_json(value, f"`{name}`")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"`{name}` must be a list of objects with `role` and `content`.")
    for message in value:
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [_without_filling(call, fields) for call in calls]
    return [_from_sharegpt(without_nulls(message)) for message in value]


def _without_filling(call: Any, fields: dict[str, Any]) -> Any:
    """A null in a call is Arrow's filling, unless the tool requires that argument."""
    kept = _without_null_columns(call)
    if kept == call:
        return call
    tools = {each["name"]: each for each in map(signature_of, _tools(dict(fields)))}
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # then nothing is required
        name, arguments = signature_of(call)["name"], signature_of(call)["arguments"]
        for key in tools[name]["parameters"]["required"]:
            if key in arguments and arguments[key] is None:
                signature_of(kept)["arguments"][key] = None
    return kept


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    if message.get("role") in ("observation", "function_response"):
        message["role"] = "tool"
    elif message.get("role") in ("bard", "bing", "chatgpt"):
        message["role"] = "assistant"
    elif message.get("role") == "function_call":
        calls = from_json(message.pop("content", None), "A function_call")
        wrapped = map(_as_function, calls if isinstance(calls, list) else [calls])
        message |= {"role": "assistant", "tool_calls": list(wrapped)}
    return message


def _check_message(message: dict[str, Any], number: int) -> None:
    if message["role"] not in ROLES:
        raise ValueError(
            f"Message {number} has the role {message['role']!r}; use {', '.join(ROLES)}."
        )
    if image_parts([message]):
        raise ValueError(f"Message {number} has an image, and training takes only text.")
    if message["role"] != "tool" and "tool_calls" not in message:
        text = "".join(part["text"] for part in parts_of(message)) or message["content"]
        check_string(text, f"The content of message {number}")


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    name = "tools" if fields.get("tools") else "functions"
    given = _without_null_columns(fields.pop(name, None) or [])
    tools = from_json(given, f"`{name}`")
    if name == "functions" or isinstance(given, str):  # OpenAI's older form, and ShareGPT's
        tools = [_as_function(tool) for tool in read_tools(tools)]
    return read_tools(tools)


def _as_function(value: Any) -> Any:
    is_bare = isinstance(value, dict) and "function" not in value
    return {"type": "function", "function": value} if is_bare else value


def _without_null_columns(value: Any) -> Any:
    """Arrow gives each call the arguments of every tool in the dataset, with nulls for the rest."""
    if isinstance(value, dict):
        return {key: _without_null_columns(item) for key, item in without_nulls(value).items()}
    return [_without_null_columns(item) for item in value] if isinstance(value, list) else value


def _drop_copies(fields: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """Datasets often repeat the question in a column, and keep a rendering of it all in `text`."""
    contents = [message.get("content") for message in messages]
    for name, value in list(fields.items()):
        if isinstance(value, str) and value in contents:
            del fields[name]
    if isinstance(contents[-1], str) and contents[-1].strip() in str(fields.get("text")):
        fields.pop("text", None)
