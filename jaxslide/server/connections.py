"""`Connection`: uvicorn's HTTP, with an end to waiting for a client that has stalled.

uvicorn waits for ever, both for the rest of a request and for a response to be read. Such a
connection would hold its memory, and keep the server from stopping.
"""

import asyncio
import time

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxslide.core.limits import MAX_STALL_SECONDS, MAX_UPLOAD_SECONDS

_SECONDS_BETWEEN_CHECKS = 1


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_received = self._last_read = self._upload_began = time.monotonic()
        self._unsent = 0
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._last_received = time.monotonic()
        super().data_received(data)

    def resume_writing(self) -> None:
        self._last_read = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._last_received = self._upload_began = time.monotonic()
        super().on_response_complete()

    def _check(self) -> None:
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._last_read = now
        is_waiting_for_a_request = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not unsent
        if not is_waiting_for_a_request:
            self._last_received = self._upload_began = now
        self._unsent = unsent

        has_stalled = now - min(self._last_received, self._last_read) > MAX_STALL_SECONDS
        if has_stalled or now - self._upload_began > MAX_UPLOAD_SECONDS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(_SECONDS_BETWEEN_CHECKS, self._check)
