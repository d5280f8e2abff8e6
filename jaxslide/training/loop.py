"""The training loop: steps, validation and checkpoints."""

import dataclasses
import math

import numpy as np
from tqdm.auto import tqdm

from jaxslide.model.gemma import Gemma
from jaxslide.training.data.dataset import Examples
from jaxslide.training.losses import LossFunction
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import Metrics, RunFolder
from jaxslide.training.state import TrainState
from jaxslide.training.step import total_and_weight, train_step


@dataclasses.dataclass(frozen=True)
class Loop:
    """The training loop, with everything that stays the same from step to step."""

    recipe: Recipe
    training: Examples
    validation: Examples
    loss_fn: LossFunction | None
    folder: RunFolder
    save_every: int

    def run(self, state: TrainState, metrics: Metrics) -> TrainState:
        """Train from `state`, which is consumed, to the end, and add each step to `metrics`."""
        num_steps = self.recipe.steps
        assert num_steps
        schedule = self.recipe.schedule()
        first_step = int(state.step)
        if first_step == 0:
            self.folder.save(state, metrics)
        held_out_loss = metrics[-1]["validation_loss"]
        with tqdm(total=num_steps, initial=first_step, desc="Training", unit="step") as bar:
            for step in range(first_step + 1, num_steps + 1):
                state, loss = train_step(
                    state,
                    self.recipe.batch_for(step - 1, self.training),
                    microbatches=self.recipe.microbatches,
                    donate=True,
                    loss_fn=self.loss_fn,
                )
                row = {
                    "step": step,
                    "epoch": step * self.recipe.batch_size / len(self.training),
                    "learning_rate": float(schedule(step - 1)),
                    "loss": float(loss),
                }
                is_checkpoint_due = step % self.save_every == 0 or step == num_steps
                if is_checkpoint_due:
                    held_out_loss = self.validation_loss(state.model)
                    row["validation_loss"] = held_out_loss
                if not all(map(math.isfinite, row.values())):
                    raise self._diverged(state, step)
                metrics.append(row)
                if is_checkpoint_due:
                    self.folder.save(state, metrics)
                losses = f"loss {row['loss']:.3f}, validation {held_out_loss:.3f}"
                bar.set_postfix_str(losses, refresh=False)
                bar.update()
        self.folder.export(state)
        return state

    def resumed(self, first: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        """The folder's latest state and its metrics, given those of step 0."""
        state = self.folder.restore(first)
        step = int(state.step)
        validation_loss = self.validation_loss(state.model)
        self.folder.check_loss(state, validation_loss)
        metrics = metrics + self.folder.read_metrics(step)[1:]
        if metrics[-1]["step"] < step:  # the file is missing
            metrics.append({"step": step})
        metrics[-1]["validation_loss"] = validation_loss
        return state, metrics

    def validation_loss(self, model: Gemma) -> float:
        """The loss of all examples together, in batches that are no larger than a step's."""
        size = self.recipe.batch_size // self.recipe.microbatches
        count = len(self.validation)
        total = 0.0
        weight = 0.0
        for first in range(0, count, size):
            examples = self.validation.take(np.arange(first, min(first + size, count)))
            batch = self.recipe.collate(examples, size)
            batch_total, batch_weight = total_and_weight(model, batch, self.loss_fn)
            total += float(batch_total)
            weight += float(batch_weight)
        return total / (weight or 1)

    def _diverged(self, state: TrainState, step: int) -> ValueError:
        """Export the last good checkpoint, and say so."""
        state = self.folder.restore(state)
        self.folder.export(state)
        return ValueError(
            f"The loss is not finite at step {step}. {self.folder.path} keeps the last good "
            f"checkpoint, of step {state.step}. Try a lower learning_rate (--learning-rate)."
        )
