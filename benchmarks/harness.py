"""Runs each engine in a process of its own, taking turns, so that noise falls on all alike."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def _serve(connection: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    engine = make(*arguments)
    while request := connection.recv():
        start = time.perf_counter()
        result = getattr(engine, request[0])(*request[1:])
        connection.send((time.perf_counter() - start, result, peak_gigabytes()))


@contextlib.contextmanager
def process(make: Callable[..., Any], *arguments: Any) -> Iterator[Callable[..., Any]]:
    """Yields `call(method, *arguments)`, which returns seconds, the result and the peak memory."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
    worker.start()
    theirs.close()

    def call(*request: Any) -> Any:
        ours.send(request)
        return ours.recv()

    yield call
    ours.send(None)
    worker.join()


def spread(values: list[float]) -> str:
    """The median, with the range."""
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
