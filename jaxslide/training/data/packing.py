"""Packing: which examples share a row."""

import bisect
from collections.abc import Sequence


def fill_rows(sizes: Sequence[int], length: int) -> list[list[int]]:
    """The indices of the examples in each row, such that no row has more than `length` tokens.

    Each example goes in the fullest row that has room for it: this is best fit. Long ones go first,
    from the longest down. Short ones fill the gaps in the order given, since sorting them would
    gain little, and would put examples that are alike in one row.
    """
    long = [size if size > length // 8 else 0 for size in sizes]
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # each row's free tokens and its number, in order
    for index in sorted(range(len(sizes)), key=lambda index: -long[index]):
        best = bisect.bisect_left(gaps, (sizes[index], 0))
        if best < len(gaps):
            free, row = gaps.pop(best)
        else:
            free, row = length, len(rows)
            rows.append([])
        rows[row].append(index)
        if free > sizes[index]:
            bisect.insort(gaps, (free - sizes[index], row))
    return rows
