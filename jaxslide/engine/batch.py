"""A file of records, answered line by line into another, so that a run can be resumed.

The output has the records in their order, each with a `reply` added. So its finished lines are the
whole state of a run. A small file beside it holds the `Identity` that a resumed run must have.
Each field of a record is used, refused or passed through.
"""

import contextlib
import dataclasses
import difflib
import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxslide.core.terminal import as_flag
from jaxslide.engine.engine import Engine, prepare_request, replies_in_order
from jaxslide.engine.json_options import FIELDS, NEUTRAL, ReplyFields, options_from, read_fields
from jaxslide.engine.request import Reply, Request, failed_reply
from jaxslide.storage.identity import Identity, as_stored, digest, first_difference
from jaxslide.storage.locks import BusyError, locked
from jaxslide.storage.paths import read_json, write_json
from jaxslide.text.encoding import as_list
from jaxslide.text.images import bytes_of
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.thoughts import can_think
from jaxslide.text.values import check_json
from jaxslide.text.vocabulary import vocabulary_of

Record = dict[str, Any]

VERSION = 2
_START_AFRESH = "Choose another file, or start afresh with --overwrite."

_PROMPT_FIELDS = ("prompt", "messages", "system", "images", "image")
# Settings of the server, of OpenAI and of transformers that a batch lacks, each with its off value.
_UNSUPPORTED: dict[str, Any] = {
    **NEUTRAL,
    **dict.fromkeys(["n", "num_beams", "num_return_sequences", "length_penalty", "typical_p"], 1),
    **dict.fromkeys(["logprobs", "top_logprobs", "prompt_logprobs", "echo"], False),
    **{name: [] for name in ("functions", "stop_tokens", "stop_token_ids", "stop_sequences")},
    **dict.fromkeys(["function_call", "do_sample", "max_output_tokens"]),
    **dict.fromkeys(["json_schema", "guided_json", "no_repeat_ngram_size", "system_prompt"]),
}
_TEXT_FIELDS = ("images", "image", "stop", "tool_choice")  # which may also hold a list or an object


def check_record(place: str, value: Any) -> Record:
    record = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(record, dict):
        raise ValueError(f'{place} is not a record like {{"prompt": "Hi"}}.')
    if "reply" in record:
        raise ValueError(f"{place} has a field `reply`, which the result would replace. Rename it.")
    return check_json(record, place)


def from_cells(row: Mapping[str, str | None]) -> Record:
    """A table's row, with the JSON that its cells spell where a field takes more than text."""
    record: Record = dict(row)
    for name, cell in row.items():
        takes_text = name in _TEXT_FIELDS
        if cell is None or not (takes_text or name in (*FIELDS, *_UNSUPPORTED, "messages")):
            continue
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(cell.lower() if cell.isalpha() else cell)  # as Excel writes TRUE
            record[name] = value if isinstance(value, list | dict) or not takes_text else cell
    return record


def passed_through(record: Record) -> list[str]:
    """The fields that play no part in the reply."""
    return [name for name in record if name not in (*FIELDS, *_UNSUPPORTED, *_PROMPT_FIELDS)]


def digest_of_images(record: Record) -> str | None:
    """Of the files that a record names, whose contents the record itself does not show."""
    pictures = as_list(record.get("images") or record.get("image"))
    with contextlib.suppress(ValueError):  # the record will fail with this
        messages = record.get("messages") or record.get("prompt")
        pictures += [part.get("image") for part in image_parts(read_messages(messages))]
    digests = []
    for picture in pictures:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(picture, str):
                digests.append(digest(bytes_of(picture)))
    return digest(" ".join(digests)) if digests else None


def _check_fields(record: Record) -> None:
    for name, off in _UNSUPPORTED.items():
        if record.get(name) not in (None, off):
            raise ValueError(f"`{name}` is not supported in a batch. Leave it out, or rename it.")
    if record.get("images") and record.get("image"):
        raise ValueError("The record has both `images` and `image`. Keep one.")
    for name in passed_through(record):
        if record[name] is not None and (meant := _misspelled_setting(name)):
            raise ValueError(f"`{name:.60}` is no setting. Write `{meant}`, or rename it.")


@functools.lru_cache(maxsize=1024)
def _misspelled_setting(name: str) -> str | None:
    """A short name must have all the same letters, or `speed` would be taken for `seed`."""
    letters = re.sub(r"[\W_]", "", name.lower())
    known = {each.replace("_", ""): each for each in FIELDS}
    close = difflib.get_close_matches(letters, known, 1, cutoff=0.9 if len(letters) > 7 else 1)
    return known[close[0]] if close else None


@dataclasses.dataclass(frozen=True)
class RequestMaker:
    """Makes requests of records.

    Attributes:
        engine: The engine.
        defaults: The arguments of `Options` for whatever a record leaves out.
        system: The system prompt for whichever record has none.
        raw: Whether a `prompt` is text to continue, and not a user's message.
        images: For whichever record has none.
    """

    engine: Engine
    defaults: Mapping[str, Any]
    system: str | None = None
    raw: bool = False
    images: Sequence[Any] = ()

    def request(self, row: int, record: Record) -> Request | Reply:
        """Record `row` has the noise of that row, wherever the run began. A bad one fails alone."""
        try:
            _check_fields(record)
            fields = read_fields(ReplyFields, record)
            defaults = {**self.defaults, "row": row}
            thinks = not self.raw and can_think(vocabulary_of(self.engine.tokenizer))
            options = options_from(fields, defaults, can_think=thinks)
            images = record.get("images") or record.get("image") or self.images
            return prepare_request(self.engine, self._prompt(record), images, options)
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
        self._path = path
        self._records = records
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

    def write(self, maker: RequestMaker) -> Iterator[Reply]:
        """After `begin`, answer the remaining records, and yield after each line."""
        rows = range(self.num_done, len(self._records))
        requests = (maker.request(row, self._records[row]) for row in rows)
        with self._path.open("ab") as file:
            for row, reply in zip(rows, replies_in_order(maker.engine, requests), strict=True):
                stored = _as_json(reply)
                text = json.dumps(self._records[row] | {"reply": stored}, ensure_ascii=False)
                # A lone surrogate becomes the JSON escape that it came as.
                size = file.write(f"{text}\n".encode(errors="backslashreplace"))
                file.flush()
                self._count(stored, size)
                yield reply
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
    rare = {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls, "error": reply.error}
    return stored | {name: value for name, value in rare.items() if value}
