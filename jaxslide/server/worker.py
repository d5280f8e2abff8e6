"""`Worker`: the thread that owns the engine, and passes its events to the event loop.

Only `_work` and what it calls run in that thread. It never waits for a client, since each has a
queue of its own.
"""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial

from starlette.exceptions import HTTPException

from jaxslide.engine.engine import Engine, enqueue
from jaxslide.engine.request import Event, Request
from jaxslide.server.errors import client_has_left
from jaxslide.server.metrics import Metrics

_FAILURES_TO_BE_UNHEALTHY = 2  # in a row
_SECONDS_BETWEEN_TRIALS = 0.5
_LOG = logging.getLogger("jaxslide")


class Ticket:
    """The places that one call holds in the queue, and the events that have come for it."""

    def __init__(self, places: int) -> None:
        self.places = places
        self.began = time.monotonic()
        self.requests: Sequence[Request] = ()
        self.unanswered: set[Request] = set()  # those without a first token
        self.inbox: asyncio.Queue[Event | None] = asyncio.Queue()
        self.closed_for: HTTPException | None = None

    def check_open(self) -> None:
        if (reason := self.closed_for) is not None:
            # A new one, since a stored exception's traceback would keep the call's memory alive.
            raise HTTPException(reason.status_code, reason.detail)

    def collect(self, requests: Iterator[Request]) -> list[Request]:
        """Make the requests one by one, for as long as they are wanted. In any thread."""
        made = []
        self.check_open()
        for request in requests:
            self.check_open()
            made.append(request)
        return made

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with the index of its choice, until all have ended."""
        indices = {request: index for index, request in enumerate(self.requests)}
        remaining = len(indices)
        while remaining:
            event = await self.inbox.get()
            self.check_open()
            assert event is not None
            if event.reply is not None and event.reply.error:
                raise HTTPException(422, event.reply.error)
            remaining -= event.reply is not None
            yield indices[event.request], event


class Worker:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine = engine
        self._capacity = engine.batch_size + max_queue
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._tickets: dict[Request, Ticket] = {}
        self._num_places_taken = 0
        self._num_failures = 0
        self._has_died = False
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

    def check_health(self) -> None:
        if (failure := self._failure()).status_code == 503:
            raise failure

    def reserve(self, num_choices: int, num_images: int) -> Ticket:
        """Before a call's prompts are encoded, so that a full server spends nothing on them.

        An image takes a place too, since its pixels wait in memory.
        """
        if num_choices > self._capacity:
            message = f"This asks for {num_choices} choices, and the limit is {self._capacity}."
            raise HTTPException(400, message)
        places = min(num_choices + num_images, self._capacity)
        if self._num_places_taken + places > self._capacity:
            raise HTTPException(429, "The queue is full. Try again soon.", {"Retry-After": "1"})
        self._num_places_taken += places
        return Ticket(places)

    def submit(self, ticket: Ticket, requests: Sequence[Request]) -> None:
        ticket.check_open()
        if self._has_died:
            raise self._failure()
        ticket.requests = requests
        ticket.unanswered = set(requests)
        self._tickets |= dict.fromkeys(requests, ticket)
        # As one task, so that the engine sees the prefixes that they share.
        self._tasks.put(lambda: [enqueue(self._engine, request) for request in requests])

    def close(self, ticket: Ticket, reason: HTTPException | None = None) -> None:
        """Give back the ticket's places, and cancel whichever of its requests have not ended."""
        self._free(ticket, ticket.places)
        for request in ticket.requests:
            if self._tickets.pop(request, None):
                self._tasks.put(partial(self._engine.cancel, request))
                self.metrics.ended.labels("cancelled").inc()
        ticket.closed_for = ticket.closed_for or reason or client_has_left()
        ticket.inbox.put_nowait(None)  # wakes whoever waits for an event

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            try:
                if not self._take_a_turn(loop):
                    return
                self.metrics.stats = self._engine.stats
            except BaseException as error:
                _LOG.exception("The engine failed.")
                self._num_failures += 1
                self._has_died = not isinstance(error, Exception)
                loop.call_soon_threadsafe(self._fail_all, self._failure())
                if self._has_died:
                    return

    def _take_a_turn(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Step, or do one task. False when it is time to stop."""
        if self._engine.busy and self._tasks.empty():
            events = self._engine.step()
            if any(event.tokens for event in events):
                self._num_failures = 0
            loop.call_soon_threadsafe(self._deliver, events)
            return True
        try:
            task = self._tasks.get(timeout=_SECONDS_BETWEEN_TRIALS if self._num_failures else None)
        except queue.Empty:
            task = self._try_the_engine
        if task is not None:
            task()
        return task is not None

    def _try_the_engine(self) -> None:
        """After a failure, find out whether it lasts, even if no more calls come."""
        try:
            self._engine.run([[0]], max_new_tokens=1)
            self._num_failures = 0
        except Exception:  # the log has the first one
            self._num_failures += 1

    def _failure(self) -> HTTPException:
        if self._has_died or self._num_failures >= _FAILURES_TO_BE_UNHEALTHY:
            return HTTPException(503, "The engine failed, and has not recovered. The log says why.")
        return HTTPException(500, "The engine failed. The server's log says why.")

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
                is_last = not any(request in self._tickets for request in ticket.requests)
                self._free(ticket, ticket.places if is_last else 1)
                self.metrics.ended.labels(event.reply.finish_reason.name.lower()).inc()

    def _free(self, ticket: Ticket, places: int) -> None:
        ticket.places -= places
        self._num_places_taken -= places

    def _fail_all(self, reason: HTTPException) -> None:
        for ticket in set(self._tickets.values()):
            self.close(ticket, reason)
