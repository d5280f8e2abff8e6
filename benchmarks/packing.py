"""Targets a second in LoRA steps (rank 8, Adam, float32), with and without packing.

The records are synthetic: their lengths are log-uniform from 16 to 512, and the second half of each
is its targets. Without packing, each batch is padded to a power of two, as `finetune` pads it.
"""

import argparse
import collections
import time

import jax
import numpy as np
import optax
from harness import header, row

import jaxslide

SHORTEST, LONGEST = 16, 512


def records(count: int) -> list[dict[str, list[int]]]:
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(SHORTEST), np.log(LONGEST), count)).round().astype(int)
    return [
        {
            "input_ids": rng.integers(110, 380, length).tolist(),
            "completion_mask": [0] * (length // 2) + [1] * (length - length // 2),
        }
        for length in lengths
    ]


def padded_batches(tokenizer, data: list, size: int) -> list[jaxslide.Batch]:
    starts = range(0, len(data) - size + 1, size)
    return [jaxslide.make_batch(tokenizer, data[start : start + size]) for start in starts]


def packed_batches(tokenizer, data: list, size: int, length: int) -> list[jaxslide.Batch]:
    every = jaxslide.make_batch(tokenizer, data, pack=True, length=length)
    order = np.random.default_rng(0).permutation(len(every.tokens))
    groups = order[: len(order) // size * size].reshape(-1, size)
    return [
        jaxslide.Batch(every.tokens[rows], every.targets[rows], segments=every.segments[rows])
        for rows in groups
    ]


def epoch_seconds(state: jaxslide.TrainState, batches: list[jaxslide.Batch], repeats: int) -> float:
    """An epoch would take long on a CPU, so each shape is timed, and counted as often as it comes.

    The head's time depends on a batch's longest reply, so the median batch by that is timed.
    """
    by_shape = collections.defaultdict(list)
    for batch in batches:
        by_shape[batch.tokens.shape].append(batch)
    total = 0.0
    for alike in by_shape.values():
        typical = sorted(alike, key=lambda batch: batch.targets.sum(axis=1).max())[len(alike) // 2]
        step = jax.jit(jaxslide.train_step).lower(state, typical).compile()
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            jax.block_until_ready(step(state, typical))
            seconds.append(time.perf_counter() - start)
        total += len(alike) * float(np.median(seconds))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a Hugging Face folder")
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4, help="records in a padded batch")
    parser.add_argument("--rows", type=int, default=2, help="rows in a packed batch")
    parser.add_argument("--length", type=int, default=LONGEST, help="of a packed row")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    model = jaxslide.load(args.model, dtype="float32")
    tokenizer = jaxslide.load_tokenizer(args.model)
    state = jaxslide.TrainState.create(model.with_lora(8), optax.adam(1e-4))
    data = records(args.records)

    header("Batches", "Rows filled", "Targets/s")
    for name, batches in {
        f"{args.batch_size} records, padded": padded_batches(tokenizer, data, args.batch_size),
        f"{args.rows} packed rows of {args.length}": packed_batches(
            tokenizer, data, args.rows, args.length
        ),
    }.items():
        tokens = np.concatenate([batch.tokens.ravel() for batch in batches])
        targets = sum(batch.targets.sum() for batch in batches)
        rate = targets / epoch_seconds(state, batches, args.repeats)
        row(name, f"{(tokens > 0).mean():.1%}", f"{rate:.1f}")


if __name__ == "__main__":
    main()
