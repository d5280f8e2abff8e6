"""The routes, the API key, and errors in OpenAI's form."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxslide.core.limits import MAX_BODY_BYTES
from jaxslide.server.calls import Call
from jaxslide.server.choices import ChatChoice, Json, TextChoice, joined, usage
from jaxslide.server.worker import Ticket, Worker
from jaxslide.text.engine import Engine
from jaxslide.text.replies import Reply
from jaxslide.text.requests import Event
from jaxslide.text.vocabulary import vocabulary_of

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str | None = None,
    max_queue: int = 256,
    pan_and_scan: bool = False,
) -> FastAPI:
    """An ASGI app that serves `engine` as the model `name`. Nothing else may use the engine."""
    worker, watchers = Worker(engine, max_queue), set()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jaxslide"}
    card["max_model_len"] = engine.max_length

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def check_key(http: Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode("latin-1"), (api_key or "").encode())
        if api_key is not None and not (is_right and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def close_when_gone(http: Request, ticket: Ticket) -> None:
        await http.receive()  # after the body, this returns when the response or the client ends
        worker.close(ticket)

    async def answer(http: Request, is_chat: bool) -> Response:
        call = await run_in_threadpool(Call.read, await _body(http), is_chat)
        ticket = worker.reserve(call.num_choices)
        try:
            worker.submit(ticket, await run_in_threadpool(call.requests, engine, pan_and_scan))
        except BaseException:
            worker.close(ticket)
            raise
        watchers.add(watcher := asyncio.create_task(close_when_gone(http, ticket)))
        watcher.add_done_callback(watchers.discard)  # the loop itself keeps no hold on a task
        writer = _Writer(call, ticket, engine, name)
        if call.fields.get("stream"):
            return StreamingResponse(writer.stream(), media_type="text/event-stream")
        return await writer.whole()

    async def refuse(http: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        worker.metrics.errors.labels(refusal.status_code).inc()
        return _json(_error(refusal), status_code=refusal.status_code, headers=refusal.headers)

    # No pages of documentation, which would load their scripts from another host.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (HTTPException, ValueError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, is_chat=True)

    @guarded.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, is_chat=False)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        if model != name:
            raise HTTPException(404, f"This server has one model, {name}.")
        return _json(card)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    app.include_router(guarded)
    return app


class _Writer:
    """Writes the response to one call."""

    def __init__(self, call: Call, ticket: Ticket, engine: Engine, name: str) -> None:
        self._call, self._ticket = call, ticket
        kind, vocabulary = (
            ChatChoice if call.is_chat else TextChoice,
            vocabulary_of(engine.tokenizer),
        )
        self._choices = [kind(call, vocabulary, index) for index in range(call.num_choices)]
        chat = "chat.completion.chunk" if call.fields.get("stream") else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if call.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    async def whole(self) -> Response:
        events: list[list[Event]] = [[] for _ in self._choices]
        async for index, event in self._ticket.events():
            events[index].append(event)

        def write() -> Response:
            wholes = [joined(each) for each in events]
            choices = [choice.piece(wholes[choice.index]) for choice in self._choices]
            used = usage([event.reply for event in wholes if event.reply], self._call.n)
            return _json(self._head | {"choices": choices, "usage": used})

        return await run_in_threadpool(write)  # a long echo would hold up the other clients

    async def stream(self) -> AsyncIterator[str]:
        replies: dict[int, Reply] = {}
        try:
            async for index, event in self._ticket.events():
                yield _data(self._head | {"choices": [self._choices[index].piece(event)]})
                if event.reply is not None:
                    replies[index] = event.reply
        except HTTPException as error:  # the status has been sent already
            yield _data(_error(error))
            return
        if self._call.wants_usage_in_stream:
            used = usage([replies[index] for index in sorted(replies)], self._call.n)
            yield _data(self._head | {"choices": [], "usage": used})
        yield "data: [DONE]\n\n"


async def _body(http: Request) -> bytes:
    body, declared = bytearray(), int(http.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for chunk in http.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)


def _as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, ValueError):
        return HTTPException(400, str(error))
    if isinstance(error, ClientDisconnect):
        return HTTPException(499, "The client has left.")
    return HTTPException(500, "The server failed. Its log says why.")


def _error(error: HTTPException) -> Json:
    kind = _ERROR_TYPES.get(error.status_code, "invalid_request_error")
    return {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}


def _json(content: Json, **options: Any) -> Response:
    return Response(json.dumps(content), media_type="application/json", **options)


def _data(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
