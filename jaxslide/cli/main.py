"""Arguments in, exit status out. Commands are imported on demand, so `--help` needs no JAX."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxslide import __version__
from jaxslide.cli.terminal import notice

_SOURCE = "a hub id (owner/name[@revision]), a Hugging Face folder or an Orbax folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        notice(f"{self.prog}: {message}\nSee `{self.prog} --help`.")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        importlib.import_module(f"jaxslide.cli.{args.command}").run(args)
    except KeyboardInterrupt:
        notice("\nInterrupted.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        notice(f"jaxslide: {error}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxslide", description="Gemma 3 in JAX, exact at any length.")
    parser.add_argument("--version", action="version", version=f"jaxslide {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("generate", "Stream the reply to one prompt.", _generate),
        ("chat", "Hold a conversation.", _chat),
        ("convert", "Write a checkpoint in another format.", _convert),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
    return parser


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="the prompt (default, or -: standard input)")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--json", action="store_true", help="print one JSON object instead of streaming")
    _model(parser)
    _decoding(parser)


def _chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", metavar="DIR", help="continue a conversation stored by /save")
    _model(parser)
    _decoding(parser)


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help=_SOURCE)
    add("destination", metavar="DST", help="the folder to write")
    add("--to", choices=["orbax", "hf"], default="orbax", help="the format (default: orbax)")
    add("--dtype", help="float32 or bfloat16 (default: as stored)")
    add("--verify", action="store_true", help="read the result back and compare every tensor")
    add("--overwrite", action="store_true", help="replace the checkpoint at DST")


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="SRC", required=True, help=_SOURCE)
    add("--dtype", help="float32 or bfloat16 (default: what suits the device)")


def _decoding(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reply").add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="default: %(default)s")
    add("--stop", action="append", default=[], metavar="TEXT", help="end at this text; repeatable")
    add("--draft", metavar="SRC", help="speculate with a smaller model, or with `lookup`")
    add("--draft-tokens", type=int, default=4, metavar="N", help="guesses a step (default: 4)")

    add = parser.add_argument_group("sampling (defaults come from the checkpoint)").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that sum to P")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable (default: random)")
