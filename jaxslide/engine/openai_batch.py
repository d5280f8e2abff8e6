"""OpenAI's Batch format: a call on each line of the input, and its response on each of the output.

A call is read and answered by the code that the server uses.
"""

import collections
import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxslide.engine.batch_output import Record
from jaxslide.engine.engine import Engine, replies_in_order
from jaxslide.engine.openai_requests import Call, ResponseOptions
from jaxslide.engine.openai_responses import Json, choices_for, error_json, head, usage
from jaxslide.engine.request import Event, Reply, Request
from jaxslide.storage.identity import digest
from jaxslide.text.values import check_json, meaningful_fields, to_plain, without_nulls
from jaxslide.text.vocabulary import vocabulary_of

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_FIELDS = ("custom_id", "method", "url", "body")


def is_call(record: Any) -> bool:
    """Whether a record is meant as a call. One with a prompt may have a `body` of its own."""
    names = record.keys() if isinstance(record, dict) else set()
    has_prompt = "prompt" in names or "messages" in names
    return "body" in names and ("custom_id" in names or "method" in names) and not has_prompt


def check_calls(placed: Iterable[tuple[str, Any]]) -> list[Record]:
    """The records, each given with its place. No response could be matched without its own id."""
    records: dict[str, Record] = {}
    for place, record in placed:
        if not is_call(record) or not isinstance(record.get("custom_id"), str):
            raise ValueError(
                f'{place} is not a call like {{"custom_id": "1", "url": "{_CHAT}", "body": '
                "{...}}, as each line of an OpenAI Batch file must be."
            )
        if record["custom_id"] in records:
            raise ValueError(f"{place} repeats a `custom_id`. Give each call its own.")
        records[record["custom_id"]] = check_json(record, place)
    return list(records.values())


def has_failed(record: Record, line: Record) -> bool | None:
    """Whether the response in `line` is an error. None if it does not answer `record`."""
    return line["response"]["status_code"] != 200 if line["id"] == _id_of(record) else None


class _Prepared(NamedTuple):
    """A call's requests, or none and the reason."""

    options: ResponseOptions | ValueError
    requests: list[Request]


@dataclasses.dataclass(frozen=True)
class Answerer:
    """Answers calls.

    Attributes:
        engine: The engine.
        defaults: The arguments of `Options` for whatever a call leaves out, with a `key`.
        model_name: What the responses call the model.
    """

    engine: Engine
    defaults: Mapping[str, Any]
    model_name: str

    def lines(self, records: Sequence[Record], first_row: int) -> Iterator[Record]:
        """The output for each record from `first_row` on."""
        rows = range(first_row, len(records))
        calls, ahead = itertools.tee(self._prepare(row, records[row]) for row in rows)
        requests = (request for call in ahead for request in call.requests)
        events: dict[Request, list[Event]] = collections.defaultdict(list)
        replies = replies_in_order(
            self.engine, requests, lambda new: events[new.request].append(new)
        )
        for row, call in zip(rows, calls, strict=True):
            own_replies = list(itertools.islice(replies, len(call.requests)))
            own_events = [events.pop(request) for request in call.requests]
            status, body = self._response(call, own_replies, own_events)
            response = {"status_code": status, "request_id": secrets.token_hex(16), "body": body}
            names = {"id": _id_of(records[row]), "custom_id": records[row]["custom_id"]}
            yield names | {"response": response, "error": None}

    def _prepare(self, row: int, record: Record) -> _Prepared:
        """A call without a seed has the noise of its row, wherever the run began."""
        try:
            _check_envelope(without_nulls(record))
            data = json.dumps(to_plain(record["body"])).encode()
            call = Call.read(data, record["url"] == _CHAT, self.engine)
            if call.response.streams:
                raise ValueError("`stream` is not supported in a batch. Leave it out.")
            defaults = {**self.defaults, "key": jax.random.fold_in(self.defaults["key"], row)}
            return _Prepared(call.response, list(call.requests(self.engine, defaults, client=None)))
        except ValueError as error:
            return _Prepared(error, [])

    def _response(
        self, call: _Prepared, replies: list[Reply], events: list[list[Event]]
    ) -> tuple[int, Json]:
        """The status and the body that the server would send."""
        if isinstance(call.options, ValueError):
            return 400, error_json(400, str(call.options), cause=call.options)
        for reply in replies:
            if reply.error:
                return 422, error_json(422, reply.error)
        choices = choices_for(call.options, vocabulary_of(self.engine.tokenizer), call.requests)
        return 200, head(call.options, self.model_name) | {
            "choices": [each.chunk(own) for each, own in zip(choices, events, strict=True)],
            "usage": usage(replies, call.options.n),
        }


def _check_envelope(record: Record) -> None:
    if record.get("url") not in (_CHAT, _TEXT):
        raise ValueError(f"`url` must be {_CHAT} or {_TEXT}, not {record.get('url')!r:.60}.")
    if record.get("method", "POST") != "POST":
        raise ValueError(f"`method` must be POST, not {record['method']!r:.60}.")
    if others := meaningful_fields(record, excluding=_FIELDS):
        raise ValueError(f"`{others[0]:.60}` is outside the `body`. Move it there, or remove it.")


def _id_of(record: Record) -> str:
    """A response does not repeat its call, so a resumed run knows the call by this."""
    return f"batch_req_{digest(json.dumps(record))}"
