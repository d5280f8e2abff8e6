"""An engine's events as OpenAI's choices. A whole reply is written as a stream's only piece."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from jaxslide.decoding.jobs import Token
from jaxslide.decoding.state import FinishReason
from jaxslide.server.calls import Call
from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.replies import Reply
from jaxslide.text.requests import Event
from jaxslide.text.tool_calls import split_tool_calls
from jaxslide.text.vocabulary import CALL_MARKERS, Vocabulary

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


class Choice:
    """Writes the pieces of one choice, in order."""

    def __init__(self, call: Call, vocabulary: Vocabulary, index: int) -> None:
        self.call, self.vocabulary, self.index = call, vocabulary, index
        self.is_first = True

    def piece(self, event: Event) -> Json:
        reason = None
        if event.reply is not None:
            reason = "stop" if event.reply.finish_reason == FinishReason.STOP else "length"
        logprobs = None if self.call.top_logprobs is None else self.logprobs(event)
        written = {"index": self.index, "logprobs": logprobs, "finish_reason": reason}
        written |= self.content(event)
        self.is_first = False
        return written

    def content(self, event: Event) -> Json:
        raise NotImplementedError

    def logprobs(self, event: Event) -> Json:
        raise NotImplementedError

    def spell(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. Part of a character is named as OpenAI names it."""
        byte = re.fullmatch(r"<0x([89A-F][0-9A-F])>", self.vocabulary.piece(token))
        if byte:
            return f"bytes:\\x{byte[1].lower()}", bytes.fromhex(byte[1])
        text = self.vocabulary.spell([token])
        return text, text.encode()


class ChatChoice(Choice):
    _text, _num_sent = "", 0

    def content(self, event: Event) -> Json:
        reply, is_stream = event.reply, self.call.fields.get("stream")
        message: Json = {"role": "assistant"} if self.is_first else {}
        written: Json = {"delta" if is_stream else "message": message}
        self._text += event.text
        text = self._text
        if self.call.fields.get("tools") and reply is None:
            text = _before_any_call(text)
        elif self.call.fields.get("tools") and reply is not None and reply.tool_calls:
            text = split_tool_calls(self.vocabulary, reply.tokens)[0]
            message["tool_calls"] = [_tool_call(*each) for each in enumerate(reply.tool_calls)]
            if reply.finish_reason == FinishReason.STOP:
                written["finish_reason"] = "tool_calls"
        new, self._num_sent = text[self._num_sent :], len(text)
        message["content"] = new or (None if "tool_calls" in message else "")
        return written

    def logprobs(self, event: Event) -> Json:
        def entry(token: int, logprob: float) -> Json:
            name, raw = self.spell(token)
            return {"token": name, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}

        tokens = event.tokens
        if event.reply is not None and tokens and tokens[-1].id in self.vocabulary.stop_tokens:
            tokens = tokens[:-1]  # it is no part of the content
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}


class TextChoice(Choice):
    def __init__(self, call: Call, vocabulary: Vocabulary, index: int) -> None:
        super().__init__(call, vocabulary, index)
        self._detokenizer, self._length = Detokenizer(vocabulary), 0

    @property
    def _echoes(self) -> bool:
        return self.is_first and "echo" in self.call.fields

    def content(self, event: Event) -> Json:
        prompt = self.vocabulary.decode(event.request.job.ids) if self._echoes else ""
        return {"text": prompt + event.text}

    def logprobs(self, event: Event) -> Json:
        job = event.request.job
        unscored = job.ids[:1] if self._echoes else []  # nothing predicts a first token
        scored = job.prompt_scores + event.tokens if self._echoes else event.tokens
        ids, nulls = unscored + [token.id for token in scored], [None for _ in unscored]
        return {
            "tokens": [self.spell(token)[0] for token in ids],
            "token_logprobs": [*nulls, *(max(token.logprob, _LEAST_LOGPROB) for token in scored)],
            "top_logprobs": [*nulls, *map(self._top, scored)],
            "text_offset": [self._offset(token) for token in ids],
        }

    def _top(self, token: Token) -> dict[str, float]:
        """With the token itself. Where two ids have one name, the likelier has it."""
        named: dict[str, float] = {}
        for each, logprob in (token.top | {token.id: token.logprob}).items():
            named.setdefault(self.spell(each)[0], max(logprob, _LEAST_LOGPROB))
        return named

    def _offset(self, token: int) -> int:
        settled = self._detokenizer.add([token])
        self._length += len(settled)
        return self._length - min(len(self.vocabulary.decode([token])), len(settled))


def joined(events: Sequence[Event]) -> Event:
    text = "".join(event.text for event in events)
    tokens = [token for event in events for token in event.tokens]
    return Event(events[-1].request, text, tokens, events[-1].reply)


def usage(replies: Sequence[Reply], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = sum(reply.prompt_tokens for reply in replies[::n])
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in replies[::n])},
    }


def _before_any_call(text: str) -> str:
    """Whether a call is whole shows only at the end, so what may be one is held back till then."""
    marker = CALL_MARKERS[0]
    before = text.partition(marker)[0]
    begun = next(n for n in range(len(marker), -1, -1) if before.endswith(marker[:n]))
    return before[: len(before) - begun]


def _tool_call(index: int, call: Json) -> Json:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
    return call | {"index": index, "id": f"call_{secrets.token_hex(12)}", "function": function}
