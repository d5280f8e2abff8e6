"""`jaxslide finetune`: trains on a file, or resumes the run in a folder."""

import argparse
import dataclasses
import shlex

from jaxslide.checkpoints.load import load
from jaxslide.checkpoints.sources import DEMO
from jaxslide.checkpoints.tokenizer import Tokenizer, load_tokenizer
from jaxslide.checkpoints.writing import check_sources_are_outside
from jaxslide.cli.setup import join_hosts, load_model, naming_flags
from jaxslide.core.checks import check_count
from jaxslide.core.terminal import notice, show
from jaxslide.model.gemma import Gemma
from jaxslide.storage.paths import full_path, stored_path
from jaxslide.training.distillation import check_same_tokenizer
from jaxslide.training.finetune import finetune
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_folder import claim_run


def run(args: argparse.Namespace) -> None:
    recipe = _checked_flags(args)
    hosts = join_hosts(args.hosts)
    source = DEMO if args.model is None else args.model
    check_sources_are_outside(full_path(args.out), source, args.adapter)
    if args.teacher is not None:
        check_sources_are_outside(full_path(args.out), args.teacher, None)
    with claim_run(args.out, args.overwrite, hosts) as out:
        rows = args.batch_size // args.microbatches
        *models, tokenizer = load_model(args, rows, vision=args.vision)
        teacher = None if args.teacher is None else _load_teacher(args, models[0], tokenizer)
        # Training copies the weights, so the model should be freed then. A variable or a call
        # with `**` would keep it alive, hence the list and the keywords spelled out.
        result = finetune(
            models.pop(),
            tokenizer,
            args.data,
            out,
            validation=args.validation or None,
            steps=recipe.steps,
            epochs=recipe.epochs,
            batch_size=recipe.batch_size,
            microbatches=recipe.microbatches,
            remat=args.remat,
            learning_rate=recipe.learning_rate,
            warmup_steps=recipe.warmup_steps,
            weight_decay=recipe.weight_decay,
            max_length=recipe.max_length,
            pack=args.pack,
            lora_rank=recipe.lora_rank,
            lora_alpha=recipe.lora_alpha,
            lora_layers=recipe.lora_layers,
            lora_projections=recipe.lora_projections,
            dpo_beta=recipe.dpo_beta,
            teacher=teacher,
            seed=recipe.seed,
            save_every=args.save_every,
            keep_best=args.keep_best,
            adapter_only=args.adapter_only,
            overwrite=args.overwrite,
            base=args.model or ("demo" if args.adapter_only else None),
        )
    losses = {line["step"]: line.get("validation_loss") for line in result.metrics}
    show(f"Validation loss went from {losses[0]:.4f} to {losses[result.step]:.4f}.\n")
    flags = f"--model {shlex.quote(args.out)}"
    if args.adapter_only and result.model.quantize:
        flags += f" --quantize {result.model.quantize}"
    notice(f"Saved. Try it: jaxslide generate {flags} PROMPT")


def _load_teacher(args: argparse.Namespace, model: Gemma, tokenizer: Tokenizer) -> Gemma:
    check_same_tokenizer(tokenizer, load_tokenizer(args.teacher))
    return load(
        args.teacher,
        dtype=model.dtype,
        mesh=model.mesh,
        quantize=args.quantize_teacher,
        vision=model.vision is not None,
        attention=args.attention,
    )


def _checked_flags(args: argparse.Namespace) -> Recipe:
    """Check the flags before the model is loaded, which can take minutes."""
    check_count("--save-every", args.save_every, 1)
    if args.quantize_teacher and args.teacher is None:
        raise ValueError("--quantize-teacher needs a --teacher.")
    if args.adapter_only and not args.lora_rank:
        raise ValueError("--adapter-only needs a --lora-rank above 0.")
    for path in (args.data, args.validation):
        if path and not stored_path(path).exists():
            raise ValueError(f"{path} does not exist.")
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    if args.epochs is not None:
        options["steps"] = None
    with naming_flags(options):
        return Recipe(**options)
