"""The options of decoding: one row's as `DecodeOptions`, and a batch's as `RowSettings`.

An option is declared, checked, stacked and applied in this file.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import (
    array_module,
    as_array,
    as_pytree,
    check_count,
    check_one_for_each_row,
    check_row_keys,
    known_value,
)
from jaxslide.core.limits import MAX_TOP_LOGPROBS, NO_LIMIT
from jaxslide.decoding.constraints import Constraint, Process, apply_processes
from jaxslide.decoding.drafts import Draft
from jaxslide.model.gemma import Gemma
from jaxslide.model.sampler import (
    GREEDY,
    PENALTIES,
    RowKeys,
    Sampler,
    check_biases,
    is_random,
    one_if_shared,
    options_in_use,
    row_keys,
    stack_samplers,
)
from jaxslide.ops.sampling import RowSamplers, sample

MAX_NEW_TOKENS = 256
_NO_STOP_TOKEN = -1

TokenLimits = int | Sequence[int] | np.ndarray | Array
"""One count of tokens for all rows, or one for each."""

Samplers = Sampler | None | Sequence[Sampler | None]
"""One sampler for all rows, or one for each. None is greedy."""

Processes = Process | None | Sequence[Process | None]
"""One function for all rows, or one for each."""

Keys = Array | int | None | Sequence[Array | int]
"""One JAX key or integer seed for all rows, or one for each."""

StopTokens = Iterable[int] | None | Sequence[Iterable[int]]
"""The ids that end a reply: one list for all rows, or one for each. None is the checkpoint's."""


class DecodeKeywords(TypedDict, total=False):
    """The keywords that the text functions share with `generate`, which describes them."""

    max_new_tokens: TokenLimits
    min_new_tokens: TokenLimits
    top_logprobs: TokenLimits
    sampler: Samplers
    key: Keys
    stop_tokens: StopTokens
    process: Processes
    draft: Draft | None
    quantize_cache: str | None


@dataclasses.dataclass(kw_only=True, eq=False)
class DecodeOptions:
    """How one row is decoded. `generate` describes the fields, and none of them is a list here."""

    max_new_tokens: int = MAX_NEW_TOKENS
    min_new_tokens: int = 0
    top_logprobs: int = 0
    sampler: Sampler = GREEDY
    stop_tokens: Sequence[int] | Array | None = None
    process: Process | None = None

    def __post_init__(self) -> None:
        self.max_new_tokens = min(check_count("max_new_tokens", self.max_new_tokens, 0), NO_LIMIT)
        self.min_new_tokens = min(check_count("min_new_tokens", self.min_new_tokens, 0), NO_LIMIT)
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens is {self.min_new_tokens}, above max_new_tokens, "
                f"{self.max_new_tokens}. Raise that."
            )
        if self.top_logprobs is None:
            self.top_logprobs = 0
        self.top_logprobs = check_count("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.sampler is None:
            self.sampler = GREEDY
        if not isinstance(self.sampler, Sampler):
            raise ValueError(f"sampler must be a jaxslide.Sampler or None, not {self.sampler!r}.")
        if self.stop_tokens is not None:
            self.stop_tokens = _read_stop_tokens(self.stop_tokens)
        if self.process is not None:
            as_pytree(self.process, "process")

    def check_vocabulary(self, vocab_size: int) -> None:
        check_count("top_logprobs", self.top_logprobs, 0, vocab_size)
        check_biases(self.sampler, vocab_size)
        for token in self.stop_tokens if isinstance(self.stop_tokens, list) else ():
            if not 0 <= token < vocab_size:
                raise ValueError(
                    f"stop_tokens must be a list of token ids, and {token} is outside the "
                    f"vocabulary of {vocab_size}. Check that the tokenizer belongs to this model."
                )

    @property
    def uses_controls(self) -> bool:
        """Whether a step needs a pass over the vocabulary, besides that of sampling."""
        has_penalty = not PENALTIES.isdisjoint(options_in_use(self.sampler))
        others = (self.sampler.logit_bias, self.min_new_tokens, self.top_logprobs)
        return has_penalty or any(others)

    @property
    def can_rule_out_tokens(self) -> bool:
        return any((self.process is not None, self.sampler.logit_bias, self.min_new_tokens))


def _read_stop_tokens(given: Any) -> list[int] | Array:
    """A list of ids, or an array if they are traced."""
    tokens = _as_list_or_array(given)
    is_flat = not isinstance(tokens, list) or not any(map(np.ndim, tokens))
    ids = as_array(tokens) if is_flat else None
    if ids is None or ids.ndim > 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(
            f"stop_tokens must be a list of token ids, not {given!r:.60}. To stop at a text, use "
            "jaxslide.complete with stop=."
        )
    known = known_value(ids)
    return ids.reshape(-1) if known is None else known.reshape(-1).tolist()


def default_stop_tokens(model: Gemma) -> list[int]:
    """The checkpoint's. A config may list ids that its vocabulary lacks, which end nothing."""
    return [token for token in model.stop_tokens if token < model.config.vocab_size]


def is_list(value: Any) -> bool:
    """Whether a keyword has one value for each row."""
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return (is_sequence and not callable(value)) or getattr(value, "ndim", 0) > 0


def split_rows(keywords: Mapping[str, Any], batch_size: int) -> list[dict[str, Any]]:
    """Each row's own keywords. A value is for all rows, or is a list with one for each."""
    shared, lists = {}, {}
    for name, value in keywords.items():
        if isinstance(value, Array):
            value = as_array(value)  # the host takes its rows, unless it is traced
        has_rows = is_list(value)
        if name == "stop_tokens":  # one row's value is a list already
            value = _as_list_or_array(value)
            has_rows = _is_nested(value)
        if has_rows:
            check_one_for_each_row(name, len(value), batch_size)
            lists[name] = value
        else:
            shared[name] = value
    if not lists:
        return [shared] * batch_size
    return [shared | {name: lists[name][row] for name in lists} for row in range(batch_size)]


def _as_list_or_array(given: Any) -> Any:
    """Stop tokens may come as any iterable."""
    return list(given) if np.iterable(given) and not hasattr(given, "ndim") else given


def _is_nested(tokens: Any) -> bool:
    if not isinstance(tokens, list):
        return np.ndim(tokens) > 1
    return bool(tokens) and all(np.iterable(each) and not isinstance(each, str) for each in tokens)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most that one row may ask for, since each of these is the size of an array."""

    top_k: int = 255
    logit_bias: int = 300
    stop_tokens: int = 16
    top_logprobs: int = 20

    @classmethod
    def needed_by(cls, row: DecodeOptions, model: Gemma) -> Self:
        top_k = options_in_use(row.sampler).get("top_k", 0)
        return cls(
            top_k=min(top_k, model.config.vocab_size),
            logit_bias=len(row.sampler.logit_bias or ()),
            stop_tokens=len(_stop_tokens_of(row, model)),
            top_logprobs=row.top_logprobs,
        )

    def __or__(self, other: "Limits") -> "Limits":
        return Limits(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))

    def check(self, row: DecodeOptions, model: Gemma) -> None:
        for name, needed in dataclasses.asdict(Limits.needed_by(row, model)).items():
            what = name if name.startswith("top") else f"The size of {name}"
            check_count(what, needed, 0, getattr(self, name))


class RowSettings(struct.PyTreeNode):
    """A batch's options as a pytree, whose values change without a compilation.

    A setting that no row uses is None or empty, and costs nothing.

    Attributes:
        max_new_tokens: Each row's limit.
        min_new_tokens: How many tokens each row has before it may choose a stop token.
        stop_tokens: The ids that end each row, padded with -1.
        top_logprobs: How many of the likeliest tokens each row reports.
        constraints: The handle of each row's `Constraint`, or 0.
        samplers: Each row's sampler and key.
        processes: One function for all rows, or one for each. Only their leaves have no row axis.
        suppress_tokens: The model's, which no row may choose.
        is_prefill_only: Whether no row wants a token.
        max_top_logprobs: At least the largest of `top_logprobs`, or 0 if there are none.
    """

    max_new_tokens: Int[Array | np.ndarray, " batch"]
    min_new_tokens: Int[Array | np.ndarray, " batch"] | None
    stop_tokens: Int[Array | np.ndarray, "batch stops"]
    top_logprobs: Int[Array | np.ndarray, " batch"] | None
    constraints: Int[Array | np.ndarray, " batch"] | None
    samplers: RowSamplers
    processes: tuple[Process | None, ...]
    suppress_tokens: tuple[int, ...] = struct.field(pytree_node=False)
    is_prefill_only: bool = struct.field(pytree_node=False)
    max_top_logprobs: int = struct.field(pytree_node=False)

    @classmethod
    def stack(
        cls,
        model: Gemma,
        rows: Sequence[DecodeOptions],
        keys: RowKeys | None,
        constraints: Sequence[Constraint | None] = (),
        limits: Limits | None = None,
    ) -> Self:
        """The batch of these rows. Without `limits`, it has only what some row uses.

        With `limits`, any rows within them share one of three programs. The plain one can sample.
        The second adds all the controls, and the third the trip to the host for constraints.
        """
        vocab_size = model.config.vocab_size
        has_constraints = any(constraints)
        stop_tokens = [_stop_tokens_of(row, model) for row in one_if_shared(rows)]
        if limits is None:
            has_all_controls = False
            num_stop_tokens = bucket(max(map(len, stop_tokens)), minimum=8)
            num_top = bucket(max(row.top_logprobs for row in rows), minimum=8)
        else:
            has_all_controls = has_constraints or any(row.uses_controls for row in rows)
            num_stop_tokens = limits.stop_tokens
            num_top = limits.top_logprobs

        def control(values: list[int]) -> np.ndarray | None:
            return np.array(values, np.int32) if has_all_controls or any(values) else None

        max_new_tokens = np.array([row.max_new_tokens for row in rows], np.int32)
        top_logprobs = control([row.top_logprobs for row in rows])
        handles = np.array([each.handle if each else 0 for each in constraints], np.int32)
        return cls(
            max_new_tokens=max_new_tokens,
            min_new_tokens=control([row.min_new_tokens for row in rows]),
            stop_tokens=_padded(stop_tokens, num_stop_tokens, len(rows)),
            top_logprobs=top_logprobs,
            constraints=handles if has_constraints else None,
            samplers=stack_samplers(
                [row.sampler for row in rows],
                keys,
                vocab_size,
                max_top_k=limits.top_k if limits else None,
                max_biases=limits.logit_bias if limits and has_all_controls else None,
            ),
            processes=_stack_processes([row.process for row in rows]),
            suppress_tokens=model.suppress_tokens,
            is_prefill_only=limits is None and not max_new_tokens.any(),
            max_top_logprobs=0 if top_logprobs is None else min(num_top, vocab_size),
        )

    @classmethod
    def from_keywords(
        cls, model: Gemma, batch_size: int, key: Keys = None, **keywords: Any
    ) -> Self:
        """Check and stack the keywords of `generate`."""
        distinct = [DecodeOptions(**own) for own in one_if_shared(split_rows(keywords, batch_size))]
        for row in distinct:
            row.check_vocabulary(model.config.vocab_size)
        rows = distinct * (batch_size // len(distinct))
        key = check_row_keys(key, batch_size)
        needs_noise = any(map(is_random, one_if_shared([row.sampler for row in rows])))
        return cls.stack(model, rows, row_keys(key, batch_size) if needs_noise else None)

    @property
    def changes_logits(self) -> bool:
        """Whether `choose` does anything to the logits before it draws, a constraint aside."""
        has_penalty = not PENALTIES.isdisjoint(self.samplers.options)
        has_arrays = self.samplers.biases is not None or self.min_new_tokens is not None
        return has_penalty or has_arrays or bool(self.processes or self.suppress_tokens)

    def choose(
        self,
        starts: Int[Array, " batch"],
        logits: Float[Array, "batch time vocab"],
        positions: Int[Array, "batch time"],
        history: Int[Array, "batch capacity"],
        allowed: Bool[Array, "batch time vocab"] | None = None,
    ) -> Int[Array, "batch time"]:
        """The tokens at `positions` of replies that began at `starts`, or `NO_TOKEN`.

        The masks come after `process`, which therefore cannot undo them.
        """
        if self.processes:
            logits = apply_processes(self.processes, logits, positions, history)
        if self.suppress_tokens:
            is_suppressed = np.isin(np.arange(logits.shape[2]), self.suppress_tokens)
            logits = jnp.where(is_suppressed, -jnp.inf, logits)
        if self.min_new_tokens is not None:
            is_early = positions < (starts + self.min_new_tokens)[:, None]
            rows = jnp.arange(len(logits))[:, None]
            places = jnp.zeros_like(logits[:, 0], bool).at[rows, self.stop_tokens]
            is_stop = places.set(True, mode="drop", wrap_negative_indices=False)
            logits = jnp.where(is_early[:, :, None] & is_stop[:, None], -jnp.inf, logits)
        if allowed is not None:
            logits = jnp.where(allowed, logits, -jnp.inf)
        masks = (self.min_new_tokens, self.constraints)
        is_masked = bool(self.processes) or any(each is not None for each in masks)
        return sample(self.samplers, logits, positions, history, starts, is_masked)


def _stop_tokens_of(row: DecodeOptions, model: Gemma) -> Sequence[int] | Array:
    return default_stop_tokens(model) if row.stop_tokens is None else row.stop_tokens


def _padded(rows: list[Any], width: int, batch_size: int) -> Int[Array | np.ndarray, "batch stops"]:
    """From the stop tokens of each row, or from one list for all."""
    xp = array_module(rows)
    padding = np.full(width, _NO_STOP_TOKEN, np.int32)
    padded = [xp.append(xp.asarray(row, np.int32), padding[len(row) :]) for row in rows]
    return xp.stack(padded).repeat(batch_size // len(rows), axis=0)


def _stack_processes(processes: list[Process | None]) -> tuple[Process | None, ...]:
    if all(each is None for each in processes):
        return ()
    distinct = one_if_shared(processes)
    return tuple(None if each is None else as_pytree(each, "process") for each in distinct)
