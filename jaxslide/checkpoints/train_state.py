"""Saved training state: the trained weights, the optimizer's state and the step."""

from pathlib import Path
from typing import Any

from jaxslide.checkpoints.identity import fingerprint
from jaxslide.core.errors import CheckpointError
from jaxslide.storage import orbax
from jaxslide.storage.files import PathLike
from jaxslide.storage.manifest import read_manifest
from jaxslide.training.step import TrainState

KIND, VERSION = "training state", 1


def save_state(state: TrainState, path: PathLike, *, overwrite: bool = False) -> None:
    """Write what training changes to a folder, whole or not at all. Frozen weights are left out."""
    write_state(state, path, overwrite)


def write_state(state: TrainState, path: PathLike, overwrite: bool, **details: Any) -> None:
    changing = state.replace(frozen=None)
    orbax.save_tree(
        changing, path, KIND, VERSION, overwrite, frozen=fingerprint(state.frozen), **details
    )


def load_state(state: TrainState, path: PathLike) -> TrainState:
    """Read what `save_state` wrote, given a fresh `state` of the same model and optimizer."""
    folder = Path(path).expanduser().resolve()
    manifest = read_manifest(folder, KIND, VERSION)
    if manifest.get("frozen") != fingerprint(state.frozen):
        raise CheckpointError(
            f"{folder} was trained on other frozen weights, or with another LoRA alpha. Start from "
            "the same model, in the same dtype."
        )
    restored = orbax.load_tree(state.replace(frozen=None), folder, manifest, state.frozen.mesh)
    return restored.replace(frozen=state.frozen)
