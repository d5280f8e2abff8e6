"""The formats of a training record, each of which is read as a dialogue, as text or as ids.

A record with `chosen` and `rejected` is first split into two ordinary records, by `split_pair`.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxslide.text.encoding import is_rendered
from jaxslide.text.values import from_json, meaningful_fields, to_plain, without_nulls
from jaxslide.text.vocabulary import Vocabulary
from jaxslide.training.data.dialogues import (
    Dialogue,
    LeftOut,
    check_string,
    is_true,
    messages_of,
    pop_system_prompt,
    read_dialogue,
)

Record = Mapping[str, Any] | str
"""One example to learn: plain text, or a dict in one of the formats that `make_batch` lists."""

# Each format's name, with the fields that it needs. Where a record has several, the first counts:
# a `text` beside a conversation is some template's rendering of it.
_FORMATS = {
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
_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_REPLY_FIELDS = (*_CONVERSATION_FIELDS, "completion", "output", "text", "input_ids", "labels")
_MEDIA = ("image", "images", "image_url", "audio", "video")

# Fields that may come with `input_ids`.
_TARGET_MASKS = ("completion_mask", "assistant_masks")
_DOCUMENT_NUMBERS = ("segment_ids", "token_type_ids", "document_ids", "seq_idx")
_DOCUMENT_LENGTHS = ("seq_lengths", "seq_lens", "cu_seqlens")
_FROM_A_TOKENIZER = ("special_tokens_mask", "offset_mapping", "word_ids", "length")
_IGNORED_LABEL = -100


class Text(NamedTuple):
    """Text to learn, after a context that is not learned."""

    context: str | None
    text: str


class Ids(NamedTuple):
    """A record that is tokenized already."""

    tokens: list[int]
    targets: list[bool]


Content = Dialogue | Text | Ids | LeftOut


class Pair(NamedTuple):
    """A record for each reply of a pair, and the names of the fields that neither uses."""

    chosen: Record
    rejected: Record
    unused: list[str]


def format_of(fields: Collection[str]) -> str | None:
    """The name of the format that fields with these names make, if they make one."""
    return next((name for name, needed in _FORMATS.items() if needed.issubset(fields)), None)


def read_record(record: Record, vocabulary: Vocabulary) -> tuple[Content, list[str]]:
    """What the record says, and the names of its fields that played no part in that."""
    if not isinstance(record, Mapping | str):
        raise ValueError(f"A record must be an object, not {to_plain(record)!r:.40}.")
    given = {"text": record} if isinstance(record, str) else to_plain(record)
    fields = without_nulls(given)
    if "instruction" in fields and "output" in given:  # a table gives an empty output as a null
        fields.setdefault("output", "")
    if reason := _reason_to_leave_out(fields):
        return LeftOut(reason), []
    format_name = _format_to_read(fields, vocabulary.template.exists)
    media = [name for name in meaningful_fields(fields) if name in _MEDIA]
    if media and format_name != "text":
        raise ValueError(f"The record has `{media[0]}`, and training takes only text. Remove it.")

    # Each reader takes the fields that it uses out of `fields`.
    content: Content
    if format_name in ("labels", "input_ids"):
        content = _read_ids(fields)
        fields.pop("text", None)  # what the ids were made from
    elif format_name == "text":
        content = _read_text(fields, vocabulary)
    elif format_name == "completion":
        prompt = fields.pop("prompt")
        content = _read_completion(fields, prompt, fields.pop("completion"), vocabulary)
    elif format_name == "instruction":
        content = _read_alpaca(fields, vocabulary)
    else:
        messages = messages_of(fields.pop(format_name), format_name, fields)
        content = read_dialogue(fields, [], messages)
    return content, meaningful_fields(fields)


def _format_to_read(fields: dict[str, Any], has_template: bool) -> str:
    names = set(fields)
    for name in {"conversations", "conversation"} & names:
        is_list = isinstance(fields[name], list) or str(fields[name]).startswith("[")
        if "text" in fields and not (is_list and has_template):
            names.remove(name)  # it is reported, and the text is learned
    if format_name := format_of(names):
        return format_name
    raise ValueError(
        "A record needs `messages`, `conversations`, `prompt` and `completion`, `instruction` and "
        "`output`, `text`, `input_ids`, or `chosen` and `rejected`; this one has "
        f"{sorted(map(str, fields)) or 'nothing'}."
    )


def _reason_to_leave_out(fields: dict[str, Any]) -> str | None:
    # A label of 0 is more often a class than a verdict, so only a real false counts.
    label = str(fields.get("label")).lower()
    if label in ("true", "false"):
        del fields["label"]
        if label == "false":
            return "with a false `label`"
    if not is_true(fields.pop("weight", 1), "`weight`"):
        return "with a `weight` of 0"
    return None


def _read_text(fields: dict[str, Any], vocabulary: Vocabulary) -> Content:
    text = check_string(fields.pop("text"), "text")
    for name in ("prompt", "system"):
        if isinstance(fields.get(name), str) and fields[name].strip() in text:
            del fields[name]
    if "prompt" in fields:  # and not in the text, which can then only be what follows it
        return _read_completion(fields, fields.pop("prompt"), text, vocabulary)
    if "system" in fields:
        raise ValueError("`system` needs a conversation, and this is a `text`. Use `messages`.")
    _check_has_bos_if_rendered(vocabulary, text, "text")
    return Text(None, text)


def _check_has_bos_if_rendered(vocabulary: Vocabulary, text: str, name: str) -> None:
    """Whole turns in plain text would be learned letter by letter, or put in another turn."""
    ends = set(vocabulary.stop_tokens.values())
    first = vocabulary.control_pattern.match(text.lstrip())
    opens_a_turn = first is not None and first[0] in vocabulary.markers - ends
    if opens_a_turn and any(end in text for end in ends) and not is_rendered(vocabulary, text):
        raise ValueError(
            f"`{name}` has the turns of a chat template already. Begin it with {vocabulary.bos} to "
            "have it read as rendered, or take the markers out and let the template add them."
        )


def _read_alpaca(fields: dict[str, Any], vocabulary: Vocabulary) -> Content:
    prompt = check_string(fields.pop("instruction"), "instruction")
    output = fields.pop("output")
    if isinstance(output, str) and not output.strip():  # as some of the original Alpaca's are
        return LeftOut("with an empty `output`")
    its_input = fields.pop("input", "")
    if str(its_input).strip():
        prompt += "\n\n" + check_string(its_input, "input")
    history = from_json(fields.pop("history", None) or [], "`history`")
    if not history:
        return _read_completion(fields, prompt, check_string(output, "output"), vocabulary)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("`history` must be a list of [instruction, output] pairs.")
    messages = []
    for question, answer in [*history, [prompt, output]]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return read_dialogue(fields, [], messages)


def _read_completion(
    fields: dict[str, Any], prompt: Any, completion: Any, vocabulary: Vocabulary
) -> Content:
    if isinstance(prompt, str) and is_rendered(vocabulary, prompt):
        return _read_after_rendered_prompt(fields, prompt, completion)
    if isinstance(prompt, str):
        _check_has_bos_if_rendered(vocabulary, prompt, "prompt")
    if not vocabulary.template.exists and not isinstance(prompt, list):
        system = pop_system_prompt(fields)
        prompt = check_string(prompt, "prompt")
        return Text(
            f"{system}\n\n{prompt}" if system else prompt, check_string(completion, "completion")
        )

    def as_messages(value: Any, name: str, role: str) -> list[dict[str, Any]]:
        if isinstance(value, list):
            return messages_of(value, name, fields)
        return [{"role": role, "content": check_string(value, name)}]

    context = as_messages(prompt, "prompt", "user")
    turns = as_messages(completion, "completion", "assistant")
    return read_dialogue(fields, context, turns)


def _read_after_rendered_prompt(fields: dict[str, Any], prompt: str, completion: Any) -> Text:
    system = pop_system_prompt(fields)
    if system and system.strip() not in prompt:
        raise ValueError("`prompt` is rendered already, so `system` has no place. Put it inside.")
    if isinstance(completion, list):
        raise ValueError("`prompt` is rendered already, so its reply must be text, not messages.")
    return Text(prompt, check_string(completion, "completion"))


def _read_ids(fields: dict[str, Any]) -> Ids | LeftOut:
    tokens = _integers(fields.pop("input_ids"), "input_ids")
    if min(tokens, default=-1) < 0:
        raise ValueError("`input_ids` must have at least one id, and none below 0.")

    def pop_aligned(name: str, default: list[int]) -> list[int]:
        values = _integers(fields.pop(name, default), name)
        if len(values) != len(tokens):
            raise ValueError(f"There are {len(values)} `{name}` for {len(tokens)} `input_ids`.")
        return values

    labels = pop_aligned("labels", tokens)
    if any(label not in (tokens[i], _IGNORED_LABEL) for i, label in enumerate(labels)):
        raise ValueError(
            f"Each of `labels` is the id in its own place, or {_IGNORED_LABEL}. Do not shift them."
        )
    all_ones = [1] * len(tokens)
    is_real = pop_aligned("attention_mask", all_ones)
    masks = [pop_aligned(name, all_ones) for name in _TARGET_MASKS]
    if not set(is_real) <= {0, 1}:
        raise _several_documents("attention_mask")
    kept = [i for i, real in enumerate(is_real) if real]
    _drop_neutral_lists(fields, kept, len(tokens))
    targets = [labels[i] != _IGNORED_LABEL and all(mask[i] for mask in masks) for i in kept]
    if not any(targets[1:]):
        return LeftOut("with no label to learn")
    return Ids([tokens[i] for i in kept], [False, *targets[1:]])


def _drop_neutral_lists(fields: dict[str, Any], kept: list[int], length: int) -> None:
    """Refuse any other list of numbers that could pack or weigh the ids, and drop the rest.

    `kept` has the positions that are not padding, of `length` in all.
    """
    for name in meaningful_fields(fields, excluding=_FROM_A_TOKENIZER):
        values: Any = fields.get(name)
        if isinstance(values, str) and values.lstrip().startswith("["):
            with contextlib.suppress(ValueError):
                values = from_json(values, name)
        if not _is_numbers(values):
            continue
        real = [values[i] for i in kept] if len(values) == length else None
        if name == "position_ids":
            is_neutral = real == list(range(len(kept)))
        elif name in _DOCUMENT_NUMBERS:
            is_neutral = real is not None and all(each == real[0] for each in real)
        elif name in _DOCUMENT_LENGTHS:
            is_neutral = values in ([len(kept)], [0, len(kept)])
        else:
            raise ValueError(
                f"`{name:.60}` has numbers beside `input_ids`, and training would not obey them. "
                "Remove it, and mark what is not to be learned with -100 in `labels`."
            )
        if not is_neutral:
            raise _several_documents(name)
        del fields[name]


def _is_numbers(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, int | float) or _is_numbers(each) for each in value)


def _several_documents(name: str) -> ValueError:
    return ValueError(
        f"`{name}` is not that of one document from its start, and packed documents would attend "
        "to each other. Give each a record of its own."
    )


def _integers(value: Any, name: str) -> list[int]:
    value = from_json(value, f"`{name}`")
    if not isinstance(value, list) or not all(isinstance(each, int) for each in value):
        raise ValueError(f"`{name}` must be a list of integers, not {value!r:.40}.")
    return value


def split_pair(record: Record, always: bool) -> Pair | None:
    """Make a record of each of the two replies, or return None if `record` is not a pair.

    DPO depends only on the difference between the two, in which whatever they share cancels. So a
    prompt that is written out in both need not be told apart from the replies.

    A record that is also complete without `chosen` and `rejected` is a pair only if `always`.
    """
    if not isinstance(record, Mapping) or not _has_both_replies(record):
        return None
    fields = without_nulls(to_plain(record))
    if not _has_both_replies(fields):
        return None
    for name in _CONVERSATION_FIELDS:
        roles = _roles(fields.get(name))
        if roles and roles[-1] in ("user", "human"):
            fields["prompt"] = _messages_if_any(fields.pop(name))
    if format_of(fields) != "pair" and not always:
        return None

    chosen = _messages_if_any(fields.pop("chosen"))
    rejected = _messages_if_any(fields.pop("rejected"))
    unused = []
    for name in _REPLY_FIELDS:
        if name in fields and _messages_if_any(fields.pop(name)) != chosen:
            unused.append(name)
    if "prompt" not in fields and "question" in fields:
        fields["prompt"] = fields.pop("question")
    return Pair(_with_reply(fields, chosen), _with_reply(fields, rejected), unused)


def _has_both_replies(fields: Mapping[str, Any]) -> bool:
    return "chosen" in fields and "rejected" in fields


def _with_reply(fields: dict[str, Any], reply: Any) -> Record:
    """The rest of a pair's fields and one of its replies, as a record in an ordinary format."""
    roles = _roles(reply)
    if roles and roles[0] not in ("assistant", "model", "gpt"):  # it has the prompt in it
        return fields | {"messages": reply}
    if "prompt" in fields:
        return fields | {"prompt": _messages_if_any(fields["prompt"]), "completion": reply}
    if "instruction" in fields:
        return fields | {"output": reply}
    if roles:
        return fields | {"messages": reply}
    return fields | {"text": reply}


def _messages_if_any(value: Any) -> Any:
    """A list of messages if `value` is one or several, perhaps as JSON in a cell. Else `value`."""
    try:
        parsed = from_json(value, "")
    except ValueError:
        return value
    items = parsed if isinstance(parsed, list) else [parsed]
    if items and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in items):
        return items
    return value


def _roles(value: Any) -> list[Any]:
    messages = _messages_if_any(value)
    if not isinstance(messages, list):
        return []
    return [each.get("role", each.get("from")) for each in messages if isinstance(each, dict)]
