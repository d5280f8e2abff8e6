"""`Vocabulary`: a tokenizer's control tokens, and encoding that keeps them out of users' text."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import tokenizers

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.tokenizer_files import end_of_text
from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.limits import MAX_CHARACTERS
from jaxslide.text.templates import ChatTemplate

_TAG = re.compile(r"<.+>|\[.+]")
_REASONING_TAGS = {"<think>", "</think>"}  # templates write them between turns, but so do replies
_LONG_TEXT = 2**15  # characters, which take about 10 ms
_ESCAPE = ";"  # no template rewrites it, and it sorts like "<"
_ONLY_TEXT = "and jaxslide gives Gemma 4 only text, with no images, audio or video. Leave it out."


@dataclasses.dataclass(frozen=True)
class EscapedText:
    """Text for a model to read, which knows its real control tokens from those it only spells.

    Attributes:
        text: The text as it was written.
        escaped: A copy of the same length, in which only the real control tokens are intact. Each
            of the others has a character overwritten by `escape_start`.
    """

    text: str
    escaped: str

    @classmethod
    def trusted(cls, text: str) -> "EscapedText":
        """Text in which every control token is real."""
        return cls(text, text)

    def __add__(self, other: "EscapedText") -> "EscapedText":
        return EscapedText(self.text + other.text, self.escaped + other.escaped)

    def __getitem__(self, span: slice) -> "EscapedText":
        return EscapedText(self.text[span], self.escaped[span])

    def split(self, control: str) -> list["EscapedText"]:
        """Like `str.split`, but only where the control token is real."""
        parts = []
        start = 0
        for escaped in self.escaped.split(control):
            end = start + len(escaped)
            parts.append(EscapedText(self.text[start:end], escaped))
            start = end + len(control)
        return parts


class TokenizedText(NamedTuple):
    """The ids of a text, and the span of its characters that each one covers."""

    ids: list[int]
    spans: list[tuple[int, int]]


class Vocabulary:
    """What jaxslide needs to know about a tokenizer. Get it from `vocabulary_of`.

    Attributes:
        template: The chat template.
        chat_format: What the control tokens mean.
        bos: The spelling of the BOS token, if there is one.
        controls: The id of each control token, which is one that users' text never becomes. Those
            are the special tokens, the chat format's, and the added tags that the template writes.
        control_pattern: Matches any control token.
        markers: The control tokens that give a conversation its structure: BOS, EOS, and those of
            turns, images and tools' results. Not even a reply's text becomes one.
        reply_tokens: The other control tokens, such as those around a thought or a call. These are
            part of a reply.
        unseen: The spelling of each marker by its id. Decoded text leaves these out.
        end_of_text: The id that ends a plain text, which training teaches, if there is one.
        stop_tokens: The spelling of each id that ends a reply to a message.
        stop_strings: What ends a reply where the template has no token for that.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = dict(sorted(tokenizer.backend_tokenizer.get_added_tokens_decoder().items()))
        self.template = ChatTemplate(tokenizer)
        self.chat_format = chat_format_of({token.content for token in added.values()})
        self.bos = tokenizer.bos_token

        self.controls = self._find_controls(added)
        self.control_pattern = any_of(self.controls)
        self.markers = self._find_markers(tokenizer)
        self.reply_tokens = self.controls.keys() - self.markers
        self.unseen = {index: text for text, index in self.controls.items() if text in self.markers}

        self.end_of_text = next(iter(end_of_text(tokenizer)), None)
        self.stop_tokens = self._find_stop_tokens(tokenizer)
        self.stop_strings = self._find_stop_strings()

        self._control_ids = set(self.controls.values())
        self._plain = _plain_text_tokenizer(tokenizer.backend_tokenizer, added, self._control_ids)

    def _find_controls(self, added: dict[int, tokenizers.AddedToken]) -> dict[str, int]:
        in_format = {*self.chat_format.in_prompts, *self.chat_format.in_replies}
        in_template = f"{self.template.text} {self.template.sample}"
        return {
            token.content: index
            for index, token in added.items()
            if token.special
            or token.content in in_format
            or (_TAG.fullmatch(token.content) and token.content in in_template)
        }

    def _find_markers(self, tokenizer: Tokenizer) -> set[str]:
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        in_format = set(self.chat_format.in_prompts)
        in_turns = set(self.control_pattern.findall(self.template.sample)) - _REASONING_TAGS
        return self.controls.keys() & (named | in_format | in_turns)

    def _find_stop_tokens(self, tokenizer: Tokenizer) -> dict[int, str]:
        chat_format = self.chat_format
        ends = [tokenizer.eos_token, chat_format.end_of_turn, chat_format.tools.start_of_result]
        for after_reply in (self.template.after_last_reply, self.template.between_turns):
            if first_control := self.control_pattern.search(after_reply):
                ends.append(first_control[0])
        return {self.controls[end]: end for end in ends if end in self.controls}

    def _find_stop_strings(self) -> list[str]:
        end = self.template.end_of_reply or self.template.between_turns.rstrip()
        return [end] if end and not self.control_pattern.search(end) else []

    @property
    def header_of_reply(self) -> str:
        """What the template writes to prompt for a reply, without any empty thought after it."""
        prompted = self.template.start_of_reply
        thoughts = self.chat_format.thoughts
        return prompted.partition(thoughts.start)[0] if thoughts else prompted

    def check_reads_images(self) -> None:
        if not self.chat_format.reads_images:
            raise ValueError(f"The prompt has an image, {_ONLY_TEXT}")

    def check_no_unread_media(self, text: EscapedText) -> None:
        """Raise if `text` has a real marker of an image, audio or video that nothing would fill."""
        if marker := any_of(self.chat_format.unread_media).search(text.escaped):
            raise ValueError(f"The prompt has {marker[0]}, {_ONLY_TEXT}")

    def escape(self, text: str, allowed: Collection[str] = ()) -> EscapedText:
        """`text`, in which only the `allowed` control tokens are real."""

        def escape_token(match: re.Match[str]) -> str:
            return match[0] if match[0] in allowed else escape_start(match[0])

        return EscapedText(text, self.control_pattern.sub(escape_token, check_text(text)))

    def encode(self, text: EscapedText, cuts: Sequence[int] = ()) -> TokenizedText:
        """Tokenize `text`. No ordinary token spans one of the `cuts`, which are sorted offsets."""
        result = TokenizedText([], [])

        def add_ordinary_text(start: int, end: int) -> None:
            inside = cuts[bisect.bisect_right(cuts, start) : bisect.bisect_left(cuts, end)]
            for span in itertools.pairwise([start, *inside, end]):
                self._add_span(result, text.text, *span)

        position = 0
        for control in self.control_pattern.finditer(check_text(text.escaped)):
            add_ordinary_text(position, control.start())
            result.ids.append(self.controls[control[0]])
            result.spans.append(control.span())
            position = control.end()
        add_ordinary_text(position, len(text.text))
        return result

    def _add_span(self, result: TokenizedText, text: str, start: int, end: int) -> None:
        """Add `text[start:end]` to `result`, as ordinary tokens only."""
        if start == end:
            return
        if end - start > _LONG_TEXT:  # unlike `encode`, this lets other threads run meanwhile
            (tokens,) = self._plain.encode_batch([text[start:end]], add_special_tokens=False)
        else:
            tokens = self._plain.encode(text[start:end], add_special_tokens=False)
        if end - start == 1 or self._control_ids.isdisjoint(tokens.ids):
            result.ids.extend(tokens.ids)
            result.spans.extend([(start + first, start + last) for first, last in tokens.offsets])
        else:  # the merges themselves have built a control token
            middle = (start + end) // 2
            self._add_span(result, text, start, middle)
            self._add_span(result, text, middle, end)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without the markers."""
        return self.spell([token for token in ids if token not in self.unseen])

    def spell(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with every control token in it."""
        return self._plain.decode(ids, skip_special_tokens=False)

    def piece(self, token: int) -> str:
        """The vocabulary's own entry for an id, such as "▁the" or "<0x0A>", or "" for none."""
        return self._plain.id_to_token(token) or ""

    @property
    def size(self) -> int:
        return self._plain.get_vocab_size()

    def to_json(self) -> str:
        """The tokenizer of ordinary text, in the format of tokenizer.json.

        It lists as added tokens only those that it must, since llguidance would take any that looks
        like a tag for a control token, such as Gemma 3's `<div>`.
        """
        id_in_model = self._plain.model.token_to_id
        added = {
            index: token
            for index, token in sorted(self._plain.get_added_tokens_decoder().items())
            if index in self._control_ids or id_in_model(token.content) is None
        }
        return _plain_text_tokenizer(self._plain, added, self._control_ids).to_str()


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    """The tokenizer's `Vocabulary`, which is built again only if the tokenizer has changed."""
    # Reading Gemma's 6,000 added tokens takes 16 ms, so a change is noticed by cheaper signs.
    id_to_token = tokenizer.backend_tokenizer.id_to_token
    size = bisect.bisect(range(2**24), False, key=lambda index: id_to_token(index) is None)
    signs = (size, str(tokenizer.chat_template), tokenizer.eos_token, *tokenizer.all_special_tokens)
    return _cached_vocabulary(tokenizer, signs)


@functools.lru_cache(maxsize=4)
def _cached_vocabulary(tokenizer: Tokenizer, signs: tuple[object, ...]) -> Vocabulary:
    return Vocabulary(tokenizer)


def _plain_text_tokenizer(
    backend: tokenizers.Tokenizer, added: dict[int, tokenizers.AddedToken], controls: set[int]
) -> tokenizers.Tokenizer:
    """A tokenizer with the same vocabulary and merges, which reads control tokens as text.

    transformers' `split_special_tokens` sets a flag on the tokenizer, where other threads reset it.
    """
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
    """A pattern that matches the longest of `strings`, and never matches if there are none."""
    longest_first = sorted(strings, key=lambda string: (-len(string), string))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escape_start(text: str) -> str:
    """`text` with its first character overwritten, so that no control token begins there."""
    return _ESCAPE + text[1:]


def is_escaped_copy(escaped: str, text: str) -> bool:
    """Whether the two differ only in characters that `escape_start` has overwritten."""
    position = 0
    for part in escaped.split(_ESCAPE):
        if not text.startswith(part, position):
            return False
        position += len(part) + 1
    return len(escaped) == len(text)


def check_text(text: str) -> str:
    """Return `text`, or raise if it is too long to tokenize or is not valid Unicode."""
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
