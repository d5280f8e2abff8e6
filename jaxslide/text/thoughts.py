"""Telling a reply's thought from its answer, as the tokens arrive.

A model that thinks writes its chat format's markers around a label and the thought:

    [start]thought\\nTwo and two make four.\\n[end]Four.

Only the markers' own ids count, and never text that spells one.
"""

import dataclasses
from collections.abc import Collection, Sequence

from jaxslide.text.calls import CallReader
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.vocabulary import Vocabulary

ENABLE_THINKING = "enable_thinking"
"""The argument of a chat template that turns thinking on."""

_BETWEEN_THOUGHTS = "\n\n"


def can_think(vocabulary: Vocabulary) -> bool:
    """Whether the chat template lets a caller turn thinking on."""
    return ENABLE_THINKING in vocabulary.template.words


@dataclasses.dataclass(frozen=True)
class ThoughtState:
    """Where a text stands with regard to thoughts. The default is that of a model without any.

    Attributes:
        start: The id that opens a thought.
        end: The id that closes one.
        end_of_turn: The id that ends a turn, and with it any thought that was left open.
        is_open: Whether the text ends inside a thought.
        is_due: Whether the text is a prompt that asks for a thought, which has yet to begin.
        missing_label: If it is a prompt that has opened a thought, what it lacks of the label.
    """

    start: int | None = None
    end: int | None = None
    end_of_turn: int | None = None
    is_open: bool = False
    is_due: bool = False
    missing_label: str = ""

    @classmethod
    def after_prompt(cls, vocabulary: Vocabulary, ids: Sequence[int]) -> "ThoughtState":
        """The state in which the reply to these ids begins."""
        chat_format = vocabulary.chat_format
        if chat_format.thoughts is None:
            return cls()
        start = vocabulary.controls.get(chat_format.thoughts.start)
        end = vocabulary.controls.get(chat_format.thoughts.end)
        switch = vocabulary.controls.get(chat_format.thoughts.switch)
        end_of_turn = vocabulary.controls.get(chat_format.end_of_turn)

        markers = (start, end, end_of_turn)
        last = next((i for i in reversed(range(len(ids))) if ids[i] in markers), None)
        if last is None or ids[last] != start:
            # A prompt that ends with a whole thought is ready for the answer.
            return cls(*markers, is_due=switch in ids and ids[-1] != end)
        label = chat_format.thoughts.label
        written = vocabulary.decode(ids[last + 1 :])
        missing_label = label.removeprefix(written) if label.startswith(written) else ""
        return cls(*markers, is_open=True, missing_label=missing_label)

    def is_thought(self, token: int) -> bool:
        """Whether this next token is part of a thought or is one of its markers."""
        return self.is_open or token in (self.start, self.end)

    def after(self, token: int) -> "ThoughtState":
        """The state once a reply has gained this token."""
        stays_open = self.is_open and token not in (self.end, self.end_of_turn)
        is_open = stays_open or token == self.start
        return ThoughtState(self.start, self.end, self.end_of_turn, is_open)


class ReplyReader:
    """Turns a reply's ids into two texts, whose pieces do not depend on how the ids are grouped.

    The reasoning has every thought, with a blank line between two. The answer has all the rest, and
    stop strings apply to it alone. A stop token adds to neither text. The answer also goes to
    `calls`, if the reply may have any.

    Attributes:
        reasoning: The reasoning so far.
        answer: The answer so far.
        num_thought_tokens: How many ids were thoughts, or their markers.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        state: ThoughtState,
        stop_tokens: Collection[int],
        stop: Sequence[str],
        min_tokens: int,
        calls: CallReader | None = None,
    ) -> None:
        markers = vocabulary.chat_format.thoughts
        self._vocabulary = vocabulary
        self._label = markers.label if markers else ""
        self._stop_tokens = stop_tokens
        self._detokenizer = Detokenizer(vocabulary, stop, min_tokens)
        self._calls = calls
        self._num_decoded = 0  # characters that `calls` has had
        self._state = state
        self._thought = _Thought(vocabulary, state.missing_label) if state.is_open else None
        self._separator = ""  # which waits until the next thought has any text
        self.reasoning = ""
        self.answer = ""
        self.num_thought_tokens = 0

    @property
    def stopped(self) -> bool:
        """Whether the answer has a stop string, or the one call that it may make."""
        return self._detokenizer.stopped or (self._calls is not None and self._calls.has_ended)

    @property
    def num_tokens(self) -> int:
        """How many ids it has taken, up to the one that stopped it."""
        return self._detokenizer.num_tokens

    def add(self, ids: Sequence[int], *, final: bool = False) -> tuple[str, str]:
        """The new reasoning and the new answer, as far as they can no longer change."""
        known_reasoning = len(self.reasoning)
        known_answer = len(self.answer)
        for token in ids:
            if self.stopped:
                break
            self._take(token)
        final = final or self.stopped
        if final:
            self.answer += self._detokenizer.add([], final=True)
        if final and self._calls is not None:
            self._calls.finish(self._newly_decoded())
        if final and self._thought is not None:
            self._add_reasoning(self._thought.cut())
        return self.reasoning[known_reasoning:], self.answer[known_answer:]

    def _take(self, token: int) -> None:
        shown = [] if token in self._stop_tokens else [token]
        is_thought = self._state.is_thought(token)
        self._state = self._state.after(token)
        if not is_thought:
            self.answer += self._detokenizer.add(shown)
            if self._calls is not None:
                self._calls.add(token, self._newly_decoded())
            return

        self.num_thought_tokens += 1
        self._detokenizer.skip()
        if token == self._state.start:
            self._close_thought()
            self._thought = _Thought(self._vocabulary, self._label)
        elif not self._state.is_open:
            self._close_thought()
        elif self._thought is not None:
            self._add_reasoning(self._thought.add(shown))

    def _newly_decoded(self) -> str:
        text = self._detokenizer.decoded[self._num_decoded :]
        self._num_decoded += len(text)
        return text

    def _close_thought(self) -> None:
        if self._thought is not None:
            self._add_reasoning(self._thought.close())
        self._thought = None
        self._separator = _BETWEEN_THOUGHTS if self.reasoning else ""

    def _add_reasoning(self, text: str) -> None:
        if text:
            self.reasoning += self._separator + text
            self._separator = ""


class _Thought:
    """The text of one thought, without the label and the last newline, which a template adds."""

    def __init__(self, vocabulary: Vocabulary, label: str) -> None:
        self._detokenizer = Detokenizer(vocabulary)
        self._label = label  # until it is clear whether the text begins with it
        self._held = ""  # the beginning of the label, or a newline that may be the last

    def add(self, ids: Sequence[int]) -> str:
        self._held += self._detokenizer.add(ids)
        if self._label.startswith(self._held):
            return ""
        text = self._held.removeprefix(self._label)
        self._label = ""
        self._held = "\n" if text.endswith("\n") else ""
        return text.removesuffix("\n")

    def close(self) -> str:
        """The rest of a thought that a marker has ended."""
        text = self._held + self._detokenizer.add([], final=True)
        return text.removeprefix(self._label).removesuffix("\n")

    def cut(self) -> str:
        """The rest of a thought inside which the reply has ended."""
        text = self._held + self._detokenizer.add([], final=True)
        return "" if self._label.startswith(text) else text.removeprefix(self._label)
