"""Decoding and prefill beside transformers, and speculation beside plain decoding."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import process, row, spread

PARAGRAPH = (
    "The harbour office opens at seven. Ships that arrive earlier wait beyond the breakwater until "
    "the pilot comes out to meet them. Each captain hands over a list of the cargo, and the clerk "
    "checks it against the order book before anything is unloaded. Grain goes to the north quay, "
    "timber to the south, and fuel to the tanks behind the old customs house. Fees are due within "
    "thirty days, and a ship that has not paid may not leave."
)
EDITED = PARAGRAPH.replace("seven", "eight").replace("thirty", "ten")
SPECULATION = {
    "copy and edit": (
        f"Original: {PARAGRAPH}\n\nRevised: {EDITED}\n\n"
        f"Original: {PARAGRAPH.replace('harbour', 'port')}\n\nRevised:"
    ),
    "new text": "Some facts about the history of the Roman Empire:",
}


class Jaxslide:
    def __init__(self, source: str, dtype: str, draft: str | None = None) -> None:
        import jaxslide

        self.api, self.model = jaxslide, jaxslide.load(source, dtype=dtype)
        self.tokenizer = jaxslide.load_tokenizer(source)
        small = jaxslide.load(draft, dtype=dtype) if draft else self.model
        self.drafts = {
            "plain": None,
            "lookup 4": jaxslide.LookupDraft(4),
            "lookup 7": jaxslide.LookupDraft(7),
            "model": jaxslide.ModelDraft(small),
        }

    def generate(self, prompts: np.ndarray, count: int) -> list[list[int]]:
        out = self.api.generate(self.model, prompts, max_new_tokens=count, stop_tokens=())
        return out.tokens.tolist()

    def speculate(self, task: str, draft: str, count: int, prefill_only: bool) -> Any:
        if prefill_only:
            prompt = self.api.encode(self.tokenizer, SPECULATION[task])
            self.start = self.api.generate(
                self.model, [prompt], max_new_tokens=0, draft=self.drafts[draft]
            )
            return self.start.cache.lengths.tolist()
        # Greedy text from a small model loops, which would hand the lookup an easy win.
        sampler = self.api.Sampler(top_k=64) if task == "new text" else None
        out = self.api.generate(
            self.model,
            [[]],
            cache=self.start.cache,
            draft=self.start.draft,
            max_new_tokens=count,
            sampler=sampler,
            stop_tokens=(),
        )
        return out.tokens.tolist(), int(out.accepted[0]), int(out.drafted[0])


class Transformers:
    def __init__(self, source: str, dtype: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(self.device)

    def generate(self, prompts: np.ndarray, count: int) -> list[list[int]]:
        ids = self.torch.tensor(prompts, device=self.device)
        with self.torch.inference_mode():
            out = self.model.generate(
                ids,
                attention_mask=self.torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=None,
            )
        return out[:, prompts.shape[1] :].tolist()


def compare(engines: list[Callable[..., Any]], args: argparse.Namespace) -> None:
    """Whole calls: decoding includes its short prompt, and prefill includes the first token."""
    row("tokens/s", "jaxslide", "transformers", "ratio", "jaxslide's first call, extra s")
    row(*["---"] * 5)
    for name, batch, length, count in (
        ("decode, batch 1", 1, 8, args.tokens),
        ("decode, batch 8", 8, 2, args.tokens // 2),
        ("prefill, 2,048 tokens", 1, 2048, 1),
    ):
        prompts = np.random.default_rng(0).integers(3, 600, (batch, length))
        first = engines[0]("generate", prompts, count)[0]
        engines[1]("generate", prompts, 1)
        times = np.array(
            [[call("generate", prompts, count)[0] for call in engines] for _ in range(args.repeats)]
        )
        ours, theirs = (batch * max(length, count) / times.T).tolist()
        ratio = statistics.median(ours) / statistics.median(theirs)
        row(name, spread(ours), spread(theirs), f"{ratio:.2f}", f"{first - times[:, 0].min():.0f}")


def speculate(call: Callable[..., Any], args: argparse.Namespace) -> None:
    row("task", "draft", "tokens/s", "over plain", "guesses accepted", "same tokens")
    row(*["---"] * 6)
    for task in SPECULATION:
        rates: dict[str, list[float]] = {
            name: [] for name in ("plain", "lookup 4", "lookup 7", "model")
        }
        results = {}
        for repeat in range(args.repeats + 1):
            for draft in rates:
                count = args.tokens if repeat else 2  # the first round only compiles
                call("speculate", task, draft, count, True)
                seconds, results[draft], _ = call("speculate", task, draft, count, False)
                rates[draft] += [count / seconds] if repeat else []
        for draft, (tokens, accepted, drafted) in results.items():
            gain = statistics.median(rates[draft]) / statistics.median(rates["plain"])
            same = "yes" if tokens == results["plain"][0] else "no"
            row(task, draft, spread(rates[draft]), f"{gain:.2f}", f"{accepted} of {drafted}", same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a Hugging Face folder")
    parser.add_argument("--draft", help="the draft model (default: the model itself)")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["peers", "speculation"])
    args = parser.parse_args()
    with process(Jaxslide, args.model, args.dtype, args.draft) as ours:
        if args.only != "speculation":
            with process(Transformers, args.model, args.dtype) as theirs:
                compare([ours, theirs], args)
            print()
        if args.only != "peers":
            speculate(ours, args)


if __name__ == "__main__":
    main()
