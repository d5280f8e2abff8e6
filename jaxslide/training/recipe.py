"""`Recipe`: the choices that decide a fine-tune's result, and what follows from them."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import optax

from jaxslide.core.buckets import bucket
from jaxslide.model.gemma import Gemma
from jaxslide.training.dataset import Examples
from jaxslide.training.examples import Example, collate
from jaxslide.training.state import TrainState
from jaxslide.training.step import Batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The fields are stored with a run under these names, and a run resumes only if none changed.

    Attributes:
        steps: How many optimizer steps.
        batch_size: The examples in a step.
        microbatches: The slices that a batch is computed in, to save memory.
        learning_rate: The peak of the schedule.
        max_length: The most tokens in an example.
        lora_rank: 0 trains every weight.
        seed: For the adapter and the order of the data.
    """

    steps: int
    batch_size: int
    microbatches: int
    learning_rate: float
    max_length: int
    lora_rank: int
    seed: int

    def initial_state(self, model: Gemma) -> TrainState:
        """Adam with clipping, a short warm-up and a cosine decay. An earlier adapter is merged."""
        model = model.merged()
        if self.lora_rank:
            model = model.with_lora(self.lora_rank, key=jax.random.key(self.seed))
        schedule = optax.warmup_cosine_decay_schedule(
            init_value=self.learning_rate / 10,
            peak_value=self.learning_rate,
            warmup_steps=self.steps // 20,
            decay_steps=self.steps,
            end_value=self.learning_rate / 10,
        )
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
        return TrainState.create(model, optimizer)

    def batch_for(self, step: int, examples: Examples) -> Batch:
        """A function of the step alone, so that a resumed run sees the same batches."""
        orders, rows = {}, []
        for count in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, index = divmod(count, len(examples))
            if epoch not in orders:
                orders[epoch] = np.random.default_rng([self.seed, epoch]).permutation(len(examples))
            rows.append(examples[orders[epoch][index]])
        return self.collate(rows)

    def collate(self, rows: Sequence[Example]) -> Batch:
        longest = max(len(example.tokens) for example in rows)
        return collate(rows, min(bucket(longest, minimum=64), self.max_length))
