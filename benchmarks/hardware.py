"""The exactness tests and a benchmark, on whatever accelerator is here. Needs the `test` extra."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import header, row, spread
from limits import Limits

EXACTNESS = [f"tests/test_{name}.py" for name in ("cache", "reports", "generate", "drafts")]
GOAL = 0.85


def is_exact() -> bool:
    """In another process, before this one takes the accelerator."""
    variables = {"JAX_PLATFORMS": "", "XLA_FLAGS": "", **os.environ}
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses=0", *EXACTNESS]
    command += ["-k", "not compiled_loops and not no_more_memory"]  # these read CPU programs
    return not subprocess.run(command, cwd=Path(__file__).parents[1], env=variables).returncode


def rates(tokens: int, run: Callable[[], Any], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        np.asarray(run())
        times.append(time.perf_counter() - start)
    return [tokens / seconds for seconds in times[1:]]


def benchmark(args: argparse.Namespace) -> bool:
    import jax

    import jaxslide
    from jaxslide.core.config import SIZES

    device = Limits().device()
    shape = (1, args.devices)
    mesh = jax.make_mesh(shape, ("data", "model")) if args.devices > 1 else None
    options = {"dtype": args.dtype, "mesh": mesh}
    if args.model in SIZES:
        model = jaxslide.Gemma.random(SIZES[args.model], jax.random.key(0), **options)
    else:
        model = jaxslide.load(args.model, **options)
    ids = np.random.default_rng(0).integers(3, model.config.vocab_size, (1, args.prompt))
    print(f"{args.devices} x {device['name']}; {args.model} in {model.dtype}")

    def generate(model: jaxslide.Gemma, ids: np.ndarray, count: int) -> jaxslide.Generation:
        return jaxslide.generate(model, ids, max_new_tokens=count, stop_tokens=())

    header("Case", "Tokens/s", "Notes")
    speeds = rates(args.tokens, lambda: generate(model, ids[:, :2], args.tokens).tokens, 3)
    read = np.median(speeds) * sum(leaf.nbytes for leaf in jax.tree.leaves(model)) / args.devices
    notes = f"reads {read / 1e9:.0f} GB/s a device: {read / device['bytes']:.0%} of the measured"
    row("Decode, batch 1", spread(speeds), f"{notes} bandwidth (goal {GOAL:.0%})")

    agrees, tolerance = True, 1e-3 if model.dtype == np.float32 else 0.25
    fused = {"tpu": ["splash"], "gpu": ["cudnn"]}.get(jax.default_backend(), [])
    for kernel in ["portable", *fused]:
        variant = model.replace(attention=kernel)
        speeds = rates(args.prompt, lambda m=variant: generate(m, ids, 1).tokens, 3)
        out = generate(variant, ids, 16)
        error = float(abs(out.logprobs - jaxslide.score(model, ids, out.tokens)).max())
        agrees &= error < tolerance
        notes = f"log-probabilities within {error:.1e} of a portable pass without a cache"
        row(f"Prefill, {args.prompt} tokens, {kernel}", spread(speeds), notes)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="4b", help="a checkpoint, or a size for random weights")
    add("--dtype")
    add("--devices", type=int, default=1, help="split the model over this many")
    add("--prompt", type=int, default=4096, help="tokens to prefill")
    add("--tokens", type=int, default=256, help="tokens to decode")
    add("--skip-tests", action="store_true")
    args = parser.parse_args()
    passed = args.skip_tests or is_exact()
    if not (benchmark(args) and passed):
        raise SystemExit("An exactness check failed; see above.")


if __name__ == "__main__":
    main()
