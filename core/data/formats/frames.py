"""Reads the tables that a Python program holds: lists, Arrow tables, pandas and polars DataFrames, and data sets.

Each is recognized by its attributes, so none of these libraries is imported for it.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from shotcaller.data.formats.arrow import BATCH_ROWS, build_class_converters, convert_arrow_table, iter_arrow_records
from shotcaller.errors import ShotcallerError


def iter_frame_records(source: Any) -> Iterator[Any]:
    """Iterate over the rows of the table `source` as dicts, or over the items of any other iterable."""
    if hasattr(source, "with_format") and not isinstance(source, Mapping):
        # A `datasets` data set, whose user may have set another output format. A streamed one may have no features.
        converters = build_class_converters(source.features.to_dict() if source.features else {})
        batches = source.with_format("arrow").iter(BATCH_ROWS)
        return chain.from_iterable(convert_arrow_table(batch, converters) for batch in batches)
    if hasattr(source, "to_pylist") and hasattr(source, "schema"):
        return iter_arrow_records(source.schema, lambda _: _slice_batches(source))
    if hasattr(source, "to_pylist"):
        return chain.from_iterable(convert_arrow_table(batch, {}) for batch in _slice_batches(source))
    if hasattr(source, "iloc") and source.ndim == 2:
        return iter(_convert_pandas_frame(source))
    if hasattr(source, "iter_slices"):
        return chain.from_iterable(map(_convert_polars_frame, source.iter_slices(BATCH_ROWS)))
    if isinstance(source, Iterable) and not isinstance(source, Mapping):
        return iter(source)
    raise ShotcallerError(f"Rows must be a path, a list of dicts or a table, not {type(source).__name__}.")


def _slice_batches(table: Any) -> Iterator[Any]:
    return (table[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS))


def _convert_polars_frame(frame: Any) -> list[Any]:
    """Convert `frame` without Arrow, which cannot hold a column of Python objects."""
    float32_columns = [name for name, dtype in frame.schema.items() if str(dtype) == "Float32"]
    # As for Arrow, a float32 goes through its shortest spelling.
    return frame.with_columns([frame[name].cast(str).cast(float) for name in float32_columns]).to_dicts()


def _convert_pandas_frame(frame: Any) -> list[Any]:
    """Convert `frame` to dicts. A named index becomes a column, and every kind of null becomes None."""
    if frame.columns.has_duplicates:
        raise ShotcallerError(f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    frame = frame.apply(_convert_pandas_column)
    return frame.where(frame.notna(), None).to_dict("records")


def _convert_pandas_column(column: Any) -> Any:
    if column.dtype == "float32":
        column = column.astype(str).astype(float)
    if column.hasnans:
        # One null makes pandas store integers as floats, which would turn the label 1 into 1.0.
        column = column.convert_dtypes()
    return column.astype(object)
