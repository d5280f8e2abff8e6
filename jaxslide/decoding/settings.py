"""`Settings`: what the keywords of a request become."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Int, Key

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import array_module, check_count, check_keys, known_value
from jaxslide.core.quantization import CACHE_SCHEMES, check_quantize
from jaxslide.core.sampler import GREEDY, Sampler
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.row_settings import RowSettings
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import Prompt

MAX_NEW_TOKENS = 256

# One value for all rows, or one for each row.
TokenLimits = int | Sequence[int] | np.ndarray | Array
Samplers = Sampler | None | Sequence[Sampler | None]
Keys = Array | None | Sequence[Array]
StopTokens = Iterable[int] | None | Sequence[Iterable[int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """How to continue a batch of prompts. `generate` describes each field."""

    max_new_tokens: TokenLimits = MAX_NEW_TOKENS
    sampler: Samplers = None
    key: Keys = None
    stop_tokens: StopTokens = None
    draft: Draft | None = None
    quantize_cache: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stop_tokens, Iterator):  # a `Chat` reads its settings for every reply
            object.__setattr__(self, "stop_tokens", list(self.stop_tokens))

    @property
    def longest_reply(self) -> int:
        return max(_token_limits(self.max_new_tokens), default=0)

    def with_new_noise(self, attempt: int) -> Self:
        """The settings for another attempt at the same reply."""
        keys = check_keys(self.key)
        folded = [jax.random.fold_in(key, attempt) for key in keys.reshape(-1)]
        return dataclasses.replace(self, key=folded if keys.ndim else folded[0])

    def for_rows(self, model: Gemma, batch_size: int) -> RowSettings:
        """Check every setting, and give each row its own values."""
        _check_draft(self.draft, model)
        check_quantize(self.quantize_cache, "quantize_cache", CACHE_SCHEMES)
        for name in ("max_new_tokens", "sampler"):
            if _is_list(value := getattr(self, name)):
                _check_one_for_each_row(name, len(value), batch_size)
        return RowSettings.create(
            batch_size,
            _token_limits(self.max_new_tokens),
            _stop_tokens(self.stop_tokens, model, batch_size),
            _samplers(self.sampler),
            _keys(self.key, batch_size),
        )


def _is_list(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return is_sequence or getattr(value, "ndim", 0) > 0


def _check_one_for_each_row(name: str, count: int, batch_size: int) -> None:
    if count != batch_size:
        raise ValueError(
            f"{name} has {count} values, and the batch size is {batch_size}. Give one value for "
            "all prompts, not in a list, or a list with one for each prompt."
        )


def _token_limits(max_new_tokens: Any) -> list[int]:
    limits = [max_new_tokens]
    if _is_list(max_new_tokens):
        known = known_value(max_new_tokens) if isinstance(max_new_tokens, Array) else None
        limits = list(max_new_tokens if known is None else known)
    return [check_count("max_new_tokens", limit, 0) for limit in limits]


def _samplers(sampler: Any) -> list[Sampler]:
    samplers = list(sampler) if _is_list(sampler) else [sampler]
    for each in samplers:
        if not isinstance(each, Sampler | None):
            raise ValueError(f"sampler must be a jaxslide.Sampler or None, not {each!r}.")
    return [GREEDY if each is None else each for each in samplers]


def _keys(key: Keys, batch_size: int) -> Key[Array, "..."]:
    keys = check_keys(key)
    if keys.ndim > 1:
        raise ValueError(
            f"key must be one key or one for each prompt, not {list(keys.shape)} keys."
        )
    if keys.ndim == 1:
        _check_one_for_each_row("key", len(keys), batch_size)
    return keys


def _stop_tokens(
    stop_tokens: Any, model: Gemma, batch_size: int
) -> Int[Array | np.ndarray, "rows stops"]:
    """One row for all prompts or one for each, padded with -1, which is no token."""
    if stop_tokens is None:
        stop_tokens = default_stop_tokens(model)
    given = list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens]
    rows = [given]
    if given and all(np.iterable(each) and not isinstance(each, str) for each in given):
        _check_one_for_each_row("stop_tokens", len(given), batch_size)
        rows = [list(each) for each in given]
    try:
        checked = Prompt.create(rows, None, model.config.vocab_size)
    except ValueError as error:
        raise ValueError(f"stop_tokens must be a list of token ids. {error}") from None
    checked = checked.resized(bucket(checked.width, minimum=8))
    return array_module(checked).where(checked.mask, checked.ids, -1)


def default_stop_tokens(model: Gemma) -> list[int]:
    """The checkpoint's. A config may list ids that its vocabulary lacks, which end nothing."""
    return [token for token in model.stop_tokens if token < model.config.vocab_size]


def _check_draft(draft: Draft | None, model: Gemma) -> None:
    if draft is None:
        return
    if isinstance(draft, type) or not isinstance(draft, Draft):
        raise ValueError(
            f"draft must be a ModelDraft, a LookupDraft or another Draft, not {draft!r:.60}."
        )
    draft.check(model)
