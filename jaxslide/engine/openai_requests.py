"""`Call`: the body of a call to OpenAI's API, checked, and the engine's requests for it.

Each size is checked before the work that grows with it.
"""

import dataclasses
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxslide.core import limits
from jaxslide.core.checks import check_count
from jaxslide.core.errors import PromptTooLongError
from jaxslide.engine.engine import Engine, check_fits, request_for
from jaxslide.engine.json_options import (
    FIELDS,
    Integer,
    ReplyFields,
    changes_nothing,
    key_of,
    options_from,
    read_fields,
)
from jaxslide.engine.prefixes import Owner
from jaxslide.engine.prompts import AnyPrompt, encode_for_sharing
from jaxslide.engine.request import Request
from jaxslide.storage.identity import digest
from jaxslide.text.images import check_sent_images
from jaxslide.text.messages import image_parts, read_messages
from jaxslide.text.thoughts import can_think
from jaxslide.text.values import TOO_DEEP, to_plain, without_nulls
from jaxslide.text.vocabulary import vocabulary_of

_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
_LONGEST_NUMBER = 400  # digits, which is more than any float has


class Body(ReplyFields):
    """The fields of both routes."""

    model: str | None = None
    n: Integer = 1
    stream: bool = False
    stream_options: dict | None = None
    prompt_cache_key: str | None = None


class ChatBody(Body):
    messages: list
    logprobs: bool = False
    top_logprobs: Integer = 0


class TextBody(Body):
    prompt: str | list
    logprobs: Integer | None = None
    echo: bool = False


@dataclasses.dataclass(frozen=True)
class ResponseOptions:
    """What a call asks its response to be like. Its choices are `n` for each prompt, in order.

    `top_logprobs` is None if it lists no log-probabilities at all.
    """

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

    body: ChatBody | TextBody
    response: ResponseOptions
    prompts: list[AnyPrompt]
    num_images: int

    @classmethod
    def read(cls, data: bytes | bytearray, is_chat: bool, engine: Engine) -> "Call":
        body = _read_body(data, ChatBody if is_chat else TextBody)
        prompts: list[Any]
        pictures: list[Any] = []
        if isinstance(body, ChatBody):
            prompts = [read_messages(body.messages)]
            pictures = [part.get("image") for part in image_parts(prompts[0])]
        else:
            prompts = _prompts(body.prompt)
        check_sent_images(pictures)
        _check_stop_strings(body.stop)
        for prompt in prompts:
            _check_length(engine, prompt, body, in_images=sum(map(len, pictures)))
        return cls(body, _response_options(body), prompts, len(pictures))

    @property
    def num_choices(self) -> int:
        return self.response.n * len(self.prompts)

    @property
    def may_take_long(self) -> bool:
        """Whether making its requests can take seconds."""
        return self.num_images > 0 or bool(self.body.response_format or self.body.tools)

    def requests(
        self, engine: Engine, defaults: Mapping[str, Any], client: Sequence[str] | None
    ) -> Iterator[Request]:
        """Choice i of each prompt has the noise of row i, so a prompt's place plays no part.

        Args:
            engine: The engine.
            defaults: Arguments of `Options` for what the call leaves out, in place of OpenAI's.
            client: What tells its sender from others, who share no prefix with it. None if all
                calls are one user's.
        """
        response = self.response
        defaults = {
            "max_new_tokens": engine.max_length if response.is_chat else _TEXT_TOKENS,
            "sampler": engine.model.sampler,
            "key": key_of(secrets.randbits(64)),
            **defaults,
            "top_logprobs": response.top_logprobs,
        }
        may_think = response.is_chat and can_think(vocabulary_of(engine.tokenizer))
        if not may_think:
            defaults["chat_template_kwargs"] = {}
        options = options_from(self.body, defaults, can_think=may_think)
        owner = None
        if client is not None:
            scope = digest(json.dumps([*client, self.body.prompt_cache_key]))
            owner = Owner(scope, call=object())

        num_listed = 0
        for given in self.prompts:
            prompt = encode_for_sharing(engine.model, engine.tokenizer, given, (), options, owner)
            first = request_for(engine, prompt, options)
            first.scores_prompt = response.echoes and response.top_logprobs is not None

            length = min(options.max_new_tokens, engine.max_length - len(prompt.ids))
            if response.echoes:
                length += len(prompt.ids)
            num_listed += response.n * length * (1 + options.top_logprobs)
            _check_response_size(num_listed)

            yield first
            for row in range(1, response.n):
                request = request_for(engine, prompt, dataclasses.replace(options, row=row))
                request.prompt_scores = first.prompt_scores  # which is filled in before
                yield request


def _read_body(data: bytes | bytearray, kind: type[ChatBody | TextBody]) -> ChatBody | TextBody:
    # Parsing cannot be interrupted, and each value takes many times the memory of its text.
    if sum(map(data.count, (b",", b"[", b"{"))) > limits.MAX_BODY_VALUES:
        raise ValueError(
            f"The body is over the limit of {limits.MAX_BODY_VALUES:,} values and commas. Send "
            "fewer or shorter prompts."
        )
    try:
        parsed = json.loads(data, parse_constant=_refuse_constant, parse_int=_integer)
    except ValueError as error:
        raise ValueError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if not isinstance(parsed, dict):
        raise ValueError(f"The body must be an object, not {parsed!r:.60}.")

    fields = without_nulls(parsed)
    if fields.get("logprobs") is False:  # which is a count in a completion
        del fields["logprobs"]
    for name, value in fields.items():
        if name in FIELDS:
            fields[name] = to_plain(value)  # which limits the depth
        elif name not in kind.model_fields and not changes_nothing(name, value):
            raise ValueError(f"`{name:.60}` is not supported here. Leave it out.")
    return read_fields(kind, fields)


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


def _response_options(body: ChatBody | TextBody) -> ResponseOptions:
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")
        top_logprobs = body.top_logprobs if body.logprobs else None
    else:
        top_logprobs = body.logprobs
    return ResponseOptions(
        is_chat=isinstance(body, ChatBody),
        n=check_count("n", body.n, 1, limits.MAX_CHOICES),
        top_logprobs=top_logprobs,
        streams=body.stream,
        streams_usage=bool((body.stream_options or {}).get("include_usage")),
        echoes=isinstance(body, TextBody) and body.echo,
        has_tools=bool(body.tools) and body.tool_choice != "none",
        has_stop_strings=bool(body.stop),
    )


def _check_stop_strings(stop: str | list[Any] | None) -> None:
    for each in stop if isinstance(stop, list) else [stop]:
        if isinstance(each, str):
            check_count("The length of a stop string", len(each), 0, limits.MAX_STOP_CHARACTERS)


def _check_length(engine: Engine, prompt: Any, body: Body, in_images: int) -> None:
    """Refuse what is far too long for the engine, before it is rendered or tokenized."""
    if isinstance(prompt, str):
        size = len(prompt)
    elif prompt and isinstance(prompt[0], dict):
        parts = [prompt, body.tools, body.chat_template_kwargs]
        size = len(json.dumps(parts, ensure_ascii=False)) - in_images
    else:
        return check_fits(engine, len(prompt))
    limit = limits.MAX_REQUEST_CHARACTERS_PER_TOKEN * max(engine.max_length, 4096)
    if size > limit:
        raise PromptTooLongError(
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
