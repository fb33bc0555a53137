"""Finds the header of a delimited file or a worksheet, and converts the rows below it to records."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from shotcaller.data.cells import InvalidRecord

MAX_HEADER_SEARCH_ROWS = 100


class HeaderMatch(NamedTuple):
    """How well a row fits as the header. A better match compares greater."""

    is_complete: bool  # it names all the required columns
    column_count: int  # how many of them it names


NO_MATCH = HeaderMatch(is_complete=False, column_count=0)

type HeaderMatcher = Callable[[Sequence[str]], HeaderMatch]


class Header(NamedTuple):
    """The position of a table's header."""

    match: HeaderMatch
    row_index: int
    variant_index: int  # which of the ways to split the row gave the match


def find_header(rows: Iterable[Sequence[Sequence[str]]], match_header: HeaderMatcher) -> Header:
    """Return the one of `rows` that `match_header` rates highest. Each row is a list of ways to split it into cells.

    If no row names a required column, return the first that has two non-blank cells.
    """
    header = Header(NO_MATCH, 0, 0)
    best_rank = (NO_MATCH, False, -MAX_HEADER_SEARCH_ROWS, 0)
    for row_index, variants in enumerate(rows):
        # A title may list the columns too, so the row after a complete match is also examined, and wins a tie.
        if header.match.is_complete and row_index > header.row_index + 1:
            break
        for variant_index, cells in enumerate(variants):
            nonblank_count = sum(1 for cell in cells if cell.strip())
            if not nonblank_count:
                continue
            match = match_header(cells)
            is_fallback = not match.column_count and nonblank_count > 1
            position_rank = row_index if match.is_complete and match.column_count > 1 else -row_index
            rank = (match, is_fallback, position_rank, nonblank_count)
            if rank > best_rank:
                header = Header(match, row_index, variant_index)
                best_rank = rank
    return header


def convert_rows(
    rows: Iterable[tuple[int, Sequence[str] | InvalidRecord]], match_header: HeaderMatcher, *, is_sheet: bool = False
) -> Iterator[Any]:
    """Yield a record for each of the numbered `rows` after the first, which is the header that `match_header` checks.

    If `is_sheet` is true, a row may have more cells than the header, since no stray delimiter can have shifted them.
    """
    row_label = "row" if is_sheet else "line"
    fill_value = "" if is_sheet else None
    header: list[str] = []
    column_names: list[str] = []
    has_records = False
    for row_number, cells in rows:
        if isinstance(cells, InvalidRecord):
            yield cells
        elif not any(map(str.strip, cells)):
            continue
        elif not header:
            header = _parse_header(cells, match_header, f"{row_label} {row_number}")
            column_names = _normalize_names(header)
        elif _is_repeated_header(cells, column_names):
            # Concatenated files repeat the header, which is harmless unless the column order changes.
            if _normalize_names(cells) != column_names:
                raise ValueError(
                    f"{row_label} {row_number} has the header's names in another order, so split the file there"
                )
        elif not is_sheet and any(map(str.strip, cells[len(header) :])):
            yield InvalidRecord(
                f"line {row_number} has {len(cells)} cells, but the header names {len(header)}: {header}"
            )
        else:
            has_records = True
            yield dict(zip_longest(header, cells[: len(header)], fillvalue=fill_value))
    if header and not has_records and not match_header(header).is_complete:
        # The only row may be data with no header. This record makes the caller report the missing columns.
        yield dict.fromkeys(header)


def _normalize_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def _is_repeated_header(cells: Sequence[str], column_names: list[str]) -> bool:
    return (
        len(column_names) > 1
        and cells[0].strip().casefold() in column_names
        and sorted(_normalize_names(cells)) == sorted(column_names)
    )


def _parse_header(cells: Sequence[str], match_header: HeaderMatcher, row_description: str) -> list[str]:
    """Return `cells` without the trailing blank ones. Raise `ValueError` if a required column occurs twice."""
    header = list(cells)
    while not header[-1].strip():
        header.pop()
    for name, count in Counter(map(str.strip, header)).items():
        if name and count > 1 and match_header([name]).column_count:
            raise ValueError(f"{row_description} has two columns named {name!r}, so rename one")
    return header
