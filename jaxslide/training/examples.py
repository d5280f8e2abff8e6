"""Training records to ids, with the tokens to learn marked."""

import bisect
import collections
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_BATCH_TOKENS, MAX_ROWS
from jaxslide.text.encoding import encode_rendered, is_rendered, leading_bos, render
from jaxslide.text.rendering import render_messages
from jaxslide.text.vocabulary import Rendered, Vocabulary, any_of, vocabulary_of
from jaxslide.training.dialogues import Dialogue
from jaxslide.training.fields import LeftOut
from jaxslide.training.losses import Batch
from jaxslide.training.pairs import split_pair
from jaxslide.training.records import Ids, Record, Text, read_record
from jaxslide.training.targets import reply_spans


class Example(NamedTuple):
    tokens: list[int]
    targets: list[bool]


class Encoded(NamedTuple):
    """A record as an example, with notes for the user.

    Attributes:
        example: None if the record is left out.
        notes: Each reads well after a count of records, as in "3 with a false `label`, left out".
        spells_control: Whether some of its text spells a control token, and is learned as text.
        rejected: If the record is a pair, its worse reply. `example` is then the chosen one.
    """

    example: Example | None
    notes: list[str]
    spells_control: bool = False
    rejected: Example | None = None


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


def encode_record(vocabulary: Vocabulary, record: Record, pairs: bool = False) -> Encoded:
    """With `pairs`, `chosen` and `rejected` count even in a record that has another form too."""
    if (pair := split_pair(record, always=pairs)) is None:
        return _encode_single(vocabulary, record)
    records, unused = pair
    chosen, rejected = (_encode_single(vocabulary, each) for each in records)
    notes = [*dict.fromkeys(chosen.notes + rejected.notes), *map(_unused_note, unused)]
    if not chosen.example or not rejected.example:
        return Encoded(None, notes)
    if chosen.example == rejected.example:
        return Encoded(None, ["with the same `chosen` and `rejected`, left out"])
    spells_control = chosen.spells_control or rejected.spells_control
    return Encoded(chosen.example, notes, spells_control, rejected.example)


def _unused_note(name: str) -> str:
    if name == "rejected":
        return "with a field `rejected`, which without --dpo-beta (pairs=) is not used"
    return f"with a field `{name}`, which is not used"


def _encode_single(vocabulary: Vocabulary, record: Record) -> Encoded:
    content, unused = read_record(record, vocabulary)
    match content:
        case LeftOut(reason):
            return Encoded(None, [f"{reason}, left out"])
        case Ids(tokens, targets):
            check_count("The largest of `input_ids`", max(tokens), 0, np.iinfo(np.int32).max)
            encoded = Encoded(Example(tokens, targets), [])
        case Text():
            encoded = _encode_text(vocabulary, content)
        case Dialogue():
            encoded = _encode_dialogue(vocabulary, content)
    _check_no_image(vocabulary, encoded, is_ids=isinstance(content, Ids))
    encoded.notes.extend(map(_unused_note, unused))
    return encoded


def _check_no_image(vocabulary: Vocabulary, encoded: Encoded, is_ids: bool) -> None:
    """In rendered text an image is its first marker, and in ids it is its own tokens."""
    markers = [vocabulary.chat_format.image_token]
    if not is_ids:
        markers.append(vocabulary.chat_format.start_of_image)
    for marker in markers:
        if encoded.example and vocabulary.controls.get(marker) in encoded.example.tokens:
            raise ValueError(f"The record has {marker}, and training takes only text. Remove it.")


def _encode_dialogue(vocabulary: Vocabulary, dialogue: Dialogue) -> Encoded:
    """A reply begins with a new token, as in generation, where its prompt is encoded alone."""
    messages, learned, tools, arguments = dialogue
    rendering = render_messages(vocabulary, messages, "closed", tools, arguments)
    replies = list(reply_spans(vocabulary, rendering, learned))
    ids, spans = vocabulary.encode(rendering.rendered, cuts=[start for start, _ in replies])
    targets = [False] * len(ids)
    for start, end in replies:
        first = bisect.bisect_right(spans, start, key=lambda span: span[1])
        last = bisect.bisect_left(spans, end, key=lambda span: span[0])
        targets[first:last] = [True] * (last - first)

    bos, skipped = leading_bos(vocabulary, ids)
    example = Example(bos + ids[skipped:], [False] * len(bos) + targets[skipped:])
    notes = [
        f"with a field `{name}` in a message, which is not used"
        for name in sorted(rendering.unused_fields)
    ]
    return Encoded(example, notes, _spells_control(vocabulary, rendering.rendered))


def _encode_text(vocabulary: Vocabulary, content: Text) -> Encoded:
    prompt, text = content
    if prompt is not None and is_rendered(vocabulary, prompt):
        return _encode_after_rendered(vocabulary, prompt, text)
    written = vocabulary.plain(text, allowed=vocabulary.reply_tokens)
    if prompt is None:
        if is_rendered(vocabulary, text):
            written = render(vocabulary, text)
        ids, num_context = encode_rendered(vocabulary, written), 1
    else:
        context = encode_rendered(vocabulary, render(vocabulary, prompt))
        ids, num_context = context + vocabulary.encode(written).ids, len(context)
    ids = _ended(vocabulary, ids)
    example = Example(ids, [i >= num_context for i in range(len(ids))])
    return Encoded(example, [], _spells_control(vocabulary, written))


def _encode_after_rendered(vocabulary: Vocabulary, prompt: str, reply: str) -> Encoded:
    """The markers that begin and end the reply are real, whichever of the two fields has them."""
    template, ends = vocabulary.template, list(vocabulary.stop_tokens.values())
    if (header := template.start_of_reply) and reply.startswith(header):
        prompt, reply = prompt + header, reply.removeprefix(header)
    # A turn ends as those of the prompt do. Of several markers, generation stops at the first.
    end = next(reversed(any_of([*ends, *vocabulary.stop_strings]).findall(prompt)), None)
    while last := next(
        (each for each in [end, *ends] if each and reply.rstrip().endswith(each)), None
    ):
        reply, end = reply.rstrip().removesuffix(last), last

    context = encode_rendered(vocabulary, render(vocabulary, prompt))
    written = vocabulary.plain(reply, allowed=vocabulary.reply_tokens)
    ids = context + vocabulary.encode(written).ids
    ids = ids + vocabulary.encode(Rendered(end, end)).ids if end else _ended(vocabulary, ids)
    targets = [i >= len(context) for i in range(len(ids))]
    after = template.after_last_reply.partition(end)[2] if end else ""
    closing = vocabulary.encode(Rendered(after, after)).ids
    example = Example(ids + closing, targets + [False] * len(closing))
    return Encoded(example, [], _spells_control(vocabulary, written))


def _ended(vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """`ids` with a token to stop at, unless rendered text brings its own."""
    end = vocabulary.end_of_text
    last_two_after_bos = ids[1:][-2:]  # a newline may follow the marker
    if end is None or any(vocabulary.piece(t) in vocabulary.markers for t in last_two_after_bos):
        return ids
    return [*ids, end]


def _spells_control(vocabulary: Vocabulary, rendered: Rendered) -> bool:
    if rendered.text == rendered.guarded:
        return False
    return vocabulary.pattern.findall(rendered.text) != vocabulary.pattern.findall(rendered.guarded)
