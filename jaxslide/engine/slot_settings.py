"""Settings of a fixed shape, so that any requests can share a batch and none compiles anything.

The loop is compiled in three forms. The plain one can sample. The second adds the controls, each
of which is a pass over the vocabulary, and the third adds the trip to the host for constraints.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxslide.core.checks import check_count
from jaxslide.decoding.row_settings import Process, RowSettings
from jaxslide.model.sampler import OPTIONS, candidates_for, threefry_keys
from jaxslide.ops.sampling import RowSamplers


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
