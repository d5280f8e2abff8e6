"""`Settings`: what the keywords of a request become."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import (
    array_module,
    as_pytree,
    check_count,
    check_keys,
    check_one_for_each_row,
    check_row_keys,
    known_value,
)
from jaxslide.core.limits import MAX_TOP_LOGPROBS, NO_LIMIT
from jaxslide.core.quantization import CACHE_SCHEMES, check_quantize
from jaxslide.decoding.constraints import (
    Constraint,
    Process,
    apply_processes,
)
from jaxslide.decoding.drafts import Draft
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import Prompt
from jaxslide.model.sampler import GREEDY, OPTIONS, Sampler, candidates_for, for_rows, threefry_keys
from jaxslide.ops.sampling import RowSamplers, sample

MAX_NEW_TOKENS = 256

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


class RowSettings(struct.PyTreeNode):
    """A pytree of each row's values, which change without a compilation.

    A setting that no row uses is None or empty, and costs nothing.

    Attributes:
        max_new_tokens: Each row's limit.
        min_new_tokens: How many tokens each row has before it may choose a stop token.
        stop_tokens: The ids that end each row, padded with -1.
        top_logprobs: How many of the likeliest tokens each row reports.
        constraints: The handle of each row's `Constraint`, or 0.
        samplers: Each row's sampler and key.
        processes: One function for all rows, or one for each. Only their leaves have no row axis.
        is_prefill_only: Whether no row wants a token.
        max_top_logprobs: The bucket for the largest of `top_logprobs`, or 0.
    """

    max_new_tokens: Int[Array | np.ndarray, " batch"]
    min_new_tokens: Int[Array | np.ndarray, " batch"] | None
    stop_tokens: Int[Array | np.ndarray, "batch stops"]
    top_logprobs: Int[Array | np.ndarray, " batch"] | None
    constraints: Int[Array | np.ndarray, " batch"] | None
    samplers: RowSamplers
    processes: tuple[Process | None, ...]
    is_prefill_only: bool = struct.field(pytree_node=False)
    max_top_logprobs: int = struct.field(pytree_node=False)

    @property
    def is_masked(self) -> bool:
        """Whether tokens may be ruled out before the sampler."""
        masks = (self.min_new_tokens, self.constraints)
        return bool(self.processes) or any(each is not None for each in masks)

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
        if self.min_new_tokens is not None:
            is_early = positions < (starts + self.min_new_tokens)[:, None]
            rows, nothing = jnp.arange(len(logits))[:, None], jnp.zeros_like(logits[:, 0], bool)
            places = nothing.at[rows, self.stop_tokens]
            is_stop = places.set(True, mode="drop", wrap_negative_indices=False)
            logits = jnp.where(is_early[:, :, None] & is_stop[:, None], -jnp.inf, logits)
        if allowed is not None:
            logits = jnp.where(allowed, logits, -jnp.inf)
        return sample(self.samplers, logits, positions, history, starts, self.is_masked)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """How to continue a batch of prompts. `generate` describes the other fields.

    Attributes:
        constraints: Each row's constraint, if any row has one.
        first_row: With one key for all rows, the row whose noise the first of these gets.
    """

    max_new_tokens: TokenLimits = MAX_NEW_TOKENS
    sampler: Samplers = None
    key: Keys = None
    stop_tokens: StopTokens = None
    draft: Draft | None = None
    quantize_cache: str | None = None
    min_new_tokens: TokenLimits = 0
    top_logprobs: TokenLimits = 0
    process: Processes = None
    constraints: Sequence[Constraint | None] = ()
    first_row: int = 0

    PER_ROW: ClassVar[tuple[str, ...]] = (
        "max_new_tokens",
        "min_new_tokens",
        "top_logprobs",
        "sampler",
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop_tokens, Iterator):  # a `Chat` reads its settings for every reply
            object.__setattr__(self, "stop_tokens", list(self.stop_tokens))

    @property
    def longest_reply(self) -> int:
        return max(self.counts("max_new_tokens"), default=0)

    def counts(self, name: str) -> list[int]:
        """The checked values of a setting that counts tokens: one for all rows, or one for each."""
        given = getattr(self, name)
        if name == "top_logprobs" and given is None:
            given = 0
        values = [given]
        if is_list(given):
            known = known_value(given) if isinstance(given, Array) else None
            values = list(given if known is None else known)
        maximum = MAX_TOP_LOGPROBS if name == "top_logprobs" else None
        return [check_count(name, value, 0, maximum) for value in values]

    def for_each_row(self, name: str, batch_size: int) -> Int[np.ndarray, " batch"]:
        counts = [min(count, NO_LIMIT) for count in self.counts(name)]
        if is_list(getattr(self, name)):
            check_one_for_each_row(name, len(counts), batch_size)
        return np.array(counts, np.int32).repeat(batch_size // len(counts))

    def with_new_noise(self, attempt: int) -> Self:
        """The settings for another attempt at the same reply."""
        keys = check_keys(self.key)
        folded = [jax.random.fold_in(key, attempt) for key in keys.reshape(-1)]
        return dataclasses.replace(self, key=folded if keys.ndim else folded[0])

    def split(self, batch_size: int) -> Iterator[Self]:
        """The settings of each row on its own, with the noise that it has in the batch."""
        lists = {name: value for name in self.PER_ROW if is_list(value := getattr(self, name))}
        if _has_rows(self.stop_tokens):
            lists["stop_tokens"] = self.stop_tokens
        if keys := _own_keys(self.key):
            lists["key"] = keys
        columns = {name: _on_host(values) for name, values in lists.items()}
        for name, values in columns.items():
            check_one_for_each_row(name, len(values), batch_size)
        return (
            dataclasses.replace(
                self,
                first_row=0 if keys else row,
                **{name: values[row] for name, values in columns.items()},
            )
            for row in range(batch_size)
        )

    def for_rows(self, model: Gemma, batch_size: int) -> RowSettings:
        """Check every setting, and give each row its own values."""
        _check_draft(self.draft, model)
        check_quantize(self.quantize_cache, "quantize_cache", CACHE_SCHEMES)
        for name in ("sampler", "process"):
            if is_list(value := getattr(self, name)):
                check_one_for_each_row(name, len(value), batch_size)

        most, fewest, top = (
            self.for_each_row(name, batch_size)
            for name in ("max_new_tokens", "min_new_tokens", "top_logprobs")
        )
        if (fewest > most).any():
            row = (fewest > most).argmax()
            raise ValueError(
                f"min_new_tokens is {fewest[row]}, above max_new_tokens, {most[row]}. Raise that."
            )
        vocab_size = model.config.vocab_size
        check_count("top_logprobs", top.max(), 0, vocab_size)
        handles = np.array([each.handle if each else 0 for each in self.constraints], np.int32)
        keys = check_row_keys(self.key, batch_size)
        return RowSettings(
            max_new_tokens=most,
            min_new_tokens=fewest if fewest.any() else None,
            stop_tokens=stop_tokens_for_rows(self.stop_tokens, model, batch_size),
            top_logprobs=top if top.any() else None,
            constraints=handles if handles.any() else None,
            samplers=for_rows(
                _samplers(self.sampler), keys, batch_size, vocab_size, self.first_row
            ),
            processes=_processes(self.process),
            is_prefill_only=not most.any(),
            max_top_logprobs=min(bucket(top.max(), minimum=8), vocab_size) if top.any() else 0,
        )


def is_list(value: Any) -> bool:
    """Whether a setting has one value for each row."""
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return (is_sequence and not callable(value)) or getattr(value, "ndim", 0) > 0


def _has_rows(stop_tokens: Any) -> bool:
    given = list(stop_tokens) if np.iterable(stop_tokens) else []
    return bool(given) and all(np.iterable(each) and not isinstance(each, str) for each in given)


def _on_host(values: Any) -> list[Any]:
    return list(np.asarray(values) if isinstance(values, Array) else values)


def _own_keys(key: Any) -> list[Array]:
    """Each row's key, if there is one for each. The host splits them, so that nothing compiles."""
    if isinstance(key, list | tuple):
        return list(key)
    keys = check_keys(key)
    rows = np.asarray(jax.random.key_data(keys)) if keys.ndim else ()
    return [jax.random.wrap_key_data(row, impl=jax.random.key_impl(keys)) for row in rows]


def _samplers(sampler: Any) -> list[Sampler]:
    samplers = list(sampler) if is_list(sampler) else [sampler]
    for each in samplers:
        if not isinstance(each, Sampler | None):
            raise ValueError(f"sampler must be a jaxslide.Sampler or None, not {each!r}.")
    return [GREEDY if each is None else each for each in samplers]


def _processes(process: Any) -> tuple[Process | None, ...]:
    given = list(process) if is_list(process) else [process]
    if all(each is given[0] for each in given):
        given = [] if given[0] is None else given[:1]
    return tuple(None if each is None else as_pytree(each, "process") for each in given)


def stop_tokens_for_rows(
    stop_tokens: Any, model: Gemma, batch_size: int
) -> Int[Array | np.ndarray, "batch stops"]:
    """Each row's stop tokens, padded with -1, which is no token."""
    if stop_tokens is None:
        stop_tokens = default_stop_tokens(model)
    given = list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens]
    rows = [given]
    if _has_rows(given):
        check_one_for_each_row("stop_tokens", len(given), batch_size)
        rows = [list(each) for each in given]
    try:
        checked = Prompt.create(rows, None, model.config.vocab_size)
    except ValueError as error:
        raise ValueError(f"stop_tokens must be a list of token ids. {error}") from None
    checked = checked.resized(bucket(checked.width, minimum=8))
    padded = array_module(checked).where(checked.mask, checked.ids, -1)
    return padded.astype(np.int32).repeat(batch_size // len(rows), axis=0)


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


@dataclasses.dataclass(frozen=True)
class Caps:
    """The most that one request may ask for, since each of these is the size of an array."""

    top_k: int = 255
    logit_bias: int = 300
    stop_tokens: int = 16
    top_logprobs: int = 20

    @classmethod
    def needed_by(cls, row: RowSettings, vocab_size: int) -> "Caps":
        samplers = row.samplers
        return cls(
            top_k=min(int(samplers.options.get("top_k", [0])[0]), vocab_size),
            logit_bias=int(np.sum(_or(samplers.bias_tokens, vocab_size) < vocab_size)),
            stop_tokens=int(np.sum(row.stop_tokens >= 0)),
            top_logprobs=int(_or(row.top_logprobs, 0)[0]),
        )

    def __or__(self, other: "Caps") -> "Caps":
        return Caps(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))

    def check(self, row: RowSettings, vocab_size: int) -> None:
        for name, needed in dataclasses.asdict(Caps.needed_by(row, vocab_size)).items():
            what = name if name.startswith("top") else f"The size of {name}"
            check_count(what, needed, 0, getattr(self, name))


def stack(
    rows: Sequence[RowSettings], caps: Caps, vocab_size: int, processes: tuple[Process | None, ...]
) -> RowSettings:
    """One batch from the settings of single rows, in the cheapest form that serves them all."""
    samplers = [row.samplers for row in rows]
    has_constraints = any(row.constraints is not None for row in rows)
    has_controls = has_constraints or any(map(_uses_controls, rows))

    def column(values: Sequence[Any], off: Any) -> np.ndarray:
        return np.concatenate([_or(value, off) for value in values], dtype=np.result_type(off))

    def table(values: Sequence[Any], width: int, off: Any) -> np.ndarray:
        filled = np.full((len(rows), width), off)
        for line, value in zip(filled, values, strict=True):
            if value is not None:
                line[: value.shape[1]] = value[0, :width]
        return filled

    def control(value: Any) -> Any:
        return value if has_controls else None

    zero = np.int32(0)
    keys = [each.key if each.key is None else jax.random.key_data(each.key) for each in samplers]
    return RowSettings(
        max_new_tokens=column([row.max_new_tokens for row in rows], zero),
        min_new_tokens=control(column([row.min_new_tokens for row in rows], zero)),
        stop_tokens=table([row.stop_tokens for row in rows], caps.stop_tokens, np.int32(-1)),
        top_logprobs=control(column([row.top_logprobs for row in rows], zero)),
        constraints=column([row.constraints for row in rows], zero) if has_constraints else None,
        samplers=RowSamplers(
            options={
                name: column([each.options.get(name) for each in samplers], option.off)
                for name, option in OPTIONS.items()
                if has_controls or not option.affects_greedy
            },
            key=threefry_keys(table(jax.device_get(keys), 2, np.uint32(0))),
            bias_tokens=control(
                table([s.bias_tokens for s in samplers], caps.logit_bias, np.int32(vocab_size))
            ),
            biases=control(table([s.biases for s in samplers], caps.logit_bias, np.float32(0))),
            num_candidates=column([each.num_candidates for each in samplers], zero),
            max_candidates=candidates_for(caps.top_k),
            samples_whole_vocabulary=True,
        ),
        processes=processes,
        is_prefill_only=False,
        max_top_logprobs=min(caps.top_logprobs, vocab_size) if has_controls else 0,
    )


def _uses_controls(row: RowSettings) -> bool:
    has_penalty = any(OPTIONS[name].affects_greedy for name in row.samplers.options)
    others = (row.min_new_tokens, row.top_logprobs, row.samplers.biases)
    return has_penalty or any(each is not None for each in others)


def _or(value: Any, off: Any) -> np.ndarray:
    """A row's value of a setting, which is left out if the row does not use it."""
    return np.array([off]) if value is None else value
