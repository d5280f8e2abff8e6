"""The figures that end a reply."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from jaxslide.core.terminal import size
from jaxslide.engine.request import Reply

_ENDINGS = {
    "length": "Cut off by --max-new-tokens.",
    "cache_full": "Cut off at the model's context limit.",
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

    def figures(self, reply: Reply, cache_bytes: int, has_draft: bool) -> dict[str, Any]:
        first, *rest = self.arrivals or [time.perf_counter()]
        tokens_after_first_piece = len(reply.tokens) * len(rest) / (len(rest) + 1)
        return {
            "finish_reason": reply.finish_reason.name.lower(),
            "prompt_tokens": reply.prompt_tokens,
            "new_tokens": len(reply.tokens),
            "seconds_to_first_token": first - self.began,
            "tokens_per_second": tokens_after_first_piece / (rest[-1] - first) if rest else None,
            "cache_bytes": cache_bytes,
            "acceptance_rate": reply.accepted / max(reply.drafted, 1) if has_draft else None,
        }


def summary(figures: dict[str, Any]) -> str:
    """`Report.figures` in one line."""
    rate, acceptance = figures["tokens_per_second"], figures["acceptance_rate"]
    parts = [
        f"{figures['new_tokens']} tokens" + (f" at {rate:.1f} tokens/s" if rate else ""),
        f"prompt {figures['prompt_tokens']} tokens",
        f"first token after {figures['seconds_to_first_token']:.1f} s",
        f"cache {size(figures['cache_bytes'])}",
    ]
    if acceptance is not None:
        parts.append(f"draft acceptance {acceptance:.0%}")
    ending = _ENDINGS.get(figures["finish_reason"], "")
    return f"[{', '.join(parts)}] {ending}".rstrip()
