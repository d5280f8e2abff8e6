"""The conversation in a training record, in OpenAI's form or ShareGPT's, with its tools."""

import json
from typing import Any, NamedTuple

from jaxslide.text.fields import LEARNING_FLAGS
from jaxslide.text.messages import ROLES, image_parts, parts_of, read_messages
from jaxslide.text.tools import read_tools, signature_of
from jaxslide.text.values import from_json, without_nulls
from jaxslide.training.fields import LeftOut, check_string, is_true, pop_system_prompt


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
    learned, has_reply, tools = [], False, _tools(fields)
    _drop_null_arguments(context + turns, tools)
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
    return Dialogue(messages, learned, tools, _without_null_columns(arguments))


def messages_of(value: Any, name: str) -> list[dict[str, Any]]:
    value = from_json(value, f"`{name}`")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"`{name}` must be a list of objects with `role` and `content`.")
    return [_from_sharegpt(without_nulls(message)) for message in value]


def _drop_null_arguments(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """A null is Arrow's filling, unless the tool requires that argument."""
    required = {
        signature["name"]: parameters.get("required") or ()
        for signature in map(signature_of, tools)
        if isinstance(parameters := signature.get("parameters"), dict)
    }
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            signature = signature_of(call) if isinstance(call, dict) else None
            if isinstance(signature, dict) and isinstance(
                given := signature.get("arguments"), dict
            ):
                kept, real = (
                    required.get(str(signature.get("name")), ()),
                    _without_null_columns(given),
                )
                signature["arguments"] = {k: real.get(k) for k in given if k in real or k in kept}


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
        wrapped = [_as_function(call) for call in (calls if isinstance(calls, list) else [calls])]
        for signature in (signature_of(call) for call in wrapped if isinstance(call, dict)):
            if isinstance(signature, dict) and isinstance(signature.get("arguments"), dict):
                signature["arguments"] = json.dumps(signature["arguments"])  # its nulls are real
        message |= {"role": "assistant", "tool_calls": wrapped}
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
