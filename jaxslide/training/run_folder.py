"""The folder of a fine-tune: its latest checkpoint and metrics, and in the end the model."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.fingerprints import identity_of
from jaxslide.checkpoints.save import check_can_be_saved, write_model
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.tokenizer_files import end_of_text
from jaxslide.checkpoints.writing import MODEL_FILES, is_checkpoint
from jaxslide.core.errors import CheckpointError
from jaxslide.core.sharding import place
from jaxslide.core.terminal import as_flag
from jaxslide.model.gemma import Gemma
from jaxslide.storage import orbax
from jaxslide.storage.folders import Destination, check_replaceable, claim, holds, read_manifest
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.identity import Identity, as_stored, behaviour, first_difference
from jaxslide.storage.paths import PathLike, StoredPath
from jaxslide.training.data.dataset import Examples
from jaxslide.training.losses import LossFunction
from jaxslide.training.recipe import Recipe
from jaxslide.training.state import KIND, VERSION, TrainState, read_state, write_state

STATE = "training-state"
METRICS = "metrics.jsonl"
METRICS_VERSION = 1
_FLAGS = [field.name for field in dataclasses.fields(Recipe)]
_LOSS = "value of loss_fn"
# What an error calls the parts of a run's identity whose names say too little.
_DESCRIPTIONS = {"hooks": "set of hooks", _LOSS: "loss_fn, which gave its checkpoint another loss"}

Metrics = list[dict[str, float]]
"""For each step, its `step`, `epoch`, `learning_rate`, `loss` and, at a checkpoint, its
`validation_loss`."""


class DifferentRunError(ValueError):
    """The folder holds a run that this one cannot resume."""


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
    recipe: Recipe,
    model: Gemma,
    training: Examples,
    validation: Examples,
    loss_fn: LossFunction | None,
) -> Identity:
    """All that decides a run. Each checkpoint adds the value of a `loss_fn`."""
    parts = dataclasses.asdict(recipe)
    parts |= identity_of(model, recipe.batch_size // recipe.microbatches, recipe.max_length)
    parts |= {"data": _digest(training), "validation": _digest(validation)}
    return as_stored(parts | {"loss_fn": None if loss_fn is None else "own"})


def _digest(examples: Examples) -> str:
    """The hash of `repr(list(examples))`, as runs have stored it, without holding that text."""
    digest = hashlib.sha256(b"[")
    every = itertools.chain(examples, examples.rejected or ())
    for index, example in enumerate(tqdm(every, "Fingerprinting", delay=1, unit="example")):
        if index > 0:
            digest.update(b", ")
        digest.update(repr(example).encode())
    digest.update(b"]")
    return digest.hexdigest()


def finished_model(state: TrainState, tokenizer: Tokenizer) -> Gemma:
    """The model with its adapters joined into one. It stops at the end of a text, as it learned."""
    model = state.model
    if model.adapter is not None:
        model = model.replace(adapter=place(model.adapter.flattened(), model.mesh))
    stop_tokens = dict.fromkeys([*model.stop_tokens, *end_of_text(tokenizer)])
    return model.replace(stop_tokens=tuple(stop_tokens))


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where one run keeps its work. It holds a model only while that is the latest checkpoint's.

    Attributes:
        destination: From `claim_run`.
        identity: From `run_identity`. Only a run with the same one may resume, or with more steps.
        tokenizer: To store beside the trained model.
        base: The name of the model that the adapter is trained on, if it has one.
    """

    destination: Destination
    identity: Identity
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
        identity = self.identity | self._behaviour(state, metrics[-1]["validation_loss"])
        write_state(state, self.path / STATE, overwrite=True, settings=identity)
        if state.step == 0:
            self._write_metrics(metrics)

    def _behaviour(self, state: TrainState, validation_loss: float) -> Identity:
        """A user's `loss_fn` cannot be hashed, so it is known by the value that it gives."""
        if not self.identity["loss_fn"]:
            return {}
        is_exact = state.dtype == "float32" and not state.frozen.quantize
        tolerance = (1e-4 if is_exact else 1e-2) * (abs(validation_loss) + 0.1)
        return {_LOSS: behaviour([validation_loss], [tolerance])}

    def _write_metrics(self, metrics: Metrics) -> None:
        """Replace the whole file, since one in a bucket cannot be appended to, and any model."""
        text = "".join(json.dumps({"version": METRICS_VERSION, **row}) + "\n" for row in metrics)
        self.destination.add(lambda folder: (folder / METRICS).write_text(text, encoding="utf-8"))
        self.destination.commit(MODEL_FILES, last=METRICS)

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

    def is_unfinished(self) -> bool:
        """Whether it holds a run of this length that has yet to write its model."""
        manifest = read_manifest(self.path / STATE, KIND, VERSION)
        if manifest.get("settings", {}).get("steps") != self.identity["steps"]:
            return False
        # Versions 1 and 2 may have an earlier run's model beside them, so the step counts too.
        step = orbax.read(self.path / STATE / orbax.ARRAYS, manifest)["step"].read()
        return bool(step < self.identity["steps"]) or not is_checkpoint(self.path)

    def restore(self, state: TrainState) -> TrainState:
        """The latest checkpoint, given any state of the same run."""
        manifest = self._checked_manifest(self.identity)
        return read_state(state, self.path / STATE, manifest)

    def check_loss(self, state: TrainState, validation_loss: float) -> None:
        """Raise unless the restored `state` has the loss that it had when it was saved."""
        self._checked_manifest(self._behaviour(state, validation_loss))

    def _checked_manifest(self, ours: Identity) -> dict[str, Any]:
        """The checkpoint's manifest. Raises if its run differs from `ours`."""
        manifest = read_manifest(self.path / STATE, KIND, VERSION)
        # A run of version 1 lacks some of these, and had none of them set.
        saved = dict.fromkeys([*_FLAGS, "model", "data", "loss_fn"]) | manifest.get("settings", {})
        if "steps" in ours and saved["steps"] and ours["steps"] > saved["steps"]:
            saved["steps"] = ours["steps"]  # an extension
        if name := first_difference(saved, ours):
            is_flag = name in (*_FLAGS, "model", "dtype", "data", "validation")
            spelled = as_flag(name) if is_flag else name
            if name == "data" and manifest["version"] < 3:
                spelled += ", or with records that its release read wrongly (see the changelog)"
            what = _DESCRIPTIONS.get(name, spelled)
            raise DifferentRunError(
                f"{self.path} holds a run with a different {what}. Repeat its settings to resume "
                "it, or with more steps to extend it. Or else choose another folder, or start "
                "afresh with overwrite=True (--overwrite)."
            )
        return manifest

    def export(self, state: TrainState) -> None:
        """Write the trained model into the folder."""
        write_model(self._to_save(state), self.destination, "orbax", self.tokenizer, self.base)

    def check_export(self, state: TrainState) -> None:
        """Raise now what `export` would raise after the last step."""
        check_can_be_saved(self._to_save(state), self.tokenizer, self.base)

    def _to_save(self, state: TrainState) -> Gemma:
        """Fully trained weights stay in the float32 that they were trained in."""
        model = finished_model(state, self.tokenizer).without_hooks()
        return model.replace(params=state.weights) if model.adapter is None else model
