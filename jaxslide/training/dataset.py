"""A whole training file as examples, with an account of all that is not learned as written."""

import array
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.storage.files import PathLike, local_copy, stored_path
from jaxslide.text.vocabulary import Vocabulary, vocabulary_of
from jaxslide.training.examples import Example, encode_record
from jaxslide.training.files import read_records

_SPELLED = (
    "with text that spells a token like <start_of_turn>, which is learned as plain text; for "
    "chats, use `messages`, or begin each `text` with <bos>"
)
_MOST_NOTES = 50  # a file could have another field in every record


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Examples laid end to end, at five bytes a token. `spans` has the start and end of each."""

    tokens: Int[np.ndarray, " all"]
    targets: Bool[np.ndarray, " all"]
    spans: Int[np.ndarray, "examples 2"]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        start, end = self.spans[index]
        return Example(self.tokens[start:end].tolist(), self.targets[start:end].tolist())

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def take(self, indices: Int[np.ndarray, " taken"]) -> Self:
        return dataclasses.replace(self, spans=self.spans[indices])

    def count_targets(self) -> int:
        return sum(int(np.count_nonzero(self.targets[start:end])) for start, end in self.spans)


class Note(NamedTuple):
    """How many records something applies to, and the place of the first."""

    records: int
    first: str


class Dataset(NamedTuple):
    examples: Examples
    notes: dict[str, Note]


def read_dataset(path: PathLike, tokenizer: Tokenizer, max_length: int, vocab_size: int) -> Dataset:
    """Encode a whole file. Over-long text is split, and an over-long conversation is cut."""
    vocabulary = vocabulary_of(tokenizer)
    tokens, targets, ends = array.array("i"), bytearray(), array.array("q", [0])
    notes: dict[str, Note] = {}
    for place, record in read_records(local_copy(stored_path(path))):
        try:
            example, its_notes, spells_control = encode_record(vocabulary, record)
            if example and max(example.tokens) >= vocab_size:
                raise ValueError(
                    f"Token id {max(example.tokens)} is outside the model's vocabulary."
                )
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}") from None

        pieces = [example] if example else []
        if example and len(example.tokens) > max_length:
            pieces, treatment = _shortened(vocabulary, example, max_length)
            its_notes.append(f"longer than --max-length {max_length} and {treatment}")
        for piece in pieces:
            tokens.extend(piece.tokens)
            targets.extend(piece.targets)
            ends.append(len(tokens))
        for note in [*its_notes, _SPELLED] if spells_control else its_notes:
            if note not in notes and len(notes) >= _MOST_NOTES and note.endswith("not used"):
                note = "with other fields, which are not used"
            count, first = notes.get(note, (0, place))
            notes[note] = Note(count + 1, first)

    if not tokens:
        reasons = [f"{note.records} {text}" for text, note in notes.items() if "left out" in text]
        raise ValueError(f"{path} has no examples{': ' if reasons else ''}{'; '.join(reasons)}.")
    spans = np.stack([ends[:-1], ends[1:]], axis=1)
    examples = Examples(np.frombuffer(tokens, np.intc), np.frombuffer(targets, bool), spans)
    return Dataset(examples, notes)


def _shortened(vocabulary: Vocabulary, example: Example, length: int) -> tuple[list[Example], str]:
    tokens, targets = example
    if all(targets[1:]) and vocabulary.piece(tokens[0]) == vocabulary.bos:
        pieces = (tokens[start : start + length - 1] for start in range(1, len(tokens), length - 1))
        return [Example([tokens[0], *p], [False] + [True] * len(p)) for p in pieces], "split"
    if any(targets[:length]):
        return [Example(tokens[:length], targets[:length])], "cut short"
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
