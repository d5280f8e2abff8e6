"""`Matcher`, which follows a reply and says what tokens its grammars allow next."""

from collections.abc import Sequence

import numpy as np

from jaxslide.decoding.constraints import Constraint
from jaxslide.text.call_grammar import CallGrammar
from jaxslide.text.grammar import Grammar
from jaxslide.text.parse import Bits, bits_of, mask_size, new_parse
from jaxslide.text.thoughts import ThoughtState
from jaxslide.text.vocabulary import Vocabulary


class Matcher(Constraint):
    """Follows one answer, which has to fit any one of `grammars`.

    A stop token is allowed only where the text is whole. If the prompt asks for a thought or ends
    inside one, that thought may come first. It can have any token but a stop token.
    """

    def __init__(
        self,
        grammars: Sequence[Grammar | CallGrammar],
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
        self._parses = [new_parse(each, vocabulary, vocab_size) for each in grammars]
        self._size = mask_size(vocabulary, vocab_size)
        self._stop_bits = bits_of(stop_tokens, self._size)
        self._stop_tokens = stop_tokens
        for parse in self._parses:
            parse.compute_mask()  # so that a grammar that cannot begin is refused now
            if parse.controls.intersection(stop_tokens):
                raise ValueError(
                    "stop_tokens has a marker of a tool call, which could cut a forced or strict "
                    "call short. Leave it out. For one call only, give parallel_tool_calls=False."
                )
        if self.error:
            raise ValueError(f"The grammar cannot be used: {self.error}")

    @property
    def error(self) -> str:
        """Why llguidance gave up, if it did."""
        return next((parse.error for parse in self._parses if parse.error), "")

    def take(self, tokens: list[int]) -> None:
        for token in tokens:
            if not self._thoughts.is_thought(token):
                for parse in self._parses:
                    parse.take(token)
            self._thoughts = self._thoughts.after(token)

    def masks(self, guesses: list[int]) -> list[Bits]:
        thoughts = self._thoughts
        states = [parse.state for parse in self._parses]
        masks = [self._mask()]
        for token in guesses:
            if not _is_set(masks[-1], token) or token in self._stop_tokens:
                break
            self.take([token])
            masks.append(self._mask())

        self._thoughts = thoughts
        for parse, state in zip(self._parses, states, strict=True):
            parse.go_back(state)
        return masks

    def _mask(self) -> Bits:
        if self._thoughts.is_open:
            return ~self._stop_bits
        mask = np.zeros_like(self._stop_bits)
        for parse in self._parses:
            if parse.state.fits:
                mask |= parse.compute_mask() & ~self._stop_bits
            if parse.state.fits and parse.is_whole:
                mask |= self._stop_bits
        if self._thoughts.is_due and self._thoughts.start is not None:
            mask |= bits_of([self._thoughts.start], self._size)
        return mask


def _is_set(bits: Bits, index: int) -> bool:
    byte, bit = divmod(index, 8)
    return 0 <= byte < len(bits) and bool(bits[byte] & (1 << bit))
