"""`Sampler`: the options of sampling, which `ops/sampling.py` applies.

Each numeric option is declared once, as a field. Its check, its value for each row, and its place
in generation_config.json all follow from that.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, ArrayLike, Float, Int, Key, Shaped, UInt32

from jaxslide.core import axes
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import as_array, check_count, check_row_keys, known_value
from jaxslide.core.limits import NO_LIMIT
from jaxslide.model.cache import KVCache, check_alive
from jaxslide.ops.sampling import RowSamplers, sample

RowKeys = UInt32[Array | np.ndarray, "batch 2"]
"""The two words of each row's own threefry key."""

_FEWEST_CANDIDATES = 128  # so that every usual top_k shares one program
_FEWEST_BIASES = 16


class Option(NamedTuple):
    """What is known about one field of `Sampler`.

    Attributes:
        off: The value that switches it off. Compiled code holds the option in this type.
        allowed: Its range, in words.
        is_allowed: The same range, as a test.
        affects_greedy: False if only a row that samples is changed by it.
    """

    off: np.generic
    allowed: str
    is_allowed: Callable[[Any], bool]
    affects_greedy: bool = False


_SUBTRACTED = Option(np.float32(0), "such as 0.5", lambda x: True, affects_greedy=True)


def _field(default: float | None, option: Option, is_static: bool = False) -> Any:
    return struct.field(default=default, pytree_node=not is_static, metadata={"option": option})


class Sampler(struct.PyTreeNode, kw_only=True):
    """How tokens are drawn. The options apply in the order below.

    Attributes:
        logit_bias: What to add to the logit of each of some ids. Minus infinity rules one out.
        repetition_penalty: Above 1, lowers the logit of every id in the context.
        presence_penalty: Subtracted from the logit of every id that the reply has so far.
        frequency_penalty: Subtracted once for each time that the reply has the id.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps the k likeliest tokens. 0 keeps all, as None does.
        top_p: Keeps the fewest likeliest tokens that make up this much probability.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
    """

    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float | None = _field(
        None, Option(np.float32(1), "above 0", lambda x: x > 0, affects_greedy=True)
    )
    presence_penalty: float | None = _field(None, _SUBTRACTED)
    frequency_penalty: float | None = _field(None, _SUBTRACTED)
    temperature: float = _field(1.0, Option(np.float32(0), "0 (greedy) or more", lambda x: x >= 0))
    top_k: int | None = _field(
        None, Option(np.int32(0), "above 0", lambda x: x > 0), is_static=True
    )
    top_p: float | None = _field(
        None, Option(np.float32(1), "above 0 and at most 1", lambda x: 0 < x <= 1)
    )
    min_p: float | None = _field(None, Option(np.float32(0), "from 0 to 1", lambda x: 0 <= x <= 1))

    def __post_init__(self) -> None:
        if self.top_k is not None:
            top_k = check_count("top_k (0 or None turns it off)", self.top_k, 0)
            object.__setattr__(self, "top_k", top_k or None)
        for name, option in OPTIONS.items():
            _check_range(name, getattr(self, name), option)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _read_biases(self.logit_bias))

    @axes.on_any_mesh
    def __call__(
        self,
        logits: Float[Array, "*rows vocab"],
        key: Array | int | None = None,
        *,
        cache: KVCache | None = None,
        reply_start: ArrayLike | None = None,
    ) -> Int[Array, "*rows"]:
        """One token for each row, for a loop of your own. It is -1 where all are ruled out.

        Args:
            logits: [vocab], [batch, vocab] or [batch, 1, vocab].
            key: One key or seed, or one for each row. Without `cache`, each step needs a new one.
            cache: The cache that came with the logits. It gives the context for the penalties and
                the position for the noise, so one key for all steps draws `generate`'s tokens.
            reply_start: The cache's `lengths` when the reply began, for the presence and
                frequency penalties.
        """
        *rows, vocab = jnp.shape(logits)
        if rows[1:] not in ([], [1]):
            raise ValueError(
                f"A sampler takes the logits of one position, not {list(logits.shape)}. Pass "
                "logits[:, -1], or call the model with last_only=True."
            )
        batch_size = rows[0] if rows else 1
        _check_context(options_in_use(self), batch_size, key, cache, reply_start)
        check_biases(self, vocab)
        key = check_row_keys(key, batch_size)
        keys = row_keys(key, batch_size) if is_random(self) else None
        samplers = stack_samplers([self] * batch_size, keys, vocab)
        zeros = np.zeros((batch_size, 1), np.int32)
        positions, history = (zeros, zeros) if cache is None else (cache.lengths, cache.tokens)
        starts = 0 if reply_start is None else as_array(reply_start)
        return _sample_last(samplers, logits, positions, history, starts)


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Sampler) if field.metadata
}
PENALTIES = {name for name, option in OPTIONS.items() if option.affects_greedy}


def _check_range(name: str, value: Any, option: Option) -> None:
    # JAX also rebuilds a pytree around placeholders and tracers, which have no value to check.
    if not isinstance(value, numbers.Number | str | np.ndarray | Array):
        return
    known = known_value(value)
    if known is None:
        return
    is_number = known.dtype.kind in "iuf" and np.isfinite(known).all()
    if not is_number or not all(option.is_allowed(each) for each in known.flat):
        raise ValueError(f"{name} must be a number {option.allowed}, not {value!r}.")


def _read_biases(biases: Any) -> FrozenDict:
    """Hashable, since a model's own sampler is static. JSON has the ids as strings."""
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must be a dict such as {{107: -100.0}}, not {biases!r:.60}.")
    checked = {}
    for token, bias in biases.items():
        is_digits = isinstance(token, str) and token.isdecimal() and len(token) < 20
        token = int(token) if is_digits else token
        known = known_value(bias) if isinstance(bias, numbers.Number | str | np.ndarray) else None
        if known is not None and not (known.dtype.kind in "iuf" and (known < np.inf).all()):
            raise ValueError(f"logit_bias must have numbers or minus infinity, not {bias!r}.")
        checked[check_count("A token id in logit_bias", token, 0)] = bias
    return FrozenDict(checked)


def _check_context(
    in_use: dict[str, Any], batch_size: int, key: Any, cache: KVCache | None, reply_start: Any
) -> None:
    penalties = [name for name in in_use if name in PENALTIES]
    if cache is None and penalties:
        raise ValueError(f"{penalties[0]} needs the tokens so far. Pass cache=.")
    if cache is None and key is None and "temperature" in in_use:
        raise ValueError("Sampling needs new noise for each step. Pass a new key, or cache=.")
    if reply_start is None and any(OPTIONS[name] is _SUBTRACTED for name in in_use):
        raise ValueError(
            "The presence and frequency penalties count only the reply. Pass reply_start=, which "
            "is the cache's lengths after the prompt."
        )
    if cache is not None:
        check_alive(cache)
        if cache.batch_size != batch_size:
            raise ValueError(f"The cache has {cache.batch_size} rows, and the logits {batch_size}.")


@axes.jit
def _sample_last(
    samplers: RowSamplers,
    logits: Float[Array, "*rows vocab"],
    positions: Array,
    history: Int[Array, "batch capacity"],
    starts: Array,
) -> Int[Array, "*rows"]:
    rows = logits.reshape(len(history), 1, -1).astype(jnp.float32)
    starts = jnp.broadcast_to(starts, len(history))
    tokens = sample(samplers, rows, positions.reshape(-1, 1), history, starts, is_masked=True)
    return tokens.reshape(logits.shape[:-1])


GREEDY = Sampler(temperature=0.0)


def overridden(default: Sampler, given: Mapping[str, Any]) -> Sampler:
    """`default` with the options that flags or a request name.

    As in other servers, a `top_k` of -1 is none, and a `top_p` of 0 is greedy.
    """
    changes = {name: given[name] for name in OPTIONS if given.get(name) is not None}
    if changes.get("top_k") == -1:
        changes["top_k"] = None
    asks_to_sample = bool(changes.keys() - PENALTIES)
    if asks_to_sample and default.temperature == 0:
        changes.setdefault("temperature", 1.0)
    if biases := given.get("logit_bias"):
        changes["logit_bias"] = {**(default.logit_bias or {}), **_read_biases(biases)}
    if changes.get("top_p") == 0:
        return default.replace(**changes | {"top_p": None}).replace(temperature=0.0)
    return default.replace(**changes)


def options_in_use(sampler: Sampler) -> dict[str, Any]:
    """The options that can change a token, with their values. A traced value counts as in use."""
    in_use = {}
    for name, option in OPTIONS.items():
        value = getattr(sampler, name)
        if np.size(value) != 1:
            raise ValueError(
                f"{name} must be one number, not {value!r}. For one for each row, pass a list of "
                "samplers."
            )
        if value is not None and known_value(value) != option.off:
            in_use[name] = value
    if "temperature" in in_use:
        return in_use
    return {name: value for name, value in in_use.items() if name in PENALTIES}


def is_random(sampler: Sampler) -> bool:
    """Whether it needs noise, as all but a greedy one do."""
    return "temperature" in options_in_use(sampler)


def check_biases(sampler: Sampler, vocab_size: int) -> None:
    largest = max(sampler.logit_bias or [-1])
    if largest >= vocab_size:
        raise ValueError(f"logit_bias has id {largest}, outside the vocabulary of {vocab_size}.")


def stack_samplers(
    samplers: Sequence[Sampler],
    keys: RowKeys | None,
    vocab_size: int,
    *,
    max_top_k: int | None = None,
    max_biases: int | None = None,
) -> RowSamplers:
    """Each row's sampler and key, as compiled code takes them. What no row uses is left out.

    Args:
        samplers: One for each row.
        keys: From `row_keys`. They may be None if every row is greedy.
        vocab_size: The width of the logits.
        max_top_k: If given, nothing that sampling needs is left out, up to this `top_k`.
        max_biases: If given, no penalty is left out, and there is room for so many biases.
    """
    batch_size = len(samplers)
    samplers = one_if_shared(samplers)
    in_use = [options_in_use(sampler) for sampler in samplers]
    names = {name for options in in_use for name in options}
    if max_top_k is not None:
        names |= OPTIONS.keys() - PENALTIES
    if max_biases is not None:
        names |= PENALTIES

    num_candidates = [_candidates_for(options.get("top_k", 0)) for options in in_use]
    max_candidates = max(*num_candidates, _candidates_for(max_top_k or 0))
    lacks_top_k = any("temperature" in each and "top_k" not in each for each in in_use)
    bias_tokens, biases = _stack_biases(samplers, vocab_size, max_biases)
    stacked = RowSamplers(
        options={name: _stack_option(name, in_use) for name in names},
        key=None,
        bias_tokens=bias_tokens,
        biases=biases,
        num_candidates=np.array(num_candidates, np.int32),
        max_candidates=max_candidates if "top_k" in names else None,
        samples_whole_vocabulary=lacks_top_k or max_top_k is not None,
    )
    stacked = jax.tree.map(lambda rows: rows.repeat(batch_size // len(samplers), axis=0), stacked)
    return stacked.replace(key=threefry_keys(keys)) if "temperature" in names else stacked


def one_if_shared(values: Sequence[Any]) -> Sequence[Any]:
    """Only the first, if all are the same object. A large batch then costs no more to trace."""
    return values[:1] if all(each is values[0] for each in values) else values


def _candidates_for(top_k: int) -> int:
    """The spare candidates hold tokens that tie with the k-th, which transformers keeps."""
    return min(bucket(top_k + 1, _FEWEST_CANDIDATES), NO_LIMIT)


def _stack_biases(
    samplers: Sequence[Sampler], vocab_size: int, width: int | None
) -> tuple[Any, Any]:
    """The ids and the values of each row's `logit_bias`, padded with an id past the vocabulary."""
    rows = [sampler.logit_bias or {} for sampler in samplers]
    if width is None:
        if not any(rows):
            return None, None
        width = bucket(max(map(len, rows)), _FEWEST_BIASES)
    tokens = [[*row, *[vocab_size] * (width - len(row))] for row in rows]
    biases = [[*row.values(), *[0.0] * (width - len(row))] for row in rows]
    return np.array(tokens, np.int32), as_array(biases).astype(np.float32)


def _stack_option(
    name: str, in_use: list[dict[str, Any]]
) -> Shaped[Array | np.ndarray, " samplers"]:
    off = OPTIONS[name].off
    column = as_array([as_array(options.get(name, off)).reshape(()) for options in in_use])
    if off.dtype == np.int32:
        column = column.clip(max=NO_LIMIT)
    return column.astype(off.dtype)


@partial(axes.jit, static_argnames="batch_size")
def row_keys(key: Key[Array, "..."], batch_size: int, first_row: ArrayLike = 0) -> RowKeys:
    """One key is folded with each row's index. A row with its own key is row 0, as it is alone."""

    def key_of_row(key: Key[Array, ""], row: ArrayLike) -> UInt32[Array, " 2"]:
        # Under `vmap`, JAX's other generators draw numbers that depend on the rest of the batch.
        threefry = threefry_keys(jax.random.bits(key, (2,), jnp.uint32))
        return jax.random.key_data(jax.random.fold_in(threefry, row))

    if key.ndim == 0:
        return jax.vmap(partial(key_of_row, key))(first_row + jnp.arange(batch_size))
    return jax.lax.map(partial(key_of_row, row=0), key)


def threefry_keys(words: Any) -> Key[Array, "..."]:
    """A key from each pair of 32-bit words."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")
