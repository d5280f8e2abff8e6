"""The training loop: steps, validation and checkpoints."""

import dataclasses
import math

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

from jaxslide.training.data.rows import Examples
from jaxslide.training.losses import LossFunction
from jaxslide.training.metrics import VALIDATION_LOSS, Metrics, Watch, as_numbers, read_metrics
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import RunFolder, finished_model
from jaxslide.training.state import TrainState
from jaxslide.training.step import loss_sums, train_step


@dataclasses.dataclass(frozen=True)
class Loop:
    """The training loop, with everything that stays the same from step to step.

    `schedule` is None for a caller's optimizer, whose learning rate is not known.
    """

    recipe: Recipe
    training: Examples
    validation: Examples
    loss_fn: LossFunction | None
    remat: bool
    schedule: optax.Schedule | None
    folder: RunFolder
    watch: Watch

    def run(self, state: TrainState, metrics: Metrics) -> TrainState:
        """Train from `state`, which is consumed, and add each step to `metrics`.

        Returns the run's result: the last state, or the best one without its optimizer's state.
        """
        num_steps = self.recipe.steps
        assert num_steps
        first_step = int(state.step)
        if first_step == 0:
            state = self._checkpoint(state, metrics)
            self.watch.show(metrics[0])
        else:  # the folder may have no model yet, or have it in the other format
            state = self.folder.result(state) if first_step == num_steps else state
            self.folder.export(state)
        held_out_loss = metrics[-1][VALIDATION_LOSS]
        with tqdm(total=num_steps, initial=first_step, desc="Training", unit="step") as bar:
            for step in range(first_step + 1, num_steps + 1):
                state, line = self._step(state, step)
                is_checkpoint_due = step % self.watch.save_every == 0 or step == num_steps
                if is_checkpoint_due:
                    line |= self.validate(state)
                    held_out_loss = line[VALIDATION_LOSS]
                if not (math.isfinite(line["loss"]) and math.isfinite(held_out_loss)):
                    raise self._diverged(state, step, metrics)
                metrics.append(line)
                if is_checkpoint_due:
                    state = self._checkpoint(state, metrics)
                self.watch.show(line)
                losses = f"loss {line['loss']:.3f}, validation {held_out_loss:.3f}"
                bar.set_postfix_str(losses, refresh=False)
                bar.update()
        return state

    def _step(self, state: TrainState, step: int) -> tuple[TrainState, dict[str, float]]:
        """Take a step, counted from 1, and make its line of the metrics."""
        state, loss, aux = train_step(
            state,
            self.recipe.batch_for(step - 1, self.training),
            microbatches=self.recipe.microbatches,
            remat=self.remat,
            donate=True,
            loss_fn=self.loss_fn,
            has_aux=True,
        )
        line = {"step": step, "epoch": step * self.recipe.batch_size / len(self.training)}
        if self.schedule is not None:
            line["learning_rate"] = float(self.schedule(step - 1))
        line |= {"loss": float(loss), "grad_norm": float(aux.pop("grad_norm"))}
        return state, line | as_numbers(aux, "loss_fn", line)

    def _checkpoint(self, state: TrainState, metrics: Metrics) -> TrainState:
        """Add the caller's evaluation to the last line, and save."""
        tokenizer = self.folder.saver.tokenizer
        numbers = self.watch.evaluated(lambda: finished_model(state.model, tokenizer), metrics[-1])
        # Hosts that disagreed on the best checkpoint would write different files.
        metrics[-1] |= self.folder.destination.hosts.on_first(lambda: numbers)
        return self.folder.save(state, metrics)

    def resumed(self, first: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        """The folder's latest state and its metrics, given those of step 0."""
        state = self.folder.restore(first)
        step = int(state.step)
        validated = self.validate(state)
        self.folder.check_loss(state, validated[VALIDATION_LOSS])
        if step > 0:
            metrics = read_metrics(self.folder.path, step) or metrics
        if metrics[-1]["step"] < step:  # the file is missing
            metrics = [*metrics, {"step": step}]
        metrics[-1] |= validated
        return state, metrics

    def validate(self, state: TrainState) -> dict[str, float]:
        """The loss of all held-out examples together, and any further totals of `loss_fn`.

        The batches are no larger than a step's.
        """
        size = self.recipe.batch_size // self.recipe.microbatches
        count = len(self.validation)
        model = state.sharded_model
        of_batches = []
        for first in range(0, count, size):
            examples = self.validation.take(np.arange(first, min(first + size, count)))
            batch = self.recipe.collate(examples, size)
            of_batches.append(jax.tree.map(float, loss_sums(model, batch, self.loss_fn)))
        total, weight, aux = jax.tree.map(lambda *values: sum(values), *of_batches)
        totals = {"loss": total} | as_numbers(aux, "loss_fn", {})
        return {f"validation_{name}": value / (weight or 1) for name, value in totals.items()}

    def _diverged(self, state: TrainState, step: int, metrics: Metrics) -> ValueError:
        """Say which model the folder is left with."""
        kept = max(line["step"] for line in metrics if VALIDATION_LOSS in line)
        which = "last good"
        if self.watch.keep_best:
            best = self.folder.result(state)
            self.folder.export(best)
            kept, which = int(best.step), "best"
        return ValueError(
            f"The loss is not finite at step {step}. {self.folder.path} keeps the {which} "
            f"checkpoint, of step {kept}. Try a lower learning_rate (--learning-rate)."
        )
