"""`Call`: the body of a POST, checked, and the engine's requests for it."""

import dataclasses
import json
import secrets
from typing import Any

from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_CHOICES, MAX_REQUEST_IMAGES
from jaxslide.text.engine import Engine, prepare_request
from jaxslide.text.images import check_sent_image
from jaxslide.text.json_settings import FIELDS, check_type, key_of, with_fields
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.requests import AnyPrompt, Request
from jaxslide.text.settings import TextSettings
from jaxslide.text.values import TOO_DEEP, without_nulls

_COMMON = {"model": (str,), "n": (int,), "stream": (bool,), "stream_options": (dict,)}
_CHAT = {"messages": (list,), "logprobs": (bool,), "top_logprobs": (int,)}
_TEXT = {"prompt": (str, list), "logprobs": (int,), "echo": (bool,)}
# These cannot change a reply.
_IGNORED = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}
# These are not supported, but clients spell out the value that changes nothing.
_DEFAULTS = {"best_of": 1, "suffix": "", "parallel_tool_calls": True, "modalities": ["text"]}
_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclasses.dataclass(frozen=True)
class Call:
    """One call to either route. Its choices are `n` for each prompt, in that order."""

    is_chat: bool
    fields: dict[str, Any]
    prompts: list[AnyPrompt]
    n: int
    top_logprobs: int | None

    @classmethod
    def read(cls, body: bytes, is_chat: bool) -> "Call":
        fields = _read_fields(body, _COMMON | (_CHAT if is_chat else _TEXT))
        name = "messages" if is_chat else "prompt"
        if name not in fields:
            raise ValueError(f"`{name}` is missing.")
        prompts: list[AnyPrompt] = [_messages(fields[name])] if is_chat else _prompts(fields[name])
        top = fields.get("logprobs")
        if is_chat:
            if fields.get("top_logprobs") and not top:
                raise ValueError("`top_logprobs` needs `logprobs` to be true.")
            top = fields.get("top_logprobs", 0) if top else None
        return cls(
            is_chat, fields, prompts, check_count("n", fields.get("n", 1), 1, MAX_CHOICES), top
        )

    @property
    def num_choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def wants_usage_in_stream(self) -> bool:
        return bool(self.fields.get("stream_options", {}).get("include_usage"))

    def requests(self, engine: Engine, pan_and_scan: bool) -> list[Request]:
        """Choice i of each prompt has the noise of row i, so a prompt's place plays no part."""
        defaults = TextSettings(
            max_new_tokens=engine.max_length if self.is_chat else _TEXT_TOKENS,
            sampler=engine.model.sampler,
            key=key_of(secrets.randbits(64)),
            top_logprobs=self.top_logprobs or 0,
            pan_and_scan=pan_and_scan,
        )
        settings = with_fields(defaults, self.fields)
        requests = [
            prepare_request(engine, prompt, (), choice)
            for prompt in self.prompts
            for choice in settings.split(self.n)
        ]
        for request in requests:
            request.job.scores_prompt = self.top_logprobs is not None and "echo" in self.fields
        return requests


def _read_fields(body: bytes, own: dict[str, Any]) -> dict[str, Any]:
    try:
        parsed = json.loads(body, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ValueError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    fields = without_nulls(check_type("body", parsed, (dict,)))
    for name, value in fields.items():
        if name in own:
            check_type(name, value, own[name])
        elif name not in FIELDS and name not in _IGNORED and value != _DEFAULTS.get(name):
            raise ValueError(f"`{name:.60}` is not supported here. Leave it out.")
    if not fields.get("echo", True):
        del fields["echo"]
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number in JSON")


def _messages(given: Any) -> list[dict[str, Any]]:
    messages = read_messages(given)
    parts = image_parts(messages)
    check_count("The number of images", len(parts), 0, MAX_REQUEST_IMAGES)
    for part in parts:
        check_sent_image(part.get("image"))
    return messages


def _prompts(given: str | list[Any]) -> list[AnyPrompt]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        return isinstance(value, str) or is_ids

    prompts: Any = [given] if is_one(given) else given
    if not all(map(is_one, prompts)):
        raise ValueError("`prompt` must be a string, a list of token ids, or a list of either.")
    return prompts
