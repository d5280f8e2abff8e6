"""A file of records, answered line by line into another, so that a run can be resumed.

The output has the records in their order, each with a `reply` added. So its finished lines are the
whole state of a run. A small file beside it holds the `Identity` that a resumed run must have.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxslide.engine.batch_records import Prompter, Record, digest_of_images
from jaxslide.engine.engine import replies_in_order
from jaxslide.engine.replies import Reply
from jaxslide.storage.identity import Identity, as_stored, first_difference
from jaxslide.storage.locks import BusyError, locked
from jaxslide.storage.paths import read_json, write_json

VERSION = 2
_START_AFRESH = "Choose another file, or start afresh with --overwrite."


class Output:
    """The file of results. Get it from `open_output`.

    Attributes:
        num_done: How many records it has answered.
        num_failed: How many of those have an error.
    """

    def __init__(self, path: Path, records: Sequence[Record], overwrite: bool) -> None:
        self._path, self._records, self._overwrite = path, records, overwrite
        self._settings_path = path.with_name(f"{path.name}.settings.json")
        self.num_done = self.num_failed = self._size = 0
        if path.exists():
            with self._or_starting_afresh():
                self._read_finished_lines()

    @contextlib.contextmanager
    def _or_starting_afresh(self) -> Iterator[None]:
        """With `overwrite`, what cannot be resumed is replaced."""
        try:
            yield
        except ValueError:
            if not self._overwrite:
                raise
            self.num_done = self.num_failed = self._size = 0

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
                self._count(self._reply_in(row, line), len(line))

    def _reply_in(self, row: int, line: bytes) -> Record:
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            record = json.loads(line)
            reply = dict(record.pop("reply"))
            if json.dumps(record) == json.dumps(self._records[row]):
                return reply
        raise ValueError(
            f"Line {row + 1} of {self._path} is not the answer to record {row + 1} of this input, "
            f"so one of the two files has changed. {_START_AFRESH}"
        )

    def _count(self, reply: Record, size: int) -> None:
        self.num_done += 1
        self.num_failed += "error" in reply
        self._size += size

    def begin(self, identity: Identity, flags: dict[str, Any]) -> None:
        """Keep the finished lines, if they were made from the same.

        Args:
            identity: What decides the replies, apart from the records.
            flags: The command's, for a message to name. Version 1 knew some parts only by these.
        """
        digests = [digest_of_images(record) for record in self._records]

        def images(count: int) -> Identity:
            return {
                f"image in record {n}": each for n, each in enumerate(digests[:count], 1) if each
            }

        if self.num_done:
            with self._or_starting_afresh():
                self._check_same(flags | identity | images(self.num_done), flags)
        with self._path.open("ab") as file:
            file.truncate(self._size)
        settings = as_stored(identity | images(len(digests)))
        draft = self._settings_path.with_name(f".{self._settings_path.name}.draft")
        write_json(draft, {"version": VERSION, "records": len(self._records), "settings": settings})
        draft.replace(self._settings_path)

    def write(self, prompter: Prompter) -> Iterator[Reply]:
        """After `begin`, answer the remaining records, and yield after each line."""
        rows = range(self.num_done, len(self._records))
        requests = (prompter.request(row, self._records[row]) for row in rows)
        with self._path.open("ab") as file:
            for row, reply in zip(rows, replies_in_order(prompter.engine, requests), strict=True):
                stored = _as_json(reply)
                text = json.dumps(self._records[row] | {"reply": stored}, ensure_ascii=False)
                # A lone surrogate becomes the JSON escape that it came as.
                self._count(stored, file.write(f"{text}\n".encode(errors="backslashreplace")))
                file.flush()
                yield reply
            os.fsync(file.fileno())

    def _check_same(self, identity: Identity, flags: Collection[str]) -> None:
        saved = read_json(self._settings_path)
        if saved.get("version") not in (1, VERSION) or not isinstance(saved.get("settings"), dict):
            raise ValueError(f"{self._settings_path} is damaged, or from a later jaxslide.")
        if name := first_difference(saved["settings"], identity):
            spelled = f"--{name.replace('_', '-')}" if name in flags else name
            raise ValueError(
                f"{self._path} was begun with a different {spelled}. Repeat its settings to resume "
                f"it. Or else: {_START_AFRESH.lower()}"
            )
        if self._overwrite and self.num_done >= saved.get("records", len(self._records)):
            self.num_done = self.num_failed = self._size = 0  # it was finished


@contextlib.contextmanager
def open_output(path: Path, records: Sequence[Record], overwrite: bool) -> Iterator[Output]:
    """Hold `path` for one run. Nothing in it changes before `begin`."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so a run could not be resumed from it.")
    lock = path.with_name(f".{path.name}.lock")
    try:
        with locked(lock):
            yield Output(path, records, overwrite)
            lock.unlink(missing_ok=True)
    except BusyError:
        raise ValueError(f"Another process is writing {path}. Wait for it, or end it.") from None


def _as_json(reply: Reply) -> Record:
    """Without what depends on the other requests, such as how many tokens were cached."""
    stored = {
        "text": reply.text,
        "finish_reason": reply.finish_reason.name.lower(),
        "prompt_tokens": reply.prompt_tokens,
        "new_tokens": len(reply.tokens),
    }
    rare = {"tool_calls": reply.tool_calls, "error": reply.error}
    return stored | {name: value for name, value in rare.items() if value}
