"""A tokenizer's control tokens, and the encoding and decoding of the text between them."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.limits import MAX_CHARACTERS
from jaxslide.text.templates import ChatTemplate

_REASONING_TAGS = {"<think>", "</think>"}  # templates write them between turns, but so do replies
_LONG_TEXT = 2**15  # characters, which take about 10 ms
_STAND_IN = ";"  # no template escapes it, and it sorts like "<"


class Rendered(NamedTuple):
    """The text that a model is to read.

    Attributes:
        text: The text.
        guarded: The same, with a stand-in for a character of each control token that is only text.
    """

    text: str
    guarded: str


class Encoding(NamedTuple):
    """Ids, and the span of characters that each one covers."""

    ids: list[int]
    spans: list[tuple[int, int]]


class Vocabulary:
    """What jaxslide needs to know about a tokenizer. Get it from `vocabulary_of`.

    Attributes:
        template: The chat template.
        chat_format: What its control tokens mean.
        controls: The id of each token that users' text never becomes: the special tokens, and the
            added tags that the template writes.
        markers: The control tokens that give a conversation its structure: BOS, EOS, and those of
            turns, images and tools' results. Not even a reply's text becomes one.
        reply_tokens: The other control tokens, such as `<think>`. These are part of a reply.
        unseen: The spelling of each id that is left out of decoded text: the markers.
        end_of_text: The id that ends a plain text, which training teaches, if there is one.
        stop_tokens: The spelling of each id that ends a reply to a message.
        stop_strings: What ends a reply where the template has no token for that.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = template = ChatTemplate(tokenizer)
        self.bos, self.eos = tokenizer.bos_token, tokenizer.eos_token
        added = dict(sorted(tokenizer.backend_tokenizer.get_added_tokens_decoder().items()))

        self.chat_format = chat_format = chat_format_of({each.content for each in added.values()})
        known = {*chat_format.special_tokens, *chat_format.tools.in_prompts}
        named = {self.bos, self.eos, tokenizer.pad_token, tokenizer.unk_token, *known}
        written = f"{template.text} {template.sample}"
        self.controls = {
            token.content: index
            for index, token in added.items()
            if token.special
            or token.content in (*known, *chat_format.tools.in_replies)
            or (re.fullmatch(r"<.+>|\[.+]", token.content) and token.content in written)
        }
        self.pattern = any_of(self.controls)
        in_turns = set(self.pattern.findall(template.sample)) - _REASONING_TAGS
        self.markers = self.controls.keys() & (named | in_turns)
        self.reply_tokens = self.controls.keys() - self.markers
        self.unseen = {index: text for text, index in self.controls.items() if text in self.markers}

        self.end_of_text = self.controls.get(chat_format.eos, self.controls.get(self.eos))
        ends = [self.eos, chat_format.end_of_turn, chat_format.tools.start_of_result]
        for after_reply in (template.after_last_reply, template.between_turns):
            ends += self.pattern.findall(after_reply)[:1]
        self.stop_tokens = {self.controls[end]: end for end in ends if end in self.controls}
        end = template.end_of_reply or template.between_turns.rstrip()
        self.stop_strings = [end] if end and not self.pattern.search(end) else []

        self._control_ids = set(self.controls.values())
        self._plain = _plain_text_tokenizer(tokenizer, added, self._control_ids)

    def plain(self, text: str, allowed: Iterable[str] = ()) -> Rendered:
        """`text`, in which only the `allowed` control tokens are real."""

        def guard(match: re.Match[str]) -> str:
            return match[0] if match[0] in allowed else disguised(match[0])

        return Rendered(text, self.pattern.sub(guard, check_text(text)))

    def encode(self, rendered: Rendered, cuts: Sequence[int] = ()) -> Encoding:
        """No token of text reaches across one of the `cuts`, which are in order."""
        encoding, position = Encoding([], []), 0

        def add_text_up_to(end: int) -> None:
            inside = cuts[bisect.bisect_right(cuts, position) : bisect.bisect_left(cuts, end)]
            for span in itertools.pairwise([position, *inside, end]):
                self._add_text(encoding, rendered.text, *span)

        for match in self.pattern.finditer(check_text(rendered.guarded)):
            add_text_up_to(match.start())
            encoding.ids.append(self.controls[match[0]])
            encoding.spans.append(match.span())
            position = match.end()
        add_text_up_to(len(rendered.text))
        return encoding

    def _add_text(self, encoding: Encoding, text: str, start: int, end: int) -> None:
        if start == end:
            return
        if end - start > _LONG_TEXT:  # this form lets other threads run meanwhile
            (plain,) = self._plain.encode_batch([text[start:end]], add_special_tokens=False)
        else:
            plain = self._plain.encode(text[start:end], add_special_tokens=False)
        if end - start == 1 or self._control_ids.isdisjoint(plain.ids):
            encoding.ids.extend(plain.ids)
            encoding.spans.extend([(start + first, start + last) for first, last in plain.offsets])
        else:  # the merges themselves have built a control token
            self._add_text(encoding, text, start, (start + end) // 2)
            self._add_text(encoding, text, (start + end) // 2, end)

    def decode(self, ids: Sequence[int]) -> str:
        return self.spell([token for token in ids if token not in self.unseen])

    def spell(self, ids: Sequence[int]) -> str:
        """The text with every control token in it."""
        return self._plain.decode(ids, skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self._plain.id_to_token(token) or ""

    @property
    def size(self) -> int:
        return self._plain.get_vocab_size()

    def to_json(self) -> str:
        """In the format of tokenizer.json."""
        return self._plain.to_str()


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    # Reading Gemma's 6,000 added tokens takes 16 ms, so a change is noticed by cheaper signs.
    piece = tokenizer.backend_tokenizer.id_to_token
    size = bisect.bisect(range(2**24), False, key=lambda index: piece(index) is None)
    signs = (size, str(tokenizer.chat_template), tokenizer.eos_token, *tokenizer.all_special_tokens)
    return _vocabulary_of(tokenizer, signs)


@functools.lru_cache(maxsize=4)
def _vocabulary_of(tokenizer: Tokenizer, signs: tuple[object, ...]) -> Vocabulary:
    return Vocabulary(tokenizer)


def _plain_text_tokenizer(
    tokenizer: Tokenizer, added: dict[int, tokenizers.AddedToken], controls: set[int]
) -> tokenizers.Tokenizer:
    """One that reads control tokens as text. It shares the tokenizer's vocabulary and merges.

    transformers' `split_special_tokens` sets a flag on the tokenizer, where other threads reset it.
    """
    backend = tokenizer.backend_tokenizer
    plain = tokenizers.Tokenizer(backend.model)
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        if getattr(backend, stage) is not None:
            setattr(plain, stage, getattr(backend, stage))
    for index in controls:
        added[index].special = True
    plain.add_tokens(list(added.values()))  # in order, so that they get the same ids
    plain.encode_special_tokens = True
    return plain


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `strings`, and nothing if there are none."""
    longest_first = sorted(strings, key=lambda string: (-len(string), string))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def disguised(text: str) -> str:
    """`text` with a stand-in for its first character, so that no control token begins there."""
    return _STAND_IN + text[1:]


def is_disguise_of(guarded: str, text: str) -> bool:
    """Whether the two differ only where `guarded` has a stand-in."""
    position = 0
    for part in guarded.split(_STAND_IN):
        if not text.startswith(part, position):
            return False
        position += len(part) + 1
    return len(guarded) == len(text)


def check_text(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
        ) from None
    return text
