"""The options of sampling. `decoding/sampling.py` applies them.

Each option is declared once, as a field of `Sampler`. Its check, its value for each row, and its
place in generation_config.json all follow from that.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array

from jaxslide.core.checks import check_count, known_value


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


def _field(default: float | None, option: Option, is_static: bool = False) -> Any:
    return struct.field(default=default, pytree_node=not is_static, metadata={"option": option})


class Sampler(struct.PyTreeNode, kw_only=True):
    """How tokens are drawn. The options apply in the order below, as in transformers.

    Attributes:
        repetition_penalty: Above 1, lowers the logit of every id in the context.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps the k likeliest tokens.
        top_p: Keeps the fewest likeliest tokens that make up this much probability.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
    """

    repetition_penalty: float | None = _field(
        None, Option(np.float32(1), "above 0", lambda x: x > 0, affects_greedy=True)
    )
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
            check_count("top_k (None turns it off)", self.top_k, 1)
        for name, option in OPTIONS.items():
            _check_range(name, getattr(self, name), option)


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Sampler)
}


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


GREEDY = Sampler(temperature=0.0)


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
    return {name: value for name, value in in_use.items() if OPTIONS[name].affects_greedy}
