"""`Call`: the body of a POST, checked, and the engine's requests for it.

Each size is checked before the work that grows with it.
"""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from jaxslide.core import limits
from jaxslide.core.checks import check_count
from jaxslide.engine.engine import Engine, check_prompt_length, request_for
from jaxslide.engine.jobs import Owner
from jaxslide.engine.json_options import FIELDS, NEUTRAL, check_type, key_of, with_fields
from jaxslide.engine.options import TextSettings
from jaxslide.engine.request import AnyPrompt, Request, encode_prompt
from jaxslide.storage.identity import digest
from jaxslide.text.images import check_sent_images
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.values import TOO_DEEP, to_plain, without_nulls

_COMMON = {"model": (str,), "n": (int,), "stream": (bool,), "stream_options": (dict,)}
_COMMON["prompt_cache_key"] = (str,)
_CHAT = {"messages": (list,), "logprobs": (bool,), "top_logprobs": (int,)}
_TEXT = {"prompt": (str, list), "logprobs": (int,), "echo": (bool,)}
# These cannot change a reply.
_IGNORED = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_IGNORED.add("prompt_cache_retention")
_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
_LONGEST_NUMBER = 400  # digits, which is more than any float has


@dataclasses.dataclass(frozen=True)
class Form:
    """What a call asks its response to be like. Its choices are `n` for each prompt, in order."""

    is_chat: bool
    n: int
    top_logprobs: int | None
    streams: bool
    streams_usage: bool
    echoes: bool
    has_tools: bool
    has_stop_strings: bool


@dataclasses.dataclass(frozen=True)
class Call:
    """One call to either route."""

    form: Form
    fields: dict[str, Any]
    prompts: list[AnyPrompt]
    num_images: int

    @classmethod
    def read(cls, body: bytearray, is_chat: bool, engine: Engine) -> "Call":
        fields = _read_fields(body, _COMMON | (_CHAT if is_chat else _TEXT))
        name = "messages" if is_chat else "prompt"
        if name not in fields:
            raise ValueError(f"`{name}` is missing.")
        prompts: list[Any] = [read_messages(fields[name])] if is_chat else _prompts(fields[name])
        pictures: list[Any] = []
        if is_chat:
            pictures = [part.get("image") for part in image_parts(prompts[0])]
        check_sent_images(pictures)
        _check_settings(fields)
        for prompt in prompts:
            _check_length(engine, prompt, fields, sum(map(len, pictures)))
        return cls(_form_of(fields, is_chat), fields, prompts, len(pictures))

    @property
    def num_choices(self) -> int:
        return self.form.n * len(self.prompts)

    @property
    def may_take_long(self) -> bool:
        """Whether making its requests can take seconds."""
        return bool(self.num_images) or "response_format" in self.fields

    def requests(
        self, engine: Engine, client: Sequence[str], pan_and_scan: bool
    ) -> Iterator[Request]:
        """Choice i of each prompt has the noise of row i, so a prompt's place plays no part."""
        form, size = self.form, 0
        scope = digest(json.dumps([*client, self.fields.get("prompt_cache_key")]))
        owner = Owner(scope, call=object())
        defaults = TextSettings(
            max_new_tokens=engine.max_length if form.is_chat else _TEXT_TOKENS,
            sampler=engine.model.sampler,
            key=key_of(secrets.randbits(64)),
            top_logprobs=form.top_logprobs or 0,
            pan_and_scan=pan_and_scan,
        )
        settings = with_fields(defaults, self.fields)
        for_replies = dataclasses.replace(settings, tools=None, chat_template_kwargs=None)
        for prompt in self.prompts:
            encoded = encode_prompt(engine.model, engine.tokenizer, prompt, (), settings, owner)
            first = request_for(engine, encoded, settings)
            first.job.scores_prompt = form.echoes and form.top_logprobs is not None

            length = min(settings.longest_reply, engine.max_length - len(encoded.ids))
            length += len(encoded.ids) if form.echoes else 0
            size += form.n * length * (1 + (form.top_logprobs or 0))
            _check_response_size(size)
            yield first
            for choice in itertools.islice(for_replies.split(form.n), 1, None):
                request = request_for(engine, encoded, choice)
                request.job.prompt_scores = first.job.prompt_scores  # which is filled in before
                yield request


def _read_fields(body: bytearray, own: dict[str, Any]) -> dict[str, Any]:
    # Parsing cannot be interrupted, and each value takes many times the memory of its text.
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.MAX_BODY_VALUES:
        raise ValueError(
            f"The body is over the limit of {limits.MAX_BODY_VALUES:,} values and commas. Send "
            "fewer or shorter prompts."
        )
    try:
        parsed = json.loads(body, parse_constant=_refuse_constant, parse_int=_integer)
    except ValueError as error:
        raise ValueError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    fields = {}
    for name, value in without_nulls(check_type("body", parsed, (dict,))).items():
        if name in own:
            fields[name] = check_type(name, value, own[name])
        elif name in FIELDS:
            fields[name] = check_type(name, to_plain(value), FIELDS[name])
        elif name not in _IGNORED and value != NEUTRAL.get(name):
            raise ValueError(f"`{name:.60}` is not supported here. Leave it out.")
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number in JSON")


def _integer(digits: str) -> int:
    """Being Python, this also lets other threads run during a long list of ids."""
    if len(digits) > _LONGEST_NUMBER:
        raise ValueError(f"a number has over {_LONGEST_NUMBER} digits")
    return int(digits)


def _prompts(given: str | list[Any]) -> list[AnyPrompt]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        return isinstance(value, str) or is_ids

    prompts: Any = [given] if is_one(given) else given
    if not all(map(is_one, prompts)):
        raise ValueError("`prompt` must be a string, a list of token ids, or a list of either.")
    return prompts


def _form_of(fields: dict[str, Any], is_chat: bool) -> Form:
    top = fields.get("logprobs")
    if is_chat:
        if fields.get("top_logprobs") and not top:
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")
        top = fields.get("top_logprobs", 0) if top else None
    return Form(
        is_chat=is_chat,
        n=check_count("n", fields.get("n", 1), 1, limits.MAX_CHOICES),
        top_logprobs=top,
        streams=fields.get("stream", False),
        streams_usage=bool(fields.get("stream_options", {}).get("include_usage")),
        echoes=fields.get("echo", False),
        has_tools=bool(fields.get("tools")) and fields.get("tool_choice") != "none",
        has_stop_strings=bool(fields.get("stop")),
    )


def _check_settings(fields: dict[str, Any]) -> None:
    stop = fields.get("stop", [])
    strings = [each for each in (stop if isinstance(stop, list) else [stop]) if type(each) is str]
    longest = max(map(len, strings), default=0)
    check_count("The length of a stop string", longest, 0, limits.MAX_STOP_CHARACTERS)
    check_count("The size of logit_bias", len(fields.get("logit_bias", {})), 0, limits.MAX_ROWS)


def _check_length(engine: Engine, prompt: Any, fields: dict[str, Any], in_images: int) -> None:
    """Refuse what is far too long for the engine, before it is rendered or tokenized."""
    if isinstance(prompt, str):
        size = len(prompt)
    elif prompt and isinstance(prompt[0], dict):
        parts = [prompt, fields.get("tools"), fields.get("chat_template_kwargs")]
        size = len(json.dumps(parts, ensure_ascii=False)) - in_images
    else:
        return check_prompt_length(engine, len(prompt))
    limit = limits.MAX_REQUEST_CHARACTERS_PER_TOKEN * max(engine.max_length, 4096)
    if size > limit:
        raise ValueError(
            f"The prompt has {size:,} characters, and the limit is {limit:,} for a --max-length of "
            f"{engine.max_length} tokens. Shorten it."
        )


def _check_response_size(size: int) -> None:
    if size > limits.MAX_RESPONSE_TOKENS:
        raise ValueError(
            f"The response could list {size:,} tokens or more, and the limit is "
            f"{limits.MAX_RESPONSE_TOKENS:,}. Lower max_tokens, n, the top logprobs or the number "
            "of prompts."
        )
