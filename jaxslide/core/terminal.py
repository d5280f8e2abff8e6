"""Printing results to standard output and notices to standard error, with no escape codes."""

import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, file: TextIO | None = None) -> None:
    """Write at once. A terminal gets control characters spelled out; a pipe gets the exact text."""
    file = file or sys.stdout
    if file.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = file.encoding or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def notice(text: str) -> None:
    show(f"{text}\n", sys.stderr)


def size(num_bytes: float) -> str:
    if num_bytes < 2**20:
        return f"{num_bytes / 2**10:.1f} KiB"
    if num_bytes < 2**30:
        return f"{num_bytes / 2**20:.1f} MiB"
    return f"{num_bytes / 2**30:.1f} GiB"


def as_flag(name: str) -> str:
    """How the command line spells an option, such as --batch-size for batch_size."""
    return f"--{name.replace('_', '-')}"
