"""The routes, and a call's way from its body to the engine."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxslide.core.limits import MAX_BODIES_BYTES, MAX_BODY_BYTES
from jaxslide.engine.engine import Engine
from jaxslide.engine.openai_requests import Call, ResponseOptions
from jaxslide.server.access import Access, client_of
from jaxslide.server.errors import client_has_left, json_of, refusing_bad_input, server_failed
from jaxslide.server.responses import Writer
from jaxslide.server.worker import Ticket, Worker
from jaxslide.text.thoughts import ENABLE_THINKING
from jaxslide.text.vocabulary import vocabulary_of

Result = TypeVar("Result")


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str | Collection[str] = (),
    allow_origins: Collection[str] = (),
    allow_hosts: Collection[str] = (),
    is_on_loopback: bool = True,
    max_queue: int = 256,
    pan_and_scan: bool = False,
    think: bool = False,
) -> FastAPI:
    """An ASGI app that serves `engine` as the model `name`. Nothing else may use the engine."""
    keys = [api_key] if isinstance(api_key, str) else api_key or ()
    access = Access(keys, allow_origins, allow_hosts, is_on_loopback)
    worker = Worker(engine, max_queue)
    thinking = {ENABLE_THINKING: True} if think else {}
    defaults = {"pan_and_scan": pan_and_scan, "chat_template_kwargs": thinking}
    intake = _Intake(engine, worker, defaults)
    vocabulary = vocabulary_of(engine.tokenizer)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jaxslide"}
    card["max_model_len"] = engine.max_length

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def answer(http: Request, is_chat: bool) -> Response:
        options, ticket = await intake.submit(http, is_chat)
        return await Writer(options, ticket, vocabulary, name).response()

    async def refuse(http: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # Starlette raises ours again, for the log
            error = client_has_left() if isinstance(error, ClientDisconnect) else server_failed()
        worker.metrics.errors.labels(error.status_code).inc()
        return _json(json_of(error), status_code=error.status_code, headers=error.headers)

    # No pages of documentation, which would load their scripts from another host.
    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.check_site)])
    if allow_origins:
        anything: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=list(allow_origins), **anything)
    for kind in (HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    guarded = APIRouter(dependencies=[Depends(access.check_key)])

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
        worker.check_health()
        return _json({"status": "ok"})

    app.include_router(guarded)
    return app


class _Intake:
    """Reads calls and makes their requests, in a few threads and a bounded amount of memory."""

    def __init__(self, engine: Engine, worker: Worker, defaults: dict[str, Any]) -> None:
        self._engine = engine
        self._worker = worker
        self._defaults = defaults
        # Images and grammars have their own threads, so that plain calls never wait for them.
        self._quick = ThreadPoolExecutor(2)
        self._slow = ThreadPoolExecutor(2)
        self._num_bytes = 0  # of the bodies that are not requests yet
        self._watchers: set[asyncio.Task[None]] = set()

    async def submit(self, http: Request, is_chat: bool) -> tuple[ResponseOptions, Ticket]:
        async with self._body(http) as body:
            call = await _run(self._quick, partial(Call.read, body, is_chat, self._engine))
            ticket = self._worker.reserve(call.num_choices, call.num_images)
            self._close_when_gone(http, ticket)
            requests = call.requests(self._engine, self._defaults, client_of(http))
            try:
                threads = self._slow if call.may_take_long else self._quick
                self._worker.submit(ticket, await _run(threads, partial(ticket.collect, requests)))
            except BaseException:
                self._worker.close(ticket)
                raise
        return call.response, ticket

    @contextlib.asynccontextmanager
    async def _body(self, http: Request) -> AsyncIterator[bytearray]:
        _check_body_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for chunk in http.stream():
                body += chunk
                self._num_bytes += len(chunk)
                _check_body_size(len(body))
                if self._num_bytes > MAX_BODIES_BYTES and len(body) > 2**16:
                    message = "Too many large calls are being read. Try again soon."
                    raise HTTPException(429, message, {"Retry-After": "1"})
            yield body
        finally:
            self._num_bytes -= len(body)

    def _close_when_gone(self, http: Request, ticket: Ticket) -> None:
        async def watch() -> None:
            # After the body, this returns when the response or the client ends.
            await http.receive()
            self._worker.close(ticket)

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)  # the loop keeps no hold on a task


async def _run(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    with refusing_bad_input():
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def _check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")


def _json(content: dict[str, Any], **options: Any) -> Response:
    return Response(json.dumps(content), media_type="application/json", **options)
