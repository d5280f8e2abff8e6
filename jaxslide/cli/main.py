"""Arguments in, exit status out. Commands are imported on demand, so `--help` needs no JAX."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from jaxslide.cli.errors import explain, report_warning
from jaxslide.cli.parser import build_parser
from jaxslide.core.terminal import notice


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
