"""Files as people save them, read as text or as records: JSON, CSV, Parquet or plain text."""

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


Records = Iterator[tuple[str, Any]]
"""Each record after its place in the file, such as "line 3"."""

_FORMATS = "JSON Lines, a JSON array, CSV, Parquet or plain text"
_JSON = (".json", ".jsonl", ".ndjson")
_OTHER = (".arrow", ".feather", ".xlsx", ".xls", ".ods", ".gz", ".bz2", ".xz", ".zst", ".zip")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_HEAD = 20  # the lines that show what kind of file this is
_SECONDS_BEFORE_PROGRESS = 1


def read_records(path: Path, contents: "Contents") -> Records:
    """Read the file piece by piece, with a progress bar if that takes a while."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"{path} is not a file. Give {_FORMATS}.")
    if path.suffix.lower() in _OTHER:
        raise ValueError(f"{path} is not {_FORMATS}. Convert it first.")
    with path.open("rb") as file:
        if file.peek(5).startswith(b"PAR1\x15"):
            yield from _parquet_records(path)
            return
        size = path.stat().st_size or None  # a pipe has none
        with _progress(total=size, unit="B", unit_scale=True) as bar:
            for record in _text_records(path, read_lines(file, str(path)), contents):
                yield record
                bar.update(file.tell() - bar.n if size and not file.closed else 0)


def _progress(*arguments: Any, **options: Any) -> tqdm:
    return tqdm(*arguments, desc="Reading", delay=_SECONDS_BEFORE_PROGRESS, **options)


def _text_records(path: Path, lines: Iterator[str], contents: "Contents") -> Records:
    head, suffix = [], path.suffix.lower()
    for line in lines:
        head.append(line)
        if line.strip() and sum(bool(each.strip()) for each in head[-1000:]) >= _HEAD:
            break
    lines = itertools.chain(head, lines)

    if suffix == ".parquet":
        raise ValueError(f"{path} is not Parquet, in spite of its name. Rename or fetch it again.")
    if suffix in (".csv", ".tsv"):
        if not (header := find_header(head, contents.is_record, tabs_first=suffix == ".tsv")):
            raise ValueError(
                f"{path} has no header row with columns such as {contents.columns}. It begins "
                f"with {''.join(head).strip()[:60]!r}. Add or rename the header."
            )
        return read_rows(path, header, lines)
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', "".join(line[:999] for line in head)):
        return _json_records(path, lines)
    header = find_header(head[:1], contents.is_record, tabs_first=True)
    if header and len(header.names) > 1 and contents.is_surely_record(header.names):
        return read_rows(path, header, lines)  # a spreadsheet's "Text" formats end in .txt
    for number, line in enumerate(head, 1):
        keys = re.findall(r"""["'](\w+)["']\s*:""", line)
        if re.match(r"""\s*(\[\s*)?(\{\s*)?["']\w+["']\s*:""", line) and contents.is_record(keys):
            raise ValueError(
                f"{path}, line {number}: this looks like a record, in a file that does not begin "
                "as JSON. Remove any comment or title before it, and use double quotes."
            )
    return contents.read_plain_text(path, lines)


def _paragraphs(lines: Iterable[str]) -> Iterator[tuple[tuple[int, ...], tuple[str, ...]]]:
    """The numbers and the lines of each."""
    for is_text, group in itertools.groupby(
        enumerate(lines, 1), lambda line: bool(line[1].strip())
    ):
        if is_text:
            numbers, paragraph = zip(*group, strict=True)
            yield numbers, paragraph


def read_texts(path: Path, lines: Iterable[str]) -> Records:
    for numbers, paragraph in _paragraphs(lines):
        yield f"line {numbers[0]}", "".join(paragraph).rstrip()


def _prompts(path: Path, lines: Iterable[str]) -> Records:
    paragraphs = list(_paragraphs(lines))
    for numbers, paragraph in paragraphs:
        if len(paragraph) > 1 and len(paragraphs) > 1:
            raise ValueError(
                f"{path}, line {numbers[1]}: This may be a new prompt, or go on with the line "
                "before, since the file has blank lines too. Remove those for a prompt on each "
                'line, or use JSON Lines such as {"prompt": "Hi"}.'
            )
        for number, line in zip(numbers, paragraph, strict=True):
            yield f"line {number}", line.rstrip()


class Contents(NamedTuple):
    """What a file is expected to hold.

    Attributes:
        is_record: Whether fields of these names make a record.
        is_surely_record: The same, but false for names that ordinary prose could begin with.
        columns: Examples of such names, for an error.
        read_plain_text: Splits a file that has no fields.
    """

    is_record: Callable[[list[str]], object]
    is_surely_record: Callable[[list[str]], object]
    columns: str
    read_plain_text: Callable[[Path, Iterable[str]], Records]


def _has_prompt(names: list[str]) -> bool:
    return "prompt" in names or "messages" in names


PROMPTS = Contents(_has_prompt, _has_prompt, "`prompt` or `messages`", _prompts)


def _json_records(path: Path, lines: Iterator[str]) -> Records:
    """The values of an array, or of a sequence such as JSON Lines."""
    decoder = json.JSONDecoder()
    text, offset, line = "", 0, 1  # `line` is that of `offset`
    is_first, is_in_array = True, False

    def move_to(position: int) -> None:
        nonlocal offset, line
        offset, line = position, line + text.count("\n", offset, position)

    def read_more() -> bool:
        """Double what is waiting, so that a record of many lines is parsed only a few times."""
        nonlocal text, offset
        more = io.StringIO()
        for each in lines:
            more.write(each)
            if more.tell() > len(text) - offset:
                break
        text, offset = text[offset:] + more.getvalue(), 0
        return more.tell() > 0

    while True:
        gap = _BETWEEN_RECORDS.match(text, offset)
        move_to(gap.end() if gap else offset)
        if offset == len(text):
            if read_more():
                continue
            break
        if (is_first and text[offset] == "[") or (is_in_array and text[offset] == "]"):
            is_first, is_in_array = False, not is_in_array
            move_to(offset + 1)
            continue
        try:
            record, end = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            cause = _json_error(error, line + text.count("\n", offset, error.pos), text[offset])
            if error.pos == len(text) and read_more():  # the record goes on in the next line
                continue
            raise ValueError(f"{path}, line {line}: {cause}") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: {TOO_DEEP}") from None
        yield f"line {line}", record
        is_first = False
        move_to(end)
    if is_in_array:
        raise ValueError(f"{path}, line {line}: The array has no closing ].")


def _json_error(error: json.JSONDecodeError, line: int, first_character: str) -> str:
    if first_character in "#/":
        return "This is a comment, which is not valid JSON. Remove it."
    where = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
    return f"This record is not valid JSON ({where})."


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
