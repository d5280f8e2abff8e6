"""`Parse`: an answer's way through one grammar, token by token, which llguidance follows."""

import functools
import json
import re
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxslide.text.call_grammar import CallGrammar
from jaxslide.text.grammar import Grammar, cause_of, import_llguidance
from jaxslide.text.vocabulary import Vocabulary

Bits = UInt8[np.ndarray, " bytes"]
"""A bit for every id, the lowest first."""

_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_PUNCTUATION = re.compile(rb"[{}\[\],:]")


class ParseState(NamedTuple):
    """Where a parse stands. Only one of marked calls uses more than the first two fields.

    Attributes:
        fits: False once the answer has left the grammar.
        num_consumed: How many tokens llguidance has taken.
        place: One of "text", "call", "string", "before key", "key" and "after space in key".
        brackets: Those that are open.
    """

    fits: bool = True
    num_consumed: int = 0
    place: str = "text"
    brackets: bytes = b""


class Parse:
    """Of the control tokens, it allows only `controls`. Make one with `new_parse`."""

    def __init__(self, matcher: Any, vocabulary: Vocabulary, size: int, controls: Iterable[int]):
        self._matcher = matcher
        self.controls = set(controls)
        self._usable = ~bits_of(set(vocabulary.controls.values()) - self.controls, size)
        self.state = ParseState()

    @property
    def error(self) -> str:
        return cause_of(self._matcher.get_error())

    @property
    def is_whole(self) -> bool:
        return self._matcher.is_accepting()

    def take(self, token: int) -> None:
        self._consume(token)

    def compute_mask(self) -> Bits:
        return self._raw_mask()[: len(self._usable)] & self._usable

    def go_back(self, state: ParseState) -> None:
        if count := self.state.num_consumed - state.num_consumed:
            self._matcher.rollback(count)
        self.state = state

    def _consume(self, token: int) -> None:
        count = self._matcher.try_consume_tokens([token]) if self.state.fits else 0
        num_consumed = self.state.num_consumed + count
        self.state = self.state._replace(fits=count == 1, num_consumed=num_consumed)

    def _raw_mask(self) -> Bits:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)


class _MarkedParse(Parse):
    """Shows llguidance the JSON that a marked call stands for.

    Inside a call, the quote marker becomes `"`, and a token that JSON would escape becomes its
    escaped twin. A bare key gets its quotes as its first token and its colon arrive.
    """

    def __init__(self, grammar: CallGrammar, vocabulary: Vocabulary, size: int) -> None:
        self._tokens = _tokens_as_json(vocabulary, size)
        matcher = _initial_matcher(grammar.lark, self._tokens.tokenizer).deep_copy()
        super().__init__(matcher, vocabulary, size, grammar.controls)
        self._start, self._end, self._quote = grammar.controls
        self._has_bare_keys = grammar.has_bare_keys

    def take(self, token: int) -> None:
        place = self.state.place
        if place == "text" or token == self._end:
            self._consume(token)
            self._move_to("call" if token == self._start else "text")
            return
        if token == self._quote:
            self._consume(self._tokens.quote)
            self._move_to("call" if place == "string" else "string")
            return

        text = self._tokens.texts[token]
        is_in_key = place.endswith("key") and not _PUNCTUATION.search(text)
        opens_key = place == "before key" and is_in_key
        closes_key = place == "key" and not is_in_key
        if opens_key or closes_key:
            self._consume(self._tokens.quote)
        self._consume(self._tokens.twins.get(token, token))
        if is_in_key:
            self._move_to("after space in key" if text[-1:].isspace() else "key")
        elif place != "string":
            self._follow_brackets(text)

    def compute_mask(self) -> Bits:
        place = self.state.place
        tokens = self._tokens
        if place == "text":
            return super().compute_mask()
        mask = self._translated_mask()
        if place == "before key" and self._has_bare_keys:
            # Space around a bare key would be lost when it is read.
            return mask | self._mask_after_quote() & tokens.in_keys & ~tokens.begin_with_space
        if place == "key":
            return mask & tokens.in_keys | self._mask_after_quote() & tokens.begin_with_colon
        return mask & tokens.in_keys if place == "after space in key" else mask

    def _move_to(self, place: str) -> None:
        self.state = self.state._replace(place=place)

    def _follow_brackets(self, text: bytes) -> None:
        brackets = self.state.brackets
        for bracket in re.findall(rb"[{}\[\]]", text):
            brackets = brackets + bracket if bracket in b"{[" else brackets[:-1]
        is_before_key = brackets.endswith(b"{") and text.endswith((b"{", b","))
        place = "before key" if is_before_key else "call"
        self.state = self.state._replace(place=place, brackets=brackets)

    def _translated_mask(self) -> Bits:
        tokens = self._tokens
        allowed = np.unpackbits(self._raw_mask(), bitorder="little")
        allowed[tokens.with_twins] = allowed[tokens.quote + 1 :][: len(tokens.twins)]
        allowed[self._quote] = allowed[tokens.quote]
        return np.packbits(allowed[: tokens.quote], bitorder="little") & self._usable

    def _mask_after_quote(self) -> Bits:
        state = self.state
        self._consume(self._tokens.quote)
        mask = self._translated_mask() if self.state.fits else np.zeros_like(self._usable)
        self.go_back(state)
        return mask


class _TokensAsJson:
    """A vocabulary's tokens as they are written inside a JSON string.

    Attributes:
        texts: The bytes of each of the vocabulary's ids.
        tokenizer: llguidance's view of those, followed by `quote` and the `twins`.
        quote: The id of `"`.
        twins: For each id whose bytes JSON escapes, the id of the escaped bytes.
        with_twins: The keys of that, in order.
        in_keys: The ids that can be part of a bare key.
        begin_with_space: Those that begin with white space.
        begin_with_colon: Those that begin with a colon.
    """

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        plain = _tokenizer(vocabulary, size)
        controls = sorted(vocabulary.controls.values())
        self.texts: list[bytes] = [plain.decode_bytes([token]) for token in range(size)]
        ordinary = {
            token: text
            for token, text in enumerate(self.texts[: vocabulary.size])
            if text and not plain.is_special_token(token)
        }
        escaped = {
            token: _NEEDS_ESCAPE.sub(_escaped_for_json, text)
            for token, text in ordinary.items()
            if _NEEDS_ESCAPE.search(text)
        }
        self.quote = size
        self.twins = {token: size + 1 + index for index, token in enumerate(escaped)}
        self.with_twins = np.array(list(escaped), int)

        def bits_where(condition: Any) -> Bits:
            return bits_of((token for token, text in ordinary.items() if condition(text)), size)

        self.in_keys = bits_where(lambda text: not _PUNCTUATION.search(text))
        self.begin_with_space = bits_where(lambda text: text[:1].isspace())
        self.begin_with_colon = bits_where(lambda text: text.startswith(b":"))

        texts = [ordinary.get(token, b"") for token in range(size)]
        for token in controls:
            texts[token] = b"\xff" + self.texts[token]  # how llguidance marks a control token
        wrapper = types.SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=[*texts, b'"', *escaped.values()],
            special_token_ids=[],
            bos_token_id=None,
            eos_token_id=plain.eos_token,
        )
        self.tokenizer = import_llguidance().LLTokenizer(wrapper)


def _escaped_for_json(character: re.Match[bytes]) -> bytes:
    return json.dumps(character[0].decode())[1:-1].encode()


def new_parse(grammar: Grammar | CallGrammar, vocabulary: Vocabulary, vocab_size: int) -> Parse:
    size = mask_size(vocabulary, vocab_size)
    if isinstance(grammar, CallGrammar) and grammar.is_marked:
        return _MarkedParse(grammar, vocabulary, size)
    matcher = _initial_matcher(grammar.lark, _tokenizer(vocabulary, size)).deep_copy()
    controls = grammar.controls if isinstance(grammar, CallGrammar) else ()
    return Parse(matcher, vocabulary, size, controls)


def fits(grammar: CallGrammar, vocabulary: Vocabulary, vocab_size: int, ids: list[int]) -> bool:
    """Whether an answer that begins with these ids can fit the grammar."""
    parse = new_parse(grammar, vocabulary, vocab_size)
    for token in ids:
        parse.take(token)
    return parse.state.fits


def mask_size(vocabulary: Vocabulary, vocab_size: int) -> int:
    """How many ids a mask has, which fill whole bytes."""
    return -(-max(vocab_size, vocabulary.size) // 8) * 8


def bits_of(ids: Iterable[int], size: int) -> Bits:
    is_set = np.zeros(size, bool)
    is_set[list(ids)] = True
    return np.packbits(is_set, bitorder="little")


@functools.lru_cache(maxsize=4)
def _initial_matcher(lark: str, tokenizer: Any) -> Any:
    """A matcher that is only ever copied, so that many replies need one build."""
    return import_llguidance().LLMatcher(tokenizer, lark, log_level=0)


@functools.lru_cache(maxsize=2)
def _tokenizer(vocabulary: Vocabulary, size: int) -> Any:
    """llguidance's view of the vocabulary, which takes some seconds to build for Gemma's."""
    any_control = min(vocabulary.controls.values())  # `Matcher` has its own stop tokens
    llguidance = import_llguidance()
    return llguidance.LLTokenizer(vocabulary.to_json(), n_vocab=size, eos_token=any_control)


_tokens_as_json = functools.lru_cache(maxsize=2)(_TokensAsJson)
