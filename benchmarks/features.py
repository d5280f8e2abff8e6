"""What each feature costs or gains, beside plain greedy decoding in the same process."""

import argparse
import statistics
from typing import Any

from harness import Process, header, row, spread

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


class Features:
    """`prepare` does what should not be timed, and `run` the rest."""

    def __init__(self, source: str, draft: str | None) -> None:
        import jaxslide

        self.api, self.model = jaxslide, jaxslide.load(source)
        self.tokenizer = jaxslide.load_tokenizer(source)
        small = jaxslide.load(draft) if draft else self.model.quantized("int4")
        self.drafts = {
            "LookupDraft(4)": jaxslide.LookupDraft(4),
            "LookupDraft(7)": jaxslide.LookupDraft(7),
            "ModelDraft": jaxslide.ModelDraft(small),
        }

    def prepare(self, task: str, variant: str, count: int) -> None:
        api, model, tokenizer = self.api, self.model, self.tokenizer
        options: dict[str, Any] = {"max_new_tokens": count, "stop_tokens": ()}
        self.figures = ""
        if task == "whole call":
            prompt = [{"role": "user", "content": "Tell me about Rome."}]
            chat = api.Chat(model, tokenizer, **options)
            self.work = {
                "plain": lambda: self._generate([api.encode(tokenizer, prompt)], **options),
                "stream": lambda: list(api.stream(model, tokenizer, prompt, **options)),
                "Chat": lambda: list(chat.stream(prompt[0]["content"])),
            }[variant]
            return
        prompt = api.encode(tokenizer, SPECULATION.get(task, PARAGRAPH * 2))
        prompt = prompt if task in SPECULATION else prompt[:128]
        capacity = min(32768 if "32K" in variant else 1024, model.config.max_position_embeddings)
        cache = model.init_cache(1, capacity, quantize="int8" if "int8" in variant else None)
        draft = self.drafts.get(variant)
        start = api.generate(model, [prompt], max_new_tokens=0, cache=cache, draft=draft)
        start.cache.lengths.block_until_ready()
        # Greedy text from a small model loops, which would hand the lookup an easy win.
        if task == "new text" or "top-k" in variant:
            options["sampler"] = api.Sampler(top_k=64, top_p=0.95)
        options |= {"cache": start.cache, "draft": start.draft, "donate": True}
        self.work = lambda: self._generate([[]], **options)

    def _generate(self, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        out = self.api.generate(self.model, prompts, **options)
        if out.draft:
            self.figures = f"{out.accepted[0]} of {out.drafted[0]} guesses accepted"
        return out.tokens.tolist()

    def run(self) -> tuple[Any, str]:
        return self.work(), self.figures


DRAFTS = ["LookupDraft(4)", "LookupDraft(7)", "ModelDraft"]
TASKS = {
    "from position 128": ["32K cache, not 1K", "int8 cache", "top-k 64, top-p 0.95"],
    "whole call": ["stream", "Chat"],
    **dict.fromkeys(SPECULATION, DRAFTS),
}


def compare(args: argparse.Namespace, count: int = 64) -> None:
    header("Task", "Variant", "Tokens/s", "Over plain", "Notes")
    with Process(Features, args.model, args.draft) as call:
        for task, variants in TASKS.items():
            rates: dict[str, list[float]] = {name: [] for name in ("plain", *variants)}
            results = {}
            for turn in range(args.repeats + 1):
                for variant in rates:
                    call("prepare", task, variant, count if turn else 2)  # the first only compiles
                    seconds, results[variant], _ = call("run")
                    rates[variant] += [count / seconds] if turn else []
            for variant, (tokens, notes) in results.items():
                if variant in DRAFTS and tokens != results["plain"][0]:
                    notes += "; other tokens than plain decoding"
                gain = statistics.median(rates[variant]) / statistics.median(rates["plain"])
                row(task.capitalize(), variant, spread(rates[variant]), f"{gain:.2f}", notes)
