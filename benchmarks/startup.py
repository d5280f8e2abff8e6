"""The wait before the first token: a second run of the command line, and compiling a deep model."""

import argparse
import dataclasses
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

from harness import Process, header, row, spread

PROMPT = "Once upon a time"
SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

class Printer(TextStreamer):
    def put(self, ids):  # TextStreamer itself would wait for a whole word
        if ids.ndim == 1:
            print(self.tokenizer.decode(ids), flush=True)

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
inputs = tokenizer(sys.argv[2], return_tensors="pt")
model.generate(**inputs, max_new_tokens=512, do_sample=False, streamer=Printer(tokenizer))
"""


class Deep:
    """The source's architecture with the 27B's 62 layers. Compile time hardly depends on width."""

    def __init__(self, source: str) -> None:
        import jaxslide

        model = jaxslide.load(source)
        kinds = (model.config.layer_types * 62)[:62]
        layers = {f"layers_{i}": model.params["layers_0"] for i in range(62)}
        config = dataclasses.replace(model.config, layer_types=kinds)
        self.api, self.model = jaxslide, model.replace(params=model.params | layers, config=config)

    def generate(self) -> list[list[int]]:
        return self.api.generate(self.model, [[2, 3]], max_new_tokens=1).tokens.tolist()


def compare(args: argparse.Namespace) -> None:
    flags = ["--model", args.model, "--raw", "--temperature", "0"]
    commands = {"jaxslide generate": ["-m", "jaxslide", "generate", PROMPT, *flags]}
    if importlib.util.find_spec("torch"):
        commands["A transformers script"] = ["-c", SCRIPT, args.model, PROMPT]
    with tempfile.TemporaryDirectory() as caches:
        turns = [
            [_first_byte(command, caches) for command in commands.values()]
            for _ in range(args.repeats + 1)
        ]
    header("To the first token", "First run, s", "Later runs, s")
    for name, (first, *later) in zip(commands, zip(*turns, strict=True), strict=True):
        row(name, f"{first:.1f}", spread(later))
    with Process(Deep, args.model) as call:
        first, second = (call("generate").seconds for _ in range(2))
    print(f"\nCompiling prefill and decoding for 62 layers: {first - second:.0f} s")


def _first_byte(arguments: list[str], caches: str) -> float:
    start, variables = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": caches}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], env=variables, **streams) as program:
        if not program.stdout.read(1):
            raise RuntimeError(f"No output from {arguments}.")
        seconds = time.perf_counter() - start
        program.kill()
    return seconds
