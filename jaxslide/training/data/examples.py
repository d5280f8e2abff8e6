"""Training records to ids, with the tokens to learn marked."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxslide.core.checks import check_count
from jaxslide.text.encoding import encode_rendered, is_rendered, leading_bos, render
from jaxslide.text.rendering import Rendering, render_messages
from jaxslide.text.sentinels import without_labels
from jaxslide.text.templates import Ending, shared_start
from jaxslide.text.vocabulary import Rendered, Vocabulary, any_of
from jaxslide.training.data.dialogues import Dialogue, LeftOut
from jaxslide.training.data.records import Ids, Record, Text, read_record, split_pair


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


def reply_spans(
    vocabulary: Vocabulary, rendering: Rendering, replies: list[int]
) -> Iterator[tuple[int, int]]:
    """The characters of each of the messages `replies`, with its end marker."""
    template, (text, guarded) = vocabulary.template, rendering.rendered
    conversation, anchors = rendering.trace
    contexts = _contexts([message["role"] for message in conversation.messages])
    plain_marker = {template.end_of_reply} & set(vocabulary.stop_strings)
    end_marker = any_of([*vocabulary.stop_tokens.values(), *plain_marker])

    def end_of_rendering(last: int, ending: Ending) -> int:
        """How much of the text is also there when the conversation ends at the message `last`."""
        if last in anchors:
            label, anchor = anchors[last]
            near = conversation._replace(
                messages=[conversation.messages[i] for i in contexts[last]]
            )
            _, found, tail = (template.try_render(near, ending) or "").partition(label)
            if found:
                tail = without_labels(tail)
                return anchor + len(shared_start(tail, text[anchor : anchor + len(tail) + 1]))
        start = rendering.conversation._replace(
            messages=rendering.conversation.messages[: last + 1]
        )
        return len(shared_start(template.render(start, ending), text))

    previous_end = 0
    for index in replies:
        if index == 0:
            raise ValueError(
                "Message 1 is a reply to nothing. Remove it, or give it a weight of 0."
            )
        start = end_of_rendering(index - 1, "prompted")
        _, written = anchors.get(index, ("", start))
        _, following = anchors.get(index + 1, ("", len(text)))
        marker = end_marker.search(guarded, written, following)
        end = marker.end() if marker else end_of_rendering(index, "closed")
        if not previous_end <= start < end:
            raise ValueError(
                f"The chat template's text does not show where message {index + 1} is."
            )
        yield start, end
        previous_end = end


def _contexts(roles: list[str]) -> list[list[int]]:
    """For each message, a short conversation that ends in it and that templates accept.

    That is the system prompt, the latest question, and all from the latest reply to that question.
    """
    system = [0] if roles[0] in ("system", "developer") else []
    contexts, question, since = [], 0, 0
    for index, role in enumerate(roles):
        if role == "user":
            question = since = index
        contexts.append(sorted({*system, question, *range(since, index + 1)}))
        if role == "assistant":
            since = index
    return contexts
