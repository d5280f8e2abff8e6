"""The figures that end a reply."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from jaxslide.cli.terminal import size
from jaxslide.decoding.generate import FinishReason, Generation

_ENDINGS = {
    FinishReason.LENGTH: "Cut off by --max-new-tokens.",
    FinishReason.CACHE_FULL: "Cut off at the model's context limit.",
}


class Report:
    """Times a reply. The wait for the first piece includes compilation; the rate does not."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.arrivals: list[float] = []

    def timed(self, pieces: Iterable[Any]) -> Iterator[Any]:
        for piece in pieces:
            self.arrivals.append(time.perf_counter())
            yield piece

    def figures(self, out: Generation) -> dict[str, Any]:
        first, *rest = self.arrivals or [time.perf_counter()]
        length = int(out.lengths[0])
        after_first = length * len(rest) / (len(rest) + 1)
        return {
            "finish_reason": FinishReason(int(out.finish_reason[0])).name.lower(),
            "prompt_tokens": int(out.cache.lengths[0]) - length,
            "new_tokens": length,
            "seconds_to_first_token": first - self.began,
            "tokens_per_second": after_first / (rest[-1] - first) if rest else None,
            "cache_bytes": out.cache.nbytes,
            "acceptance_rate": None if out.draft is None else float(out.acceptance_rate),
        }

    def summary(self, out: Generation) -> str:
        figures = self.figures(out)
        rate, acceptance = figures["tokens_per_second"], figures["acceptance_rate"]
        parts = [
            f"{figures['new_tokens']} tokens" + (f" at {rate:.1f} tokens/s" if rate else ""),
            f"prompt {figures['prompt_tokens']} tokens",
            f"first token after {figures['seconds_to_first_token']:.1f} s",
            f"cache {size(figures['cache_bytes'])}",
        ]
        if acceptance is not None:
            parts.append(f"draft acceptance {acceptance:.0%}")
        ending = _ENDINGS.get(FinishReason(int(out.finish_reason[0])), "")
        return f"[{', '.join(parts)}] {ending}".rstrip()
