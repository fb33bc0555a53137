"""The Excel reader. A cell has the text that its worksheet displays, except that no digit is rounded away."""

import datetime
import io
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

from shotcaller.data.cells import InvalidCell
from shotcaller.data.formats.headers import MAX_HEADER_SEARCH_ROWS, Header, HeaderMatcher, convert_rows, find_header
from shotcaller.data.formats.text import SourceFile
from shotcaller.errors import escape_control_characters, summarize_error

logger = logging.getLogger(__name__)

FIXED_POINT_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")  # such as 000, #,##0.00 and 0%


class _SheetLayout(NamedTuple):
    """The hidden rows and the merged cells of a sheet. Rows are numbered from 1, and columns indexed from 0."""

    hidden_rows: set[int]
    merged_ranges: dict[int, list[tuple[int, int]]]  # from the first row to the first column and the last row


def read_workbook(file: SourceFile, match_header: HeaderMatcher, sheet_name: str | None = None) -> Iterator[Any]:
    """Yield the records of the sheet `sheet_name` in `file`, or of the visible sheet that `match_header` prefers."""
    with file.open_stream() as stream:
        content = stream.read()
    workbook = _load_workbook(content, has_formulas=False)
    if sheet_name:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title == sheet_name]
    else:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    if not sheets:
        raise ValueError(f"it has no sheet {sheet_name!r}, only {workbook.sheetnames}")
    sheet, header = _choose_sheet(sheets, match_header)
    rows = islice(_format_rows(sheet, content), header.row_index, None)
    header_rows = list(islice(rows, 1))
    visible_rows = _apply_layout(rows, _read_layout(sheet), file.name)
    yield from convert_rows(chain(header_rows, visible_rows), match_header, is_sheet=True)


def _read_layout(sheet: Any) -> _SheetLayout:
    """Read the layout from the XML of `sheet`. openpyxl provides it only by loading every cell into memory."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    layout = _SheetLayout(set(), defaultdict(list))
    row_number = 0
    with _report_damage(sheet), sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}row"):
                row_number = int(float(element.get("r", row_number + 1)))
                if element.get("hidden") in ("1", "true"):
                    layout.hidden_rows.add(row_number)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                first_column, first_row, _, last_row = range_boundaries(element.get("ref"))
                layout.merged_ranges[first_row].append((first_column - 1, last_row))
    return layout


def _apply_layout(
    rows: Iterable[tuple[int, list[str]]], layout: _SheetLayout, file_name: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered `rows` that are visible and have text of their own, with the merged cells that span them."""
    merged_cells: list[tuple[int, int, str]] = []  # the column index, the last row and the text
    hidden_count = 0
    for row_number, texts in rows:
        if not any(map(str.strip, texts)):
            continue
        merged_cells = [cell for cell in merged_cells if cell[1] >= row_number]
        for column_index, last_row in layout.merged_ranges.get(row_number, ()):
            if column_index < len(texts):
                merged_cells.append((column_index, last_row, texts[column_index]))
        for column_index, _, text in merged_cells:
            texts.extend([""] * (column_index + 1 - len(texts)))
            texts[column_index] = text
        if row_number in layout.hidden_rows:
            hidden_count += 1
        else:
            yield row_number, texts
    if hidden_count:
        logger.warning("Left out %d hidden or filtered rows of %s.", hidden_count, escape_control_characters(file_name))


def _choose_sheet(sheets: list[Any], match_header: HeaderMatcher) -> tuple[Any, Header]:
    """Return the sheet with the best header, and that header. On a tie, prefer a sheet that is not empty."""
    headers = {}
    has_text = {}
    for sheet in sheets:
        rows = [list(map(_format_cell, row)) for row in islice(_iter_rows(sheet), MAX_HEADER_SEARCH_ROWS)]
        headers[sheet] = find_header(([cells] for cells in rows), match_header)
        has_text[sheet] = any(map(any, rows))
    matching_titles = [sheet.title for sheet in sheets if headers[sheet].match.is_complete]
    if len(matching_titles) > 1:
        raise ValueError(
            f"the sheets {matching_titles} all have these columns, so add #{matching_titles[0]} or another to its name"
        )
    best_sheet = max(sheets, key=lambda sheet: (headers[sheet].match, has_text[sheet]))
    return best_sheet, headers[best_sheet]


def _load_workbook(content: bytes, *, has_formulas: bool) -> Any:
    """Load `content` with its formulas if `has_formulas` is true, and otherwise with their saved values."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # they concern styles and extensions, which are not read
            return openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=not has_formulas, keep_links=False
            )
    except Exception as error:  # the errors of zipfile, the XML parser and openpyxl share no base class
        reason = summarize_error(error)
        raise ValueError(f"it is locked or not a workbook ({reason}), so save it again as .xlsx") from None


def _iter_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write wrong dimensions, which would truncate the sheet
    with _report_damage(sheet):
        yield from sheet.iter_rows()


@contextmanager
def _report_damage(sheet: Any) -> Iterator[None]:
    from zipfile import BadZipFile

    try:
        yield
    except (SyntaxError, LookupError, TypeError, BadZipFile) as error:
        raise ValueError(f"its sheet {sheet.title!r} is damaged ({summarize_error(error)})") from None


def _enumerate_formula_rows(content: bytes, sheet_name: str) -> Iterator[tuple[int, Any]]:
    """Yield the numbered rows with their formulas. As this is a generator, it loads `content` only on first use."""
    yield from enumerate(_iter_rows(_load_workbook(content, has_formulas=True)[sheet_name]), 1)


def _format_rows(sheet: Any, content: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cell texts of each row of `sheet`.

    A formula that was never calculated looks like a blank cell. Only a second pass over `content` distinguishes them.
    """
    formula_rows = _enumerate_formula_rows(content, sheet.title)
    for row_number, row in enumerate(_iter_rows(sheet), 1):
        texts = list(map(_format_cell, row))
        blank_indices = [index for index, cell in enumerate(row) if _is_stored_blank(cell)]
        if blank_indices:
            formula_row = next(cells for number, cells in formula_rows if number == row_number)
            for index in blank_indices:
                if formula_row[index].data_type == "f":
                    coordinate = row[index].coordinate
                    texts[index] = InvalidCell(f"the formula in {coordinate} has no saved value, so save it in Excel")
        yield row_number, texts


def _is_stored_blank(cell: Any) -> bool:
    """Return whether the file stores `cell` without a value. A cell that openpyxl fills in has no `row`."""
    return hasattr(cell, "row") and cell.value is None and cell.data_type == "n"


def _format_cell(cell: Any) -> str:
    value = cell.value
    match value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            return InvalidCell(f"the cell {cell.coordinate} holds the error {value}")
        case str():
            return re.sub(r"(?:_x000D_|\r)\n?", "\n", value)
        case bool():
            return str(value).upper()
        case int():
            return _format_number(Decimal(value), cell.number_format)
        case float():
            return _format_number(Decimal(f"{value:.15g}"), cell.number_format)  # Excel displays 15 digits
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)


def _format_number(value: Decimal, number_format: str | None) -> str:
    """Format `value` by `number_format` if that is a fixed-point format, and otherwise plainly. Never round it."""
    match = FIXED_POINT_FORMAT.fullmatch(number_format or "")
    grouping, integer_zeros, fraction_zeros, percent_sign = match.groups("") if match else ("", "", "", "")
    magnitude = abs(value).scaleb(2 if percent_sign else 0)
    integer_part, _, fraction_part = format(magnitude, ",f" if grouping else "f").partition(".")
    digits = integer_part.zfill(len(integer_zeros))
    fraction_part = fraction_part.rstrip("0").ljust(len(fraction_zeros), "0")
    if fraction_part:
        digits += f".{fraction_part}"
    sign = "-" if value < 0 else ""
    return f"{sign}{digits}{percent_sign}"
