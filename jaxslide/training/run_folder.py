"""The folder of a fine-tune: its latest checkpoint and metrics, and in the end the model."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.identity import fingerprint
from jaxslide.checkpoints.save import write_model
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.writing import is_checkpoint
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.storage.files import PathLike, StoredPath, move_file
from jaxslide.storage.folders import Destination, check_replaceable, claim
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.journal import WORK
from jaxslide.storage.manifest import holds, read_manifest
from jaxslide.training.dataset import Examples
from jaxslide.training.losses import LossFunction
from jaxslide.training.recipe import Recipe
from jaxslide.training.state import KIND, VERSION, TrainState, load_state, write_state

STATE = "training-state"
METRICS, METRICS_VERSION = "metrics.jsonl", 1

Metrics = list[dict[str, float]]
"""For each step, its `step`, `epoch`, `learning_rate`, `loss` and, at a checkpoint, its
`validation_loss`."""


def holds_run(folder: StoredPath) -> bool:
    return holds(folder / STATE, KIND)


@contextlib.contextmanager
def claim_run(path: PathLike, overwrite: bool, hosts: Hosts) -> Iterator[Destination]:
    """Hold `path` for one run. A folder that holds a run can always be resumed."""

    def is_ours(folder: StoredPath) -> bool:
        return is_checkpoint(folder) or holds_run(folder)

    def check(folder: StoredPath) -> None:
        check_replaceable(folder, "checkpoint", holds_run(folder) or overwrite, is_ours)

    with claim(path, check, hosts) as destination:
        if not destination.is_shared:
            raise ValueError(
                f"Not every host sees {destination.folder}, so the run could not be resumed. Give "
                "--out a folder that they share, or one in a bucket (gs://)."
            )
        yield destination


def run_identity(
    recipe: Recipe, model: Gemma, examples: Examples, loss_fn: LossFunction | None = None
) -> dict[str, Any]:
    """Everything that decides the result of a run. Of a `loss_fn`, only its presence is known."""
    # The hash of `repr(list(examples))`, as runs have stored it, without holding that text.
    digest = hashlib.sha256(b"[")
    every = itertools.chain(examples, examples.rejected or ())
    for index, example in enumerate(tqdm(every, "Fingerprinting", delay=1, unit="example")):
        digest.update(f"{', ' if index else ''}{example!r}".encode())
    digest.update(b"]")
    inputs = {"model": fingerprint(model), "data": digest.hexdigest()}
    identity = dataclasses.asdict(recipe) | inputs | {"loss_fn": loss_fn and "own"}
    return json.loads(json.dumps(identity, default=lambda number: number.item()))  # NumPy scalars


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where one run keeps its work.

    Attributes:
        destination: From `claim_run`.
        identity: From `run_identity`. Only a run with the same one may resume, or with more steps.
        tokenizer: To store beside the trained model.
        base: The name of the model that the adapter is trained on, if it has one.
    """

    destination: Destination
    identity: dict[str, Any]
    tokenizer: Tokenizer
    base: str | None

    @property
    def path(self) -> StoredPath:
        return self.destination.folder

    def save(self, state: TrainState, metrics: Metrics) -> None:
        """Write the metrics and then the checkpoint, so that a kill cannot lose metrics.

        At step 0 the order is reversed, since it is the checkpoint that marks a folder as a run.
        """
        if state.step > 0:
            self._write_metrics(metrics)
        self.destination.check_held()
        write_state(state, self.path / STATE, overwrite=True, settings=self.identity)
        if state.step == 0:
            self._write_metrics(metrics)

    def _write_metrics(self, metrics: Metrics) -> None:
        """Rewrite the whole file, since a file in a bucket cannot be appended to."""

        def write() -> None:
            lines = (json.dumps({"version": METRICS_VERSION, **row}) + "\n" for row in metrics)
            draft = self.path / WORK / METRICS
            draft.write_text("".join(lines), encoding="utf-8")
            move_file(draft, self.path / METRICS)

        self.destination.check_held()
        self.destination.on_first_host(write)

    def read_metrics(self, last_step: int) -> Metrics:
        """The metrics up to a checkpoint's step. Later steps are about to be taken again."""
        path = self.path / METRICS
        try:
            lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
            rows = [json.loads(line) for line in lines if line.strip()]
            if all(row.pop("version") == METRICS_VERSION for row in rows):
                return [row for row in rows if row["step"] <= last_step]
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise CheckpointError(
            f"{path} is damaged, or from a later jaxslide. Move it away to resume without it."
        )

    def restore(self, state: TrainState) -> TrainState:
        """The latest checkpoint, given any state of the same run."""
        saved = read_manifest(self.path / STATE, KIND, VERSION).get("settings", {})
        for name, value in self.identity.items():
            is_extension = name == "steps" and value > saved.get(name, value)
            if saved.get(name) != value and not is_extension:
                spelled = name if name == "loss_fn" else f"--{name.replace('_', '-')}"
                raise ValueError(
                    f"{self.path} holds a run with a different {spelled}. Repeat its settings to "
                    "resume it, or with more steps to extend it. Or else choose another folder, or "
                    "start afresh with overwrite=True (--overwrite)."
                )
        return load_state(state, self.path / STATE)

    def export(self, state: TrainState) -> None:
        """Write the model. Fully trained weights stay in the float32 that they were trained in."""
        model = state.model.without_hooks()
        if model.adapter is None:
            model = model.replace(params=state.weights)
        write_model(model, self.destination, "orbax", self.tokenizer, self.base)
