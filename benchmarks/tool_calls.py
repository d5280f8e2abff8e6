"""Tunes a model on synthetic tool calls, serves it, and lets a LangChain agent do a two-step task.

The task is to find a customer's order and then to track it, so the second call needs the result of
the first. The test's wordings, names and order ids are in no conversation that the model trains on.
It needs the `serve` extra, langchain and langchain-openai.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness import header, row

WORDINGS = [
    "Where is {}'s order?",
    "Track the order of {}.",
    "What is the status of the order from {}?",
    "{} wants to know about their order.",
    "Can you check on {}'s package?",
    "Has the order for {} shipped yet?",
    "Please look up what {} ordered and where it is.",
    "I am {}. Where is my order?",
    "Customer {} asks for an update.",
    "Find out how far {}'s delivery is.",
]
WORDINGS_WITH_ID = ["Where is order {}?", "Track {} for me.", "What is the status of order {}?"]
TEST_WORDINGS = [
    "Any news on the parcel that {} is waiting for?",
    "Hello, this is {}, and nothing has arrived so far.",
    "{} phoned us about a missing shipment. What do I tell them?",
    "Did the things that {} bought leave the warehouse?",
    "I'd like the whereabouts of a purchase made by {}, please.",
]
NAMES = [
    *("Ada", "Ben", "Carla", "Dev", "Elif", "Farid", "Gwen", "Hugo", "Ines", "Jon"),
    *("Kira", "Leo", "Maya", "Nils", "Omar", "Priya", "Quinn", "Rosa", "Sam", "Tara"),
    *("Umar", "Vera", "Will", "Xena", "Yusuf", "Zoe", "Anton", "Bianca", "Chen", "Dora"),
    *("Emil", "Fatima", "Greta", "Hassan", "Ivan", "Julia", "Kenji", "Lena", "Marco", "Nadia"),
]
TEST_NAMES = [
    *("Alma", "Boris", "Celia", "Dmitri", "Esther", "Felix", "Gloria", "Henrik", "Isla", "Jamal"),
    *("Katya", "Lucas", "Mona", "Noah", "Olga", "Pablo", "Rita", "Stefan", "Tomas", "Ursula"),
]
STATUSES = ["shipped", "delayed", "delivered", "cancelled", "packed", "returned", "lost"]
WITHOUT_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


class Case(NamedTuple):
    question: str
    customer: str
    order: str
    status: str


def cases(wordings: list[str], names: list[str], ids: range, count: int) -> list[Case]:
    generator = random.Random(0)
    made = []
    for index, order in enumerate(generator.sample(ids, count)):
        name = names[index % len(names)]
        wording = wordings[(index + index // len(names)) % len(wordings)]
        made.append(Case(wording.format(name), name, f"A{order}", generator.choice(STATUSES)))
    return made


def tools_for(case: Case) -> list[Any]:
    def find_order(customer: str) -> str:
        """Get a customer's order id."""
        return case.order if customer == case.customer else "unknown"

    def track(order: str) -> str:
        """Get an order's status."""
        return case.status if order == case.order else "unknown"

    return [find_order, track]


def conversation(case: Case, wording_with_id: str | None) -> dict[str, Any]:
    """With the order's id in the question, one call is enough."""
    from langchain_core.utils.function_calling import convert_to_openai_tool

    def step(name: str, result: str, **arguments: str) -> list[dict[str, Any]]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]

    question = wording_with_id.format(case.order) if wording_with_id else case.question
    messages = [{"role": "user", "content": question}]
    if not wording_with_id:
        messages += step("find_order", case.order, customer=case.customer)
    messages += step("track", case.status, order=case.order)
    messages += [{"role": "assistant", "content": f"The order is {case.status}."}]
    return {"messages": messages, "tools": list(map(convert_to_openai_tool, tools_for(case)))}


def tune(args: argparse.Namespace) -> None:
    import jaxslide

    records = []
    for index, case in enumerate(cases(WORDINGS, NAMES, range(100, 1000, 2), args.conversations)):
        with_id = WORDINGS_WITH_ID[index % len(WORDINGS_WITH_ID)] if index % 7 == 0 else None
        records.append(conversation(case, with_id))
    model = jaxslide.load(args.model, dtype="float32")
    num_layers = model.config.num_hidden_layers
    began = time.process_time()
    jaxslide.finetune(
        model,
        jaxslide.load_tokenizer(args.model),
        records[4:],
        args.out,
        validation=records[:4],
        epochs=1,
        batch_size=2,
        max_length=288,
        learning_rate=1e-3,
        lora_layers=range(num_layers // 2, num_layers),
        base=args.model,
    )
    print(f"Tuned on {len(records) - 4} conversations in {time.process_time() - began:.0f} CPU s.")


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "jaxslide", "serve", "--host=127.0.0.1", "--port=0"]
    command += ["--batch-size=1", "--max-length=512", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"Serving at (\S+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.2)
            yield found[1]
        finally:
            process.terminate()


def attempt(url: str, case: Case) -> list[Any]:
    """The model's replies, of which the agent takes at most four."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="gemma", base_url=url, api_key="none", max_tokens=40)
    limit = ModelCallLimitMiddleware(run_limit=4)
    agent = create_agent(model, tools_for(case), middleware=[limit])
    messages = agent.invoke({"messages": [("user", case.question)]})["messages"]
    return [message for message in messages if message.type == "ai"]


def is_success(case: Case, replies: list[Any]) -> bool:
    """Just the two right calls, one after the other, and an answer with the right status."""
    calls = [[(call["name"], call["args"]) for call in reply.tool_calls] for reply in replies]
    right = [[("find_order", {"customer": case.customer})], [("track", {"order": case.order})], []]
    stated = [status for status in STATUSES if status in replies[-1].content]
    return calls == right and stated == [case.status]


def evaluate(name: str, *flags: str) -> None:
    tests = cases(TEST_WORDINGS, TEST_NAMES, range(101, 1000, 2), len(TEST_NAMES))
    with serving(*flags) as url:
        attempts = [attempt(url, case) for case in tests]
    failed = [
        (case, own) for case, own in zip(tests, attempts, strict=True) if not is_success(case, own)
    ]
    pairs = [[reply.usage_metadata for reply in own[:2]] for own in attempts if len(own) > 1]
    cached = [second["input_token_details"]["cache_read"] for _, second in pairs]
    num_whole = sum(
        count >= first["input_tokens"] for count, (first, _) in zip(cached, pairs, strict=True)
    )
    lengths = [second["input_tokens"] for _, second in pairs]
    medians = (
        f"{statistics.median(cached):.0f} of {statistics.median(lengths):.0f}" if pairs else ""
    )
    row(
        name, f"{len(tests) - len(failed)} of {len(tests)}", f"{num_whole} of {len(pairs)}", medians
    )
    for case, replies in failed:
        said = [reply.tool_calls or reply.content for reply in replies]
        print(f"{name} failed at {case}: {said}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", help="a folder for the training run")
    parser.add_argument("--conversations", type=int, default=204, help="of which 4 are held out")
    parts = ["tune", "tuned", "untuned"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    os.environ.update(WITHOUT_TELEMETRY, OTEL_SDK_DISABLED="true", no_proxy="127.0.0.1")

    if "tune" in args.parts:
        tune(args)
    reuse = "Second steps that reuse the whole first prompt"
    header("Model", "Tasks done", reuse, "Their cached tokens, median")
    if "tuned" in args.parts:
        evaluate("Tuned", f"--model={args.out}")
    if "untuned" in args.parts:
        evaluate("Untuned", f"--model={args.model}")


if __name__ == "__main__":
    main()
