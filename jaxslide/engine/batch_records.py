"""The records of a batch file, as requests. Each field is used, refused, or passed through."""

import contextlib
import dataclasses
import difflib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxslide.engine.engine import Engine, prepare_request
from jaxslide.engine.json_options import FIELDS, NEUTRAL, with_fields
from jaxslide.engine.options import TextSettings
from jaxslide.engine.replies import Reply, failed_reply
from jaxslide.engine.request import Request
from jaxslide.storage.identity import digest
from jaxslide.text.encoding import as_list
from jaxslide.text.images import bytes_of
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.values import check_json

Record = dict[str, Any]

_PROMPT_FIELDS = ("prompt", "messages", "system", "images", "image")
# Settings of the server, of OpenAI and of transformers that a batch lacks, each with its off value.
_UNSUPPORTED: dict[str, Any] = NEUTRAL | {
    **dict.fromkeys(["n", "num_beams", "num_return_sequences", "length_penalty", "typical_p"], 1),
    **dict.fromkeys(["logprobs", "top_logprobs", "prompt_logprobs", "echo"], False),
    **{name: [] for name in ("functions", "stop_tokens", "stop_token_ids", "stop_sequences")},
    **dict.fromkeys(["function_call", "reasoning_effort", "do_sample", "max_output_tokens"]),
    **dict.fromkeys(["json_schema", "guided_json", "no_repeat_ngram_size", "system_prompt"]),
}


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
        takes_text = name in ("images", "image") or str in FIELDS.get(name, ())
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
            digests += [digest(bytes_of(picture))] if isinstance(picture, str) else []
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
            _check_fields(record)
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
