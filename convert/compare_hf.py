"""Check a checkpoint against transformers on this device: python convert/compare_hf.py SOURCE

jaxslide reads a text of twice the window through its cache, and continues it greedily. transformers
then reads the same tokens in one pass without a cache. Each runs in a process of its own, so that
only one model is in memory at a time. Unlike jaxslide itself, this script needs torch.

With --draft, jaxslide also continues some passages of the text, with that draft and without it.
Each passage is read alone and then after all the text before it, so that the acceptance within the
window can be compared with that past it.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import jaxslide
from jaxslide.checkpoints.reading import describe
from jaxslide.checkpoints.sources import HubSource, locate
from jaxslide.cli.main import explain
from jaxslide.cli.setup import choose_mesh
from jaxslide.cli.values import mesh as mesh_shape
from jaxslide.core.terminal import notice
from jaxslide.decoding.drafts import Draft
from jaxslide.storage.folders import MANIFEST
from jaxslide.text.files import read_text

NEW_TOKENS = 32
NUM_PASSAGES = 4
MAX_DRAFTED_TOKENS = 64  # after each passage
CHUNK = 128  # tokens whose logits are in memory at once
FLOAT32_TOLERANCE = 5e-3  # of any one logit
NARROW_TOLERANCE = 0.05  # of the mean KL divergence, since rounding moves single logits far


class Drafting(NamedTuple):
    """What a draft did after some prompts.

    Attributes:
        drafted: How many tokens it guessed.
        accepted: How many of those were right.
        gaps: For each text that it changed, how far apart the log-probabilities of the two tokens
            were where the texts part. Rounding can decide a near tie either way.
    """

    drafted: int
    accepted: int
    gaps: list[float]


class Run(NamedTuple):
    """What jaxslide did. Its logits are in a file, since they can take gigabytes."""

    ids: list[int]
    logprobs: Float[np.ndarray, " new_tokens"]
    window: int
    setting: str
    is_float32: bool
    drafting: dict[str, Drafting]


class Differences(NamedTuple):
    """For each position of the text, and for each new token."""

    logit: Float[np.ndarray, " time"]
    divergence: Float[np.ndarray, " time"]
    logprob: Float[np.ndarray, " new_tokens"]
    shortfall: Float[np.ndarray, " new_tokens"]  # of its logit from transformers' best; 0 if it is


def run_jaxslide(args: argparse.Namespace, logits_file: Path) -> Run:
    import jax

    config = describe(locate(args.source)).config
    ids = read_ids(args, config)
    mesh = choose_mesh(args.mesh, config, rows=1)
    options = {"dtype": args.dtype, "quantize": args.quantize, "mesh": mesh}
    draft = None if args.draft is None else jaxslide.load_draft(args.draft, **options)
    model = jaxslide.load(args.source, **options)
    drafting = {} if draft is None else try_draft(model, draft, ids)
    model = model.replace(suppress_tokens=())  # transformers' logits know nothing of them
    cache = model.init_cache(1, len(ids) + NEW_TOKENS)
    shape = (len(ids), config.vocab_size)
    logits = np.lib.format.open_memmap(logits_file, "w+", np.float32, shape)
    for start in range(0, len(ids), CHUNK):
        chunk, cache = model([ids[start : start + CHUNK]], cache, donate=True)
        logits[start : start + CHUNK] = chunk[0]
    logits.flush()
    out = jaxslide.generate(model, [[]], cache=cache, max_new_tokens=NEW_TOKENS, stop_tokens=())
    precision = model.quantize or model.dtype.name
    setting = f"jaxslide in {precision} on {jax.devices()[0].device_kind}"
    ids += out.tokens[0].tolist()
    logprobs = np.array(out.logprobs[0])
    return Run(ids, logprobs, config.sliding_window, setting, precision == "float32", drafting)


def try_draft(model: jaxslide.Gemma, draft: Draft, ids: list[int]) -> dict[str, Drafting]:
    window = model.config.sliding_window
    ends = np.linspace(window + 1, len(ids), NUM_PASSAGES).astype(int)
    prompts = {
        "within the window": [[ids[0], *ids[end - window // 4 : end]] for end in ends],
        "past the window": [ids[:end] for end in ends],
    }
    options = {"max_new_tokens": min(window // 2, MAX_DRAFTED_TOKENS), "stop_tokens": ()}
    results = {}
    for name, rows in prompts.items():
        out = jaxslide.generate(model, rows, draft=draft, **options)
        plain = jaxslide.generate(model, rows, **options)
        differs = np.array(out.tokens != plain.tokens)
        distances = np.abs(out.logprobs - plain.logprobs)
        gaps = [
            float(distances[row, each.argmax()]) for row, each in enumerate(differs) if each.any()
        ]
        results[name] = Drafting(int(out.drafted.sum()), int(out.accepted.sum()), gaps)
    return results


def read_ids(args: argparse.Namespace, config: jaxslide.Config) -> list[int]:
    if args.text is None:
        text = " ".join(f"{topics['execmodel']} {topics['types']}".split())
    else:
        with args.text.open("rb") as file:
            text = read_text(file, str(args.text))
    ids = jaxslide.encode(jaxslide.load_tokenizer(args.source), text)
    count = 2 * config.sliding_window if args.tokens is None else args.tokens
    most = min(len(ids), config.max_position_embeddings - NEW_TOKENS)
    if not config.sliding_window < count <= most:
        raise ValueError(
            f"Cannot compare {count} tokens: they must be more than the window of "
            f"{config.sliding_window}, and the text and the model have room for {most}. "
            "Change --tokens or --text."
        )
    return ids[:count]


def run_transformers(args: argparse.Namespace, logits_file: Path, run: Run) -> Differences:
    import torch
    from transformers import AutoModelForCausalLM

    source = locate(args.source)
    model = AutoModelForCausalLM.from_pretrained(
        source.name,
        revision=source.revision if isinstance(source, HubSource) else None,
        dtype=args.torch_dtype,
        attn_implementation="eager",
    ).to(args.torch_device)
    with torch.inference_mode():
        theirs = model(torch.tensor([run.ids], device=model.device), use_cache=False).logits[0]

    ours, logit, divergence = np.load(logits_file, mmap_mode="r"), [], []
    for start in range(0, len(ours), CHUNK):
        actual = torch.tensor(ours[start : start + CHUNK])
        expected = theirs[start : start + len(actual)].float().cpu()
        logit.append((actual - expected).abs().amax(-1))
        gaps = expected.log_softmax(-1) - actual.log_softmax(-1)
        divergence.append((expected.softmax(-1) * gaps).sum(-1))

    logprobs = theirs[len(ours) - 1 : -1].float().cpu().log_softmax(-1)
    chosen = logprobs[range(NEW_TOKENS), run.ids[len(ours) :]]
    return Differences(
        logit=torch.cat(logit).numpy(),
        divergence=torch.cat(divergence).numpy(),
        logprob=np.abs(chosen.numpy() - run.logprobs),
        shortfall=(logprobs.amax(-1) - chosen).numpy(),
    )


def report(args: argparse.Namespace, run: Run, differences: Differences) -> bool:
    """Print the figures and the verdict. Returns whether the two agree."""
    logit, divergence, logprob, shortfall = differences
    parts = {"within the window": slice(run.window), "past the window": slice(run.window, None)}
    print(f"{run.setting}, against transformers in {args.torch_dtype} on {args.torch_device}")
    print(f"{len(logit):,} tokens of text, with a window of {run.window:,}")
    for name, part in parts.items():
        print(
            f"Largest difference in logits {name}: {logit[part].max():.1e} "
            f"(mean KL divergence {divergence[part].mean():.1e})"
        )
    print(
        f"Greedy tokens that agree: {(shortfall == 0).sum()} of {NEW_TOKENS} "
        f"(log-probabilities within {logprob.max():.1e})"
    )
    for name, (drafted, accepted, gaps) in run.drafting.items():
        print(
            f"Guesses accepted {name}: {accepted} of {drafted} ({accepted / max(drafted, 1):.0%}), "
            f"and {NUM_PASSAGES - len(gaps)} of {NUM_PASSAGES} texts are unchanged"
        )
    if run.is_float32 and args.torch_dtype == "float32":
        # A token that differs is no fault where two logits are within rounding of each other.
        errors = [logit.max(), logprob.max(), shortfall.max() / 2]
        errors += [gap / 2 for each in run.drafting.values() for gap in each.gaps]
        tolerance, measure = FLOAT32_TOLERANCE, "a logit"
    else:
        errors = [shortfall.mean(), *(divergence[part].mean() for part in parts.values())]
        tolerance, measure = NARROW_TOLERANCE, "the mean divergence, in these precisions,"
    agree = all(error <= tolerance for error in errors)  # False for NaN
    print(f"{'PASSED' if agree else 'FAILED'}: {measure} may be off by {tolerance}.")
    return agree


def in_its_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise MemoryError(f"{function.__name__} was killed") from None


def compare(args: argparse.Namespace) -> bool:
    if not importlib.util.find_spec("torch"):
        raise ValueError("This script runs transformers, and so needs torch: pip install torch")
    source = locate(args.source)
    if source.gguf or source.file(MANIFEST):
        raise ValueError(
            f"transformers cannot read {args.source}. Give a Hugging Face checkpoint, or make one "
            "with: jaxslide convert SRC DST --to hf"
        )
    with tempfile.TemporaryDirectory() as folder:
        logits_file = Path(folder, "logits.npy")
        notice("Running jaxslide.")
        run = in_its_own_process(run_jaxslide, args, logits_file)
        notice("Running transformers.")
        return report(args, run, in_its_own_process(run_transformers, args, logits_file, run))


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, dtypes = parser.add_argument, ["float32", "bfloat16"]
    add(
        "source", metavar="SOURCE", help="a hub id (owner/name[@revision]) or a Hugging Face folder"
    )
    add("--text", type=Path, metavar="FILE", help="(default: part of Python's language reference)")
    add("--tokens", type=int, metavar="N", help="how much of it to read (default: two windows)")
    add("--draft", metavar="SRC", help="also report how often this draft is right")
    add("--dtype", choices=dtypes, default="float32", help="jaxslide's (default: %(default)s)")
    add("--quantize", choices=["int8"], help="round jaxslide's weights; int4 would hide any fault")
    add("--mesh", type=mesh_shape, metavar="DATA,MODEL", help="(default: all of JAX's devices)")
    add("--torch-dtype", choices=dtypes, default="float32", help="(default: %(default)s)")
    add("--torch-device", default="cpu", metavar="NAME", help="such as cuda (default: %(default)s)")
    return parser.parse_args(argv)


def main() -> int:
    try:
        return 0 if compare(parse()) else 1
    except Exception as error:
        notice(f"compare_hf: {explain(error, 'compare_hf')}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
