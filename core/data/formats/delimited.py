"""The readers of CSV, TSV and plain text files."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from shotcaller.data.cells import InvalidRecord
from shotcaller.data.formats.headers import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderMatch,
    HeaderMatcher,
    convert_rows,
    find_header,
)
from shotcaller.data.formats.text import MAX_LINE_LENGTH, SourceFile
from shotcaller.errors import escape_control_characters

logger = logging.getLogger(__name__)

MAX_TRACKED_LABELS = 1000
MAX_LABEL_LENGTH = 200  # characters
MAX_HEADER_LENGTH = 100_000  # characters of each line that the header search examines
# The delimiters that are tried. The first one wins a tie.
CSV_DELIMITERS = ",;\t|"
TSV_DELIMITERS = "\t,;|"
# Commas and semicolons that belong to a sentence or to a number.
PUNCTUATION = re.compile(r"[,;](?:\s|$)|\d,\d{3}")


type _NumberedRow = tuple[int, list[str] | InvalidRecord]


class _Dialect(NamedTuple):
    header_match: HeaderMatch
    title_line_count: int
    delimiter: str
    has_space_after_delimiter: bool
    uses_quotes: bool = True


def read_csv(file: SourceFile, match_header: HeaderMatcher) -> Iterable[Any]:
    """Return the records of `file`. `match_header` identifies the header row and the delimiter."""
    dialect = _detect_dialect(file, match_header, CSV_DELIMITERS)
    return convert_rows(_reject_merged_rows(file, dialect), match_header)


def read_tsv(file: SourceFile, match_header: HeaderMatcher) -> Iterable[Any]:
    """Return the records of `file`, which may be unquoted. `match_header` identifies the header and the delimiter."""
    dialect = _detect_dialect(file, match_header, TSV_DELIMITERS)
    if dialect.delimiter == "\t":
        dialect = dialect._replace(uses_quotes=_detect_quoting(file, dialect))
    return convert_rows(_reject_merged_rows(file, dialect), match_header)


def read_text(file: SourceFile, match_header: HeaderMatcher) -> Iterable[Any]:
    """Return each line of `file` as a record with the column `line`, unless `match_header` prefers a table.

    Spreadsheet programs save tab-separated tables with the extension .txt.
    """
    line_match = match_header(["line"])
    accepts_lines = line_match.is_complete or line_match.column_count > 0
    if not accepts_lines or _detect_dialect(file, match_header, TSV_DELIMITERS).header_match > line_match:
        return read_tsv(file, match_header)
    return ({"line": line.rstrip("\n")} for line in file.iter_nonblank_lines())


def _detect_dialect(file: SourceFile, match_header: HeaderMatcher, delimiters: str) -> _Dialect:
    csv.field_size_limit(max(MAX_LINE_LENGTH, csv.field_size_limit()))
    lines = [line[:MAX_HEADER_LENGTH] for line in islice(file.iter_lines(), MAX_HEADER_SEARCH_ROWS)]
    candidate_rows = (
        [next(csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)) for delimiter in delimiters]
        for start in range(len(lines))
    )
    header = find_header(candidate_rows, match_header)
    delimiter = delimiters[header.variant_index]
    rows = csv.reader(lines[header.row_index :], delimiter=delimiter)
    has_space = [cells[1].startswith(" ") for cells in rows if len(cells) > 1 and cells[1].strip()]
    # The spaces belong to the delimiter only if the header and most rows have one.
    is_spaced = bool(has_space) and has_space[0] and 2 * sum(has_space) > len(has_space)
    return _Dialect(header.match, header.row_index, delimiter, is_spaced)


def _detect_quoting(file: SourceFile, dialect: _Dialect) -> bool:
    """Return whether the quotes of a tab-separated `file` enclose cells, as in CSV.

    Spreadsheet programs quote cells. Most data sets do not, and their quotes are part of the text.
    """
    has_merged_rows = False
    has_multiline_cell = False
    try:
        for _, cells in _parse_rows(file, dialect):
            if isinstance(cells, InvalidRecord):
                return False
            if not any("\n" in cell for cell in cells):
                continue
            if _split_merged_rows(cells, "\t"):
                has_merged_rows = True
            else:
                has_multiline_cell = True
    except ValueError:
        return False
    return has_multiline_cell or not has_merged_rows


def _split_merged_rows(cells: list[str], delimiter: str) -> list[str]:
    """Return the lines of `cells` if there are several and each would be a whole row, and otherwise an empty list.

    That is the result of one stray quote at the start of a cell and another at the end of a later one.
    """
    text = delimiter.join(cells)
    if "\n" not in text or len(cells) == 1:
        return []
    lines = text.split("\n")
    return lines if all(line.count(delimiter) == len(cells) - 1 for line in lines) else []


def _reject_merged_rows(file: SourceFile, dialect: _Dialect) -> Iterator[_NumberedRow]:
    """Yield the rows of `file`, with an invalid record for each one that stray quotes have merged from several.

    A valid cell of two lines has that shape if its first line holds one delimiter. It is therefore only reported,
    unless that line ends in a value of the last column.
    """
    labels: set[str] = set()
    has_warned = False
    for line_number, cells in _parse_rows(file, dialect):
        lines = []
        if isinstance(cells, list) and cells:
            lines = _split_merged_rows(cells, dialect.delimiter)
            if len(labels) < MAX_TRACKED_LABELS and len(cells[-1]) <= MAX_LABEL_LENGTH:
                labels.add(cells[-1])
        if lines and dialect.has_space_after_delimiter:
            lines = [line.replace(f"{dialect.delimiter} ", dialect.delimiter) for line in lines]
        if lines and not any(_is_prose(line, dialect.delimiter) for line in lines):
            reason = (
                f"lines {line_number} to {line_number + len(lines) - 1} look like rows that stray quotes have joined"
            )
            if len(lines) > 2 or lines[0].rpartition(dialect.delimiter)[2] in labels:
                cells = InvalidRecord(reason)
            elif not has_warned:
                logger.warning("In %s, %s. They are read as one row.", escape_control_characters(file.name), reason)
                has_warned = True
        yield line_number, cells


def _is_prose(line: str, delimiter: str) -> bool:
    """Return whether an occurrence of `delimiter` in `line` is punctuation or indentation."""
    return line.startswith(delimiter) or any(delimiter in match for match in PUNCTUATION.findall(line))


def _parse_rows(file: SourceFile, dialect: _Dialect) -> Iterator[_NumberedRow]:
    """Yield each row from the header on, with the number of its first line."""
    reader = csv.reader(
        islice(file.iter_lines(), dialect.title_line_count, None),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.has_space_after_delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.uses_quotes else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        previous_line_count = reader.line_num
        line_number = dialect.title_line_count + previous_line_count + 1
        try:
            yield line_number, next(reader)
        except StopIteration:
            return
        except csv.Error:
            # After a quote that spans several lines, the start of the next row is unknown.
            spans_lines = reader.line_num > previous_line_count + 1
            is_header = previous_line_count == 0
            if spans_lines or is_header:
                raise ValueError(f"a quote on line {line_number} is not closed properly") from None
            yield line_number, InvalidRecord(f"line {line_number} has a quote that is not closed properly")
