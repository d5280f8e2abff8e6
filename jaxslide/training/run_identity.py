"""What decides a run of `finetune`, so that only the same run can resume it."""

import dataclasses
import hashlib
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int
from tqdm.auto import tqdm

from jaxslide.checkpoints.fingerprints import identity_of, identity_of_tower
from jaxslide.core.terminal import as_flag
from jaxslide.model.gemma import Gemma
from jaxslide.storage.identity import Identity, as_stored, behaviour, first_difference
from jaxslide.training.data.rows import Examples
from jaxslide.training.losses import LossFunction
from jaxslide.training.recipe import Recipe
from jaxslide.training.state import TrainState

_RECIPE = [field.name for field in dataclasses.fields(Recipe)]
_FLAGS = [*_RECIPE, "model", "data", "teacher", "keep_best"]
_LOSS = "value of loss_fn"
# What an error calls the parts of a run's identity whose names say too little.
_DESCRIPTIONS = {"hooks": "set of hooks", _LOSS: "loss_fn, which gave its checkpoint another loss"}
_MAX_TRIAL_STEPS = 1000


def run_identity(
    recipe: Recipe,
    model: Gemma,
    training: Examples,
    validation: Examples,
    loss_fn: LossFunction | None,
    teacher: Gemma | None = None,
    keep_best: str | None = None,
) -> Identity:
    """All that decides a run. The behaviour of a caller's optimizer and loss is added later."""

    def of_model(model: Gemma) -> Identity:
        parts = identity_of(model, recipe.batch_size // recipe.microbatches, recipe.max_length)
        if model.vision is not None and has_images(training, validation):
            parts |= identity_of_tower(model.vision)
        return parts

    parts = dataclasses.asdict(recipe) | of_model(model) | {"keep_best": keep_best, "teacher": None}
    if teacher is not None:
        teachers = of_model(teacher)
        parts["teacher"] = teachers.pop("model")
        parts |= {f"{name} in its teacher": part for name, part in teachers.items()}
    parts |= {"data": _digest(training), "validation": _digest(validation)}
    return as_stored(parts | {"loss_fn": None if loss_fn is None else "own"})


def has_images(*datasets: Examples) -> bool:
    return any(images for each in datasets for _, images in each.details.values())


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


def behaviour_of_loss(state: TrainState, validation_loss: float) -> Identity:
    """A user's `loss_fn` cannot be hashed, so it is known by the value that it gives."""
    is_exact = state.dtype == "float32" and not state.frozen.quantize
    tolerance = (1e-4 if is_exact else 1e-2) * (abs(validation_loss) + 0.1)
    return {_LOSS: behaviour([validation_loss], [tolerance])}


def behaviour_of_optimizer(state: TrainState, steps: int) -> dict[str, Any]:
    """A user's optimizer is known by the sizes of its updates to a miniature of the weights."""
    optimizer = optax.with_extra_args_support(state.optimizer)

    def miniature(weight: Array) -> np.ndarray:
        shape = (2,) * weight.ndim
        return np.linspace(1, 2, math.prod(shape), dtype=np.float32).reshape(shape)

    weights = jax.tree.map(miniature, state.trained)

    def update(opt_state: Any, step: Int[Array, ""]) -> tuple[Any, Float[Array, ""]]:
        scale = 10.0 ** (step % 5 - 4)  # on both sides of any clipping
        grads = optax.tree.scale(scale, weights)
        updates, opt_state = optimizer.update(grads, opt_state, weights, value=scale)
        return opt_state, optax.tree.norm(updates)

    trial_steps = jnp.arange(min(steps, _MAX_TRIAL_STEPS))
    with jax.default_matmul_precision("highest"):
        _, sizes = lax.scan(update, optimizer.init(weights), trial_steps)
    values = [float(part.sum()) for part in np.array_split(np.asarray(sizes), 8)]
    return behaviour(values, [1e-4 * value for value in values])


def what_differs(manifest: dict[str, Any], ours: Identity) -> str | None:
    """In words, what keeps a run with `ours` from resuming the checkpoint that has `manifest`."""
    # A run of an earlier release lacks some of these, and had none of them set.
    saved = dict.fromkeys([*_FLAGS, "loss_fn", "optimizer"]) | manifest.get("settings", {})
    if "steps" in ours and saved["steps"] and ours["steps"] > saved["steps"]:
        saved["steps"] = ours["steps"]  # an extension
        if saved["optimizer"] and ours["optimizer"]:  # its schedule may be longer too
            saved["optimizer"] = ours["optimizer"]
    name = first_difference(saved, ours)
    if name is None:
        return None
    spelled = as_flag(name) if name in (*_FLAGS, "dtype", "validation") else name
    if name == "data" and manifest["version"] < 3:
        spelled += ", or with records that its release read wrongly (see the changelog)"
    return _DESCRIPTIONS.get(name, spelled)
