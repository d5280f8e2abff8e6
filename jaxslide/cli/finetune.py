"""`jaxslide finetune`."""

import argparse
import hashlib
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

from jaxslide.checkpoints import writing
from jaxslide.checkpoints.identity import fingerprint
from jaxslide.checkpoints.save import write_model
from jaxslide.checkpoints.sources import DEMO
from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.cli.setup import load_model
from jaxslide.cli.terminal import notice, show
from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_count
from jaxslide.model.gemma import Gemma
from jaxslide.storage.folders import check_destination
from jaxslide.storage.manifest import holds, read_manifest
from jaxslide.training import state as train_state
from jaxslide.training.data import read_dataset
from jaxslide.training.examples import Example, collate
from jaxslide.training.state import TrainState
from jaxslide.training.step import Batch, loss, train_step

STATE = "training-state"
# A run resumes only if these are unchanged, since each of them changes the result.
_SETTINGS = (
    "steps",
    "batch_size",
    "microbatches",
    "learning_rate",
    "max_length",
    "lora_rank",
    "seed",
)


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    out = Path(args.out).expanduser().resolve()
    resuming = holds(out / STATE, train_state.KIND) and not args.overwrite
    writing.check_spares_sources(out, DEMO if args.model is None else args.model, args.adapter)
    check_destination(out, "checkpoint", args.overwrite or resuming, _is_earlier_run)

    model, tokenizer = load_model(args, rows=args.batch_size // args.microbatches)
    args.max_length = min(args.max_length, model.config.max_position_embeddings)
    training, validation = _read_examples(args, model, tokenizer)
    settings = {name: getattr(args, name) for name in _SETTINGS}
    settings |= {
        "model": fingerprint(model),
        "data": hashlib.sha256(repr(training).encode()).hexdigest(),
    }
    base = args.model if model.adapter is None else None  # an earlier adapter gets merged in
    state = _initial_state(args, model)
    del model  # full fine-tuning has its own copy
    if resuming:
        state = _resume(state, out / STATE, settings)

    def checkpoint(state: TrainState) -> None:
        train_state.write_state(state, out / STATE, overwrite=True, settings=settings)

    def export(state: TrainState) -> None:
        model = state.model if args.lora_rank else state.model.replace(params=state.weights)
        write_model(model, out, "orbax", tokenizer, base)

    first = held_out_loss = _validate(args, state, validation)
    if not resuming:
        checkpoint(state)
    with tqdm(total=args.steps, initial=int(state.step), desc="Training", unit="step") as bar:
        for step in range(int(state.step), args.steps):
            batch = _collate(args, _draw(training, step, args.batch_size, args.seed))
            state, value = train_step(state, batch, microbatches=args.microbatches, donate=True)
            is_due = (step + 1) % args.save_every == 0 or step + 1 == args.steps
            held_out_loss = _validate(args, state, validation) if is_due else held_out_loss
            if not math.isfinite(value) or not math.isfinite(held_out_loss):
                state = train_state.load_state(state, out / STATE)
                export(state)
                raise ValueError(
                    f"The loss is not finite at step {step + 1}. {out} keeps the last good "
                    f"checkpoint, of step {state.step}. Try a lower --learning-rate."
                )
            if is_due:
                checkpoint(state)
            bar.set_postfix_str(f"loss {value:.3f}, validation {held_out_loss:.3f}", refresh=False)
            bar.update()
    export(state)
    show(f"Validation loss went from {first:.4f} to {held_out_loss:.4f}.\n")
    notice(f"Saved. Try it: jaxslide generate --model {args.out} PROMPT")


def _check_flags(args: argparse.Namespace) -> None:
    least = {"steps": 1, "batch_size": 1, "microbatches": 1, "max_length": 2, "save_every": 1}
    for name, minimum in (least | {"lora_rank": 0, "seed": 0}).items():
        check_count(f"--{name.replace('_', '-')}", getattr(args, name), minimum)
    if args.batch_size % args.microbatches:
        raise ValueError("--batch-size must be a multiple of --microbatches.")
    if args.learning_rate is None:
        args.learning_rate = 3e-4 if args.lora_rank else 2e-5
    if not 0 < args.learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be above 0, not {args.learning_rate}.")
    for path in filter(None, (args.data, args.validation)):
        if not Path(path).expanduser().exists():
            raise ValueError(f"{path} does not exist.")


def _is_earlier_run(folder: Path) -> bool:
    return writing.is_checkpoint(folder) or holds(folder / STATE, train_state.KIND)


def _read_examples(
    args: argparse.Namespace, model: Gemma, tokenizer: Tokenizer
) -> tuple[list[Example], list[Example]]:
    def read(path: str) -> list[Example]:
        dataset = read_dataset(path, tokenizer, args.max_length, model.config.vocab_size)
        fates = {"split": dataset.split, "cut short": dataset.cut, "left out": dataset.dropped}
        for fate, lines in fates.items():
            if lines:
                notice(
                    f"{path}: {len(lines)} longer than --max-length {args.max_length} and {fate} "
                    f"(the first is on line {lines[0]})."
                )
        if dataset.spelled:
            notice(
                f"{path}: {len(dataset.spelled)} spell a token like <start_of_turn>, which "
                f"is learned as plain text (the first is on line {dataset.spelled[0]}). For chats, "
                "use `messages`, or begin each `text` with <bos>."
            )
        return dataset.examples

    examples = read(args.data)
    if args.validation:
        training, validation = examples, read(args.validation)
    elif len(examples) < 10:
        notice("Too few examples to hold any out, so the validation loss is on the training data.")
        training = validation = examples
    else:
        shuffled = [
            examples[i] for i in np.random.default_rng(args.seed).permutation(len(examples))
        ]
        held_out = min(len(examples) // 10, 64)
        training, validation = shuffled[held_out:], shuffled[:held_out]
    targets = sum(sum(example.targets) for example in training)
    notice(
        f"{len(training)} examples with {targets} target tokens; {len(validation)} for validation."
    )
    return training, validation


def _initial_state(args: argparse.Namespace, model: Gemma) -> TrainState:
    model = model.merged()
    if args.lora_rank:
        model = model.with_lora(args.lora_rank, key=jax.random.key(args.seed))
    peak, warmup = args.learning_rate, args.steps // 20
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, args.steps, peak / 10)
    return TrainState.create(
        model, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    )


def _resume(state: TrainState, folder: Path, settings: dict[str, Any]) -> TrainState:
    saved = read_manifest(folder, train_state.KIND, train_state.VERSION).get("settings", {})
    if changed := [name for name, value in settings.items() if saved.get(name) != value]:
        raise ValueError(
            f"{folder.parent} holds a run with a different --{changed[0].replace('_', '-')}. "
            "Repeat its flags to resume it, choose another --out, or start afresh with --overwrite."
        )
    state = train_state.load_state(state, folder)
    notice(f"Resuming at step {state.step}.")
    return state


def _draw(examples: list[Example], step: int, size: int, seed: int) -> list[Example]:
    """A function of the step alone, so that a resumed run sees the same batches."""
    places = [divmod(i, len(examples)) for i in range(step * size, (step + 1) * size)]
    orders = {
        epoch: np.random.default_rng([seed, epoch]).permutation(len(examples))
        for epoch in dict(places)
    }
    return [examples[orders[epoch][index]] for epoch, index in places]


def _collate(args: argparse.Namespace, examples: list[Example]) -> Batch:
    longest = max(len(example.tokens) for example in examples)
    return collate(examples, min(bucket(longest, minimum=64), args.max_length))


def _validate(args: argparse.Namespace, state: TrainState, examples: list[Example]) -> float:
    size, model, total = args.batch_size // args.microbatches, state.model, 0.0
    for start in range(0, len(examples), size):
        rows = examples[start : start + size]
        batch = _collate(args, rows + [Example([], [])] * (size - len(rows)))
        total += float(loss(model, batch)) * int(batch.targets.sum())
    return total / sum(sum(example.targets) for example in examples)
