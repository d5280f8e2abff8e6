"""`jaxslide finetune`."""

import argparse
import dataclasses
import math
import shlex

from tqdm.auto import tqdm

from jaxslide.checkpoints.sources import DEMO
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.checkpoints.writing import check_sources_are_outside
from jaxslide.cli.hosts import join_hosts
from jaxslide.cli.setup import load_model
from jaxslide.cli.terminal import notice, show
from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_LORA_RANK, MAX_ROWS, MAX_STEPS
from jaxslide.storage.files import full_path, stored_path
from jaxslide.storage.folders import Destination
from jaxslide.training.dataset import Examples, hold_out, read_dataset, show_targets
from jaxslide.training.loop import train, validation_loss
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import RunFolder, claim_run, holds_run, run_identity

_RANGES = {
    "steps": (1, MAX_STEPS),
    "batch_size": (1, MAX_ROWS),
    "microbatches": (1, MAX_ROWS),
    "max_length": (2, None),  # the model's context bounds it
    "save_every": (1, None),
    "lora_rank": (0, MAX_LORA_RANK),
    "seed": (0, 2**63 - 1),
}


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    hosts = join_hosts(args.hosts)
    source = DEMO if args.model is None else args.model
    check_sources_are_outside(full_path(args.out), source, args.adapter)
    with claim_run(args.out, args.overwrite, hosts) as out:
        if not out.is_shared:
            raise ValueError(
                f"Not every host sees {out.folder}, so the run could not be resumed. Give --out a "
                "folder that they share, or one in a bucket (gs://)."
            )
        before, after = _finetune(args, out)
    show(f"Validation loss went from {before:.4f} to {after:.4f}.\n")
    notice(f"Saved. Try it: jaxslide generate --model {shlex.quote(args.out)} PROMPT")


def _finetune(args: argparse.Namespace, out: Destination) -> tuple[float, float]:
    """The validation loss before the run's first step and after its last."""
    model, tokenizer = load_model(args, rows=args.batch_size // args.microbatches)
    args.max_length = min(args.max_length, model.config.max_position_embeddings)
    recipe = Recipe(**{each.name: getattr(args, each.name) for each in dataclasses.fields(Recipe)})
    training, validation = _read_examples(args, tokenizer, model.config.vocab_size)
    base = args.model if model.adapter is None else None  # an earlier adapter gets merged in
    folder = RunFolder(out, run_identity(recipe, model, training), tokenizer, base)
    if any(each != folder.identity for each in out.hosts.on_each(lambda: folder.identity)):
        raise ValueError("The hosts have different data, models or flags. Give each the same.")

    state = recipe.initial_state(model)
    del model  # full fine-tuning has its own copy
    untrained = None
    if holds_run(out.folder) and not args.overwrite:
        untrained = validation_loss(state.model, recipe, validation)
        state = folder.restore(state)
        notice(f"Resuming at step {state.step}.")

    steps = train(state, recipe, training, validation, folder, args.save_every)
    first = latest = next(steps)
    with tqdm(total=recipe.steps, initial=first.step, desc="Training", unit="step") as bar:
        for latest in steps:
            losses = f"loss {latest.loss:.3f}, validation {latest.validation_loss:.3f}"
            bar.set_postfix_str(losses, refresh=False)
            bar.update()
    return first.validation_loss if untrained is None else untrained, latest.validation_loss


def _check_flags(args: argparse.Namespace) -> None:
    for name, bounds in _RANGES.items():
        check_count(f"--{name.replace('_', '-')}", getattr(args, name), *bounds)
    if args.batch_size % args.microbatches:
        raise ValueError("--batch-size must be a multiple of --microbatches.")
    if args.learning_rate is None:
        args.learning_rate = 3e-4 if args.lora_rank else 2e-5
    if not 0 < args.learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be above 0, not {args.learning_rate}.")
    for path in (args.data, args.validation):
        if path and not stored_path(path).exists():
            raise ValueError(f"{path} does not exist.")


def _read_examples(
    args: argparse.Namespace, tokenizer: Tokenizer, vocab_size: int
) -> tuple[Examples, Examples]:
    training = _read_file(args.data, tokenizer, args.max_length, vocab_size)
    sample = show_targets(tokenizer, training[0]).rstrip()
    notice(f"The first example, with what is learned in [[double brackets]]:\n\n{sample}\n")

    validation: Examples | None
    if args.validation:
        validation = _read_file(args.validation, tokenizer, args.max_length, vocab_size)
    else:
        training, validation = hold_out(training, args.seed)
    if validation is None:
        notice("Too few examples to hold any out, so the validation loss is on the training data.")
        validation = training
    notice(
        f"{len(training)} examples with {training.count_targets()} target tokens; "
        f"{len(validation)} for validation."
    )
    return training, validation


def _read_file(path: str, tokenizer: Tokenizer, max_length: int, vocab_size: int) -> Examples:
    """The file's examples, with a notice about any that are not learned as they were written."""
    examples, notes = read_dataset(path, tokenizer, max_length, vocab_size)
    for text, note in notes.items():
        notice(f"{path}: {note.records} {text} (the first is on {note.first}).")
    return examples
