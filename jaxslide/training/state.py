"""The training state: the trained weights, the optimizer's state and the step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from jaxslide.checkpoints.fingerprints import fingerprint
from jaxslide.core import axes
from jaxslide.core.errors import CheckpointError
from jaxslide.core.sharding import constrain, place
from jaxslide.model.gemma import Gemma
from jaxslide.storage.folders import read_manifest
from jaxslide.storage.paths import PathLike, StoredPath, full_path
from jaxslide.storage.trees import load_tree, save_tree

KIND = "training state"
VERSION = 3


class TrainState(struct.PyTreeNode):
    """Everything that a training step reads and writes. Make one with `TrainState.create`.

    Attributes:
        weights: What is trained, in float32: the model's adapter if it has one, else all of it.
            None if the model is frozen.
        opt_state: The optimizer's state.
        step: How many steps have been taken.
        frozen: The rest of the model, which is not trained.
        optimizer: The optax optimizer.
        dtype: The dtype that the model computes in.
        extra: Your own weights, which are trained too, or None.
    """

    weights: PyTree = struct.field(repr=False)
    opt_state: optax.OptState = struct.field(repr=False)
    step: Int[Array, ""]
    frozen: Gemma = struct.field(repr=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False, repr=False)
    dtype: jnp.dtype = struct.field(pytree_node=False)
    extra: PyTree = struct.field(repr=False, default=None)

    @classmethod
    @axes.on_any_mesh
    def create(
        cls,
        model: Gemma,
        optimizer: optax.GradientTransformation,
        *,
        extra: PyTree = None,
        freeze_model: bool = False,
    ) -> "TrainState":
        """The state before the first step. It has its own copy of the weights to train.

        Args:
            model: The model to start from. If it has an adapter (`with_lora`), only that is
                trained. Otherwise all of `params` are, and they must not be quantized.
            optimizer: Any optax optimizer, such as `optax.adam(3e-4)`.
            extra: A pytree of further float arrays to train, such as a head or a soft prompt. The
                loss is then `loss_fn(model, batch, extra)`, and the optimizer's parameters are
                `{"weights": state.weights, "extra": state.extra}`.
            freeze_model: Train only `extra`.
        """
        check_optimizer(optimizer)
        _check_extra(extra, freeze_model)
        weights, frozen = (None, model) if freeze_model else _split(model)
        step = jnp.zeros((), jnp.int32)
        # Placed first, so that only shards are widened.
        state = cls(weights, None, step, frozen, optimizer, model.dtype, extra)._placed()
        # A copy, so that a donating step leaves the caller's model alone.
        state = state.with_trained(jax.tree.map(partial(jnp.array, dtype="float32"), state.trained))
        return state.with_new_opt_state()

    def with_new_opt_state(self) -> "TrainState":
        """The same weights, with the optimizer's state as it is before any step."""
        # An optimizer may start from the weights themselves, but no array can be donated twice.
        weights = set(map(id, jax.tree.leaves(self.trained)))
        opt_state = jax.tree.map(
            lambda leaf: jnp.copy(leaf) if id(leaf) in weights else leaf,
            self.optimizer.init(self.trained),
        )
        return self.replace(opt_state=opt_state)._placed()

    def _placed(self) -> "TrainState":
        return place(self.replace(frozen=None), self.mesh).replace(frozen=self.frozen)

    @property
    def trained(self) -> PyTree:
        """The optimizer's parameters: `weights`, or a dict of `weights` and `extra`."""
        if self.extra is None:
            return self.weights
        return {"weights": self.weights, "extra": self.extra}

    def with_trained(self, trained: PyTree) -> "TrainState":
        """The same state with other values for `trained`."""
        return self.replace(weights=trained) if self.extra is None else self.replace(**trained)

    @property
    def mesh(self) -> Mesh | None:
        """The model's mesh, whose axes both split the trained weights and the optimizer's state."""
        return self.frozen.mesh

    @property
    @axes.on_any_mesh
    def model(self) -> Gemma:
        """The model as trained so far, in the dtype and the placement that it came in."""
        return self._with(place(self._cast_weights(), self.mesh))

    @property
    @axes.on_any_mesh
    def sharded_model(self) -> Gemma:
        """The same as `model`, with the trained weights still split over every axis of a mesh."""
        # Pinned, or the compiler would gather every layer's before the first one runs.
        cast = self.replace(weights=self._cast_weights(), opt_state=None, frozen=None, extra=None)
        return self._with(constrain(cast, self.mesh).weights)

    def _cast_weights(self) -> PyTree:
        is_adapter = self.frozen.adapter is not None
        return self.weights if is_adapter else optax.tree.cast(self.weights, self.dtype)

    def _with(self, weights: PyTree) -> Gemma:
        if weights is None:
            return self.frozen
        if self.frozen.adapter is not None:
            return self.frozen.replace(adapter=self.frozen.adapter.replace(params=weights))
        return self.frozen.replace(params=weights)


def _split(model: Gemma) -> tuple[PyTree, Gemma]:
    """The weights to train, and the model without them."""
    if model.adapter is not None:
        return model.adapter.params, model.replace(adapter=model.adapter.replace(params=None))
    if model.quantize:
        raise ValueError(
            f"{model.quantize} weights cannot be trained. Train an adapter on them "
            "(with_lora, --lora-rank), or load the model without quantizing it."
        )
    return model.params, model.replace(params=None)


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"optimizer must be one of optax's, such as optax.adam(3e-4), not {optimizer!r:.60}."
        )


def _check_extra(extra: PyTree, freeze_model: bool) -> None:
    leaves = jax.tree.leaves_with_path(extra)
    if freeze_model and not leaves:
        raise ValueError("With freeze_model=True and no extra=, there is nothing to train.")
    for path, leaf in leaves:
        if not jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating):
            raise ValueError(
                f"extra{jax.tree_util.keystr(path)} must be an array of floats to be trained, not "
                f"{leaf!r:.60}. Give loss_fn other values through jax.tree_util.Partial."
            )


def save_state(state: TrainState, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the trained weights, `extra`, the optimizer's state and the step to a folder.

    The folder is written completely or not at all. The frozen weights are left out.

    Args:
        state: The state to save.
        path: A new or empty folder, which may be in a bucket (gs://).
        overwrite: Replace the training state at `path`.
    """
    changing = state.replace(frozen=None)
    save_tree(changing, path, KIND, VERSION, overwrite, frozen=fingerprint(state.frozen))


def load_state(state: TrainState, path: PathLike) -> TrainState:
    """Read what `save_state` wrote, to go on training.

    Args:
        state: Any state of the same model and optimizer, such as a new one from
            `TrainState.create`. It supplies the frozen weights and the optimizer.
        path: The folder that `save_state` wrote.

    Raises:
        CheckpointError: The folder cannot be read, or was trained on other frozen weights.
    """
    folder = full_path(path)
    manifest = read_manifest(folder, KIND, VERSION)
    if manifest.get("frozen") != fingerprint(state.frozen):
        raise CheckpointError(
            f"{folder} was trained on other frozen weights, or with another LoRA alpha. Start from "
            "the same model, in the same dtype."
        )
    return read_state(state, folder, manifest)


def read_state(state: TrainState, folder: StoredPath, manifest: dict[str, Any]) -> TrainState:
    """The same as `load_state`, for a caller that has checked the manifest itself."""
    restored = load_tree(state.replace(frozen=None), folder, manifest, state.mesh)
    return restored.replace(frozen=state.frozen)
