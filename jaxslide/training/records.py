"""The forms of a training record, each read as a conversation, as text or as ids."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxslide.text.fields import LEARNING_FLAGS, meaningful_fields
from jaxslide.text.messages import ROLES, image_parts, parts_of, read_messages
from jaxslide.text.tools import read_tools
from jaxslide.text.values import from_json, to_plain, without_nulls

Record = Mapping[str, Any] | str

# Each form's name, with the fields that it needs. Where a record has several, the first counts:
# a `text` beside a conversation is some template's rendering of it.
_FORMS = {
    "messages": {"messages"},
    "conversations": {"conversations"},
    "conversation": {"conversation"},
    "completion": {"prompt", "completion"},
    "instruction": {"instruction", "output"},
    "labels": {"input_ids", "labels"},
    "text": {"text"},
    "input_ids": {"input_ids"},
    "pair": {"chosen", "rejected"},
}
_TARGET_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_MEDIA = ("image", "images", "image_url", "audio", "video")
_IGNORED_LABEL = -100
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Dialogue(NamedTuple):
    """Messages, the indices of those to learn, and the template's other arguments."""

    messages: list[dict[str, Any]]
    learned: list[int]
    tools: list[dict[str, Any]]
    arguments: dict[str, Any]


class Text(NamedTuple):
    """Text to learn, after a context that is not learned."""

    context: str | None
    text: str


class Ids(NamedTuple):
    tokens: list[int]
    targets: list[bool]


class LeftOut(NamedTuple):
    """A record that asks not to be learned. `reason` follows a count of such records."""

    reason: str


def form_of(fields: Collection[str]) -> str | None:
    return next((form for form, needed in _FORMS.items() if needed.issubset(fields)), None)


def read_record(
    record: Record, has_template: bool
) -> tuple[Dialogue | Text | Ids | LeftOut, list[str]]:
    """What the record says, and the names of its fields that played no part in that."""
    if not isinstance(record, Mapping | str):
        raise ValueError(f"A record must be an object, not {to_plain(record)!r:.40}.")
    given = {"text": record} if isinstance(record, str) else to_plain(record)
    fields = without_nulls(given)
    if "instruction" in fields and "output" in given:  # a table gives an empty output as a null
        fields.setdefault("output", "")
    if reason := _reason_to_leave_out(fields):
        return LeftOut(reason), []
    form = _form_to_read(fields, has_template)
    media = [name for name in meaningful_fields(fields, ()) if name in _MEDIA]
    if media and form != "text":
        raise ValueError(f"The record has `{media[0]}`, and training takes only text. Remove it.")

    # Each reader takes the fields that it uses out of `fields`.
    content: Dialogue | Text | Ids | LeftOut
    if form in ("labels", "input_ids"):
        content = _ids(fields)
        fields.pop("text", None)  # what the ids were made from
    elif form == "text":
        content = _text_record(fields, has_template)
    elif form == "completion":
        content = _completion(fields, fields.pop("prompt"), fields.pop("completion"), has_template)
    elif form == "instruction":
        content = _alpaca(fields, has_template)
    else:
        content = _dialogue(fields, [], _messages(fields.pop(form), form))
    return content, list(meaningful_fields(fields, ()))


def _form_to_read(fields: dict[str, Any], has_template: bool) -> str:
    names = set(fields)
    for name in {"conversations", "conversation"} & names:
        is_list = isinstance(fields[name], list) or str(fields[name]).startswith("[")
        if "text" in fields and not (is_list and has_template):
            names.remove(name)  # it is reported, and the text is learned
    if form := form_of(names):
        return form
    raise ValueError(
        "A record needs `messages`, `conversations`, `prompt` and `completion`, `instruction` and "
        "`output`, `text`, `input_ids`, or `chosen` and `rejected`; this one has "
        f"{sorted(map(str, fields)) or 'nothing'}."
    )


def _reason_to_leave_out(fields: dict[str, Any]) -> str | None:
    # A label of 0 is more often a class than a verdict, so only a real false counts.
    if (label := str(fields.get("label")).lower()) in ("true", "false"):
        del fields["label"]
        if label == "false":
            return "with a false `label`"
    if not _is_true(fields.pop("weight", 1), "`weight`"):
        return "with a `weight` of 0"
    return None


def _is_true(flag: Any, name: str) -> bool:
    if (truth := _TRUTH.get(str(flag).strip().lower())) is None:
        raise ValueError(f"{name} is {flag!r:.40}. Give 1 to learn, 0 not to, or remove it.")
    return truth


def _text_record(fields: dict[str, Any], has_template: bool) -> Dialogue | Text | LeftOut:
    text = _string(fields.pop("text"), "text")
    for name in ("prompt", "system"):
        if isinstance(fields.get(name), str) and fields[name].strip() in text:
            del fields[name]
    if "prompt" in fields:  # and not in the text, which can then only be what follows it
        return _completion(fields, fields.pop("prompt"), text, has_template)
    if "system" in fields:
        raise ValueError("`system` needs a conversation, and this is a `text`. Use `messages`.")
    return Text(None, text)


def _alpaca(fields: dict[str, Any], has_template: bool) -> Dialogue | Text | LeftOut:
    prompt, output = _string(fields.pop("instruction"), "instruction"), fields.pop("output")
    if isinstance(output, str) and not output.strip():  # as some of the original Alpaca's are
        return LeftOut("with an empty `output`")
    if str(given := fields.pop("input", "")).strip():
        prompt += "\n\n" + _string(given, "input")
    history = from_json(fields.pop("history", None) or [], "`history`")
    if not history:
        return _completion(fields, prompt, _string(output, "output"), has_template)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("`history` must be a list of [instruction, output] pairs.")
    messages = []
    for question, answer in [*history, [prompt, output]]:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    return _dialogue(fields, [], messages)


def _completion(
    fields: dict[str, Any], prompt: Any, completion: Any, has_template: bool
) -> Dialogue | Text | LeftOut:
    if not has_template and not isinstance(prompt, list):
        context = filter(None, [_system_prompt(fields), _string(prompt, "prompt")])
        return Text("\n\n".join(context), _string(completion, "completion"))

    def as_messages(value: Any, name: str, role: str) -> list[dict[str, Any]]:
        if isinstance(value, list):
            return _messages(value, name)
        return [{"role": role, "content": _string(value, name)}]

    context_messages = as_messages(prompt, "prompt", "user")
    return _dialogue(fields, context_messages, as_messages(completion, "completion", "assistant"))


def _dialogue(
    fields: dict[str, Any], context: list[dict[str, Any]], turns: list[dict[str, Any]]
) -> Dialogue | LeftOut:
    """The assistant's `turns` are learned, unless they say otherwise."""
    messages: list[dict[str, Any]] = []
    learned, has_reply = [], False
    for index, message in enumerate(read_messages(context + turns)):
        if message["role"] == "system" and message["content"] == "":
            continue
        _check_message(message, index + 1)
        if message["role"] == "assistant" and index >= len(context):
            has_reply = True
            flags = [name for name in LEARNING_FLAGS if name in message]
            if all(_is_true(message[name], f"`{name}` of message {index + 1}") for name in flags):
                learned.append(len(messages))
        messages.append(message)
    if not has_reply:
        raise ValueError("The conversation has no assistant turn to learn from.")
    if not learned:
        return LeftOut("with a `weight` of 0 on every reply")

    if system := _system_prompt(fields):
        if messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
            learned = [index + 1 for index in learned]
        elif messages[0]["content"] != system:
            raise ValueError("The record has `system` and another system message. Keep one.")
    arguments = from_json(fields.pop("chat_template_kwargs", {}), "`chat_template_kwargs`")
    if documents := from_json(fields.pop("documents", None), "`documents`"):
        arguments = {**arguments, "documents": documents}
    _take_copies(fields, messages)
    return Dialogue(messages, learned, _tools(fields), _without_null_columns(arguments))


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    value = from_json(value, f"`{name}`")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"`{name}` must be a list of objects with `role` and `content`.")
    for message in value:
        message["tool_calls"] = _without_null_columns(message.get("tool_calls"))
    return [_from_sharegpt(without_nulls(message)) for message in value]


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
        _string(text, f"The content of message {number}")


def _system_prompt(fields: dict[str, Any]) -> str | None:
    for name in ("system", "system_prompt"):
        if str(value := fields.pop(name, "")).strip():
            return _string(value, name)
    return None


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


def _take_copies(fields: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """Datasets often repeat the question in a column, and keep a rendering of it all in `text`."""
    contents = [message.get("content") for message in messages]
    for name, value in list(fields.items()):
        if isinstance(value, str) and value in contents:
            del fields[name]
    if isinstance(contents[-1], str) and contents[-1].strip() in str(fields.get("text")):
        fields.pop("text", None)


def _ids(fields: dict[str, Any]) -> Ids | LeftOut:
    tokens = _integers(fields.pop("input_ids"), "input_ids")
    if min(tokens, default=-1) < 0:
        raise ValueError("`input_ids` must have at least one id, and none below 0.")

    def aligned(name: str, default: list[int]) -> list[int]:
        values = _integers(fields.pop(name, default), name)
        if len(values) != len(tokens):
            raise ValueError(f"There are {len(values)} `{name}` for {len(tokens)} `input_ids`.")
        return values

    labels = aligned("labels", tokens)
    if any(
        label not in (token, _IGNORED_LABEL) for token, label in zip(tokens, labels, strict=True)
    ):
        raise ValueError(
            f"Each of `labels` is the id in its own place, or {_IGNORED_LABEL}. Do not shift them."
        )
    is_real, *masks = (aligned(name, [1] * len(tokens)) for name in _TARGET_MASKS)
    kept = [i for i, real in enumerate(is_real) if real]
    targets = [labels[i] != _IGNORED_LABEL and all(mask[i] for mask in masks) for i in kept]
    if not any(targets[1:]):
        return LeftOut("with no label to learn")
    return Ids([tokens[i] for i in kept], [False, *targets[1:]])


def _integers(value: Any, name: str) -> list[int]:
    value = from_json(value, f"`{name}`")
    if not isinstance(value, list) or not all(isinstance(each, int) for each in value):
        raise ValueError(f"`{name}` must be a list of integers, not {value!r:.40}.")
    return value


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a non-empty string, not {value!r:.40}.")
    return value
