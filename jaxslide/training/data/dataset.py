"""A whole training file as examples, with notes on whatever is left out, cut or ignored."""

import array
import collections
import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_BATCH_TOKENS, MAX_ROWS
from jaxslide.storage.paths import PathLike, local_copy, stored_path
from jaxslide.text.files import (
    Contents,
    read_records,
    read_texts,
)
from jaxslide.text.vocabulary import Vocabulary, vocabulary_of
from jaxslide.training.data.examples import (
    Example,
    encode_record,
)
from jaxslide.training.data.records import Record, form_of
from jaxslide.training.losses import Batch

Data = PathLike | Iterable[Record]
"""A file of JSON Lines, JSON, CSV, Parquet or plain text, or the records themselves."""

_MOST_NOTES = 50  # a file could have another field in every record


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Examples laid end to end, at five bytes a token. `spans` has the start and end of each.

    If they are the chosen replies of pairs, `rejected` has the others.
    """

    tokens: Int[np.ndarray, " all"]
    targets: Bool[np.ndarray, " all"]
    spans: Int[np.ndarray, "examples 2"]
    rejected: "Examples | None" = None

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        start, end = self.spans[index]
        return Example(self.tokens[start:end].tolist(), self.targets[start:end].tolist())

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def take(self, indices: Int[np.ndarray, " taken"]) -> Self:
        rejected = None if self.rejected is None else self.rejected.take(indices)
        return dataclasses.replace(self, spans=self.spans[indices], rejected=rejected)

    def count_targets(self) -> int:
        return sum(int(np.count_nonzero(self.targets[start:end])) for start, end in self.spans)


class Note(NamedTuple):
    """How many records something applies to, and the place of the first."""

    records: int
    first: str


class Dataset(NamedTuple):
    examples: Examples
    notes: dict[str, Note]


def read_dataset(
    data: Data, tokenizer: Tokenizer, max_length: int, vocab_size: int, pairs: bool = False
) -> Dataset:
    """Encode a whole file or list. Over-long text is split, and anything else over-long is cut."""
    vocabulary, name = vocabulary_of(tokenizer), name_of(data)
    tokens, targets, ends = array.array("i"), bytearray(), array.array("q", [0])
    notes: dict[str, Note] = {}
    num_examples = num_pairs = 0
    for place, record in _placed_records(data):
        try:
            example, its_notes, spells_control, rejected = encode_record(vocabulary, record, pairs)
            pieces = [each for each in (example, rejected) if each]
            if (largest := max((max(each.tokens) for each in pieces), default=0)) >= vocab_size:
                raise ValueError(f"Token id {largest} is outside the model's vocabulary.")
            num_examples, num_pairs = num_examples + bool(example), num_pairs + bool(rejected)
            check_not_mixed(num_examples, num_pairs)
        except ValueError as error:
            raise ValueError(f"{name}, {place}: {error}") from None

        if any(len(each.tokens) > max_length for each in pieces):
            pieces, treatment = _shortened(vocabulary, pieces, max_length)
            its_notes.append(f"longer than --max-length {max_length} and {treatment}")
        for piece in pieces:
            tokens.extend(piece.tokens)
            targets.extend(piece.targets)
            ends.append(len(tokens))
        for note in [*its_notes, _spelled_note(vocabulary)] if spells_control else its_notes:
            if note not in notes and len(notes) >= _MOST_NOTES and note.endswith("not used"):
                note = "with other fields, which are not used"
            count, first = notes.get(note, (0, place))
            notes[note] = Note(count + 1, first)

    if not tokens:
        reasons = [f"{note.records} {text}" for text, note in notes.items() if "left out" in text]
        raise ValueError(f"{name} has no examples{': ' if reasons else ''}{'; '.join(reasons)}.")
    spans = np.stack([ends[:-1], ends[1:]], axis=1)
    examples = Examples(np.frombuffer(tokens, np.intc), np.frombuffer(targets, bool), spans)
    if num_pairs:  # chosen and rejected replies alternate
        worse = dataclasses.replace(examples, spans=spans[1::2])
        examples = dataclasses.replace(examples, spans=spans[::2], rejected=worse)
    return Dataset(examples, notes)


def _spelled_note(vocabulary: Vocabulary) -> str:
    return (
        f"with text that spells a token like {vocabulary.chat_format.start_of_turn}, which is "
        "learned as plain text; for chats, use `messages`, or begin each `text` with "
        f"{vocabulary.bos}"
    )


def name_of(data: Data) -> str:
    return str(data) if isinstance(data, str | os.PathLike) else "The data"


def _placed_records(data: Data) -> Iterator[tuple[str, Record]]:
    if isinstance(data, str | os.PathLike):
        return read_records(local_copy(stored_path(data)), EXAMPLES)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ValueError(f"The data must be a file or a list of records, not {data!r:.60}.")
    return ((f"record {index}", record) for index, record in enumerate(data))


def _shortened(
    vocabulary: Vocabulary, sides: list[Example], length: int
) -> tuple[list[Example], str]:
    """An over-long example or pair, split, cut or left out, and which of those was done."""
    tokens, targets = sides[0]
    if len(sides) == 1 and all(targets[1:]) and vocabulary.piece(tokens[0]) == vocabulary.bos:
        pieces = (tokens[start : start + length - 1] for start in range(1, len(tokens), length - 1))
        return [Example([tokens[0], *p], [False] + [True] * len(p)) for p in pieces], "split"
    cut = [Example(side.tokens[:length], side.targets[:length]) for side in sides]
    if all(any(side.targets) for side in cut) and cut[1:] != cut[:1]:
        return cut, "cut short"
    return [], "left out"


def hold_out(examples: Examples, seed: int) -> tuple[Examples, Examples | None]:
    """The examples to train on, and a tenth of them, up to 64, for validation. That may be none."""
    count = min(len(examples) // 10, 64)
    if count == 0:
        return examples, None
    order = np.random.default_rng(seed).permutation(len(examples))
    return examples.take(order[count:]), examples.take(order[:count])


def show_targets(tokenizer: Tokenizer, example: Example) -> str:
    """The example's text with [[ and ]] around what is learned, and long stretches shortened."""
    spell, stretches = vocabulary_of(tokenizer).spell, []
    for is_target, pairs in itertools.groupby(zip(*example, strict=True), lambda pair: pair[1]):
        text = spell([token for token, _ in pairs])
        if len(text) > 500:
            text = f"{text[:200]} ... {len(text) - 400} more characters ... {text[-200:]}"
        stretches.append(f"[[{text}]]" if is_target else text)
    if len(stretches) > 9:
        stretches[8:] = [f"\n... and {len(stretches[8:]) // 2} more replies"]
    return "".join(stretches)


EXAMPLES = Contents(
    is_record=form_of,
    is_surely_record=lambda names: form_of(names) != "text",
    columns="`prompt` and `completion`, or `text`",
    read_plain_text=read_texts,
)


def make_batch(
    tokenizer: Tokenizer,
    records: Iterable[Record],
    *,
    length: int | None = None,
    pairs: bool = False,
) -> Batch:
    """Encode records for `train_step` or `loss`.

    Of a conversation, only the assistant's turns and their end markers are targets. A record that
    is marked as not to be learned gets no row. A warning counts such records, and names any fields
    that were not used.

    Args:
        tokenizer: The model's tokenizer.
        records: Any iterable of strings or dicts, such as a `datasets.Dataset`. A dict has
            `messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`,
            `text`, or `input_ids` and `labels`. If all have `chosen` and `rejected`, the batch is
            one of pairs, for DPO.
        length: Cut or pad every row to this. None pads to a power of two, so few shapes compile.
        pairs: Take `chosen` and `rejected` even from records that have another form as well.
    """
    if isinstance(records, str | Mapping):
        raise ValueError(
            "make_batch takes a list of records. For one record, pass [record]; for some rows of "
            "a Dataset, pass dataset.select(indices), since a slice of one is a dict of columns."
        )
    vocabulary = vocabulary_of(tokenizer)
    examples: list[Example] = []
    rejected: list[Example] = []
    counts: collections.Counter[str] = collections.Counter()
    for index, record in enumerate(records):
        check_count("The number of records in a batch", index + 1, 1, MAX_ROWS)
        try:
            example, notes, _, worse = encode_record(vocabulary, record, pairs)
            examples += [example] if example else []
            rejected += [worse] if worse else []
            check_not_mixed(len(examples), len(rejected))
        except ValueError as error:
            raise ValueError(f"Record {index}: {error}") from None
        counts.update(notes)
    summary = "; ".join(f"{count} {note}" for note, count in counts.items())
    if counts and not examples:
        raise ValueError(f"No record is left to learn from: {summary}.")
    if counts:
        warnings.warn(f"Among these records: {summary}.", stacklevel=2)
    return collate(examples, length, rejected)


def check_not_mixed(num_examples: int, num_pairs: int) -> None:
    if num_pairs not in (0, num_examples):
        raise ValueError(
            "Some records have `chosen` and `rejected`, and others do not. DPO and supervised "
            "training have different losses, so run one after the other."
        )


def collate(
    examples: Sequence[Example], length: int | None = None, rejected: Sequence[Example] = ()
) -> Batch:
    if not examples:
        raise ValueError("A batch needs at least one record.")
    if length is None:
        length = bucket(max(len(example.tokens) for example in [*examples, *rejected]), minimum=16)
    shape = (len(examples), check_count("length", length, 2))
    check_count("The batch's rows times its length", shape[0] * shape[1], 1, MAX_BATCH_TOKENS)
    tokens: Any = np.zeros(shape, np.int32)
    targets: Any = np.zeros(shape, bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = example.tokens[:length]
        targets[row, : len(example.tokens)] = example.targets[:length]
    return Batch(tokens, targets, rejected=collate(rejected, length) if rejected else None)
