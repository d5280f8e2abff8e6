"""OpenAI's responses: an engine's events as choices, what goes around those, and errors.

A whole reply is written as a stream's only chunk.
"""

import functools
import itertools
import re
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxslide.core.errors import PromptTooLongError
from jaxslide.decoding.state import FinishReason
from jaxslide.engine.openai_requests import ResponseOptions
from jaxslide.engine.request import Event, Reply, Request, Token
from jaxslide.text.calls import CallDelta
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.thoughts import ThoughtState
from jaxslide.text.vocabulary import Vocabulary

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
_LONGEST_ERROR = 1000  # one may quote what a client sent
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class Spelling(NamedTuple):
    """How a token is listed. Part of a character is named as OpenAI names it."""

    name: str
    data: bytes


Listed = list[tuple[Token, Spelling]]


@functools.lru_cache(maxsize=2**16)
def spelling_of(vocabulary: Vocabulary, token: int) -> Spelling:
    if byte := re.fullmatch(r"<0x([89A-F][0-9A-F])>", vocabulary.piece(token)):
        return Spelling(f"bytes:\\x{byte[1].lower()}", bytes.fromhex(byte[1]))
    return _as_text(vocabulary.spell([token]))


class Transcript:
    """Lists a reply's tokens so that they spell its text.

    So a token waits while it may be part of a stop string, a marker is listed as empty, and a
    thought is left out.
    """

    def __init__(self, vocabulary: Vocabulary, thoughts: ThoughtState) -> None:
        self._vocabulary = vocabulary
        self._thoughts = thoughts
        self._tokens: list[Token] = []
        self._text = ""

    def add(self, event: Event) -> Listed:
        """The tokens that are now known to be in the text."""
        self._tokens += itertools.compress(event.tokens, self.mark_answer(event.tokens))
        self._text += event.text
        if event.reply is None and (not event.text or self._decoded(None) != self._text):
            return []
        listed = [(token, self._spelling(token.id)) for token in self._tokens]
        if event.reply is not None and event.reply.finish_reason == FinishReason.STOP:
            listed = self._without_the_stop(listed)
        self._tokens, self._text = [], ""
        return listed

    def mark_answer(self, tokens: Sequence[Token]) -> list[bool]:
        """For each of the reply's next tokens, whether it is outside a thought."""
        marks = []
        for token in tokens:
            marks.append(not self._thoughts.is_thought(token.id))
            self._thoughts = self._thoughts.after(token.id)
        return marks

    def _without_the_stop(self, listed: Listed) -> Listed:
        """A token that a stop string cuts keeps its part before that."""
        count, text = len(listed), self._text
        for fewer in reversed(range(count)):
            if (before := self._decoded(fewer)).startswith(text):
                count = fewer
            elif len(before) < len(text):
                break
        if count and self._decoded(count) != text:
            kept = _as_text(text[len(self._decoded(count - 1)) :])
            listed[count - 1] = (listed[count - 1][0], kept)
        return listed[:count]

    def _decoded(self, count: int | None) -> str:
        return self._vocabulary.decode([token.id for token in self._tokens[:count]])

    def _spelling(self, token: int) -> Spelling:
        is_hidden = token in self._vocabulary.unseen
        return _as_text("") if is_hidden else spelling_of(self._vocabulary, token)


def _as_text(text: str) -> Spelling:
    return Spelling(text, text.encode())


class Choice:
    """Writes the chunks of one choice, in order."""

    def __init__(
        self, options: ResponseOptions, vocabulary: Vocabulary, index: int, request: Request
    ) -> None:
        self.options = options
        self.vocabulary = vocabulary
        self.index = index
        self.transcript = Transcript(vocabulary, request.thoughts)
        self.is_first = True

    def chunk(self, events: Sequence[Event]) -> Json:
        last, reason = events[-1], None
        if last.reply is not None:
            reason = "stop" if last.reply.finish_reason == FinishReason.STOP else "length"
        logprobs = None if self.options.top_logprobs is None else self.logprobs(events)
        written = {"index": self.index, "logprobs": logprobs, "finish_reason": reason}
        reasoning = "".join(event.reasoning for event in events)
        thought = {"reasoning_content": reasoning} if reasoning else {}
        written |= self.content(events, thought)
        self.is_first = False
        return written

    def opening(self) -> Json:
        """The first chunk of a chat's stream. OpenAI's client would count a token in it twice."""
        logprobs = None if self.options.top_logprobs is None else self.logprobs([])
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "logprobs": logprobs, "finish_reason": None, "delta": delta}

    def content(self, events: Sequence[Event], thought: Json) -> Json:
        """The fields that hold the new text, with those of `thought` beside them."""
        raise NotImplementedError

    def logprobs(self, events: Sequence[Event]) -> Json:
        raise NotImplementedError

    def listed(self, events: Sequence[Event]) -> Listed:
        return [each for event in events for each in self.transcript.add(event)]

    def spelling(self, token: int) -> Spelling:
        return spelling_of(self.vocabulary, token)


class ChatChoice(Choice):
    def content(self, events: Sequence[Event], thought: Json) -> Json:
        message: Json = {} if self.options.streams else {"role": "assistant", "refusal": None}
        message |= thought
        written: Json = {"delta" if self.options.streams else "message": message}
        if not self.options.has_tools:
            message["content"] = "".join(event.text for event in events)
            return written

        text = "".join(event.text_without_calls for event in events)
        deltas = [delta for event in events for delta in event.call_deltas]
        message["content"] = text or (None if deltas else "")
        if deltas:
            message["tool_calls"] = _tool_calls(deltas, self.options.streams)
        reply = events[-1].reply
        if reply is not None and reply.tool_calls and reply.finish_reason == FinishReason.STOP:
            written["finish_reason"] = "tool_calls"
        return written

    def logprobs(self, events: Sequence[Event]) -> Json:
        def entry(spelling: Spelling, logprob: float) -> Json:
            logprob = max(logprob, _LEAST_LOGPROB)
            return {"token": spelling.name, "logprob": logprob, "bytes": tuple(spelling.data)}

        def with_top(token: Token, spelling: Spelling) -> Json:
            top = [entry(self.spelling(each), logprob) for each, logprob in token.top.items()]
            return entry(spelling, token.logprob) | {"top_logprobs": top}

        return {"content": [with_top(*each) for each in self.listed(events)], "refusal": None}


class TextChoice(Choice):
    def __init__(
        self, options: ResponseOptions, vocabulary: Vocabulary, index: int, request: Request
    ) -> None:
        super().__init__(options, vocabulary, index, request)
        self._detokenizer = Detokenizer(vocabulary)
        self._length = 0  # of the text so far

    @property
    def _echoes(self) -> bool:
        return self.is_first and self.options.echoes

    def content(self, events: Sequence[Event], thought: Json) -> Json:
        prompt = self.vocabulary.decode(events[0].request.prompt.ids) if self._echoes else ""
        return {"text": prompt + "".join(event.text for event in events)} | thought

    def logprobs(self, events: Sequence[Event]) -> Json:
        request = events[0].request
        if self.options.echoes and not self.options.has_stop_strings:
            # Every token, since lm-eval finds a prompt's end by dropping the one that follows.
            new = [token for event in events for token in event.tokens]
            listed = self._as_they_are(new)
            in_text = self.transcript.mark_answer(new)
        else:
            listed = self.listed(events)
            in_text = [True] * len(listed)
        unscored = request.prompt.ids[:1] if self._echoes else []  # nothing predicts a first token
        echoed = [token.id for token in request.prompt_scores] if self._echoes else []
        offsets = [self._offset(token) for token in (*unscored, *echoed)]
        for (token, _), is_in_text in zip(listed, in_text, strict=True):
            offsets.append(self._offset(token.id) if is_in_text else self._length)

        listed = self._as_they_are(request.prompt_scores if self._echoes else []) + listed
        tokens = [token for token, _ in listed]
        nulls = [None] * len(unscored)
        spellings = [*map(self.spelling, unscored), *(spelling for _, spelling in listed)]
        return {
            "tokens": [spelling.name for spelling in spellings],
            "token_logprobs": [*nulls, *(max(token.logprob, _LEAST_LOGPROB) for token in tokens)],
            "top_logprobs": [*nulls, *(self._top(*each) for each in listed)],
            "text_offset": offsets,
        }

    def _as_they_are(self, tokens: list[Token]) -> Listed:
        return [(token, self.spelling(token.id)) for token in tokens]

    def _top(self, token: Token, spelling: Spelling) -> dict[str, float]:
        """With the token itself. Where two ids have one name, the likelier has it."""
        named: dict[str, float] = {}
        for each, logprob in (token.top | {token.id: token.logprob}).items():
            name = spelling.name if each == token.id else self.spelling(each).name
            named.setdefault(name, max(logprob, _LEAST_LOGPROB))
        return named

    def _offset(self, token: int) -> int:
        settled = self._detokenizer.add([token])
        self._length += len(settled)
        return self._length - min(len(self.vocabulary.decode([token])), len(settled))


def choices_for(
    options: ResponseOptions, vocabulary: Vocabulary, requests: Sequence[Request]
) -> list[Choice]:
    kind = ChatChoice if options.is_chat else TextChoice
    return [kind(options, vocabulary, index, request) for index, request in enumerate(requests)]


def head(options: ResponseOptions, model_name: str) -> Json:
    """The fields that come before the choices, which are the same in every chunk of a stream."""
    chat = "chat.completion.chunk" if options.streams else "chat.completion"
    return {
        "id": f"{'chatcmpl' if options.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
        "object": chat if options.is_chat else "text_completion",
        "created": int(time.time()),
        "model": model_name,
        **({"usage": None} if options.streams and options.streams_usage else {}),
    }


def error_json(status: int, message: str, cause: BaseException | None = None) -> Json:
    """The body that goes with an HTTP status. By its code, a client knows to shorten a prompt."""
    is_too_long = isinstance(cause, PromptTooLongError)
    if is_too_long:  # LangChain goes by these words
        message = f"This prompt is too long. {message}"
    usual_type = "server_error" if status >= 500 else "invalid_request_error"
    error = {
        "message": message[:_LONGEST_ERROR],
        "type": _ERROR_TYPES.get(status, usual_type),
        "param": None,
        "code": "context_length_exceeded" if is_too_long else _ERROR_CODES.get(status),
    }
    return {"error": error}


def usage(replies: Sequence[Reply], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = sum(reply.prompt_tokens for reply in replies[::n])
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    reasoning_tokens = sum(reply.reasoning_tokens for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in replies[::n])},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def _tool_calls(deltas: Sequence[CallDelta], streams: bool) -> list[Json]:
    """One entry for each call. In a stream, only a call's first entry has its id and name."""
    entries = []
    for number, group in itertools.groupby(deltas, lambda delta: delta.number):
        pieces = list(group)
        entry: Json = {"index": number} if streams else {}
        function = {"arguments": "".join(piece.arguments for piece in pieces)}
        if pieces[0].name is not None:
            entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            function = {"name": pieces[0].name, **function}
        entries.append(entry | {"function": function})
    return entries
