"""Options as JSON gives them, in a call to the server or a record of a batch file.

The names are OpenAI's, with `generate`'s beside them. Null counts as left out.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from jaxtyping import Array, Key

from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_ROWS, MAX_SCHEMA_CHARACTERS
from jaxslide.engine.options import Options, read_keywords
from jaxslide.model.sampler import GREEDY, OPTIONS, overridden, threefry_keys
from jaxslide.text.grammar import Grammar
from jaxslide.text.thoughts import ENABLE_THINKING

# Whatever their values, these change nothing in a Gemma's reply.
_IGNORED = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "verbosity"),
    *("prompt_cache_options", "prompt_cache_retention", "use_cache"),
)
# These are not supported, but clients spell out the value that changes nothing. The names are
# OpenAI's, transformers' and vLLM's.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "functions": [],
    "function_call": "auto",
    **dict.fromkeys(["n", "num_beams", "num_return_sequences", "length_penalty", "typical_p"], 1),
    **dict.fromkeys(["logprobs", "top_logprobs", "prompt_logprobs", "echo"], False),
    **dict.fromkeys(["use_beam_search", "no_repeat_ngram_size"], False),
    **{name: [] for name in ("stop_token_ids", "stop_sequences")},
}
_AS_IN_PYTHON = ("stop", "tools", "tool_choice", "parallel_tool_calls")
_COUNTS = {
    "max_new_tokens": ("max_tokens", "max_completion_tokens", "max_new_tokens"),
    "min_new_tokens": ("min_tokens", "min_new_tokens"),
}
# A model either thinks or does not, so all but the first mean the same.
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# What each of pydantic's errors about a type asks for, in JSON's words.
_KINDS = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "an object",
}


def _as_integer_if_whole(value: Any) -> Any:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


Integer = Annotated[int, pydantic.BeforeValidator(_as_integer_if_whole)]
"""In JSON, 8.0 is an integer too."""


class _StrictModel(pydantic.BaseModel, strict=True):
    """No string passes for a number, and no number for a boolean."""


_sampler_fields: dict[str, Any] = {
    name: ((Integer if option.off.dtype.kind == "i" else float) | None, None)
    for name, option in OPTIONS.items()
}
_SamplerFields: Any = pydantic.create_model("Sampler", __base__=_StrictModel, **_sampler_fields)


class ReplyFields(_SamplerFields):
    """The fields that shape a reply: these, and each numeric option of `Sampler`."""

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    max_new_tokens: Integer | None = None
    min_tokens: Integer | None = None
    min_new_tokens: Integer | None = None
    seed: Integer | None = None
    logit_bias: dict[Any, float] | None = None
    stop: str | list | None = None
    ignore_eos: bool | None = None
    response_format: dict | None = None
    tools: list | None = None
    tool_choice: str | dict | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict | None = None
    reasoning_effort: str | None = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _check_size(cls, biases: Any) -> Any:
        """First, since each bad entry would be an error of its own."""
        if isinstance(biases, dict):
            check_count("The size of logit_bias", len(biases), 0, MAX_ROWS)
        return biases


FIELDS = tuple(ReplyFields.model_fields)
Fields = TypeVar("Fields", bound=pydantic.BaseModel)


def changes_nothing(name: str, value: Any) -> bool:
    """Whether a field that is not supported may be left out without a word."""
    if name == "function_call" and value == "none":  # like "auto", since there are no functions
        return True
    return value is None or name in _IGNORED or value == NEUTRAL.get(name)


def read_fields(kind: type[Fields], record: Mapping[str, Any]) -> Fields:
    """Those of a record's fields that `kind` has, or an error that names the first bad one."""
    try:
        return kind.model_validate(dict(record))
    except pydantic.ValidationError as error:
        problems = error.errors()
    name, value = problems[0]["loc"][0], problems[0]["input"]
    if problems[0]["type"] == "missing":
        raise ValueError(f"`{name}` is missing.")
    kinds = [_KINDS.get(each["type"]) for each in problems if each["loc"][0] == name]
    if None in kinds:
        raise ValueError(problems[0]["msg"].removeprefix("Value error, "))
    expected = " or ".join(map(str, dict.fromkeys(kinds)))
    raise ValueError(f"`{name}` must be {expected}, not {value!r:.60}.")


def options_from(
    fields: ReplyFields, defaults: Mapping[str, Any], can_think: bool = False
) -> Options:
    """`defaults`, which are arguments of `Options`, overridden by the fields that were given.

    `can_think` says whether the prompt goes through a chat template that can turn thinking on.
    """
    given = {name: getattr(fields, name) for name in FIELDS if getattr(fields, name) is not None}
    keywords: dict[str, Any] = {name: given[name] for name in _AS_IN_PYTHON if name in given}
    default_arguments = defaults.get("chat_template_kwargs", {})
    keywords["chat_template_kwargs"] = default_arguments | _template_arguments(fields, can_think)
    keywords["sampler"] = overridden(defaults.get("sampler", GREEDY), given)
    for ours, names in _COUNTS.items():
        for name in filter(given.__contains__, names):
            if keywords.setdefault(ours, check_count(name, given[name], 0)) != given[name]:
                raise ValueError(
                    f"`{name}` contradicts another field of the same meaning. Give one."
                )
    if fields.ignore_eos:
        keywords["stop_tokens"] = ()
    if fields.response_format is not None:
        keywords["grammar"] = _grammar(fields.response_format)

    arguments = {**defaults, **read_keywords(keywords)}
    if fields.seed is not None:
        arguments |= {"key": key_of(fields.seed), "row": 0}
    return Options(**arguments)


def key_of(seed: int) -> Key[Array, ""]:
    """`jax.random.key(seed)`, which would itself keep only 32 of a seed's 64 bits."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError("`seed` must fit in 64 bits.")
    return threefry_keys(np.array(divmod(seed % 2**64, 2**32), np.uint32))


def _template_arguments(fields: ReplyFields, can_think: bool) -> dict[str, Any]:
    """`chat_template_kwargs`, with thinking turned on or off as `reasoning_effort` asks."""
    arguments = dict(fields.chat_template_kwargs or {})
    effort = fields.reasoning_effort
    if effort is None:
        return arguments
    if effort not in _EFFORTS:
        raise ValueError(f"`reasoning_effort` is one of {', '.join(_EFFORTS)}, not {effort!r:.60}.")
    thinks = effort != "none"
    if thinks and not can_think:
        raise ValueError(
            "`reasoning_effort` is not supported here, since it needs messages and a model that "
            "can think, such as Gemma 4. Leave it out."
        )
    if can_think and arguments.setdefault(ENABLE_THINKING, thinks) != thinks:
        raise ValueError(f"`reasoning_effort` contradicts `{ENABLE_THINKING}`. Give one.")
    return arguments


def _grammar(response_format: dict[str, Any]) -> Grammar | None:
    kind, described = response_format.get("type"), response_format.get("json_schema")
    if kind == "text":
        return None
    if kind == "json_object":
        schema = response_format.get("schema")
    elif kind == "json_schema" and isinstance(described, dict):
        schema = described.get("schema")
        if schema is None and described.keys() - {"name", "description", "strict", "schema"}:
            raise ValueError('In `json_schema`, the schema goes under "schema", beside a "name".')
        if not isinstance(schema, dict | None):
            raise ValueError(f"`schema` must be an object, not {schema!r:.60}.")
    else:
        raise ValueError(
            '`response_format` is {"type": "text"}, {"type": "json_object"} or {"type": '
            '"json_schema", "json_schema": {"name": ..., "schema": ...}}.'
        )
    check_count("The length of the schema", len(json.dumps(schema)), 0, MAX_SCHEMA_CHARACTERS)
    return Grammar.json(schema)
