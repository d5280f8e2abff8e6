"""`jaxslide bench`: runs the suite of `jaxslide.bench`, and prints its results."""

import argparse
import json
import math
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxslide import __version__
from jaxslide.bench.roofline import device_name
from jaxslide.bench.suite import OUT_OF_TIME, Result, Suite, fastest
from jaxslide.checkpoints.reading import describe
from jaxslide.checkpoints.sources import locate
from jaxslide.cli.compilations import remember_compilations
from jaxslide.cli.setup import choose_mesh
from jaxslide.core.config import published_config
from jaxslide.core.terminal import notice, show
from jaxslide.ops import cpu_kernel
from jaxslide.ops.backend import forms_in_use

Say = Callable[[str], None]
"""Prints one line of the report."""


def run(args: argparse.Namespace) -> None:
    if not args.minutes > 0:
        raise ValueError(f"--minutes must be above 0, not {args.minutes}.")
    remember_compilations()
    name = args.model or ("270m" if jax.default_backend() == "cpu" else "4b")
    is_path = bool(args.model) and Path(args.model).exists()
    # A name on the Hub stands for its own weights, and not only for its size.
    config = None if is_path or "/" in name else published_config(name)
    is_size, stored = config is not None, None
    if config is None:
        config, stored, _ = describe(locate(name))
    mesh = choose_mesh(args.mesh, config, rows=1)
    setting = _setting(name, is_size, 1 if mesh is None else mesh.size)
    say = notice if args.json else lambda line: show(f"{line}\n")
    say(_title(setting))

    suite = Suite(None if is_size else name, config, stored, mesh, 60 * args.minutes)
    results, has_finished = _run_suite(suite, say)

    best = {case: variant.flags for case, variant in fastest(results).items()}
    if best:
        say("\nFastest")
    for case, flags in best.items():
        say(f"  {case:<28}{flags}")
    if any(result.skipped == OUT_OF_TIME for result in results):
        say("\nRaise --minutes to cover the rest. What was compiled is kept for the next run.")
    has_failed = any(result.has_failed for result in results)
    if args.json:
        report = {
            **setting,
            "limits": {dtype: limits._asdict() for dtype, limits in suite.limits.items()},
            "results": [_as_json(result) for result in results],
            "fastest": best,
            "passed": has_finished and not has_failed,
        }
        show(json.dumps(report) + "\n")
    if not has_finished:
        raise KeyboardInterrupt
    if has_failed:
        raise ValueError("Something failed on this device. Avoid the flags that it failed with.")


def _run_suite(suite: Suite, say: Say) -> tuple[list[Result], bool]:
    """Print each result as it comes. Returns them, and whether it ended without a Ctrl-C."""
    results: list[Result] = []
    try:
        for result in _results(suite, say):
            if not results or result.variant != results[-1].variant:
                say(f"\n{result.variant.flags}")
            say(f"  {result.name:<28}{_outcome(result)}")
            results.append(result)
    except KeyboardInterrupt:
        return results, False
    return results, True


def _results(suite: Suite, say: Say) -> Iterator[Result]:
    unmeasured = suite.measure_limits()
    for dtype, limits in suite.limits.items():
        say(
            f"Measured limits in {dtype}: {limits.bytes_per_second / 1e9:,.0f} GB/s, "
            f"{limits.flops_per_second / 1e12:,.2f} TFLOP/s"
        )
    yield from unmeasured
    yield from suite.results()


def _setting(model: str, random_weights: bool, num_devices: int) -> dict[str, Any]:
    """What is measured, and on what."""
    setting: dict[str, Any] = {
        "device": device_name(),
        "devices": num_devices,
        "forms": forms_in_use(),
        "jax": jax.__version__,
        "jaxslide": __version__,
        "model": model,
        "random_weights": random_weights,
    }
    if jax.default_backend() == "cpu" and setting["forms"] == "cpu":
        unused = cpu_kernel.why_unused(num_devices)
        setting |= {"cpu_kernel": not unused, "cpu_kernel_unused_because": unused}
    return setting


def _title(setting: dict[str, Any]) -> str:
    weights = " with random weights" if setting["random_weights"] else ""
    title = (
        f"{setting['model']}{weights} on {setting['devices']} x {setting['device']}, "
        f"with JAX {setting['jax']} and the {setting['forms'].upper()} forms"
    )
    if unused := setting.get("cpu_kernel_unused_because"):
        return f"{title}\nCPU kernel: XLA's forms run instead, since {unused}"
    return f"{title}\nCPU kernel: in use" if setting.get("cpu_kernel") else title


def _outcome(result: Result) -> str:
    if result.skipped:
        return f"skipped: {result.skipped}"
    if result.failure is not None:
        return f"FAILED: {textwrap.shorten(result.failure, 400)}"  # a compiler may quote a program
    if check := result.check:
        verdict = "passed" if check.passed else "FAILED"
        return f"{verdict}: off by {check.error:.1e}, where {check.tolerance:.0e} is allowed"
    share = "" if result.share_of_limit is None else f" {result.share_of_limit:>5.0%} of the limit"
    return f"{result.tokens_per_second:>9,.1f} tokens/s{share}"


def _as_json(result: Result) -> dict[str, Any]:
    fields = {"name": result.name, "flags": result.variant.flags, **result.variant._asdict()}
    if check := result.check:
        error = check.error if math.isfinite(check.error) else None  # JSON has no NaN
        fields |= {"error": error, "tolerance": check.tolerance, "passed": check.passed}
    for name in ("tokens_per_second", "share_of_limit", "skipped", "failure"):
        if (value := getattr(result, name)) is not None:
            fields[name] = value
    return fields
