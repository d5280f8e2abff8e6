"""The metrics of a run: what a caller adds to them, and the file that keeps them."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxslide.core.checks import check_count
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.storage.paths import StoredPath

METRICS = "metrics.jsonl"
METRICS_VERSION = 1  # a reader takes any further names as they come
VALIDATION_LOSS = "validation_loss"
_OUR_NAMES = ("version", "step", "epoch", "learning_rate", "loss", "grad_norm", VALIDATION_LOSS)

Metrics = list[dict[str, float]]
"""For each step, its `step`, `epoch`, `learning_rate`, `loss` and `grad_norm`. A checkpoint also
has its `validation_loss`, and what `evaluate` returned."""

OnStep = Callable[[dict[str, float]], object]
"""A function that takes one line of the metrics, such as `print`."""

Evaluate = Callable[[Gemma], Mapping[str, Any]]
"""A function that measures a model, and returns numbers by their names."""


@dataclasses.dataclass(frozen=True)
class Watch:
    """How a caller follows a run. These are arguments of `finetune`, which describes them."""

    save_every: int
    on_step: OnStep | None
    evaluate: Evaluate | None
    keep_best: str | None

    def __post_init__(self) -> None:
        check_count("save_every", self.save_every, 1)
        for name in ("on_step", "evaluate"):
            function = getattr(self, name)
            if function is not None and not callable(function):
                raise ValueError(f"{name} must be a function, not {function!r:.60}.")

    def evaluated(self, get_model: Callable[[], Gemma], line: dict[str, float]) -> dict[str, float]:
        """The numbers that `evaluate` adds to a checkpoint's `line`. Only it needs the model."""
        numbers = as_numbers(self.evaluate(get_model()), "evaluate", line) if self.evaluate else {}
        choices = [VALIDATION_LOSS, *numbers]
        if self.keep_best is not None and self.keep_best not in choices:
            raise ValueError(
                f"keep_best must be {VALIDATION_LOSS!r} or a name that evaluate returns, so one of "
                f"{choices!r:.200}, not {self.keep_best!r:.60}."
            )
        return numbers

    def show(self, line: dict[str, float]) -> None:
        if self.on_step is not None:
            self.on_step(dict(line))


def as_numbers(values: Any, source: str, line: Mapping[str, float]) -> dict[str, float]:
    """What a caller's function returned, as floats under names that are new to `line`."""
    try:
        numbers = {str(name): float(value) for name, value in values.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f'{source} must give a dict of numbers, such as {{"accuracy": 0.5}}, not '
            f"{values!r:.80}."
        ) from None
    for name in numbers:
        if name in _OUR_NAMES or name in line:
            raise ValueError(f"The metrics have a {name!r} already. Rename that of {source}.")
    return numbers


def merit(line: dict[str, float], name: str) -> float:
    """The higher it is, the more `keep_best=name` prefers a checkpoint."""
    value = -line[name] if name == VALIDATION_LOSS else line[name]
    return -math.inf if math.isnan(value) else value


def write_metrics(metrics: Metrics, folder: Path) -> None:
    """Write the whole file, since one in a bucket cannot be appended to."""
    text = "".join(json.dumps({"version": METRICS_VERSION, **line}) + "\n" for line in metrics)
    (folder / METRICS).write_text(text, encoding="utf-8")


def read_metrics(folder: StoredPath, last_step: int) -> Metrics:
    """The metrics up to a checkpoint's step. Later steps are about to be taken again."""
    path = folder / METRICS
    try:
        texts = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        lines = [json.loads(text) for text in texts if text.strip()]
        if all(line.pop("version") == METRICS_VERSION for line in lines):
            return [line for line in lines if line["step"] <= last_step]
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise CheckpointError(
        f"{path} is damaged, or from a later jaxslide. Move it away to resume without it."
    )
