"""One writer at a time: a lock that ends with the process that holds it."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from filelock import FileLock, Timeout

from jaxslide.storage.paths import StoredPath, is_local, os_error

LEASE_SECONDS = 30.0
_RENEWALS = 10  # in the time of one lease


class BusyError(OSError):
    """Another process has the lock."""


@contextlib.contextmanager
def locked(path: StoredPath) -> Iterator[Callable[[], None]]:
    """Hold the lock at `path`. Yields a function that raises if it has been lost since."""
    if not is_local(path):
        with _Lease(path) as lease:
            yield lease.renew
        return
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise BusyError from None
    with lock:
        yield lambda: None


class _Lease:
    """A bucket has no locks, but it can write a file on condition that nobody else has.

    The holder keeps rewriting the file, and one that stays the same for `LEASE_SECONDS` is free.
    """

    def __init__(self, path: StoredPath) -> None:
        import tensorstore

        self._store = tensorstore.KvStore.open(f"{path.parent}/").result()
        self._name = path.name
        self._ended = threading.Event()
        self._writing = threading.Lock()

    def __enter__(self) -> "_Lease":
        self._generation = self._wait_until_free()
        self.renew()
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # then it expires
            self._write(None)

    def renew(self) -> None:
        self._write(secrets.token_hex())

    def _wait_until_free(self) -> bytes:
        """The generation of the file, once it is missing or has expired."""
        first = _result(self._store.read(self._name))
        if first.state == "missing":
            return first.stamp.generation
        for _ in range(_RENEWALS):
            time.sleep(LEASE_SECONDS / _RENEWALS)
            latest = _result(self._store.read(self._name))
            if latest.state == "missing":  # its holder has finished
                return latest.stamp.generation
            if latest.stamp.generation != first.stamp.generation:
                raise BusyError
        return first.stamp.generation

    def _write(self, value: str | None) -> None:
        """Write the file, or for None delete it, unless another process has written it since."""
        with self._writing:
            if self._ended.is_set():
                return
            if value is None:
                self._ended.set()
            stamp = _result(self._store.write(self._name, value, if_equal=self._generation))
            if not stamp.generation:  # which is how TensorStore reports an unmet condition
                raise BusyError
            self._generation = stamp.generation

    def _keep_renewing(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / _RENEWALS):
            with contextlib.suppress(OSError):  # the writer's own `renew` reports it
                self.renew()


def _result(future: Any) -> Any:
    try:
        return future.result()
    except ValueError as error:
        raise os_error(error) from error
