"""`jaxslide plan`."""

import argparse
import bisect
import json
import re
from pathlib import Path
from typing import Any

from jaxslide.checkpoints.reading import read_architecture
from jaxslide.checkpoints.sources import locate
from jaxslide.core.checks import check_count
from jaxslide.core.config import SIZES, VisionConfig
from jaxslide.core.devices import (
    DEVICES,
    HIGHEST_FRACTION,
    gpu_memory_fraction,
    how_to_raise_fraction,
)
from jaxslide.core.limits import MAX_ROWS
from jaxslide.core.terminal import show
from jaxslide.model.footprint import Footprint, footprint
from jaxslide.model.gemma import Gemma
from jaxslide.model.params import abstract_params
from jaxslide.model.precision import resolve_dtype
from jaxslide.model.vision.encoder import abstract_vision

# Unlike `bench`, a plan needs no weights, so Google's names are known without asking the hub.
_PUBLISHED = re.compile(rf"(?:(?:google/)?gemma-?3-)?({'|'.join(SIZES)})(?:-it|-pt)?")


def run(args: argparse.Namespace) -> None:
    check_count("--context", args.context, 1)
    check_count("--batch-size", args.batch_size, 1, MAX_ROWS)
    model, device = _abstract_model(args), DEVICES[args.device]
    fraction = gpu_memory_fraction() if device.platform == "gpu" else 1.0
    available = device.gigabytes * 1e9 * fraction

    def needs(context: int) -> Footprint:
        return footprint(model, args.batch_size, context, args.mesh, args.quantize_cache)

    needed, contexts = needs(args.context), range(1, model.config.max_position_embeddings + 1)
    steps_per_second = device.gigabytes_per_second * 1e9 / (needed.weights + needed.cache)
    figures = {
        **needed._asdict(),
        "available": int(available),
        "memory_fraction": fraction,
        "fits": sum(needed) <= available,
        "longest_context": bisect.bisect_right(contexts, available, key=lambda n: sum(needs(n))),
        "tokens_per_second_bound": steps_per_second * args.batch_size,
    }
    show((json.dumps(figures) if args.json else _report(args, model, figures)) + "\n")


def _abstract_model(args: argparse.Namespace) -> Gemma:
    published = not Path(args.model).exists() and _PUBLISHED.fullmatch(args.model.lower())
    if published:
        config, stored = SIZES[published[1]], None
    else:
        config, stored = read_architecture(locate(args.model))
    dtype = resolve_dtype(args.dtype or DEVICES[args.device].dtype)
    vision = abstract_vision(VisionConfig(), config.hidden_size, dtype) if args.vision else None
    return Gemma(abstract_params(config, dtype, args.quantize or stored), config, vision=vision)


def _report(args: argparse.Namespace, model: Gemma, figures: dict[str, Any]) -> str:
    def gigabytes(*names: str) -> str:
        return f"{sum(figures[name] for name in names) / 1e9:.2f} GB"

    longest, count = figures["longest_context"], args.mesh[0] * args.mesh[1]
    limit = ", the model's limit" if longest == model.config.max_position_embeddings else ""
    narrower = {None: "--quantize int8", "int8": "--quantize int4, a shorter --context"}
    smaller = narrower.get(model.quantize, "a shorter --context")
    verdict = "fits" if figures["fits"] else f"does not fit. Try {smaller} or a larger --mesh"
    lines = {
        "Weights": f"{gigabytes('weights')} in {model.quantize or model.dtype}",
        "Cache": f"{gigabytes('cache')} for {args.batch_size} x {args.context:,} tokens",
        "Working memory": f"{gigabytes('working')}, an estimate",
        "Total": f"{gigabytes(*Footprint._fields)} of {gigabytes('available')}: {verdict}",
        "Longest context": f"{longest:,} tokens{limit}",
        "Decoding": f"at most {figures['tokens_per_second_bound']:,.0f} tokens/s, cache full: "
        "a bound from memory bandwidth, not a measurement",
    }
    device, fraction = DEVICES[args.device], figures["memory_fraction"]
    if device.platform == "gpu":
        lines["GPU memory"] = f"JAX takes {fraction:.0%} of the card's {device.gigabytes} GB"
        if fraction < HIGHEST_FRACTION:
            raised = device.gigabytes * HIGHEST_FRACTION
            lines["GPU memory"] += f". For {raised:.1f} GB, {how_to_raise_fraction()}"
    title = f"On each of {count} {args.device} devices" if count > 1 else f"On one {args.device}"
    return "\n".join([f"{title}:", *(f"  {name:<17}{text}" for name, text in lines.items())])
