"""`finetune`: from data to a trained model in a folder, which a later call resumes or extends."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from jaxslide.checkpoints.fingerprints import fingerprint
from jaxslide.checkpoints.reading import base_beneath
from jaxslide.checkpoints.save import RepeatedSave
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import CheckpointError
from jaxslide.core.limits import DEFAULT_LORA_RANK
from jaxslide.core.terminal import notice
from jaxslide.model.gemma import Gemma
from jaxslide.storage.folders import Destination
from jaxslide.storage.hosts import Hosts
from jaxslide.storage.paths import PathLike
from jaxslide.training.data.dataset import (
    Data,
    hold_out,
    name_of,
    read_dataset,
    show_targets,
)
from jaxslide.training.data.rows import Examples
from jaxslide.training.distillation import check_teacher, distill_loss
from jaxslide.training.loop import Loop
from jaxslide.training.losses import LossFunction, dpo_loss
from jaxslide.training.metrics import Evaluate, Metrics, OnStep, Watch
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import (
    DifferentRunError,
    RunFolder,
    claim_run,
    finished_model,
    holds_run,
)
from jaxslide.training.run_identity import behaviour_of_optimizer, has_images, run_identity
from jaxslide.training.step import check_remat

Report = Callable[[str], object]
"""A function that takes one notice, such as `print`."""


@dataclasses.dataclass(frozen=True)
class Finetuned:
    """What `finetune` returns.

    Attributes:
        model: The trained model, with its adapter unmerged.
        metrics: The lines of metrics.jsonl. The first and the last have a `validation_loss`.
        step: The step that `model` is from: the last, or the one that `keep_best` chose.
    """

    model: Gemma
    metrics: Metrics = dataclasses.field(repr=False)
    step: int


def finetune(
    model: Gemma,
    tokenizer: Tokenizer,
    data: Data,
    out: PathLike | Destination,
    *,
    validation: Data | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 4,
    microbatches: int = 1,
    remat: bool = True,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_length: int = 1024,
    pack: bool = False,
    lora_rank: int = DEFAULT_LORA_RANK,
    lora_alpha: float | None = None,
    lora_layers: Sequence[int] | None = None,
    lora_projections: Sequence[str] | None = None,
    dpo_beta: float | None = None,
    teacher: Gemma | None = None,
    loss_fn: LossFunction | None = None,
    seed: int = 0,
    save_every: int = 50,
    on_step: OnStep | None = None,
    evaluate: Evaluate | None = None,
    keep_best: str | None = None,
    adapter_only: bool = False,
    overwrite: bool = False,
    base: str | None = None,
    report: Report = notice,
) -> Finetuned:
    """Train a model, and keep the checkpoints, the metrics and the result in the folder `out`.

    Calling it again with the same arguments resumes the run, and with more steps or epochs extends
    it. The result has the trained `model` and the `metrics`.

    Args:
        model: The model to start from. An adapter that it has stays frozen, and the result's
            adapter holds both. DPO's reference is this model.
        tokenizer: Its tokenizer.
        data: A file, or records as for `make_batch`. Pairs of replies train by DPO. Records
            with images need a model with `vision=True`, whose tower stays frozen.
        out: A new folder, or that of this run. It may be in a bucket (gs://).
        validation: A file or records. None holds out a tenth of `data`, up to 64 examples.
        steps: How many optimizer steps: 200, unless there are `epochs`.
        epochs: How many passes over the data, in place of `steps`.
        batch_size: The examples in a step, or with `pack` the rows.
        microbatches: The slices that a batch is computed in, to save memory.
        remat: As for `train_step`. False is faster, and needs more memory.
        learning_rate: The peak of the schedule. None is 3e-4, or 2e-5 without LoRA or with DPO.
        warmup_steps: The steps in which the rate rises to its peak. None is a twentieth of all.
        weight_decay: AdamW's decay of the trained matrices. None is 0.
        optimizer: Any optax optimizer, in place of Adam with clipping and the three options above.
        max_length: The most tokens in an example.
        pack: Put several examples in each row of `max_length` tokens, each seeing only itself.
        lora_rank: The rank of the adapter to train. 0 trains every weight instead.
        lora_alpha: Divided by the rank, the scale of the adapter. None is twice the rank.
        lora_layers: The indices of the layers to adapt. None is all.
        lora_projections: The projections to adapt, such as "q_proj". None is those of attention and
            the MLP.
        dpo_beta: The `beta` of `dpo_loss`; None is 0.1. Giving one also has the effect of
            `make_batch`'s `pairs=True`.
        teacher: A model to distil from: the loss is `distill_loss` at the data's targets.
        loss_fn: As for `train_step`. It is given a `Batch`, in which some rows may have no targets.
            Its further totals, if it returns any, are added to the metrics.
        seed: Decides the adapter's first values, the order of the data and what is held out.
        save_every: The steps between validations and checkpoints.
        on_step: Called with each new line of the metrics.
        evaluate: Called with the model at step 0 and at each checkpoint. It returns a dict of
            numbers, which are added to the metrics. The next step reuses that model's memory.
        keep_best: Return and save the checkpoint with the highest of this number from `evaluate`,
            or with the lowest "validation_loss". A run still resumes from its last checkpoint.
        adapter_only: Keep the adapter without the weights beneath it, in PEFT's format. `load`
            finds those by `base`, which must be given.
        overwrite: Replace a finished or different run in `out`. This run, if unfinished, resumes.
        base: The name of the model, for an exported adapter to refer to.
        report: Called with each notice, such as which records were left out. By default, they go
            to standard error.
    """
    recipe = Recipe(
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        microbatches=microbatches,
        learning_rate=learning_rate,
        warmup_steps=warmup_steps,
        weight_decay=weight_decay,
        max_length=max_length,
        pack=pack,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_layers=lora_layers,
        lora_projections=lora_projections,
        dpo_beta=dpo_beta,
        seed=seed,
    ).for_model(model)
    watch = Watch(save_every, on_step, evaluate, keep_best)
    check_remat(remat, loss_fn)
    if optimizer is not None:
        recipe.check_takes(optimizer)
    if adapter_only and not lora_rank:
        raise ValueError("adapter_only needs a lora_rank above 0.")
    if loss_fn is not None and dpo_beta is not None:
        raise ValueError("loss_fn takes the place of DPO, so dpo_beta would have no effect.")
    vocab_size = model.config.vocab_size
    if teacher is not None:
        if loss_fn is not None or dpo_beta is not None:
            raise ValueError("A teacher decides the loss, so leave out loss_fn and dpo_beta.")
        check_teacher(model, teacher)
        recipe = recipe.for_teacher(teacher)
        vocab_size = min(vocab_size, teacher.config.vocab_size)
    with contextlib.ExitStack() as held:
        if not isinstance(out, Destination):  # the command claims it before it loads the model
            out = held.enter_context(claim_run(out, overwrite, Hosts.holding(model)))
        training, held_out = _read_data(
            data, validation, tokenizer, recipe, model, vocab_size, report
        )
        recipe = recipe.for_data(training)
        identity = run_identity(recipe, model, training, held_out, loss_fn, teacher, keep_best)
        if any(each != identity for each in out.hosts.on_each(lambda: identity)):
            raise ValueError("The hosts have different data, models or flags. Give each the same.")
        if teacher is not None:
            if teacher.vision is None and has_images(training, held_out):
                raise ValueError("The records have images. Load the teacher with vision=True too.")
            loss_fn = jax.tree_util.Partial(distill_loss, teacher=teacher)
        if loss_fn is None and recipe.dpo_beta is not None:
            loss_fn = jax.tree_util.Partial(dpo_loss, beta=recipe.dpo_beta)
        if model.hooks:
            report(f"Training obeys the model's hooks, but {out.folder} will not hold them.")
        if base is not None and model.adapter is not None:
            base = base_beneath(base)

        state = recipe.initial_state(model, optimizer or recipe.optimizer())
        del model  # full fine-tuning has its own copy
        identity["optimizer"] = optimizer and behaviour_of_optimizer(state, identity["steps"])
        saver = RepeatedSave(out, "peft" if adapter_only else "orbax", tokenizer, base)
        folder = RunFolder(saver, identity, fingerprint(state.frozen))
        folder.check_export(state)
        schedule = None if optimizer else recipe.schedule()
        loop = Loop(recipe, training, held_out, loss_fn, remat, schedule, folder, watch)
        metrics = [{"step": 0, "epoch": 0.0} | loop.validate(state)]
        try:
            if holds_run(out.folder) and (not overwrite or folder.is_unfinished()):
                # Only its shapes are needed, and there may be no room for two.
                state = state.replace(opt_state=jax.tree.map(_shape_of, state.opt_state))
                state, metrics = loop.resumed(state, metrics)
                report(f"Resuming at step {state.step}.")
        except (DifferentRunError, CheckpointError):
            if not overwrite:
                raise
            state = state.with_new_opt_state()
        state = loop.run(state, metrics)
        if keep_best:
            report(f"Kept the model of step {state.step}, which has the best {keep_best}.")
        return Finetuned(finished_model(state.model, tokenizer), metrics, int(state.step))


def _shape_of(array: jax.Array) -> Any:
    """What can stand for `array` when it is restored. A scalar may be a key, which has a kind."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype) if array.ndim else array


def _read_data(
    data: Data,
    validation: Data | None,
    tokenizer: Tokenizer,
    recipe: Recipe,
    model: Gemma,
    vocab_size: int,
    report: Report,
) -> tuple[Examples, Examples]:
    """The examples for training and those for validation, with notices about what was read."""

    def read(source: Data) -> Examples:
        pairs = recipe.dpo_beta is not None
        examples, notes = read_dataset(
            source, tokenizer, recipe.max_length, vocab_size, pairs, model
        )
        for text, note in notes.items():
            report(f"{name_of(source)}: {note.records} {text} (the first is on {note.first}).")
        return examples

    training = read(data)
    sample = show_targets(tokenizer, training[0]).rstrip()
    report(f"The first example, with what is learned in [[double brackets]]:\n\n{sample}\n")
    if training.rejected is not None:
        worse = show_targets(tokenizer, training.rejected[0]).rstrip()
        report(
            f"The records are pairs, so they train by DPO. That one is preferred to:\n\n{worse}\n"
        )

    held_out: Examples | None
    if validation is None:
        training, held_out = hold_out(training, recipe.seed)
    else:
        held_out = read(validation)
    if held_out is None:
        report("Too few examples to hold any out, so the validation loss is on the training data.")
        held_out = training
    if (training.rejected is None) != (held_out.rejected is None):
        raise ValueError("The validation data must be pairs exactly if the training data is.")
    report(
        f"{len(training)} examples with {training.count_targets()} target tokens; "
        f"{len(held_out)} for validation."
    )
    if recipe.pack:
        training = training.packed(recipe.max_length, recipe.seed)
        held_out = held_out.packed(recipe.max_length, recipe.seed)
        share = training.count_tokens() / (len(training) * recipe.max_length)
        report(f"Packed into {len(training)} rows of {recipe.max_length} tokens, {share:.0%} full.")
    return training, held_out
