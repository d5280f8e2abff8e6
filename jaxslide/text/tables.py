"""Tables as spreadsheets and scripts save them: CSV, and TSV with or without quoting."""

import collections
import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxslide.core.limits import MAX_CHARACTERS


class Row(dict[str, str | None]):
    """A record in which every value is text, or None for an empty cell."""


class Header(NamedTuple):
    """The line that names the columns, with its `number` from 1."""

    number: int
    line: str
    delimiter: str
    names: list[str]


def find_header(
    head: list[str], is_record: Callable[[list[str]], object], tabs_first: bool
) -> Header | None:
    """The first line that has the names of a record's fields.

    Spreadsheets may put a title or "sep=;" above it, and their delimiter depends on the country.
    """
    for number, line in enumerate(head, 1):
        found = []
        for delimiter in "\t,;|" if tabs_first else ",;\t|":
            cells = next(csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if is_record(names):
                found.append(Header(number, line, delimiter, names))
        if found:
            return max(found, key=lambda header: len(header.names))
    return None


def read_rows(path: Path, header: Header, lines: Iterator[str]) -> Iterator[tuple[str, Row]]:
    """The place and the record of each row. `lines` are those of the whole file."""
    names = header.names
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named `{repeated[0]}`. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    columns = [name or f"column {i + 1}" for i, name in enumerate(names)]
    reader = _Reader(header, itertools.islice(lines, header.number, None))
    while True:
        place = f"line {reader.number}"
        try:
            row = reader.next_row()
        except csv.Error as error:
            raise ValueError(f"{path}, {place}: {error}") from None
        if row is None:
            return
        if any(cell.strip() for cell in row[len(names) :]):
            raise ValueError(
                f"{path}, {place}: This row has {len(row)} cells, and the header has "
                f"{len(names)}. Put quotes around a cell that has {header.delimiter!r} in it."
            )
        cells = {name: cell for name, cell in zip(columns, row, strict=False) if cell.strip()}
        is_header_again = [cell.strip().lower() for cell in row] == names
        if cells and not is_header_again:
            yield place, Row(dict.fromkeys(columns) | cells)


class _Reader:
    """Reads rows with `csv`, but allows for tables of tabs that were written without quoting.

    In those, a quote encloses a cell only where a CSV writer would have put one. Elsewhere it is
    part of the text.

    Attributes:
        number: The number of the line at which the next row begins.
    """

    def __init__(self, header: Header, lines: Iterator[str]) -> None:
        self.number = header.number + 1
        self._header = header
        self._lines = lines
        self._read_again: collections.deque[str] = collections.deque()
        self._quotes_may_be_text = header.delimiter == "\t" and '"' not in header.line

    def next_row(self) -> list[str] | None:
        taken: list[str] = []
        delimiter = self._header.delimiter
        is_typed = f"{delimiter} " in self._header.line  # by hand, with a space after each one
        rows = csv.reader(
            self._take_lines(taken), delimiter=delimiter, skipinitialspace=is_typed, strict=True
        )
        try:
            row = next(rows, None)
        except csv.Error as error:
            if not self._quotes_may_be_text or not self._is_whole_row(taken[0]):
                raise csv.Error(
                    f"This row is not valid CSV ({error}). Close each quoted cell, and double the "
                    "quotes inside it."
                ) from None
            self._read_again.extendleft(reversed(taken[1:]))
            self.number += 1
            return _split(taken[0])
        self.number += len(taken)
        if row is not None and self._quotes_may_be_text and _has_quoted_cell(taken[0]):
            return self._quoted_or_literal(row, taken)
        return row

    def _take_lines(self, taken: list[str]) -> Iterator[str]:
        """The coming lines, each of which is added to `taken` when it is read."""
        while True:
            line = self._read_again.popleft() if self._read_again else next(self._lines, "")
            if not line:
                return
            taken.append(line)
            yield line

    def _quoted_or_literal(self, row: list[str], lines: list[str]) -> list[str]:
        """Choose between `row`, as `csv` has read these lines, and their text split at tabs."""
        text = "".join(lines).removesuffix("\n")
        if len(lines) > 1:
            if not (self._is_whole_row(lines[0]) and any(map(self._is_whole_row, lines[1:]))):
                return row
        elif text == _as_written(row) or not self._is_whole_row(text):
            return row
        else:
            # Excel also quotes a cell for its commas.
            quoted = [cell for cell in _split(text) if cell.startswith('"')]
            if not any("," in cell or '"' in cell[1:-1] for cell in quoted):
                return _split(text)
        raise csv.Error(
            "The quotes in this row may be part of the text, or may only enclose a cell. Save the "
            "table as CSV or JSON Lines, or with every cell quoted, the header's too."
        )

    def _is_whole_row(self, line: str) -> bool:
        return len(_split(line)) == len(self._header.names)


def _split(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _has_quoted_cell(line: str) -> bool:
    return line.startswith('"') or '\t"' in line


def _as_written(row: list[str]) -> str:
    """The row as a CSV writer would write it, with only the quotes that it needs."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerow(row)
    return text.getvalue().removesuffix("\n")
