"""Converts Arrow data to records, and restores what pandas and `datasets` encode in it."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shotcaller.data.cells import ClassIndex, SparseStruct

BATCH_ROWS = 4096  # converted to Python objects at a time

type BatchReader = Callable[[list[str] | None], Iterable[Any]]  # takes column names, or None for all columns
type CellConverter = Callable[[Any], Any]


def iter_arrow_records(schema: Any, read_batches: BatchReader) -> Iterator[Any]:
    """Yield the rows that `read_batches` returns as dicts. The metadata of `schema` names the library that wrote it."""
    import pyarrow as pa

    metadata = schema.metadata or {}
    converters: dict[str, CellConverter] = {}
    if b"pandas" in metadata:
        converters |= dict.fromkeys(_find_integer_columns(schema, read_batches), int)
        converters |= {field.name: _mark_sparse_structs for field in schema if pa.types.is_nested(field.type)}
    if b"huggingface" in metadata:
        features = json.loads(metadata[b"huggingface"]).get("info", {}).get("features") or {}
        converters |= build_class_converters(features)
    for batch in read_batches(None):
        yield from convert_arrow_table(batch, converters)


def convert_arrow_table(table: Any, converters: dict[str, CellConverter]) -> list[Any]:
    """Convert the Arrow table, record batch or array `table` to Python objects, with `converters` by column name."""
    import pyarrow as pa

    for index, field in enumerate(getattr(table, "schema", ())):
        if field.type == pa.float32():
            # A direct cast would turn 0.1 into 0.10000000149, so the value goes through its shortest spelling.
            table = table.set_column(index, field.name, table[index].cast(pa.string()).cast(pa.float64()))
    records = table.to_pylist()
    for column, convert in converters.items():
        for record in records:
            if record.get(column) is not None:
                record[column] = convert(record[column])
    return records


def build_class_converters(features: dict[str, Any]) -> dict[str, CellConverter]:
    """Return a converter for each column that the serialized `features` of a data set declare to hold class labels."""
    converters = {}
    for column, feature in features.items():
        # A list of labels is serialized as a one-item list, or as a dict with the key "feature".
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            converters[column] = _build_class_converter(feature["names"])
    return converters


def _build_class_converter(names: list[str]) -> CellConverter:
    """Return a function that attaches `names` to class indices, and turns -1, which means no label, into None."""
    labels: dict[int, ClassIndex | None] = {-1: None}
    for index, name in enumerate(names):
        label = labels[index] = ClassIndex(index)
        label.name = name

    def convert(value: Any) -> Any:
        return list(map(convert, value)) if isinstance(value, list) else labels.get(value, value)

    return convert


def _find_integer_columns(schema: Any, read_batches: BatchReader) -> set[str]:
    """Return the float columns that hold only integers and at least one null, which is why pandas made them floats."""
    import pyarrow as pa
    import pyarrow.compute as pc

    integer_columns = {field.name for field in schema if pa.types.is_floating(field.type)}
    if not integer_columns:
        return set()
    nullable_columns = set()
    for batch in read_batches(sorted(integer_columns)):
        for name in list(integer_columns):
            values = batch[name].cast(pa.float64())
            if values.null_count:
                nullable_columns.add(name)
            is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
            if not pc.all(is_integer, min_count=0).as_py():
                integer_columns.remove(name)
    return integer_columns & nullable_columns


def _mark_sparse_structs(value: Any) -> Any:
    if isinstance(value, dict):
        return SparseStruct({key: _mark_sparse_structs(item) for key, item in value.items()})
    return list(map(_mark_sparse_structs, value)) if isinstance(value, list) else value
