"""`Matcher`, which follows a reply and says what tokens its grammar allows next."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxslide.decoding.constraints import Constraint
from jaxslide.text.grammar import Grammar, cause_of, import_llguidance
from jaxslide.text.thoughts import ThoughtState
from jaxslide.text.vocabulary import Vocabulary


class Matcher(Constraint):
    """Follows one answer through a grammar. A stop token is allowed only where the text is whole.

    If the prompt asks for a thought or ends inside one, that thought may come first. It can have
    any token but a stop token.
    """

    def __init__(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        stop_tokens: Sequence[int],
        vocab_size: int,
        thoughts: ThoughtState,
    ) -> None:
        super().__init__()
        may_think = thoughts.is_due or thoughts.is_open
        if may_think and (thoughts.start in stop_tokens or thoughts.end in stop_tokens):
            raise ValueError(
                "stop_tokens has a marker of a thought, so the reply could end before the answer "
                "that the grammar is for. Leave that token out."
            )
        self._thoughts = thoughts
        self._matcher = _initial_matcher(grammar, vocabulary, vocab_size).deep_copy()
        if self.error:
            raise ValueError(f"The grammar cannot be used: {self.error}")
        num_bits = 8 * len(self._matcher.compute_bitmask())
        self._stop_bits = _bits(stop_tokens, num_bits)
        self._text_bits = ~(self._stop_bits | _bits(vocabulary.controls.values(), num_bits))
        self._stop_tokens = stop_tokens

    @property
    def error(self) -> str:
        """Why llguidance gave up, if it did."""
        return cause_of(self._matcher.get_error())

    def take(self, tokens: list[int]) -> None:
        for token in tokens:
            if not self._thoughts.is_thought(token):
                self._matcher.consume_token(token)
            self._thoughts = self._thoughts.after(token)

    def masks(self, guesses: list[int]) -> list[UInt8[np.ndarray, " bytes"]]:
        thoughts = self._thoughts
        masks = [self._mask(thoughts)]
        num_consumed = 0
        for token in guesses:
            if not _is_set(masks[-1], token) or token in self._stop_tokens:
                break
            if not thoughts.is_thought(token):
                self._matcher.consume_token(token)
                num_consumed += 1
            thoughts = thoughts.after(token)
            masks.append(self._mask(thoughts))
        if num_consumed:
            self._matcher.rollback(num_consumed)
        return masks

    def _mask(self, thoughts: ThoughtState) -> UInt8[np.ndarray, " bytes"]:
        if thoughts.is_open:
            return ~self._stop_bits
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8) & self._text_bits
        if thoughts.is_due and thoughts.start is not None:
            mask |= _bits([thoughts.start], 8 * len(mask))
        return mask | self._stop_bits if self._matcher.is_accepting() else mask


def _is_set(bits: UInt8[np.ndarray, " bytes"], index: int) -> bool:
    byte, bit = divmod(index, 8)
    return 0 <= byte < len(bits) and bool(bits[byte] & (1 << bit))


def _bits(ids: Iterable[int], size: int) -> UInt8[np.ndarray, " bytes"]:
    is_set = np.zeros(size, bool)
    is_set[list(ids)] = True
    return np.packbits(is_set, bitorder="little")


@functools.lru_cache(maxsize=4)
def _initial_matcher(grammar: Grammar, vocabulary: Vocabulary, vocab_size: int) -> Any:
    """A matcher that is only ever copied, so that many replies need one build."""
    return import_llguidance().LLMatcher(
        _tokenizer(vocabulary, vocab_size), grammar.lark, log_level=0
    )


@functools.lru_cache(maxsize=2)
def _tokenizer(vocabulary: Vocabulary, vocab_size: int) -> Any:
    """llguidance's view of the vocabulary, which takes some seconds to build for Gemma's."""
    any_control = min(vocabulary.controls.values())  # `Matcher` has its own stop tokens
    size = max(vocab_size, vocabulary.size)
    return import_llguidance().LLTokenizer(
        vocabulary.to_json(), n_vocab=size, eos_token=any_control
    )
