"""Training records to ids, with the tokens to learn marked."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_count
from jaxslide.text.control_tokens import control_tokens
from jaxslide.text.encoding import encode, encode_chat, encode_plain
from jaxslide.text.messages import Message
from jaxslide.training.step import Batch

Record = Mapping[str, Any] | str
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "model": "assistant"}


class Example(NamedTuple):
    tokens: list[int]
    targets: list[bool]


def count_targets(examples: Iterable[Example]) -> int:
    return sum(sum(example.targets) for example in examples)


def make_batch(
    tokenizer: Tokenizer, records: Iterable[Record], *, length: int | None = None
) -> Batch:
    """Encode records for `train_step` or `loss`.

    Args:
        tokenizer: The model's tokenizer.
        records: Each has `messages`, or `prompt` and `completion`, or `text`, or is a string. Of a
            conversation, only the assistant's turns and their end-of-turn markers are targets.
        length: Cut or pad every row to this. None pads to a power of two, so few shapes compile.
    """
    if isinstance(records, str | Mapping):
        raise ValueError("make_batch takes a list of records. For one record, pass [record].")
    return collate([encode_example(tokenizer, record) for record in records], length)


def collate(examples: Sequence[Example], length: int | None = None) -> Batch:
    if not examples:
        raise ValueError("A batch needs at least one record.")
    if length is None:
        length = bucket(max(len(example.tokens) for example in examples), minimum=16)
    shape = (len(examples), check_count("length", length, 2))
    tokens: Any = np.zeros(shape, np.int32)
    targets: Any = np.zeros(shape, bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = example.tokens[:length]
        targets[row, : len(example.tokens)] = example.targets[:length]
    return Batch(tokens, targets)


def encode_example(tokenizer: Tokenizer, record: Record) -> Example:
    record = {"text": record} if isinstance(record, str) else record
    if not isinstance(record, Mapping):
        raise ValueError(f"A record must be an object, not {record!r:.40}.")
    given = {key for key, value in record.items() if value is not None}
    if "messages" in given:
        return _conversation(tokenizer, [], _messages(record["messages"]))
    if {"prompt", "completion"} <= given:
        return _completion(tokenizer, record["prompt"], record["completion"])
    if "text" in given:
        ids = _ended(tokenizer, encode(tokenizer, _text(record["text"], "text")))
        return Example(ids, [i > 0 for i in range(len(ids))])
    raise ValueError(
        "A record needs `messages`, or `prompt` and `completion`, or `text`; this one has "
        f"{sorted(given) or 'nothing'}."
    )


def _completion(tokenizer: Tokenizer, prompt: Any, completion: Any) -> Example:
    if isinstance(prompt, list):
        return _conversation(tokenizer, _messages(prompt), _messages(completion))
    prompt, completion = _text(prompt, "prompt"), _text(completion, "completion")
    if tokenizer.chat_template:
        turns: list[Message] = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
        return _conversation(tokenizer, [], turns)
    context = encode(tokenizer, prompt)
    ids = _ended(tokenizer, context + encode_plain(tokenizer, completion))
    return Example(ids, [i >= len(context) for i in range(len(ids))])


def _conversation(tokenizer: Tokenizer, context: list[Message], turns: list[Message]) -> Example:
    """The targets are what the model itself would generate in the assistant's `turns`."""
    messages = context + turns
    replies = [i for i in range(len(context), len(messages)) if messages[i]["role"] == "assistant"]
    if not replies:
        raise ValueError("The conversation has no assistant turn to learn from.")
    ids = encode_chat(tokenizer, messages, add_generation_prompt=False)
    controls = set(control_tokens(tokenizer).values())
    targets = [False] * len(ids)
    for turn in replies:
        prompt = encode_chat(tokenizer, messages[:turn], add_generation_prompt=True)
        shared = zip(prompt, ids, strict=False)
        start = next((i for i, (ours, theirs) in enumerate(shared) if ours != theirs), len(prompt))
        end = next((i + 1 for i in range(start, len(ids)) if ids[i] in controls), len(ids))
        targets[start:end] = [True] * (end - start)
    return Example(ids, targets)


def _ended(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """`ids` with a token to stop at, unless rendered text brings its own."""
    controls = control_tokens(tokenizer)
    end = controls.get("<eos>", tokenizer.eos_token_id)
    last_two_after_bos = ids[1:][-2:]  # a newline may follow the marker
    if end is None or any(token in controls.values() for token in last_two_after_bos):
        return ids
    return [*ids, end]


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise ValueError("Messages must be a list of objects with `role` and `content`.")
    messages: list[Message] = []
    for number, message in enumerate(value, 1):
        role, content = _ROLES.get(str(message.get("role")).lower()), message.get("content")
        if role is None:
            raise ValueError(
                f"Message {number} has the role {message.get('role')!r}; use system, user or "
                "assistant."
            )
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
            parts = [_text(text, f"Each part of message {number}") for text in texts]
            content = [{"type": "text", "text": text} for text in parts]
        elif role != "system" or content != "":
            content = _text(content, f"The content of message {number}")
        messages += [{"role": role, "content": content}] if content else []
    return messages


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a non-empty string, not {value!r:.40}.")
    return value
