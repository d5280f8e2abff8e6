"""Runs each engine in a process of its own, taking turns, so that noise falls on all alike."""

import importlib
import inspect
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class Timed(NamedTuple):
    seconds: float
    result: Any
    peak_gigabytes: float


class EngineError(Exception):
    pass


class Process:
    """`engine(*arguments)` in another process, which may be another Python's."""

    def __init__(self, engine: type, *arguments: Any, python: str | None = None) -> None:
        module = Path(inspect.getfile(engine)).stem
        command = [python or sys.executable, __file__, module, engine.__name__]
        # Engines share the device, so none may take all its memory at the start.
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
        self.worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )
        print(json.dumps(arguments), file=self.worker.stdin, flush=True)

    def __call__(self, method: str, *arguments: Any) -> Timed:
        try:
            print(json.dumps([method, *arguments]), file=self.worker.stdin, flush=True)
            return Timed(*json.loads(self.worker.stdout.readline()))
        except (BrokenPipeError, json.JSONDecodeError):
            raise EngineError(f"{self.worker.args[-1]} failed; its error is above.") from None

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        self.worker.communicate()


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def spread(values: list[float]) -> str:
    """The median, with the range."""
    if len(values) == 1:
        return f"{values[0]:.1f} (one run)"
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def _serve(module: str, name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints stays out of the replies
    engine = getattr(importlib.import_module(module), name)(*json.loads(input()))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        start = time.perf_counter()
        result = None if method == "wait" else getattr(engine, method)(*arguments)
        seconds = time.perf_counter() - start
        peak = getattr(engine, "peak_gigabytes", peak_gigabytes)()
        print(json.dumps([seconds, result, peak]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
