"""`Worker`: the thread that owns the engine, and passes its events to the event loop.

Only `_work` runs in that thread. It never waits for a client, since each has a queue of its own.
"""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial

from fastapi import HTTPException

from jaxslide.server.metrics import Metrics
from jaxslide.text.engine import Engine, enqueue
from jaxslide.text.requests import Event, Request


class Ticket:
    """The places that one call holds in the queue, and the events that have come for it."""

    def __init__(self, places: int) -> None:
        self.places, self.began = places, time.monotonic()
        self.requests: Sequence[Request] = ()
        self.unanswered: set[Request] = set()  # those without a first token
        self.inbox: asyncio.Queue[Event | HTTPException] = asyncio.Queue()

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with the index of its choice, until all have ended."""
        indices = {request: index for index, request in enumerate(self.requests)}
        remaining = len(indices)
        while remaining:
            event = await self.inbox.get()
            if isinstance(event, HTTPException):
                raise event
            if event.reply is not None and event.reply.error:
                raise HTTPException(422, event.reply.error)
            remaining -= event.reply is not None
            yield indices[event.request], event


class Worker:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine, self._capacity = engine, engine.batch_size + max_queue
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._tickets: dict[Request, Ticket] = {}
        self._num_places_taken = 0
        self.metrics = Metrics(engine.stats)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._tasks.put(None)
            thread.join()

    def reserve(self, places: int) -> Ticket:
        """Before a call's prompts are encoded, so that a full server spends nothing on them."""
        if places > self._capacity:
            raise ValueError(f"This asks for {places} choices, and the limit is {self._capacity}.")
        if self._num_places_taken + places > self._capacity:
            raise HTTPException(429, "The queue is full. Try again soon.", {"Retry-After": "1"})
        self._num_places_taken += places
        return Ticket(places)

    def submit(self, ticket: Ticket, requests: Sequence[Request]) -> None:
        ticket.requests, ticket.unanswered = requests, set(requests)
        self._tickets |= dict.fromkeys(requests, ticket)
        # As one task, so that the engine sees the prefixes that they share.
        self._tasks.put(lambda: [enqueue(self._engine, request) for request in requests])

    def close(self, ticket: Ticket, reason: HTTPException | None = None) -> None:
        """Give back the ticket's places, and cancel whichever of its requests have not ended."""
        self._num_places_taken -= ticket.places
        ticket.places = 0
        for request in ticket.requests:
            if self._tickets.pop(request, None):
                self._tasks.put(partial(self._engine.cancel, request))
                self.metrics.ended.labels("cancelled").inc()
        ticket.inbox.put_nowait(reason or HTTPException(499, "The client has left."))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        engine = self._engine
        while True:
            try:
                if engine.busy and self._tasks.empty():
                    loop.call_soon_threadsafe(self._deliver, engine.step())
                elif task := self._tasks.get():
                    task()
                else:
                    return
                self.metrics.stats = engine.stats
            except Exception:
                logging.getLogger("jaxslide").exception("The engine failed.")
                loop.call_soon_threadsafe(self._fail_all)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if (ticket := self._tickets.get(event.request)) is None:
                continue
            ticket.inbox.put_nowait(event)
            if event.request in ticket.unanswered:
                ticket.unanswered.remove(event.request)
                self.metrics.first_token.observe(time.monotonic() - ticket.began)
            if event.reply is not None:  # its place is free now, however slowly the client reads
                del self._tickets[event.request]
                ticket.places -= 1
                self._num_places_taken -= 1
                self.metrics.ended.labels(event.reply.finish_reason.name.lower()).inc()

    def _fail_all(self) -> None:
        for ticket in set(self._tickets.values()):
            self.close(ticket, HTTPException(500, "The engine failed. The server's log says why."))
