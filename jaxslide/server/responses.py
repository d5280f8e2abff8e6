"""`Writer`: the response to one call, whole or as a stream. Long work stays off the event loop."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from jaxslide.engine.openai_requests import ResponseOptions
from jaxslide.engine.openai_responses import Json, choices_for, head, usage
from jaxslide.engine.request import Event, Reply
from jaxslide.server.errors import json_of, server_failed
from jaxslide.server.worker import Ticket
from jaxslide.text.vocabulary import Vocabulary

_ITEMS_AT_ONCE = 64


class Writer:
    def __init__(
        self, options: ResponseOptions, ticket: Ticket, vocabulary: Vocabulary, name: str
    ) -> None:
        self._options, self._ticket = options, ticket
        self._choices = choices_for(options, vocabulary, ticket.requests)
        self._replies: dict[int, Reply] = {}
        self._head = head(options, name)

    async def response(self) -> Response:
        if self._options.streams:
            return StreamingResponse(self._stream(), media_type="text/event-stream")
        events: list[list[Event]] = [[] for _ in self._choices]
        async for index, event in self._ticket.events():
            events[index].append(event)
        parts = [json.dumps(self._head).removesuffix("}") + ', "choices": [']
        for index, own in enumerate(events):
            self._ticket.check_open()
            separator = ", " if index else ""
            parts += [separator + await self._chunk(index, own)]
        parts += [f'], "usage": {json.dumps(self._usage())}}}']

        async def each_part() -> AsyncIterator[str]:  # so that no copy of the whole is made
            for part in parts:
                yield part

        headers = {"Content-Length": str(sum(map(len, parts)))}  # it is all ASCII
        return StreamingResponse(each_part(), headers=headers, media_type="application/json")

    async def _stream(self) -> AsyncIterator[str]:
        start = f'data: {json.dumps(self._head).removesuffix("}")}, "choices": ['
        # They wait for a first token, so that its time can be measured. Clients need them in order.
        unopened = list(self._choices) if self._options.is_chat else []
        try:
            async for index, event in self._ticket.events():
                while unopened:
                    yield _data(self._head | {"choices": [unopened.pop(0).opening()]})
                yield f"{start}{await self._chunk(index, [event])}]}}\n\n"
        except HTTPException as error:  # the status has been sent already
            yield _data(json_of(error))
            return
        except Exception:
            logging.getLogger("jaxslide").exception("A stream failed.")
            yield _data(json_of(server_failed()))
            return
        if self._options.streams_usage:
            yield _data(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _chunk(self, index: int, events: list[Event]) -> str:
        """A choice's JSON for these events."""
        if events[-1].reply is not None:
            self._replies[index] = events[-1].reply
        choice, options = self._choices[index], self._options
        lists_tokens = options.echoes or options.top_logprobs is not None
        if lists_tokens or len(events) > 1:
            return await run_in_threadpool(lambda: _dumps(choice.chunk(events)))
        await asyncio.sleep(0)  # many events may be waiting, and others must have their turn
        return json.dumps(choice.chunk(events))

    def _usage(self) -> Json:
        return usage([self._replies[index] for index in sorted(self._replies)], self._options.n)


def _dumps(value: Any) -> str:
    """`json.dumps`, in calls that are short, since no other thread runs during one."""
    if isinstance(value, dict):
        items = (f"{json.dumps(key)}: {_dumps(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        starts = range(0, len(value), _ITEMS_AT_ONCE)
        return f"[{', '.join(json.dumps(value[i : i + _ITEMS_AT_ONCE])[1:-1] for i in starts)}]"
    return json.dumps(value)


def _data(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
