"""The records of a batch file, which are answered by adding a `reply` to each.

Each field of a record is used, refused or passed through.
"""

import contextlib
import dataclasses
import difflib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxslide.engine.batch_output import Record
from jaxslide.engine.engine import Engine, prepare_request, replies_in_order
from jaxslide.engine.json_options import (
    FIELDS,
    NEUTRAL,
    ReplyFields,
    changes_nothing,
    options_from,
    read_fields,
)
from jaxslide.engine.request import Reply, Request, failed_reply
from jaxslide.storage.identity import digest
from jaxslide.text.encoding import as_list
from jaxslide.text.images import bytes_of
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.thoughts import can_think
from jaxslide.text.values import check_json
from jaxslide.text.vocabulary import vocabulary_of

_PROMPT_FIELDS = ("prompt", "messages", "system", "images", "image")
# Settings of the server, of OpenAI and of transformers that a record cannot have.
_UNSUPPORTED = (
    *NEUTRAL,
    *("stop_tokens", "do_sample", "max_output_tokens"),
    *("json_schema", "guided_json", "system_prompt"),
)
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


def has_failed(record: Record, line: Record) -> bool | None:
    """Whether the answer in `line` is an error. None if it does not answer `record`."""
    echoed = {name: value for name, value in line.items() if name != "reply"}
    return "error" in dict(line["reply"]) if json.dumps(echoed) == json.dumps(record) else None


def _check_fields(record: Record) -> None:
    for name in _UNSUPPORTED:
        if record.get(name) != [] and not changes_nothing(name, record.get(name)):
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
class Answerer:
    """Answers records.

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

    def lines(self, records: Sequence[Record], first_row: int) -> Iterator[Record]:
        """The output for each record from `first_row` on."""
        rows = range(first_row, len(records))
        requests = (self._request(row, records[row]) for row in rows)
        for row, reply in zip(rows, replies_in_order(self.engine, requests), strict=True):
            yield records[row] | {"reply": _as_json(reply)}

    def _request(self, row: int, record: Record) -> Request | Reply:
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
