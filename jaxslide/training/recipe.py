"""`Recipe`: the choices that decide a fine-tune's result, and what follows from them."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Self

import jax
import numpy as np
import optax

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_LORA_RANK, MAX_ROWS, MAX_STEPS
from jaxslide.model.gemma import Gemma
from jaxslide.model.lora import Targets
from jaxslide.training.data.rows import Example, Examples, collate
from jaxslide.training.losses import DPO_BETA, Batch
from jaxslide.training.state import TrainState, check_optimizer

_RANGES = {
    "batch_size": (1, MAX_ROWS),
    "microbatches": (1, MAX_ROWS),
    "max_length": (2, None),  # the model's context bounds it
    "lora_rank": (0, MAX_LORA_RANK),
    "seed": (0, 2**63 - 1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of `finetune` that decide its result, which it describes.

    A run stores the fields under these names, as `for_model` and `for_data` have completed them.
    An option that is not used ends as None, which is what a run from before that option has for it.
    """

    steps: int | None
    epochs: float | None
    batch_size: int
    microbatches: int
    learning_rate: float | None
    warmup_steps: int | None
    weight_decay: float | None
    max_length: int
    pack: bool | None
    lora_rank: int
    lora_alpha: float | None
    lora_layers: Sequence[int] | None
    lora_projections: Sequence[str] | None
    dpo_beta: float | None
    seed: int

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            check_count(name, getattr(self, name), *bounds)
        if self.steps is not None:
            check_count("steps", self.steps, 1, MAX_STEPS)
        if self.warmup_steps is not None:
            check_count("warmup_steps", self.warmup_steps, 0, MAX_STEPS)
        decay = 0 if self.weight_decay is None else self.weight_decay
        if not (isinstance(decay, numbers.Real) and 0 <= float(decay) < math.inf):
            raise ValueError(f"weight_decay must be 0 or more, not {decay!r}.")
        for name in ("epochs", "learning_rate", "lora_alpha", "dpo_beta"):
            value = getattr(self, name)
            is_positive = isinstance(value, numbers.Real) and 0 < float(value) < math.inf
            if value is not None and not is_positive:
                raise ValueError(f"{name} must be above 0, not {value!r}.")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("Give steps or epochs, not both.")
        if self.batch_size % self.microbatches:
            raise ValueError("batch_size must be a multiple of microbatches.")
        for name in ("lora_alpha", "lora_layers", "lora_projections"):
            if not self.lora_rank and getattr(self, name) is not None:
                raise ValueError(f"{name} needs a lora_rank above 0.")

    def check_takes(self, optimizer: optax.GradientTransformation) -> None:
        """Raise unless a caller's optimizer can take the place of this recipe's."""
        check_optimizer(optimizer)
        for name in ("learning_rate", "warmup_steps", "weight_decay"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} would have no effect beside optimizer. Set it in that.")

    def for_model(self, model: Gemma) -> Self:
        """Limit the length to the model's context, and check and sort LoRA's targets."""
        targets = Targets.create(model.config, self.lora_layers, self.lora_projections)
        return dataclasses.replace(
            self,
            max_length=min(self.max_length, model.config.max_position_embeddings),
            pack=bool(self.pack) or None,
            lora_alpha=None if self.lora_alpha == 2 * self.lora_rank else self.lora_alpha,
            lora_layers=None if self.lora_layers is None else targets.layers,
            lora_projections=None if self.lora_projections is None else targets.projections,
        )

    def for_teacher(self, teacher: Gemma) -> Self:
        """Limit the length to the teacher's context too."""
        context = teacher.config.max_position_embeddings
        return dataclasses.replace(self, max_length=min(self.max_length, context))

    def for_data(self, examples: Examples) -> Self:
        """Fill in the defaults that depend on the data, and turn epochs into steps."""
        is_dpo = examples.rejected is not None
        if self.dpo_beta is not None and not is_dpo:
            raise ValueError("dpo_beta (--dpo-beta) needs records with `chosen` and `rejected`.")
        if self.epochs is None:
            steps = self.steps or 200
        else:
            exact_steps = self.epochs * len(examples) / self.batch_size
            steps = max(math.ceil(round(exact_steps, 6)), 1)  # a float's error adds no step
        if (self.warmup_steps or 0) >= steps:
            raise ValueError(f"warmup_steps (--warmup-steps) must be below the {steps} steps.")
        default_rate = 3e-4 if self.lora_rank and not is_dpo else 2e-5
        default_beta = DPO_BETA if is_dpo else None
        return dataclasses.replace(
            self,
            steps=steps,
            epochs=None,
            learning_rate=self.learning_rate or default_rate,
            weight_decay=self.weight_decay or None,
            dpo_beta=self.dpo_beta or default_beta,
        )

    def schedule(self) -> optax.Schedule:
        """A short warm-up and a cosine decay."""
        assert self.steps and self.learning_rate
        return optax.warmup_cosine_decay_schedule(
            init_value=self.learning_rate / 10,
            peak_value=self.learning_rate,
            warmup_steps=self.steps // 20 if self.warmup_steps is None else self.warmup_steps,
            decay_steps=self.steps,
            end_value=self.learning_rate / 10,
        )

    def optimizer(self) -> optax.GradientTransformation:
        """Adam with gradient clipping, or AdamW for the matrices if there is weight decay."""
        adam = optax.adam(self.schedule())
        if self.weight_decay:
            are_matrices = partial(jax.tree.map, lambda weight: weight.ndim > 1)
            adam = optax.adamw(self.schedule(), weight_decay=self.weight_decay, mask=are_matrices)
        return optax.chain(optax.clip_by_global_norm(1.0), adam)

    def initial_state(self, model: Gemma, optimizer: optax.GradientTransformation) -> TrainState:
        """The state before the first step. An earlier adapter stays frozen."""
        if not self.lora_rank:
            model = model.merged()
        else:
            earlier = model.adapter
            model = model.replace(adapter=None).with_lora(
                self.lora_rank,
                alpha=self.lora_alpha,
                key=jax.random.key(self.seed),
                layers=self.lora_layers,
                projections=self.lora_projections,
            )
            new = model.adapter
            if earlier and new:
                model = model.replace(adapter=new.on_top_of(earlier))
        return TrainState.create(model, optimizer)

    def batch_for(self, step: int, examples: Examples) -> Batch:
        """The batch depends only on the step, so that a resumed run sees the same ones."""
        orders = {}
        rows = []
        for count in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, index = divmod(count, len(examples))
            if epoch not in orders:
                orders[epoch] = np.random.default_rng([self.seed, epoch]).permutation(len(examples))
            rows.append(orders[epoch][index])
        return self.collate(examples.take(np.array(rows)), self.batch_size)

    def collate(self, examples: Examples, num_rows: int) -> Batch:
        """A batch, padded to `num_rows` and to a bucket's length, so that few shapes compile."""
        empty_rows = [Example([], [])] * (num_rows - len(examples))
        rows = [*examples, *empty_rows]
        rejected = [] if examples.rejected is None else [*examples.rejected, *empty_rows]
        longest = max(len(example.tokens) for example in rows + rejected)
        return collate(rows, min(bucket(longest, minimum=64), self.max_length), rejected)
