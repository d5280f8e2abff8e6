"""The training loop: steps, validation and checkpoints."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxslide.model.gemma import Gemma
from jaxslide.training.dataset import Examples
from jaxslide.training.examples import Example
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import RunFolder
from jaxslide.training.state import TrainState
from jaxslide.training.step import loss, train_step


class Progress(NamedTuple):
    """The steps taken, the last one's loss if there was one, and the latest validation loss."""

    step: int
    loss: float | None
    validation_loss: float


def train(
    state: TrainState,
    recipe: Recipe,
    training: Examples,
    validation: Examples,
    folder: RunFolder,
    save_every: int,
) -> Iterator[Progress]:
    """Train from `state`, which is consumed, to the end of the recipe, and export the model.

    Yields once before the first step, and then after each.
    """
    first_step = int(state.step)
    held_out_loss = validation_loss(state.model, recipe, validation)
    if first_step == 0:
        folder.save(state)
    yield Progress(first_step, None, held_out_loss)

    for step in range(first_step, recipe.steps):
        batch = recipe.batch_for(step, training)
        state, step_loss = train_step(state, batch, microbatches=recipe.microbatches, donate=True)
        steps_taken = step + 1
        is_checkpoint_due = steps_taken % save_every == 0 or steps_taken == recipe.steps
        if is_checkpoint_due:
            held_out_loss = validation_loss(state.model, recipe, validation)
        if not math.isfinite(step_loss) or not math.isfinite(held_out_loss):
            state = folder.restore(state)
            folder.export(state)
            raise ValueError(
                f"The loss is not finite at step {steps_taken}. {folder.path} keeps the last good "
                f"checkpoint, of step {state.step}. Try a lower --learning-rate."
            )
        if is_checkpoint_due:
            folder.save(state)
        yield Progress(steps_taken, float(step_loss), held_out_loss)
    folder.export(state)


def validation_loss(model: Gemma, recipe: Recipe, examples: Examples) -> float:
    """The mean over all targets, computed in batches that are no larger than a step's."""
    size, total = recipe.batch_size // recipe.microbatches, 0.0
    for first in range(0, len(examples), size):
        rows = [examples[i] for i in range(first, min(first + size, len(examples)))]
        empty_rows = [Example([], [])] * (size - len(rows))  # so that no new shape compiles
        batch = recipe.collate([*rows, *empty_rows])
        total += float(loss(model, batch)) * int(batch.targets.sum())
    return total / examples.count_targets()
