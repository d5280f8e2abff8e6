"""`Options`: the checked values of one request, from the keywords of the text functions."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxslide.core.checks import check_count, check_key, check_one_for_each_row, check_row_keys
from jaxslide.core.limits import MAX_ROWS
from jaxslide.decoding.settings import DecodeKeywords, DecodeOptions, split_rows
from jaxslide.model.sampler import OPTIONS
from jaxslide.text.detokenizer import check_stop_strings
from jaxslide.text.grammar import Grammar
from jaxslide.text.rendering import read_template_arguments
from jaxslide.text.thoughts import ENABLE_THINKING
from jaxslide.text.tools import CallRules, ToolChoice, Tools, read_tools
from jaxslide.text.values import to_plain

Grammars = Grammar | None | Sequence[Grammar | None]
"""One grammar for all prompts, or one for each."""

MAX_NEW_TOKENS_WITH_THOUGHT = 4096
"""The default limit of a reply that thinks. The usual one would end most of them in the thought."""

_HINTS = {
    **dict.fromkeys(OPTIONS, " Sampling settings go in sampler=Sampler(...)."),
    "cache": " A Chat and an Engine keep their own caches; `complete` and `stream` take yours.",
}


class Keywords(DecodeKeywords, total=False):
    """The keywords that `complete` describes, so that editors and type checkers know them."""

    stop: str | Sequence[str]
    grammar: Grammars
    tools: Tools | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    pan_and_scan: bool


@dataclasses.dataclass(kw_only=True, eq=False)
class Options(DecodeOptions):
    """How one prompt is encoded and answered. `complete` describes most fields.

    The draft and the cache's precision are not among them, since a whole batch shares those.

    Attributes:
        row: Requests that share a key get other noise for each row.
        tools: Those that the prompt describes, which `tool_choice` may have narrowed.
        calls: What the reply may call.
    """

    key: Array | int | None = None
    row: int = 0
    stop: Sequence[str] = ()
    grammar: Grammar | None = None
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    pan_and_scan: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key is not None:
            self.key = check_key(self.key)
        self.calls = CallRules.read(self.tools, self.tool_choice, self.parallel_tool_calls)
        self.tools = self.calls.offered
        if self.stop and self.calls.held:
            raise ValueError("stop could cut a forced or strict tool call short. Leave it out.")
        if self.grammar is None:
            return
        if not isinstance(self.grammar, Grammar):
            raise ValueError(
                "grammar must come from Grammar.json, .regex or .choice, not be "
                f"{self.grammar!r:.60}."
            )
        if self.stop:
            raise ValueError("stop could cut a grammar's text short. Give only one of the two.")


_FIELDS = [field.name for field in dataclasses.fields(Options)]
_PER_ROW = ["grammar", *(field.name for field in dataclasses.fields(DecodeOptions))]


def read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a caller's keywords that can be used many times, with its text as plain values."""
    known = list(Keywords.__annotations__)
    for name in keywords:
        if name not in known:
            hint = _HINTS.get(name, "")
            raise TypeError(f"Unknown option {name!r}; there are {', '.join(known)}.{hint}")

    read = dict(keywords)
    if isinstance(read.get("stop_tokens"), Iterator):
        read["stop_tokens"] = list(read["stop_tokens"])
    if "stop" in read:
        read["stop"] = check_stop_strings(read["stop"])
    if "tools" in read:
        read["tools"] = read_tools(read["tools"])
    if "tool_choice" in read:
        read["tool_choice"] = to_plain(read["tool_choice"])
    if "chat_template_kwargs" in read:
        read["chat_template_kwargs"] = read_template_arguments(read["chat_template_kwargs"])
    return read


def split_keywords(keywords: Mapping[str, Any], num_prompts: int) -> list[dict[str, Any]]:
    """From `read_keywords`, the arguments of each prompt's `Options`."""
    shared = {name: keywords[name] for name in _FIELDS if name in keywords}
    if keywords.get("chat_template_kwargs", {}).get(ENABLE_THINKING):
        shared.setdefault("max_new_tokens", MAX_NEW_TOKENS_WITH_THOUGHT)
    rows = split_rows({name: keywords[name] for name in _PER_ROW if name in keywords}, num_prompts)
    noises = _noise_of_each(keywords.get("key"), num_prompts)
    return [shared | row | noise for row, noise in zip(rows, noises, strict=True)]


def _noise_of_each(key: Any, num_prompts: int) -> list[dict[str, Any]]:
    """One key with each prompt's row, or each prompt's own key."""
    if isinstance(key, list | tuple):
        check_one_for_each_row("key", len(key), num_prompts)
        return [{"key": each} for each in key]
    keys = check_row_keys(key, num_prompts)
    if keys.ndim == 0:
        return [{"key": keys, "row": row} for row in range(num_prompts)]
    # The host splits them, so that their number compiles nothing.
    kind, words = jax.random.key_impl(keys), np.asarray(jax.random.key_data(keys))
    return [{"key": jax.random.wrap_key_data(each, impl=kind)} for each in words]


def count_prompts(prompts: Sequence[Any], function: str) -> int:
    """How many prompts there are, in what must be a list of them."""
    is_messages = any(isinstance(prompt, Mapping) for prompt in prompts)
    is_ids = len(prompts) > 0 and all(isinstance(prompt, int) for prompt in prompts)
    if isinstance(prompts, str) or is_messages or is_ids:
        raise ValueError(f"{function} takes a list of prompts. For one prompt, pass [prompt].")
    return check_count("The number of prompts", len(prompts), 0, MAX_ROWS)
