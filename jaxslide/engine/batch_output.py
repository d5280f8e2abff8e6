"""The output of a batch, which is written line by line so that a run can be resumed.

It has a line for each record, in their order. So its finished lines are the whole state of a run.
A small file beside it holds the `Identity` that a resumed run must have.
"""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxslide.core.terminal import as_flag
from jaxslide.storage.identity import Identity, as_stored, first_difference
from jaxslide.storage.locks import BusyError, locked
from jaxslide.storage.paths import read_json, write_json

Record = dict[str, Any]
HasFailed = Callable[[Record, Record], bool | None]
"""Of a record and a line, whether that is an error. None if the line answers another record."""

VERSION = 2
_START_AFRESH = "Choose another file, or start afresh with --overwrite."


class Output:
    """The file of results. Get it from `open_output`.

    Attributes:
        num_done: How many records it has answered.
        num_failed: How many of those have an error.
    """

    def __init__(
        self, path: Path, records: Sequence[Record], has_failed: HasFailed, overwrite: bool
    ) -> None:
        self._path = path
        self._records = records
        self._has_failed = has_failed
        self._overwrite = overwrite
        self._settings_path = path.with_name(f"{path.name}.settings.json")
        self._start_afresh()
        if path.exists():
            with self._or_starting_afresh():
                self._read_finished_lines()

    def _start_afresh(self) -> None:
        self.num_done = 0
        self.num_failed = 0
        self._size = 0  # of the finished lines, in bytes

    @contextlib.contextmanager
    def _or_starting_afresh(self) -> Iterator[None]:
        """With `overwrite`, what cannot be resumed is replaced."""
        try:
            yield
        except ValueError:
            if not self._overwrite:
                raise
            self._start_afresh()

    def _read_finished_lines(self) -> None:
        if self._path.stat().st_size and not self._settings_path.exists():
            raise ValueError(
                f"{self._path} exists, and is no run to resume, since {self._settings_path.name} "
                f"is not beside it. {_START_AFRESH}"
            )
        with self._path.open("rb") as file:
            for row, line in enumerate(file):
                if not line.endswith(b"\n"):  # a kill cut it short
                    break
                self._count(self._check_line(row, line), len(line))

    def _check_line(self, row: int, line: bytes) -> bool:
        """Whether the record failed."""
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            if (has_failed := self._has_failed(self._records[row], json.loads(line))) is not None:
                return has_failed
        raise ValueError(
            f"Line {row + 1} of {self._path} is not the answer to record {row + 1} of this input, "
            f"so one of the two files has changed. {_START_AFRESH}"
        )

    def _count(self, has_failed: bool, size: int) -> None:
        self.num_done += 1
        self.num_failed += has_failed
        self._size += size

    def begin(
        self, identity: Identity, flags: dict[str, Any], digests: Sequence[str | None]
    ) -> None:
        """Keep the finished lines, if they were made from the same.

        Args:
            identity: What decides the replies, apart from the records.
            flags: The command's, for a message to name. Version 1 knew some parts only by these.
            digests: For each record, that of the images that it names.
        """

        def images(count: int) -> Identity:
            numbered = enumerate(digests[:count], 1)
            return {f"image in record {number}": each for number, each in numbered if each}

        if self.num_done:
            with self._or_starting_afresh():
                self._check_same(flags | identity | images(self.num_done), flags)
        with self._path.open("ab") as file:
            file.truncate(self._size)
        settings = as_stored(identity | images(len(digests)))
        stored = {"version": VERSION, "records": len(self._records), "settings": settings}
        temporary = self._settings_path.with_name(f".{self._settings_path.name}.draft")
        write_json(temporary, stored)
        temporary.replace(self._settings_path)

    def write(self, lines: Iterable[Record]) -> Iterator[None]:
        """After `begin`, add the lines of the remaining records, and yield after each."""
        with self._path.open("ab") as file:
            for record, line in zip(self._records[self.num_done :], lines, strict=True):
                text = json.dumps(line, ensure_ascii=False)
                # A lone surrogate becomes the JSON escape that it came as.
                size = file.write(f"{text}\n".encode(errors="backslashreplace"))
                file.flush()
                self._count(bool(self._has_failed(record, line)), size)
                yield
            os.fsync(file.fileno())

    def _check_same(self, identity: Identity, flags: Collection[str]) -> None:
        saved = read_json(self._settings_path)
        if saved.get("version") not in (1, VERSION) or not isinstance(saved.get("settings"), dict):
            raise ValueError(f"{self._settings_path} is damaged, or from a later jaxslide.")
        if name := first_difference(saved["settings"], identity):
            spelled = as_flag(name) if name in flags else name
            raise ValueError(
                f"{self._path} was begun with a different {spelled}. Repeat its settings to resume "
                f"it. Or else: {_START_AFRESH.lower()}"
            )
        if self._overwrite and self.num_done >= saved.get("records", len(self._records)):
            self._start_afresh()  # it was finished


@contextlib.contextmanager
def open_output(
    path: Path, records: Sequence[Record], has_failed: HasFailed, overwrite: bool
) -> Iterator[Output]:
    """Hold `path` for one run. Nothing in it changes before `begin`."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so a run could not be resumed from it.")
    lock = path.with_name(f".{path.name}.lock")
    try:
        with locked(lock):
            yield Output(path, records, has_failed, overwrite)
            lock.unlink(missing_ok=True)
    except BusyError:
        raise ValueError(f"Another process is writing {path}. Wait for it, or end it.") from None
