"""Text as editors and shells save it."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from jaxslide.core.limits import MAX_CHARACTERS

_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(file: io.BufferedReader, name: str) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, with the mark dropped and line ends made `\\n`."""
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            if number == 1 and line.startswith("version https://git-lfs"):
                raise ValueError(f"{name} is a Git LFS pointer, not the file. Run `git lfs pull`.")
            if "\0" in line:
                raise ValueError(
                    f"{name}, line {number}: this has NUL bytes, so it is not text, or is UTF-16 "
                    "without a byte-order mark. Save it as UTF-8."
                )
            if not line.isascii() and _UNDECODED.search(line):
                raise ValueError(f"{name}, line {number}: this is not UTF-8. Save it as UTF-8.")
            yield line
    except UnicodeError:
        raise ValueError(f"{name} is cut or damaged UTF-16. Save it again, as UTF-8.") from None


def read_text(file: BinaryIO, name: str) -> str:
    data = file.read(MAX_CHARACTERS + 1)
    if len(data) > MAX_CHARACTERS:
        raise ValueError(f"{name} is over the limit of {MAX_CHARACTERS >> 20} MiB for a prompt.")
    return "".join(read_lines(io.BufferedReader(io.BytesIO(data)), name))
