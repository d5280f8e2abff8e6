"""`jaxslide plan`: whether a model and a context fit a device, from the config alone."""

import argparse
import bisect
import json
import math
from pathlib import Path
from typing import Any

from jaxslide.bench.footprint import (
    Footprint,
    TrainingFootprint,
    abstract_state,
    footprint,
    training_footprint,
    weights_read,
)
from jaxslide.checkpoints.reading import describe, float_modules
from jaxslide.checkpoints.sources import locate
from jaxslide.core.checks import check_count
from jaxslide.core.config import GEMMA_4, VisionConfig, published_config
from jaxslide.core.limits import DEFAULT_LORA_RANK, MAX_LORA_RANK, MAX_ROWS
from jaxslide.core.machines import (
    DEVICES,
    HIGHEST_FRACTION,
    gpu_memory_fraction,
    how_to_raise_fraction,
)
from jaxslide.core.terminal import show
from jaxslide.model.cache import check_max_length
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision import abstract_vision
from jaxslide.model.weights import abstract_params, resolve_dtype


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    model = _abstract_model(args)
    device = DEVICES[args.device]
    check_max_length(model.config, args.context)
    on_gpu = device.platform == "gpu"
    fraction = gpu_memory_fraction() if on_gpu else 1.0
    available = device.gigabytes * 1e9 * fraction
    state = abstract_state(model, args.lora_rank) if args.train else None

    def needs(context: int) -> Footprint | TrainingFootprint:
        if state is None:
            return footprint(
                model, args.batch_size, context, args.mesh, args.quantize_cache, on_gpu=on_gpu
            )
        return training_footprint(state, args.batch_size, context, args.microbatches, args.mesh)

    needed = needs(args.context)
    contexts = range(1, model.config.max_position_embeddings + 1)
    figures = {
        **needed._asdict(),
        "available": int(available),
        "memory_fraction": fraction,
        "fits": sum(needed) <= available,
        "longest_context": bisect.bisect_right(contexts, available, key=lambda n: sum(needs(n))),
    }
    if isinstance(needed, Footprint):
        bytes_read = weights_read(model, args.batch_size, args.mesh) + needed.cache
        steps_per_second = device.gigabytes_per_second * 1e9 / bytes_read
        figures["tokens_per_second_bound"] = steps_per_second * args.batch_size
    report = json.dumps(figures) if args.json else _report(args, model, needed, figures)
    show(report + "\n")


def _check_flags(args: argparse.Namespace) -> None:
    check_count("--context", args.context, 1)
    check_count("--batch-size", args.batch_size, 1, MAX_ROWS)
    check_count("--lora-rank", args.lora_rank, 0, MAX_LORA_RANK)
    check_count("--microbatches", args.microbatches, 1)
    if args.batch_size % args.microbatches:
        raise ValueError(f"--microbatches {args.microbatches} must divide --batch-size evenly.")
    if args.train and args.quantize_cache:
        raise ValueError("Training has no cache. Leave out --quantize-cache, or --train.")
    if not args.train and (args.lora_rank != DEFAULT_LORA_RANK or args.microbatches != 1):
        raise ValueError("--lora-rank and --microbatches are for training. Add --train.")


def _abstract_model(args: argparse.Namespace) -> Gemma:
    """The model with shapes in place of its weights."""
    # Unlike `bench`, a plan needs no weights, so Google's names are known without asking the hub.
    config = None if Path(args.model).exists() else published_config(args.model)
    stored = None
    in_floats: tuple[str, ...] = ()
    if config is None:
        source = locate(args.model)
        config, stored, _ = describe(source)
        in_floats = () if args.quantize else float_modules(source)
    if args.vision and config.model_type == GEMMA_4:
        raise ValueError("jaxslide does not run Gemma 4's images. Leave out --vision.")
    dtype = resolve_dtype(args.dtype or DEVICES[args.device].dtype)
    vision = abstract_vision(VisionConfig(), config.hidden_size, dtype) if args.vision else None
    floats = abstract_params(config, dtype)
    params = abstract_params(config, dtype, args.quantize or stored)
    params = params | {name: floats[name] for name in in_floats if name in floats}
    return Gemma(params, config, vision=vision)


def _report(
    args: argparse.Namespace,
    model: Gemma,
    needed: Footprint | TrainingFootprint,
    figures: dict[str, Any],
) -> str:
    longest = figures["longest_context"]
    limit = ", the model's limit" if longest == model.config.max_position_embeddings else ""
    verdict = "fits" if figures["fits"] else f"does not fit. Try {_advice(args, model)}"
    batch = f"{args.batch_size} x {args.context:,} tokens"
    lines = {}
    if needed.weights:
        lines["Weights"] = f"{_gigabytes(needed.weights)} in {model.quantize or model.dtype}"
    if isinstance(needed, Footprint):
        lines["Cache"] = f"{_gigabytes(needed.cache)} for {batch}"
        lines["Working memory"] = f"{_gigabytes(needed.working)}, an estimate"
    else:
        trained = f"an adapter of rank {args.lora_rank}" if args.lora_rank else "every weight"
        lines["Training state"] = f"{_gigabytes(needed.state)} for {trained}, with Adam"
        lines["Working memory"] = f"{_gigabytes(needed.working)} for {batch}, an estimate"
    lines["Total"] = f"{_gigabytes(sum(needed))} of {_gigabytes(figures['available'])}: {verdict}"
    lines["Longest context"] = f"{longest:,} tokens{limit}"
    if bound := figures.get("tokens_per_second_bound"):
        lines["Decoding"] = (
            f"at most {bound:,.0f} tokens/s, cache full: "
            "a bound from memory bandwidth, not a measurement"
        )
    device = DEVICES[args.device]
    if device.platform == "gpu":
        lines["GPU memory"] = _gpu_memory(device.gigabytes, figures["memory_fraction"])
    count = math.prod(args.mesh)
    title = f"On each of {count} {args.device} devices" if count > 1 else f"On one {args.device}"
    return "\n".join([f"{title}:", *(f"  {name:<17}{text}" for name, text in lines.items())])


def _gpu_memory(gigabytes: float, fraction: float) -> str:
    taken = f"JAX takes {fraction:.0%} of the card's {gigabytes} GB"
    if fraction >= HIGHEST_FRACTION:
        return taken
    return f"{taken}. For {gigabytes * HIGHEST_FRACTION:.1f} GB, {how_to_raise_fraction()}"


def _advice(args: argparse.Namespace, model: Gemma) -> str:
    """The flags that would make a plan fit."""
    remedies = []
    if args.train and not args.lora_rank:
        remedies.append(f"--lora-rank {DEFAULT_LORA_RANK}")
    elif model.quantize is None:
        remedies.append("--quantize int8")
    elif model.quantize == "int8":
        remedies.append("--quantize int4")
    if args.train and args.batch_size > args.microbatches:
        remedies.append("more --microbatches")
    remedies.append("a shorter --context")
    return f"{', '.join(remedies)} or a larger --mesh"


def _gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.2f} GB"
