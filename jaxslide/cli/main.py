"""Arguments in, exit status out. Commands are imported on demand, so `--help` needs no JAX."""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from jaxslide import __version__
from jaxslide.cli.errors import explain, report_warning
from jaxslide.core.devices import DEVICES
from jaxslide.core.terminal import notice

_SOURCE = "a hub id (owner/name[@revision]), a Hugging Face or Orbax folder, or a GGUF file"
# Those of core/quantization.py, which imports JAX.
_SCHEMES, _CACHE_SCHEMES = ["int8", "int4"], ["int8"]
_SIZES = "270m, 1b, 4b, 12b or 27b"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        notice(f"{self.prog}: {message}\nSee `{self.prog} --help`.")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = report_warning
            importlib.import_module(f"jaxslide.cli.{args.command}").run(args)
    except KeyboardInterrupt:
        notice("\nInterrupted.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        notice(f"jaxslide: {explain(error, args.command)}")
        return 1
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxslide", description="Gemma 3 in JAX, exact at any length.")
    parser.add_argument("--version", action="version", version=f"jaxslide {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("generate", "Stream the reply to one prompt.", _generate),
        ("chat", "Hold a conversation.", _chat),
        ("batch", "Answer a file of prompts. Run the same command again to resume.", _batch),
        ("serve", "Serve OpenAI's API over HTTP.", _serve),
        ("convert", "Write a checkpoint in another format.", _convert),
        ("finetune", "Train on a file. Run the same command again to resume.", _finetune),
        ("plan", "Say whether a model and a context fit a device, from the config alone.", _plan),
        ("bench", "Check exactness and measure speed on this device.", _bench),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
    return parser


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="the prompt (default, or -: standard input)")
    files = "add a file's text, or with - standard input, to the prompt; repeatable"
    add("--file", action="append", default=[], metavar="FILE", help=files)
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--json", action="store_true", help="print one JSON object instead of streaming")
    _hosts(parser)
    _model(parser)
    _decoding(parser)


def _chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", metavar="DIR", help="continue a conversation stored by /save")
    _model(parser)
    _decoding(parser)


def _batch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="JSON Lines, each with a `prompt` or `messages`")
    add("output", metavar="OUT", help="JSON Lines: the same records, each with a `reply`")
    add("--raw", action="store_true", help="continue each prompt, without the chat template")
    add("--overwrite", action="store_true", help="start afresh, replacing OUT")
    _model(parser)
    _engine(parser)
    _decoding(parser, seed=0)


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $JAXSLIDE_API_KEY)")
    add("--name", help="the model's name in the API (default: that of --model)")
    waiting = "requests that may wait for a slot (default: %(default)s)"
    add("--max-queue", type=int, default=256, metavar="N", help=waiting)
    _model(parser)
    _engine(parser)
    _speed(parser.add_argument_group("decoding").add_argument)
    _vision(parser.add_argument_group("images").add_argument)


def _engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--batch-size", type=_positive, default=8, metavar="N", help="slots (default: 8)")
    add("--max-length", type=_positive, metavar="N", help="prompt and reply (default: 4096 tokens)")
    memory = "for reusing prefixes; 0 reuses none (default: 1, or four snapshots)"
    add("--prefix-memory", type=_gibibytes, metavar="GIB", help=memory)


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected a count of at least 1, not {text}")
    return int(text)


def _gibibytes(text: str) -> int:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"expected a number of GiB, such as 0.5, not {text}")
    return round(float(text) * 2**30)


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help=_SOURCE)
    add("destination", metavar="DST", help="the folder to write, or gs://bucket/folder")
    add("--to", choices=["orbax", "hf", "peft"], default="orbax", help="default: orbax")
    add("--adapter", metavar="SRC", help="a LoRA adapter to include")
    add("--dtype", help="float32 or bfloat16 (default: as stored)")
    add("--quantize", choices=_SCHEMES, help="store the decoder's matrices in 8 or 4 bits")
    add("--verify", action="store_true", help="read the result back and compare every tensor")
    add("--overwrite", action="store_true", help="replace the checkpoint at DST")
    _tokenizer(add)


def _finetune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", required=True, help="JSON Lines, JSON, CSV, Parquet or text")
    add("--out", metavar="DIR", required=True, help="for the result and checkpoints; may be gs://")
    add("--validation", metavar="FILE", help="default: a tenth of the data, up to 64 examples")
    add("--overwrite", action="store_true", help="start afresh, replacing the run in DIR")
    _hosts(parser)
    _model(parser)
    group = parser.add_argument_group("training")
    add = group.add_mutually_exclusive_group().add_argument
    add("--steps", type=int, default=200, metavar="N", help="optimizer steps (default: 200)")
    add("--epochs", type=float, metavar="X", help="passes over the data, in place of --steps")
    add = group.add_argument
    for flag, default, meaning in (
        ("--batch-size", 4, "examples in a step"),
        ("--microbatches", 1, "slices that a batch is computed in, to save memory"),
        ("--max-length", 1024, "tokens in an example"),
        ("--lora-rank", 8, "0 trains every weight"),
        ("--save-every", 50, "steps between validations and checkpoints"),
        ("--seed", 0, "for the adapter and the order of the data"),
    ):
        add(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    rates = "default: 3e-4, or 2e-5 without LoRA or with DPO"
    add("--learning-rate", type=float, metavar="X", help=rates)
    add("--lora-layers", type=_layers, metavar="LIST", help="such as 0,4,12-17 (default: all)")
    projections = "such as q_proj,v_proj (default: all seven)"
    add("--lora-projections", type=_names, metavar="LIST", help=projections)
    pairs = "for records with `chosen` and `rejected` (default: 0.1)"
    add("--dpo-beta", type=float, metavar="X", help=pairs)


def _plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="SRC", required=True, help=f"{_SIZES}, or {_SOURCE}")
    add("--context", type=int, metavar="N", required=True, help="tokens in a row, reply included")
    add("--batch-size", type=int, default=1, metavar="B", help="rows (default: 1)")
    add("--device", type=str.lower, choices=DEVICES, default="v5e", help="default: v5e")
    add("--mesh", type=_mesh, default=(1, 1), metavar="DATA,MODEL", help="default: one device")
    add("--dtype", help="float32 or bfloat16 (default: what suits the device)")
    add("--quantize", choices=_SCHEMES, help="weights in 8 or 4 bits")
    add("--quantize-cache", choices=_CACHE_SCHEMES, help="keys and values in 8 bits")
    add("--vision", action="store_true", help="count the published vision tower too")
    add("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sources = f"{_SIZES} for random weights, or {_SOURCE}"
    add("--model", metavar="SRC", help=f"{sources} (default: 4b, or 270m on a CPU)")
    add("--mesh", type=_mesh, default=(1, 1), metavar="DATA,MODEL", help="default: one device")
    add("--minutes", type=float, default=5, metavar="M", help="start nothing later (default: 5)")
    add("--json", action="store_true", help="print one JSON object, and progress as notices")


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="SRC", help=f"{_SOURCE} (default: the bundled demo)")
    add("--adapter", metavar="SRC", help="a LoRA adapter to apply")
    _tokenizer(add)
    add("--dtype", help="float32 or bfloat16 (default: what suits the device)")
    add("--quantize", choices=_SCHEMES, help="round the weights to 8 or 4 bits while loading")
    add("--mesh", type=_mesh, metavar="DATA,MODEL", help="default: a layout over all devices")
    kernels = ["portable", "ragged", "splash", "cudnn"]
    add("--attention", choices=kernels, default="portable", help="default: portable")


def _tokenizer(add: Callable[..., object]) -> None:
    add("--tokenizer", metavar="SRC", help="take the tokenizer from another model")
    add("--chat-template", metavar="NAME", help="use this template: gemma3, or a Jinja file")


def _hosts(parser: argparse.ArgumentParser) -> None:
    meaning = "join several hosts: auto (Cloud TPU, Slurm, MPI), or FIRST_HOST:PORT,COUNT,INDEX"
    parser.add_argument("--hosts", type=_cluster, metavar="SPEC", help=meaning)


def _cluster(text: str) -> str | tuple[str, int, int]:
    if text == "auto":
        return text
    match = re.fullmatch(r"([^,\s]+:\d{1,5}), ?(\d+), ?(\d+)", text)
    if not match or int(match[3]) >= int(match[2]):
        raise argparse.ArgumentTypeError(
            "expected auto, or the first host's address, the number of hosts and this one's index "
            f"from 0, such as 10.0.0.2:8476,4,0, not {text}"
        )
    return match[1], int(match[2]), int(match[3])


def _mesh(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*) ?[,x] ?([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected two counts of devices, such as 1,8, not {text}")
    return int(match[1]), int(match[2])


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a token id and a number, such as 107=-100, not {text}"
        ) from None


def _layers(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r" ?(\d{1,3})(?:-(\d{1,3}))?", part)) or (
            int(match[1]) > int(match[2] or match[1])
        ):
            raise argparse.ArgumentTypeError(f"expected layers such as 0,4,12-17, not {text}")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return layers


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _speed(add: Callable[..., object]) -> None:
    add("--draft", metavar="SRC", help="speculate with a smaller model, or with `lookup`")
    add("--draft-tokens", type=int, default=4, metavar="N", help="guesses a step (default: 4)")
    add("--quantize-cache", choices=_CACHE_SCHEMES, help="keep keys and values in 8 bits")


def _vision(add: Callable[..., object]) -> None:
    add("--vision", action="store_true", help="load the vision tower, to take images")
    add("--pan-and-scan", action="store_true", help="also show crops of a long or tall image")


def _decoding(parser: argparse.ArgumentParser, seed: int | None = None) -> None:
    add = parser.add_argument_group("reply").add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="default: %(default)s")
    add("--stop", action="append", default=[], metavar="TEXT", help="end at this text; repeatable")
    add("--min-new-tokens", type=int, default=0, metavar="N", help="do not stop before this many")
    add("--json-schema", metavar="SCHEMA", help="reply in JSON that fits a schema: a file, or JSON")
    _speed(add)

    add = parser.add_argument_group("images").add_argument
    add("--image", action="append", default=[], metavar="FILE", help="goes first; repeatable")
    _vision(add)

    add = parser.add_argument_group("sampling (defaults come from the checkpoint)").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that sum to P")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--presence-penalty", type=float, metavar="X", help="lowers tokens that the reply has")
    add("--frequency-penalty", type=float, metavar="X", help="lowers them by X for each use")
    biases = "add X to the logit of token ID; repeatable"
    add("--logit-bias", type=_bias, action="append", default=[], metavar="ID=X", help=biases)
    repeatable = f"makes sampling repeatable (default: {'random' if seed is None else seed})"
    add("--seed", type=int, default=seed, metavar="N", help=repeatable)
