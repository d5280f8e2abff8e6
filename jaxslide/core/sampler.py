"""The options of sampling. `decoding/sampling.py` applies them."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Array

from jaxslide.core.checks import check_count, is_traced

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 (greedy) or more", lambda value: value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: value > 0),
}


class Sampler(struct.PyTreeNode, kw_only=True):
    """How tokens are drawn. The options apply in transformers' order, which is this one.

    Attributes:
        repetition_penalty: Above 1, lowers the logit of every id in the context.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps the k likeliest tokens.
        top_p: Keeps the fewest likeliest tokens that make up this much probability.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
    """

    repetition_penalty: float | None = None
    temperature: float = 1.0
    top_k: int | None = struct.field(pytree_node=False, default=None)
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None:
            check_count("top_k (None turns it off)", self.top_k, 1)
        for name, (allowed, is_allowed) in _RANGES.items():
            value = getattr(self, name)
            # JAX also rebuilds pytrees around tracers and placeholders, which have no value.
            if is_traced(value) or not isinstance(value, numbers.Number | str | np.ndarray | Array):
                continue
            number: Any = np.asarray(value)
            if number.dtype.kind not in "iuf" or not all(
                math.isfinite(each) and is_allowed(each) for each in number.flat
            ):
                raise ValueError(f"{name} must be a number {allowed}, not {value!r}.")


GREEDY = Sampler(temperature=0.0)
