"""The forms of a training record, each read as a conversation, as text or as ids."""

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
"""One example to learn: plain text, or a dict in one of the forms that `make_batch` lists."""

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
_DOCUMENT_NUMBERS = ("segment_ids", "token_type_ids", "document_ids", "seq_idx")
_DOCUMENT_LENGTHS = ("seq_lengths", "seq_lens", "cu_seqlens")
_FROM_A_TOKENIZER = ("special_tokens_mask", "offset_mapping", "word_ids", "length")
_MEDIA = ("image", "images", "image_url", "audio", "video")
_IGNORED_LABEL = -100


class Text(NamedTuple):
    """Text to learn, after a context that is not learned."""

    context: str | None
    text: str


class Ids(NamedTuple):
    tokens: list[int]
    targets: list[bool]


def form_of(fields: Collection[str]) -> str | None:
    return next((form for form, needed in _FORMS.items() if needed.issubset(fields)), None)


def read_record(
    record: Record, vocabulary: Vocabulary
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
    form = _form_to_read(fields, vocabulary.template.exists)
    media = [name for name in meaningful_fields(fields, ()) if name in _MEDIA]
    if media and form != "text":
        raise ValueError(f"The record has `{media[0]}`, and training takes only text. Remove it.")

    # Each reader takes the fields that it uses out of `fields`.
    content: Dialogue | Text | Ids | LeftOut
    if form in ("labels", "input_ids"):
        content = _ids(fields)
        fields.pop("text", None)  # what the ids were made from
    elif form == "text":
        content = _text_record(fields, vocabulary)
    elif form == "completion":
        content = _completion(fields, fields.pop("prompt"), fields.pop("completion"), vocabulary)
    elif form == "instruction":
        content = _alpaca(fields, vocabulary)
    else:
        content = read_dialogue(fields, [], messages_of(fields.pop(form), form, fields))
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
    if not is_true(fields.pop("weight", 1), "`weight`"):
        return "with a `weight` of 0"
    return None


def _text_record(fields: dict[str, Any], vocabulary: Vocabulary) -> Dialogue | Text | LeftOut:
    text = check_string(fields.pop("text"), "text")
    for name in ("prompt", "system"):
        if isinstance(fields.get(name), str) and fields[name].strip() in text:
            del fields[name]
    if "prompt" in fields:  # and not in the text, which can then only be what follows it
        return _completion(fields, fields.pop("prompt"), text, vocabulary)
    if "system" in fields:
        raise ValueError("`system` needs a conversation, and this is a `text`. Use `messages`.")
    _check_has_bos_if_rendered(vocabulary, text, "text")
    return Text(None, text)


def _check_has_bos_if_rendered(vocabulary: Vocabulary, text: str, name: str) -> None:
    """Whole turns in plain text would be learned letter by letter, or put in another turn."""
    ends = set(vocabulary.stop_tokens.values())
    first = vocabulary.pattern.match(text.lstrip())
    opens_a_turn = first is not None and first[0] in vocabulary.markers - ends
    if opens_a_turn and any(end in text for end in ends) and not is_rendered(vocabulary, text):
        raise ValueError(
            f"`{name}` has the turns of a chat template already. Begin it with {vocabulary.bos} to "
            "have it read as rendered, or take the markers out and let the template add them."
        )


def _alpaca(fields: dict[str, Any], vocabulary: Vocabulary) -> Dialogue | Text | LeftOut:
    prompt, output = check_string(fields.pop("instruction"), "instruction"), fields.pop("output")
    if isinstance(output, str) and not output.strip():  # as some of the original Alpaca's are
        return LeftOut("with an empty `output`")
    if str(given := fields.pop("input", "")).strip():
        prompt += "\n\n" + check_string(given, "input")
    history = from_json(fields.pop("history", None) or [], "`history`")
    if not history:
        return _completion(fields, prompt, check_string(output, "output"), vocabulary)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("`history` must be a list of [instruction, output] pairs.")
    messages = []
    for question, answer in [*history, [prompt, output]]:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    return read_dialogue(fields, [], messages)


def _completion(
    fields: dict[str, Any], prompt: Any, completion: Any, vocabulary: Vocabulary
) -> Dialogue | Text | LeftOut:
    if isinstance(prompt, str) and is_rendered(vocabulary, prompt):
        return _after_rendered_prompt(fields, prompt, completion)
    if isinstance(prompt, str):
        _check_has_bos_if_rendered(vocabulary, prompt, "prompt")
    if not vocabulary.template.exists and not isinstance(prompt, list):
        context = filter(None, [pop_system_prompt(fields), check_string(prompt, "prompt")])
        return Text("\n\n".join(context), check_string(completion, "completion"))

    def as_messages(value: Any, name: str, role: str) -> list[dict[str, Any]]:
        if isinstance(value, list):
            return messages_of(value, name, fields)
        return [{"role": role, "content": check_string(value, name)}]

    context_messages = as_messages(prompt, "prompt", "user")
    return read_dialogue(
        fields, context_messages, as_messages(completion, "completion", "assistant")
    )


def _after_rendered_prompt(fields: dict[str, Any], prompt: str, completion: Any) -> Text:
    if (system := pop_system_prompt(fields)) and system.strip() not in prompt:
        raise ValueError("`prompt` is rendered already, so `system` has no place. Put it inside.")
    if isinstance(completion, list):
        raise ValueError("`prompt` is rendered already, so its reply must be text, not messages.")
    return Text(prompt, check_string(completion, "completion"))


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
    if not set(is_real) <= {0, 1}:
        raise _several_documents("attention_mask")
    kept = [i for i, real in enumerate(is_real) if real]
    _drop_neutral_lists(fields, kept, len(tokens))
    targets = [labels[i] != _IGNORED_LABEL and all(mask[i] for mask in masks) for i in kept]
    if not any(targets[1:]):
        return LeftOut("with no label to learn")
    return Ids([tokens[i] for i in kept], [False, *targets[1:]])


def _drop_neutral_lists(fields: dict[str, Any], kept: list[int], length: int) -> None:
    """Any other list of numbers beside ids may pack or weigh them, so it must say nothing."""
    for name in list(meaningful_fields(fields, _FROM_A_TOKENIZER)):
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


_SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_OTHER_REPLIES = (*_CONVERSATIONS, "completion", "output", "text", "input_ids", "labels")
_ASSISTANT = ("assistant", "model", "gpt")


def split_pair(record: Record, always: bool) -> tuple[list[Record], list[str]] | None:
    """The record with each of its two replies and the fields left out, or None if it is no pair.

    A record that is also complete without its pair is a pair only if `always`.
    """
    if not isinstance(record, Mapping) or not all(side in record for side in _SIDES):
        return None
    fields = without_nulls(to_plain(record))
    if not all(side in fields for side in _SIDES):
        return None
    for name in _CONVERSATIONS:
        if _roles(fields.get(name))[-1:] in (["user"], ["human"]):
            fields["prompt"] = _parsed(fields.pop(name))
    if form_of(fields) != "pair" and not always:
        return None

    replies = [_parsed(fields.pop(side)) for side in _SIDES]
    others = {name: fields.pop(name) for name in _OTHER_REPLIES if name in fields}
    if "prompt" not in fields and "question" in fields:
        fields["prompt"] = fields.pop("question")
    unused = [name for name, value in others.items() if _parsed(value) != replies[0]]
    return [fields | _as_fields(reply, fields) for reply in replies], unused


def _as_fields(reply: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if (roles := _roles(reply)) and roles[0] not in _ASSISTANT:
        return {"messages": reply}
    if "prompt" in fields:
        return {"prompt": _parsed(fields["prompt"]), "completion": reply}
    if "instruction" in fields:
        return {"output": reply}
    return {"messages" if roles else "text": reply}


def _parsed(value: Any) -> Any:
    """Messages as a list, also from one message or from the JSON in a table's cell."""
    with contextlib.suppress(ValueError):
        found = from_json(value, "")
        found = [found] if isinstance(found, dict) else found
        is_list = isinstance(found, list) and all(isinstance(each, dict) for each in found)
        if is_list and found and all(each.keys() & {"role", "from"} for each in found):
            return found
    return value


def _roles(value: Any) -> list[Any]:
    messages = _parsed(value)
    if not isinstance(messages, list):
        return []
    return [each.get("role", each.get("from")) for each in messages if isinstance(each, dict)]
