"""One thread at a time in a `Chat`."""

import contextlib
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 5.0


class StreamLock:
    """A lock that a stream keeps between its pieces, for as long as somebody is reading it.

    A plain lock would never be released by a stream that was abandoned. So the stream's own thread
    may always enter, and others may once the stream has been left alone for a few seconds.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._reader: int | None = None
        self._deadline = 0.0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StreamLock, ()  # so that a `Chat` can be copied deeply

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._condition:
            while self._reader not in (None, threading.get_ident()):
                if (patience := self._deadline - time.monotonic()) <= 0:
                    break
                self._condition.wait(patience)
            yield

    def held_for(self, pieces: Iterator[str]) -> Iterator[str]:
        """`pieces`, during which other threads wait. Call this while it is held."""
        self._reserve(threading.get_ident())
        return self._read(pieces)

    def _read(self, pieces: Iterator[str]) -> Iterator[str]:
        try:
            while True:
                with self._condition:
                    piece = next(pieces, None)
                    self._reserve(threading.get_ident())
                if piece is None:
                    return
                yield piece
        finally:
            with self._condition:
                self._reserve(None)
                self._condition.notify_all()

    def _reserve(self, reader: int | None) -> None:
        self._reader, self._deadline = reader, time.monotonic() + _PATIENCE_SECONDS
