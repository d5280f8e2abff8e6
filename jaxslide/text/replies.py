"""Replies as text: piece by piece while they are decoded, and then as a `Reply` for each row."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.decoding.generate import Generation, to_generation
from jaxslide.decoding.loop import advance
from jaxslide.decoding.row_settings import NO_LIMIT
from jaxslide.decoding.state import DecodeState, FinishReason
from jaxslide.model.gemma import Gemma
from jaxslide.ops import backend
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.settings import TextSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
    """One finished reply, in plain Python values.

    Attributes:
        text: The new text, without a stop string or any control token.
        tokens: The new ids, up to and including the one that stopped the reply.
        logprobs: The model's own log-probability of each of them, before the sampler.
        finish_reason: Why it ended. A stop string counts as `FinishReason.STOP`.
        prompt_tokens: How many tokens came before the reply.
        cached_tokens: How many of those were in a cache already, and were not read again.
        drafted: How many tokens a draft guessed.
        accepted: How many of those were right.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    drafted: int
    accepted: int


class ReplyStream:
    """Decodes from a `DecodeState`, which it consumes. Read all of `pieces`, and then `finish`."""

    def __init__(
        self, model: Gemma, tokenizer: Tokenizer, state: DecodeState, settings: TextSettings
    ) -> None:
        self._model, self._state, self._settings = model, state, settings
        self._rows = [Detokenizer(tokenizer, settings.stop) for _ in range(state.cache.batch_size)]
        self._texts = [""] * len(self._rows)

    def pieces(self, *, at_once: bool = False) -> Iterator[list[str]]:
        """Each row's new text, every few steps, until all rows have ended.

        `at_once` saves the trips to the host, unless they are needed to look for stop strings.
        """
        steps = NO_LIMIT if at_once and not self._settings.stop else backend.steps_per_piece()
        stop_tokens = np.array(self._state.settings.stop_tokens).tolist()
        shown, finished = np.array(self._state.starts), False
        while not finished:
            self._state = state = advance(self._model, self._state, steps)
            # These are copies, because a buffer that NumPy still looks at cannot be donated.
            tokens, lengths, ends, valid = map(
                np.array, (state.cache.tokens, state.cache.lengths, state.ends, state.cache.valid)
            )
            if not valid.all():
                raise ValueError("The model's output is not finite. Check its weights.")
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

    def finish(self, cached_tokens: int = 0) -> tuple[list[Reply], Generation]:
        """Each row's `Reply`, and the `Generation` that holds the cache and the draft."""
        state = self._state
        generation = to_generation(state, min(self._settings.longest_reply, state.cache.max_length))
        out, starts = jax.device_get((generation.replace(cache=None, draft=None), state.starts))
        replies = []
        for row, detokenizer in enumerate(self._rows):
            length, reason = out.lengths[row], FinishReason(out.finish_reason[row])
            if detokenizer.stopped:  # the device may have been a few tokens ahead of the text
                length, reason = detokenizer.num_tokens, FinishReason.STOP
            reply = Reply(
                text=self._texts[row],
                tokens=out.tokens[row, :length].tolist(),
                logprobs=out.logprobs[row, :length].tolist(),
                finish_reason=reason,
                prompt_tokens=int(starts[row]),
                cached_tokens=cached_tokens,
                drafted=int(out.drafted[row]),
                accepted=int(out.accepted[row]),
            )
            replies.append(reply)
        return replies, generation
