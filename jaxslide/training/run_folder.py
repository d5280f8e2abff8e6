"""The folder of a fine-tune: its latest checkpoint, and in the end the trained model."""

import dataclasses
import hashlib
from contextlib import AbstractContextManager
from typing import Any

from tqdm.auto import tqdm

from jaxslide.checkpoints.identity import fingerprint
from jaxslide.checkpoints.save import write_model
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.writing import is_checkpoint
from jaxslide.model.gemma import Gemma
from jaxslide.storage.files import PathLike, StoredPath
from jaxslide.storage.folders import Destination, check_replaceable, claim
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.manifest import holds, read_manifest
from jaxslide.training.dataset import Examples
from jaxslide.training.recipe import Recipe
from jaxslide.training.state import KIND, VERSION, TrainState, load_state, write_state

STATE = "training-state"


def holds_run(folder: StoredPath) -> bool:
    return holds(folder / STATE, KIND)


def claim_run(path: PathLike, overwrite: bool, hosts: Hosts) -> AbstractContextManager[Destination]:
    """Hold `path` for one run. A folder that holds a run can always be resumed."""

    def is_ours(folder: StoredPath) -> bool:
        return is_checkpoint(folder) or holds_run(folder)

    def check(folder: StoredPath) -> None:
        check_replaceable(folder, "checkpoint", holds_run(folder) or overwrite, is_ours)

    return claim(path, check, hosts)


def run_identity(recipe: Recipe, model: Gemma, examples: Examples) -> dict[str, Any]:
    """Everything that decides the result of a run."""
    # The hash of `repr(list(examples))`, as runs have stored it, without holding that text.
    digest = hashlib.sha256(b"[")
    for index, example in enumerate(tqdm(examples, "Fingerprinting", delay=1, unit="example")):
        digest.update(f"{', ' if index else ''}{example!r}".encode())
    digest.update(b"]")
    data = digest.hexdigest()
    return dataclasses.asdict(recipe) | {"model": fingerprint(model), "data": data}


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where one run keeps its work.

    Attributes:
        destination: From `claim_run`.
        identity: From `run_identity`. Only a run with the same one may resume.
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

    def save(self, state: TrainState) -> None:
        self.destination.check_held()
        write_state(state, self.path / STATE, overwrite=True, settings=self.identity)

    def restore(self, state: TrainState) -> TrainState:
        """The latest checkpoint, given any state of the same run."""
        saved = read_manifest(self.path / STATE, KIND, VERSION).get("settings", {})
        for name, value in self.identity.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{self.path} holds a run with a different --{name.replace('_', '-')}. Repeat "
                    "its flags to resume it, choose another --out, or start afresh with "
                    "--overwrite."
                )
        return load_state(state, self.path / STATE)

    def export(self, state: TrainState) -> None:
        """Write the model. Fully trained weights stay in the float32 that they were trained in."""
        model = state.model
        if model.adapter is None:
            model = model.replace(params=state.weights)
        write_model(model, self.destination, "orbax", self.tokenizer, self.base)
