"""Settings as JSON gives them, in a request to the server or a record of a batch file.

The names are OpenAI's, with `generate`'s beside them.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Key

from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_SCHEMA_CHARACTERS
from jaxslide.engine.options import TextSettings
from jaxslide.model.sampler import OPTIONS, Sampler, overridden, threefry_keys
from jaxslide.text.grammar import Grammar
from jaxslide.text.tools import read_tools, signature_of

_COUNTS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_new_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "min_new_tokens": "min_new_tokens",
}
_NUMBER, _KINDS = (int, float), {int: "an integer", bool: "true or false", dict: "an object"}
_KINDS |= {float: "a number", str: "a string", list: "a list"}
FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(OPTIONS, _NUMBER),
    **dict.fromkeys([*_COUNTS, "seed"], (int,)),
    **dict.fromkeys(["logit_bias", "response_format", "chat_template_kwargs"], (dict,)),
    "stop": (str, list),
    "ignore_eos": (bool,),
    "tools": (list,),
    "tool_choice": (str, dict),
}
# These are not supported, but clients spell out the value that changes nothing.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "suffix": "",
    "parallel_tool_calls": True,
    "modalities": ["text"],
}


def check_type(name: str, value: Any, types: tuple[type, ...]) -> Any:
    """`value`, if it has one of the `types`. In JSON, 8.0 is an integer too."""
    if type(value) is float and int in types and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if type(value) not in types:
        kinds = " or ".join(_KINDS[each] for each in types)
        raise ValueError(f"`{name}` must be {kinds}, not {value!r:.60}.")
    return value


def with_fields(defaults: TextSettings, record: Mapping[str, Any]) -> TextSettings:
    """`defaults`, overridden by those of `FIELDS` that `record` has. Null counts as left out."""
    given = {
        name: check_type(name, record[name], types)
        for name, types in FIELDS.items()
        if record.get(name) is not None
    }
    for bias in given.get("logit_bias", {}).values():
        check_type("logit_bias", bias, _NUMBER)
    assert isinstance(defaults.sampler, Sampler)
    changes: dict[str, Any] = {"sampler": overridden(defaults.sampler, given)}
    for name, ours in _COUNTS.items():
        if name in given and changes.setdefault(ours, given[name]) != given[name]:
            raise ValueError(f"`{name}` contradicts another field of the same meaning. Give one.")
        check_count(name, given.get(name, 0), 0)
    changes |= {name: given[name] for name in ("stop", "chat_template_kwargs") if name in given}
    if "seed" in given:
        changes |= {"key": key_of(given["seed"]), "first_row": 0}
    if given.get("ignore_eos"):
        changes["stop_tokens"] = ()
    if "response_format" in given:
        changes["grammar"] = _grammar(given["response_format"])
    tools = _tools(given) or defaults.tools
    if given.get("tool_choice") == "none":
        changes["may_call"], tools = False, None
    return dataclasses.replace(defaults, **changes, tools=tools)


def key_of(seed: int) -> Key[Array, ""]:
    """`jax.random.key(seed)`, which would itself keep only 32 of a seed's 64 bits."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError("`seed` must fit in 64 bits.")
    return threefry_keys(np.array(divmod(seed % 2**64, 2**32), np.uint32))


def _grammar(form: dict[str, Any]) -> Grammar | None:
    kind, described = form.get("type"), form.get("json_schema")
    if kind == "text":
        return None
    if kind == "json_object":
        schema = form.get("schema")
    elif kind == "json_schema" and isinstance(described, dict) and "schema" in described:
        schema = check_type("schema", described["schema"], (dict,))
    else:
        raise ValueError(
            '`response_format` is {"type": "text"}, {"type": "json_object"} or {"type": '
            '"json_schema", "json_schema": {"name": ..., "schema": ...}}.'
        )
    check_count("The length of the schema", len(json.dumps(schema)), 0, MAX_SCHEMA_CHARACTERS)
    return Grammar.json(schema)


def _tools(given: dict[str, Any]) -> list[dict[str, Any]]:
    tools, choice = read_tools(given.get("tools")), given.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise ValueError('`tool_choice` can be "auto" or "none". A call cannot be forced.')
    if any(signature_of(tool).get("strict") for tool in tools):
        raise ValueError("A tool has `strict`, and calls are not held to a schema. Leave it out.")
    return tools
