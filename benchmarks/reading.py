"""The time and memory that `finetune` takes to read synthetic training files."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from harness import Process, header, row

WORDS = ["the", "a", "fox", "bear", "runs", "sleeps", "over", "river", "hill", "small", "and"]


class Reader:
    def __init__(self, source: str) -> None:
        import jaxslide

        self.tokenizer = jaxslide.load_tokenizer(source)
        jaxslide.make_batch(self.tokenizer, [{"prompt": "Warm", "completion": "up"}])

    def read(self, path: str) -> int:
        from jaxslide.training.data.dataset import read_dataset

        return len(read_dataset(path, self.tokenizer, 2**20, 2**20).examples.tokens)


def write(path: Path, records: int, exchanges: int) -> None:
    """Each exchange is a question of 30 words and a reply of 60."""
    choose = random.Random(0).choices

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(choose(WORDS, k=words))}

    with path.open("w") as file:
        for _ in range(records):
            pairs = [(message("user", 30), message("assistant", 60)) for _ in range(exchanges)]
            print(json.dumps({"messages": [each for pair in pairs for each in pair]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a source with Gemma's tokenizer and chat template")
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()

    header("Records", "Turns in each", "File, MB", "Tokens", "Seconds", "Peak, GB")
    for records, exchanges in [
        (1, 1),
        (100, 50),
        (100, 200),
        *((count, 1) for count in args.records),
    ]:
        with tempfile.TemporaryDirectory() as scratch, Process(Reader, args.model) as call:
            write(path := Path(scratch, "data.jsonl"), records, exchanges)
            seconds, tokens, peak = call("read", str(path))
            sizes = (
                f"{records:,}",
                2 * exchanges,
                f"{path.stat().st_size / 1e6:.0f}",
                f"{tokens:,}",
            )
            row(*sizes, f"{seconds:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()
