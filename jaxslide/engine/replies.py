"""Replies as text: piece by piece while they are decoded, and then as a `Reply` for each row."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxslide.core.limits import NO_LIMIT
from jaxslide.decoding.generate import Generation, to_generation
from jaxslide.decoding.loop import advance
from jaxslide.decoding.settings import RowSettings
from jaxslide.decoding.state import DecodeState, FinishReason
from jaxslide.engine.options import TextSettings
from jaxslide.model.gemma import Gemma
from jaxslide.ops import backend
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.tools import split_tool_calls
from jaxslide.text.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
    """One finished reply, in plain Python values.

    Attributes:
        text: The new text, without a stop string or a marker such as `<end_of_turn>`.
        tokens: The new ids, up to and including the one that stopped the reply.
        logprobs: The model's own log-probability of each of them, before the sampler.
        finish_reason: Why it ended. A stop string counts as `FinishReason.STOP`.
        prompt_tokens: How many tokens came before the reply.
        cached_tokens: How many of those were in a cache already, and were not read again.
        drafted: How many tokens a draft guessed.
        accepted: How many of those were right.
        tool_calls: The calls in `text`, if it has any in FunctionGemma's format. Each is like
            `{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}`.
        top_tokens: With `top_logprobs`, the model's likeliest ids at each step, the best first.
        top_logprobs: Their log-probabilities.
        error: Why it is `INVALID`, if it is.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    drafted: int
    accepted: int
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    error: str | None = None


def failed_reply(error: str, prompt_tokens: int = 0) -> Reply:
    return Reply(
        text="",
        tokens=[],
        logprobs=[],
        finish_reason=FinishReason.INVALID,
        prompt_tokens=prompt_tokens,
        cached_tokens=0,
        drafted=0,
        accepted=0,
        error=error,
    )


def why_invalid(rows: RowSettings, settings: TextSettings, row: int | None = None) -> str:
    """What can have ended a reply as `INVALID`. One that is in no batch has no `row`."""
    if not rows.is_masked and rows.samplers.biases is None:
        return "The model's output is not finite. Check its weights, and any hooks."
    reply, matchers = "the reply" if row is None else f"reply {row}", settings.constraints
    if matchers and (error := getattr(matchers[row or 0], "error", "")):
        return f"The grammar of {reply} is too complex to follow: {error}"
    return (
        f"{reply.capitalize()} has no token left to choose. Between them, process, logit_bias, "
        "min_new_tokens and grammar rule out every one, or the logits are not finite."
    )


class ReplyStream:
    """Decodes from a `DecodeState`, which it consumes. Read all of `pieces`, and then `finish`."""

    def __init__(
        self,
        model: Gemma,
        vocabulary: Vocabulary,
        state: DecodeState,
        settings: TextSettings,
        stop_strings: Sequence[Sequence[str]],
        cached_tokens: Sequence[int],
    ) -> None:
        self._model, self._state, self._settings = model, state, settings
        self._vocabulary, self._cached_tokens = vocabulary, cached_tokens
        fewest = settings.for_each_row("min_new_tokens", len(stop_strings))
        self._rows = [
            Detokenizer(vocabulary, *row) for row in zip(stop_strings, fewest, strict=True)
        ]
        self._texts = [""] * len(self._rows)

    def pieces(self, *, at_once: bool = False, may_fail: bool = False) -> Iterator[list[str]]:
        """Each row's new text, every few steps, until all rows have ended.

        `at_once` saves the trips to the host, unless they are needed to look for stop strings.
        An invalid row raises, unless it `may_fail`.
        """
        has_stop_strings = any(detokenizer.stop for detokenizer in self._rows)
        steps = NO_LIMIT if at_once and not has_stop_strings else backend.steps_per_piece()
        stop_tokens = np.array(self._state.settings.stop_tokens).tolist()
        shown, finished = np.array(self._state.starts), False
        while not finished:
            self._state = state = advance(self._model, self._state, steps)
            # These are copies, because a buffer that NumPy still looks at cannot be donated.
            tokens, lengths, ends, valid = map(
                np.array, (state.cache.tokens, state.cache.lengths, state.ends, state.cache.valid)
            )
            if not valid.all() and not may_fail:
                raise ValueError(why_invalid(state.settings, self._settings, int(valid.argmin())))
            ends = np.where(valid, ends, 0)
            known = np.minimum(lengths + 1, ends)  # the pending token is known too
            finished = bool((lengths >= ends).all())

            pieces = []
            for row, detokenizer in enumerate(self._rows):
                new = tokens[row, shown[row] : known[row]].tolist()
                new = [token for token in new if token not in stop_tokens[row]]
                pieces.append(detokenizer.add(new, final=finished))
                self._texts[row] += pieces[row]
            yield pieces

            shown = known
            stopped = [detokenizer.stopped for detokenizer in self._rows]
            if any(stopped):
                self._state = state.end_rows(stopped)

    def finish(self) -> tuple[list[Reply], Generation]:
        """Each row's `Reply`, and the `Generation` that holds the cache and the draft."""
        state = self._state
        width = min(self._settings.longest_reply, state.cache.max_length)
        num_top = self._settings.for_each_row("top_logprobs", len(self._rows))
        generation = to_generation(state, width, num_top.max())
        out, starts = jax.device_get((generation.replace(cache=None, draft=None), state.starts))
        replies = []
        for row, detokenizer in enumerate(self._rows):
            length, reason = out.lengths[row], FinishReason(out.finish_reason[row])
            is_valid = reason != FinishReason.INVALID
            if detokenizer.stopped and is_valid:  # the device may have been a few tokens ahead
                length, reason = detokenizer.num_tokens, FinishReason.STOP
            tokens = out.tokens[row, :length].tolist()
            top = np.s_[row, :length, : num_top[row]]
            reply = Reply(
                text=self._texts[row] if is_valid else "",
                tokens=tokens,
                logprobs=out.logprobs[row, :length].tolist(),
                finish_reason=reason,
                prompt_tokens=int(starts[row]),
                cached_tokens=self._cached_tokens[row],
                drafted=int(out.drafted[row]),
                accepted=int(out.accepted[row]),
                tool_calls=split_tool_calls(self._vocabulary, tokens)[1],
                top_tokens=out.top_tokens[top].tolist() if num_top[row] else None,
                top_logprobs=out.top_logprobs[top].tolist() if num_top[row] else None,
                error=None if is_valid else why_invalid(state.settings, self._settings, row),
            )
            replies.append(reply)
        return replies, generation
