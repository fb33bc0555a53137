"""Encodes tables as CSV and figures as PNG."""

import csv
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
PNG_DPI = 130


def encode_csv(rows: Sequence[dict[str, Any]]) -> bytes:
    """Return `rows` as a CSV file, whose columns are the keys of the first row."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writerow({name: _escape_formula(name) for name in rows[0]})
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue().encode()


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=PNG_DPI)
    return buffer.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula, even after leading whitespace."""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value
