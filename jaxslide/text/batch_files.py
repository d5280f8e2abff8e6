"""A file of records, answered line by line into another, so that a run can be resumed.

The output has the records in their order, each with a `reply` added. So its finished lines are the
whole state of a run. A small file beside it holds the settings that a resumed run must repeat.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxslide.storage.files import read_json, write_json
from jaxslide.storage.locks import BusyError, locked
from jaxslide.text.engine import Engine, prepare_request, replies_in_order
from jaxslide.text.json_settings import with_fields
from jaxslide.text.replies import Reply, failed_reply
from jaxslide.text.requests import Request
from jaxslide.text.settings import TextSettings
from jaxslide.text.values import check_json

VERSION = 1
_START_AFRESH = "Choose another file, or start afresh with --overwrite."
Record = dict[str, Any]


def check_record(place: str, value: Any) -> Record:
    record = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(record, dict):
        raise ValueError(f'{place} is not a record like {{"prompt": "Hi"}}.')
    if "reply" in record:
        raise ValueError(f"{place} has a field `reply`, which the result would replace. Rename it.")
    return check_json(record, place)


@dataclasses.dataclass(frozen=True)
class Prompter:
    """Makes requests of records.

    Attributes:
        engine: The engine.
        defaults: The settings for whatever a record leaves out.
        system: The system prompt for whichever record has none.
        raw: Whether a `prompt` is text to continue, and not a user's message.
        images: For whichever record has none.
    """

    engine: Engine
    defaults: TextSettings
    system: str | None = None
    raw: bool = False
    images: Sequence[Any] = ()

    def request(self, row: int, record: Record) -> Request | Reply:
        """Record `row` has the noise of that row, wherever the run began. A bad one fails alone."""
        try:
            settings = with_fields(dataclasses.replace(self.defaults, first_row=row), record)
            images = record.get("images") or record.get("image") or self.images
            return prepare_request(self.engine, self._prompt(record), images, settings)
        except ValueError as error:
            return failed_reply(str(error))

    def _prompt(self, record: Record) -> Any:
        given = [record[name] for name in ("prompt", "messages") if record.get(name) is not None]
        if len(given) != 1 or not given[0] or not isinstance(given[0], str | list):
            raise ValueError("A record needs either a `prompt`, as text or ids, or `messages`.")
        prompt, system = given[0], record.get("system") or self.system
        if isinstance(prompt, str) and not self.raw:
            prompt = [{"role": "user", "content": prompt}]
        if not system:
            return prompt
        if not isinstance(prompt[0], dict):
            raise ValueError("A system prompt needs the chat template, which this prompt skips.")
        has_own = prompt[0].get("role") in ("system", "developer")
        if has_own and record.get("system"):
            raise ValueError("The record has both `system` and a system message. Keep one.")
        return prompt if has_own else [{"role": "system", "content": system}, *prompt]


class Output:
    """The file of results. Get it from `open_output`.

    Attributes:
        num_done: How many records it has answered.
        num_failed: How many of those have an error.
    """

    def __init__(self, path: Path, records: Sequence[Record], overwrite: bool) -> None:
        self._path, self._records = path, records
        self._settings_path = path.with_name(f"{path.name}.settings.json")
        self.num_done = self.num_failed = self._size = 0
        if path.exists() and not overwrite:
            self._read_finished_lines()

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

    def write(self, prompter: Prompter, settings: dict[str, Any]) -> Iterator[Reply]:
        """Answer the remaining records, and yield after each line. `settings` go by their flags."""
        if self.num_done:
            self._check_same(settings)
        rows = range(self.num_done, len(self._records))
        requests = (prompter.request(row, self._records[row]) for row in rows)
        with self._path.open("ab") as file:
            file.truncate(self._size)
            if not self.num_done:
                write_json(self._settings_path, {"version": VERSION, "settings": settings})
            for row, reply in zip(rows, replies_in_order(prompter.engine, requests), strict=True):
                stored = _as_json(reply)
                text = json.dumps(self._records[row] | {"reply": stored}, ensure_ascii=False)
                # A lone surrogate becomes the JSON escape that it came as.
                self._count(stored, file.write(f"{text}\n".encode(errors="backslashreplace")))
                file.flush()
                yield reply
            os.fsync(file.fileno())

    def _check_same(self, settings: dict[str, Any]) -> None:
        saved = read_json(self._settings_path)
        if saved.get("version") != VERSION or not isinstance(saved.get("settings"), dict):
            raise ValueError(f"{self._settings_path} is damaged, or from a later jaxslide.")
        for name, value in json.loads(json.dumps(settings)).items():
            if saved["settings"].get(name) != value:
                raise ValueError(
                    f"{self._path} was begun with a different --{name.replace('_', '-')}. Repeat "
                    f"its settings to resume it. Or else: {_START_AFRESH.lower()}"
                )


@contextlib.contextmanager
def open_output(path: Path, records: Sequence[Record], overwrite: bool) -> Iterator[Output]:
    """Hold `path` for one run. Nothing in it changes before `write`."""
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
