"""`Request`: one prompt on its way through an `Engine`, from its checks to its `Reply`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.decoding.state import FinishReason
from jaxslide.engine.jobs import Context, Job, Owner, Token, keys_of
from jaxslide.engine.options import TextSettings
from jaxslide.engine.prefixes import shared_length
from jaxslide.engine.replies import Reply, failed_reply, why_invalid
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import check_sequence
from jaxslide.model.vision import Pixels
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.encoding import Pictures, as_list, encode
from jaxslide.text.messages import TextPrompt, image_parts, read_messages
from jaxslide.text.tools import split_tool_calls
from jaxslide.text.vocabulary import vocabulary_of

AnyPrompt = TextPrompt | Sequence[int] | Int[np.ndarray | Array, " length"]
"""Text, messages or ids."""


@dataclasses.dataclass(frozen=True)
class Event:
    """What one step of an `Engine` did for one request.

    Attributes:
        request: What `submit` returned.
        text: The new text. A request's pieces join to its reply's text, unless it fails.
        tokens: The new tokens, each with its `id`, its `logprob`, and the likeliest ids as `top`.
        reply: None until the request ends.
    """

    request: "Request"
    text: str
    tokens: list[Token]
    reply: Reply | None


class EncodedPrompt(NamedTuple):
    """A checked prompt, which any number of requests can share. `Job` describes most fields.

    Attributes:
        is_turn: Whether it came as messages.
    """

    ids: list[int]
    context: Context
    pixels: Pixels | None = None
    shared_length: int = 0
    is_turn: bool = False


def encode_prompt(
    model: Gemma,
    tokenizer: Tokenizer,
    prompt: AnyPrompt,
    images: Pictures,
    settings: TextSettings,
    owner: Owner | None = None,
) -> EncodedPrompt:
    """A prompt without an `owner` is the program's own, and shares prefixes to the token."""
    given: Any = prompt
    pixels, is_turn = None, not isinstance(prompt, str) and not _is_ids(prompt)
    if not _is_ids(prompt):
        given, pixels = settings.encode(model, tokenizer, given, images)
    elif as_list(images) or settings.tools or settings.chat_template_kwargs:
        raise ValueError("A prompt of ids takes no images, tools or chat_template_kwargs.")
    vision = None if model.vision is None else model.vision.config
    ids = check_sequence(
        given, model.config.vocab_size, vision, 0 if pixels is None else len(pixels)
    )
    shared = _length_of_instructions(tokenizer, prompt, settings, ids) if is_turn else 0

    context = Context(keys_of(ids, pixels, model.image_token))
    if owner is not None:
        is_end = np.isin(ids, list(vocabulary_of(tokenizer).stop_tokens))
        ends = {shared, len(ids), *(np.flatnonzero(is_end) + 1).tolist()}
        context = Context(context.keys, owner, frozenset(ends))
    return EncodedPrompt(ids, context, pixels, shared, is_turn)


class Request:
    """A checked prompt with its settings. `Engine.submit` returns one, to know its events by."""

    def __init__(
        self, model: Gemma, tokenizer: Tokenizer, prompt: EncodedPrompt, settings: TextSettings
    ) -> None:
        self._vocabulary = vocabulary = vocabulary_of(tokenizer)
        self._settings, (stop_strings,) = settings.for_replies(model, vocabulary, [prompt.is_turn])
        row = self._settings.for_rows(model, 1)
        self._stop_tokens = stop_tokens = set(row.stop_tokens[0].tolist())
        self.job = Job(
            prompt.ids,
            prompt.context,
            row,
            prompt.pixels,
            model.image_token,
            prompt.shared_length,
            is_blank=lambda token: token in stop_tokens or not vocabulary.decode([token]).strip(),
        )
        self._detokenizer = Detokenizer(
            vocabulary, stop_strings, *settings.counts("min_new_tokens")
        )
        self._text, self._num_taken = "", 0

    def __repr__(self) -> str:
        return f"<Request with a prompt of {len(self.job.ids)} tokens>"

    def next_event(self) -> Event:
        """What the request has gained since its last event."""
        job, detokenizer, first = self.job, self._detokenizer, self._num_taken
        if job.finish_reason == FinishReason.INVALID:
            return self.fail(why_invalid(job.settings, self._settings))
        new = [token.id for token in job.tokens[first:] if token.id not in self._stop_tokens]
        text = detokenizer.add(new, final=job.finish_reason is not None)
        self._text += text
        reason, self._num_taken = job.finish_reason, len(job.tokens)
        if detokenizer.stopped:  # the device may have been a few tokens ahead
            reason, self._num_taken = FinishReason.STOP, detokenizer.num_tokens
        reply = None if reason is None else self._reply(reason)
        if reply is not None and self._settings.constraints:  # a matcher may have grown large
            self._settings = dataclasses.replace(self._settings, constraints=())
        return Event(self, text, job.tokens[first : self._num_taken], reply)

    def fail(self, error: str) -> Event:
        return Event(self, "", [], failed_reply(error, prompt_tokens=len(self.job.ids)))

    def _reply(self, reason: FinishReason) -> Reply:
        job, tokens = self.job, self.job.tokens[: self._num_taken]
        ids = [token.id for token in tokens]
        return Reply(
            text=self._text,
            tokens=ids,
            logprobs=[token.logprob for token in tokens],
            finish_reason=reason,
            prompt_tokens=len(job.ids),
            cached_tokens=job.cached_tokens,
            drafted=job.drafted,
            accepted=job.accepted,
            tool_calls=split_tool_calls(self._vocabulary, ids)[1]
            if self._settings.may_call
            else [],
            top_tokens=[list(token.top) for token in tokens] if job.num_top else None,
            top_logprobs=[list(token.top.values()) for token in tokens] if job.num_top else None,
        )


def _is_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return not prompt or isinstance(prompt[0], int | float | np.number)
    return isinstance(prompt, np.ndarray | Array) and prompt.dtype.kind in "iuf"


def _length_of_instructions(
    tokenizer: Tokenizer, prompt: Any, settings: TextSettings, ids: list[int]
) -> int:
    """How many ids a first question has in common with any other after the same system prompt."""
    *before, last = read_messages(prompt)
    is_first_question = last["role"] == "user" and all(m["role"] != "user" for m in before)
    if not is_first_question or not (before or settings.tools) or image_parts(before):
        return 0
    other = encode(
        tokenizer,
        [*before, {"role": "user", "content": "?"}],
        tools=settings.tools,
        chat_template_kwargs=settings.chat_template_kwargs,
    )
    return shared_length(ids, other)
