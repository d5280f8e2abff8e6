"""Training files: JSON Lines, a JSON array, or plain text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.storage.files import PathLike
from jaxslide.text.control_tokens import control_tokens
from jaxslide.text.files import decode_text
from jaxslide.training.examples import Example, encode_example

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class Dataset(NamedTuple):
    """The examples of a file, and the lines of the records that the user should hear about."""

    examples: list[Example]
    split: list[int]
    cut: list[int]
    dropped: list[int]
    spelled: list[int]  # these spell out a control token, and may have meant the real one


def read_dataset(path: PathLike, tokenizer: Tokenizer, max_length: int, vocab_size: int) -> Dataset:
    """Encode a whole file. Over-long text is split, and an over-long conversation is cut."""
    dataset = Dataset([], [], [], [], [])
    for line, record in _records(Path(path).expanduser()):
        try:
            tokens, targets = encode_example(tokenizer, record)
            if max(tokens) >= vocab_size:
                raise ValueError(f"Token id {max(tokens)} is outside the model's vocabulary.")
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        text = tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)
        if any(control in text for control in control_tokens(tokenizer)):
            dataset.spelled.append(line)
        if len(tokens) <= max_length:
            dataset.examples.append(Example(tokens, targets))
        elif all(targets[1:]):
            dataset.split.append(line)
            for start in range(1, len(tokens), max_length - 1):
                piece = tokens[start : start + max_length - 1]
                dataset.examples.append(Example([tokens[0], *piece], [False] + [True] * len(piece)))
        elif any(targets[:max_length]):
            dataset.cut.append(line)
            dataset.examples.append(Example(tokens[:max_length], targets[:max_length]))
        else:
            dataset.dropped.append(line)
    if dataset.dropped and not dataset.examples:
        raise ValueError(
            f"No reply in {path} begins within {max_length} tokens. Raise --max-length."
        )
    if not dataset.examples:
        raise ValueError(f"{path} has no examples.")
    return dataset


def hold_out(examples: list[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and a tenth of them, up to 64, for validation. That may be none."""
    count = min(len(examples) // 10, 64)
    if count == 0:
        return examples, []
    shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
    return shuffled[count:], shuffled[:count]


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record, with the line on which it begins."""
    if path.suffix.lower() in _TABLES:
        raise ValueError(f"{path} is not JSON Lines, a JSON array or plain text. Convert it first.")
    if not path.exists() or path.is_dir():
        raise ValueError(f"{path} is not a file. Give JSON Lines, a JSON array or plain text.")
    text = decode_text(path.read_bytes(), str(path))
    is_json = path.suffix.lower() in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text)
    line, counted = 1, 0
    try:
        for offset, record in _json_records(text) if is_json else _paragraphs(text):
            line, counted = line + text.count("\n", counted, offset), offset
            yield line, record
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}.") from None


def _paragraphs(text: str) -> Iterator[tuple[int, str]]:
    for match in re.finditer(r"(?:^[^\S\n]*\S.*\n?)+", text, re.MULTILINE):
        yield match.start(), match[0].rstrip()


def _json_records(text: str) -> Iterator[tuple[int, Any]]:
    """The values of an array, or of a sequence such as JSON Lines."""
    decoder = json.JSONDecoder()
    offset, end = 0, len(text.rstrip())
    if text.lstrip().startswith("["):
        if text[end - 1] != "]":
            raise json.JSONDecodeError("The array has no closing ]", text, end)
        offset, end = text.index("[") + 1, end - 1
    while (gap := _BETWEEN_RECORDS.match(text, offset)) and (start := gap.end()) < end:
        try:
            record, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise json.JSONDecodeError(
                f"This record is not valid JSON ({where})", text, start
            ) from None
        yield start, record
