"""Training files to records: JSON Lines, a JSON array, CSV, Parquet or plain text."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxslide.core.limits import MAX_CHARACTERS
from jaxslide.text.files import read_lines
from jaxslide.text.values import TOO_DEEP
from jaxslide.training.records import form_of

Records = Iterator[tuple[str, Any]]
"""Each record after its place in the file, such as "line 3"."""

_FORMATS = "JSON Lines, a JSON array, CSV, Parquet or plain text"
_JSON = (".json", ".jsonl", ".ndjson")
_OTHER = (".arrow", ".feather", ".xlsx", ".xls", ".ods", ".gz", ".bz2", ".xz", ".zst", ".zip")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_HEAD = 20  # the lines that show what kind of file this is
_SECONDS_BEFORE_PROGRESS = 1


def read_records(path: Path) -> Records:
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
            for record in _text_records(path, read_lines(file, str(path))):
                yield record
                bar.update(file.tell() - bar.n if size and not file.closed else 0)


def _progress(*arguments: Any, **options: Any) -> tqdm:
    return tqdm(*arguments, desc="Reading", delay=_SECONDS_BEFORE_PROGRESS, **options)


def _text_records(path: Path, lines: Iterator[str]) -> Records:
    head, suffix = [], path.suffix.lower()
    for line in lines:
        head.append(line)
        if line.strip() and sum(bool(each.strip()) for each in head[-1000:]) >= _HEAD:
            break
    lines = itertools.chain(head, lines)

    if suffix == ".parquet":
        raise ValueError(f"{path} is not Parquet, in spite of its name. Rename or fetch it again.")
    if suffix in (".csv", ".tsv"):
        return _csv_records(path, head, lines)
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', "".join(line[:999] for line in head)):
        return _json_records(path, lines)
    header = _find_header(head[:1])
    if header and len(header[2]) > 1 and form_of(header[2]) != "text":
        return _csv_records(path, head, lines)  # a spreadsheet's "Text" formats end in .txt
    for number, line in enumerate(head, 1):
        keys = re.findall(r"""["'](\w+)["']\s*:""", line)
        if re.match(r"""\s*(\[\s*)?(\{\s*)?["']\w+["']\s*:""", line) and form_of(keys):
            raise ValueError(
                f"{path}, line {number}: this looks like a record, in a file that does not begin "
                "as JSON. Remove any comment or title before it, and use double quotes."
            )
    return _paragraphs(lines)


def _paragraphs(lines: Iterable[str]) -> Records:
    for is_text, group in itertools.groupby(
        enumerate(lines, 1), lambda line: bool(line[1].strip())
    ):
        if is_text:
            numbers, paragraph = zip(*group, strict=True)
            yield f"line {numbers[0]}", "".join(paragraph).rstrip()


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


def _find_header(head: list[str]) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and names of the row that names columns to learn from.

    Spreadsheets may put a title or "sep=;" above it, and their delimiter depends on the country.
    """
    found = []
    for index, line in enumerate(head):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True), [])
            if form_of(names := [cell.strip().lower() for cell in cells]):
                found.append((index, delimiter, names))
        if found:
            return max(found, key=lambda header: len(header[2]))
    return None


def _csv_records(path: Path, head: list[str], lines: Iterator[str]) -> Records:
    if not (header := _find_header(head)):
        raise ValueError(
            f"{path} has no header row with columns such as `prompt` and `completion`, or `text`. "
            f"It begins with {''.join(head).strip()[:60]!r}. Add or rename the header."
        )
    index, delimiter, names = header
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named `{repeated[0]}`. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    rows = csv.reader(
        itertools.islice(lines, index + 1, None),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in head[index],  # as a table is typed by hand
        strict=True,
    )
    columns = [name or f"column {i + 1}" for i, name in enumerate(names)]
    line = index + 2
    try:
        for row in rows:
            place, line = f"line {line}", index + 2 + rows.line_num
            if any(cell.strip() for cell in row[len(names) :]):
                raise ValueError(
                    f"{path}, {place}: This row has {len(row)} cells, and the header has "
                    f"{len(names)}. Put quotes around a cell that has {delimiter!r} in it."
                )
            cells = {name: cell for name, cell in zip(columns, row, strict=False) if cell.strip()}
            is_header_again = [cell.strip().lower() for cell in row] == names
            if cells and not is_header_again:
                yield place, dict.fromkeys(columns) | cells  # an empty cell is a null
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: This row is not valid CSV ({error}). Close each quoted cell, "
            "and double the quotes inside it."
        ) from None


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
