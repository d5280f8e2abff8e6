"""Reading files as people save them.

`read_text` gives a whole file as one prompt. `read_records` gives the records of a file of prompts
or of training data, in JSON, CSV, Parquet or plain text. It goes by a file's contents as well as by
its name, and each error says which line is at fault.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm.auto import tqdm

from jaxslide.core.limits import MAX_CHARACTERS
from jaxslide.text.tables import find_header, read_rows
from jaxslide.text.values import TOO_DEEP

Records = Iterator[tuple[str, Any]]
"""Pairs of a place in the file, such as "line 3", and the record that is there."""

_FORMATS = "JSON Lines, a JSON array, CSV, Parquet or plain text"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_UNREADABLE_SUFFIX = re.compile(r"\.(arrow|feather|xlsx|xls|ods|gz|bz2|xz|zst|zip)")
_HEAD_LINES = 20  # so many lines that are not blank show what kind of file this is
_SECONDS_BEFORE_PROGRESS = 1

_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte
_START_OF_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_QUOTED_KEY = re.compile(r"""["'](\w+)["']\s*:""")
_START_OF_RECORD = re.compile(rf"\s*(\[\s*)?(\{{\s*)?{_QUOTED_KEY.pattern}")


class Contents(NamedTuple):
    """What a file is expected to hold, such as prompts or training examples.

    Attributes:
        is_record: Says whether fields of these names make a record.
        is_surely_record: The same, but false for names that ordinary prose could begin with.
        columns: Examples of such names, for an error.
        read_plain_text: Splits a file that has no fields into records.
    """

    is_record: Callable[[list[str]], object]
    is_surely_record: Callable[[list[str]], object]
    columns: str
    read_plain_text: Callable[[Path, Iterable[str]], Records]


def read_text(file: BinaryIO, name: str) -> str:
    """The whole of a file that holds one prompt. Errors call it `name`."""
    data = file.read(MAX_CHARACTERS + 1)
    if len(data) > MAX_CHARACTERS:
        raise ValueError(f"{name} is over the limit of {MAX_CHARACTERS >> 20} MiB for a prompt.")
    return "".join(_read_lines(io.BufferedReader(io.BytesIO(data)), name))


def read_records(path: Path, contents: Contents) -> Records:
    """Read one record at a time, with a progress bar if the file takes a while."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"{path} is not a file. Give {_FORMATS}.")
    if _UNREADABLE_SUFFIX.fullmatch(path.suffix.lower()):
        raise ValueError(f"{path} is not {_FORMATS}. Convert it first.")
    with path.open("rb") as file:
        if file.peek(5).startswith(b"PAR1\x15"):
            yield from _parquet_records(path)
            return
        size = path.stat().st_size or None  # a pipe has none
        with _progress(total=size, unit="B", unit_scale=True) as bar:
            for record in _text_records(path, _read_lines(file, str(path)), contents):
                yield record
                position = file.tell() if size and not file.closed else bar.n
                bar.update(position - bar.n)


def _progress(*arguments: Any, **options: Any) -> tqdm:
    return tqdm(*arguments, desc="Reading", delay=_SECONDS_BEFORE_PROGRESS, **options)


def _read_lines(file: io.BufferedReader, name: str) -> Iterator[str]:
    """Decode UTF-8, or UTF-16 that has a byte-order mark. Every line ends in a plain newline."""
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


def _text_records(path: Path, lines: Iterator[str], contents: Contents) -> Records:
    """Choose the reader, by the file's suffix and its first lines."""
    head = _take_head(lines)
    lines = itertools.chain(head, lines)
    suffix = path.suffix.lower()

    if suffix == ".parquet":
        raise ValueError(f"{path} is not Parquet, in spite of its name. Rename or fetch it again.")
    if suffix in _TABLE_SUFFIXES:
        header = find_header(head, contents.is_record, tabs_first=suffix == ".tsv")
        if not header:
            raise ValueError(
                f"{path} has no header row with columns such as {contents.columns}. It begins "
                f"with {''.join(head).strip()[:60]!r}. Add or rename the header."
            )
        return read_rows(path, header, lines)
    if suffix in _JSON_SUFFIXES or _START_OF_JSON.match("".join(line[:999] for line in head)):
        return _JsonReader(path, lines).records()

    header = find_header(head[:1], contents.is_record, tabs_first=True)
    if header and len(header.names) > 1 and contents.is_surely_record(header.names):
        return read_rows(path, header, lines)  # a spreadsheet's "Text" formats end in .txt
    for number, line in enumerate(head, 1):
        if _START_OF_RECORD.match(line) and contents.is_record(_QUOTED_KEY.findall(line)):
            raise ValueError(
                f"{path}, line {number}: this looks like a record, in a file that does not begin "
                "as JSON. Remove any comment or title before it, and use double quotes."
            )
    return contents.read_plain_text(path, lines)


def _take_head(lines: Iterator[str]) -> list[str]:
    head = []
    num_with_text = 0
    for line in lines:
        head.append(line)
        if line.strip():
            num_with_text += 1
        if num_with_text == _HEAD_LINES:
            break
    return head


class _JsonReader:
    """Reads the values of an array, or of a sequence such as JSON Lines, without holding all."""

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        self._path = path
        self._lines = lines
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._offset = 0  # where the part of the buffer that is not yet parsed begins
        self._line = 1  # the number of the line at that offset

    def records(self) -> Records:
        is_in_array = self._skip_to_value() == "["
        if is_in_array:
            self._move_to(self._offset + 1)
        while character := self._skip_to_value():
            if is_in_array and character == "]":
                is_in_array = False
                self._move_to(self._offset + 1)
            else:
                place = f"line {self._line}"
                yield place, self._parse_value()
        if is_in_array:
            raise self._error("The array has no closing ].")

    def _skip_to_value(self) -> str:
        """Move past commas and space, and return the next character, or "" at the end."""
        while True:
            gap = _BETWEEN_RECORDS.match(self._buffer, self._offset)
            assert gap is not None  # it may be empty
            self._move_to(gap.end())
            if self._offset < len(self._buffer):
                return self._buffer[self._offset]
            if not self._read_more():
                return ""

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                cause = self._describe(error)
                goes_on_in_next_line = error.pos == len(self._buffer) and self._read_more()
                if not goes_on_in_next_line:
                    raise self._error(cause) from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, offset: int) -> None:
        self._line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a record of many lines is parsed only a few times."""
        unparsed = self._buffer[self._offset :]
        more = io.StringIO()
        for line in self._lines:
            more.write(line)
            if more.tell() > len(unparsed):
                break
        self._buffer = unparsed + more.getvalue()
        self._offset = 0
        return more.tell() > 0

    def _describe(self, error: json.JSONDecodeError) -> str:
        if self._buffer[self._offset] in "#/":
            return "This is a comment, which is not valid JSON. Remove it."
        line = self._line + self._buffer.count("\n", self._offset, error.pos)
        where = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
        return f"This record is not valid JSON ({where})."

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {self._line}: {cause}")


def _parquet_records(path: Path) -> Records:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ValueError(
            f"{path} is Parquet, which needs jaxslide's `parquet` extra. Run `pip install pyarrow`."
        ) from None
    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=256)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(_progress(rows, total=file.metadata.num_rows), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is cut or damaged Parquet ({error}). Fetch it again.") from None


def read_paragraphs(path: Path, lines: Iterable[str]) -> Records:
    """Plain text with a record in each paragraph."""
    for first_number, paragraph in _paragraphs(lines):
        yield f"line {first_number}", "".join(paragraph).rstrip()


def _read_prompt_lines(path: Path, lines: Iterable[str]) -> Records:
    """Plain text with a prompt on each line."""
    paragraphs = list(_paragraphs(lines))
    for first_number, paragraph in paragraphs:
        if len(paragraph) > 1 and len(paragraphs) > 1:
            raise ValueError(
                f"{path}, line {first_number + 1}: This may be a new prompt, or go on with the "
                "line before, since the file has blank lines too. Remove those for a prompt on "
                'each line, or use JSON Lines such as {"prompt": "Hi"}.'
            )
        for number, line in enumerate(paragraph, first_number):
            yield f"line {number}", line.rstrip()


def _paragraphs(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each run of lines that are not blank, with the number of its first line."""
    number = 1
    for has_text, run in itertools.groupby(lines, lambda line: bool(line.strip())):
        its_lines = list(run)
        if has_text:
            yield number, its_lines
        number += len(its_lines)


def _has_prompt(names: list[str]) -> bool:
    return "prompt" in names or "messages" in names


PROMPTS = Contents(
    is_record=_has_prompt,
    is_surely_record=_has_prompt,
    columns="`prompt` or `messages`",
    read_plain_text=_read_prompt_lines,
)
