"""Reads any source: a file, a directory, a glob, a data set on the hub, or a Python table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from numbers import Integral
from typing import Any

from shotcaller.data.cells import RECORD_TYPES, get_value
from shotcaller.data.columns import ColumnMapping, choose_mapping, resolve_mapping
from shotcaller.data.example import Example
from shotcaller.data.formats import hub
from shotcaller.data.formats.files import Shard, open_shards
from shotcaller.data.formats.frames import iter_frame_records
from shotcaller.data.formats.headers import HeaderMatch
from shotcaller.data.parsing import parse_example
from shotcaller.data.record_store import RecordStore
from shotcaller.data.store import ExampleStore
from shotcaller.errors import ShotcallerError

# A column that this many records lack is reported as missing, without reading millions more.
MAX_VALIDATED_RECORDS = 10_000
DEFAULT_SOURCE_NAME = "`pool`"


def is_path(source: Any) -> bool:
    """Return whether `source` is a path, a glob or a URI, and not a Python table."""
    return isinstance(source, str | os.PathLike)


def read_records(source: Any, mappings: Sequence[ColumnMapping] = (), split: str = "train") -> Iterator[Any]:
    """Iterate over the records of `source`.

    `mappings` distinguish a table's header from a title above it. `split` applies to a hub address that names none.
    """
    shards = _open_source(source, _get_source_name(source), mappings, split)
    return chain.from_iterable(shard.records for shard in shards)


def read_examples(
    source: Any,
    mappings: Sequence[ColumnMapping],
    split: str = "train",
    limit: int | None = None,
    *,
    name: str | None = None,
    keep_records: bool = False,
    query_source: Any = None,
) -> ExampleStore:
    """Read at most `limit` records of `source` into a store, each file by the one of `mappings` that fits it.

    An invalid file raises `ShotcallerError`, while an invalid record only sets the `error` of its example.
    `split` applies to a hub address that names none. `name` is what messages call a source that is not a path.
    If `keep_records` is true, each example has its `record`; this changes no digest.
    If `source` is a directory or a glob, it excludes the files of `query_source`.
    """
    source_name = _get_source_name(source, name)
    has_query_files = is_path(query_source) and not os.fspath(query_source).startswith(hub.SCHEME)
    shards = _open_source(source, source_name, mappings, split, os.fspath(query_source) if has_query_files else None)
    record_store = RecordStore() if keep_records else None
    store = ExampleStore(_parse_shards(shards, mappings, source_name, limit, record_store), source_name, record_store)
    if not len(store):
        raise ShotcallerError(f"{source_name} has no rows.")
    return store


def _get_source_name(source: Any, name: str | None = None) -> str:
    return os.fspath(source) if is_path(source) else name or DEFAULT_SOURCE_NAME


def _open_source(
    source: Any, source_name: str, mappings: Sequence[ColumnMapping], split: str, query_path: str | None = None
) -> list[Shard]:
    if is_path(source) and source_name.startswith(hub.SCHEME):
        source = hub.fetch_dataset(source_name, split)
    if is_path(source):
        encoding = mappings[0].encoding if mappings else None
        return open_shards(os.fspath(source), source_name, partial(_match_header, mappings), query_path, encoding)
    return [Shard(source_name, iter_frame_records(source))]


def _match_header(mappings: Sequence[ColumnMapping], cells: Sequence[str]) -> HeaderMatch:
    """Return how well `cells`, taken as column names, fit the best of `mappings`."""
    if not mappings:
        return HeaderMatch(is_complete=True, column_count=0)
    records = [dict.fromkeys(cells, "")]
    mapping = choose_mapping(records, mappings)
    column_count = mapping.count_present_columns(records)
    return HeaderMatch(column_count == len(mapping.required_columns), column_count)


def _parse_shards(
    shards: list[Shard],
    mappings: Sequence[ColumnMapping],
    source_name: str,
    limit: int | None,
    record_store: RecordStore | None,
) -> Iterator[Example]:
    """Yield an example for each record of `shards`, and append the record to `record_store` if there is one."""
    index = 0
    for shard in shards:
        records = islice(shard.records, None if limit is None else limit - index)
        first_records = list(islice(records, MAX_VALIDATED_RECORDS))
        if not first_records:
            continue
        mapping = _resolve_shard_mapping(first_records, mappings, shard.name)
        for record in chain(first_records, records):
            example_id = _read_id(record, mapping.id, index, source_name) if mapping.id else index
            example = parse_example(example_id, record, mapping)
            if example.error and shard.name != source_name:
                example = example._replace(error=f"in {shard.name}, {example.error}")
            if record_store is not None:
                record_store.append_record(record if isinstance(record, RECORD_TYPES) else {})
            yield example
            index += 1


def _resolve_shard_mapping(records: list[Any], mappings: Sequence[ColumnMapping], shard_name: str) -> ColumnMapping:
    parsed_records = [record for record in records if isinstance(record, Mapping)]
    if not parsed_records:
        raise ShotcallerError(f"{shard_name} has no usable row: {parse_example(0, records[0], mappings[0]).error}.")
    return resolve_mapping(parsed_records, mappings, shard_name)


def _read_id(record: Any, column: str, index: int, source_name: str) -> Any:
    """Return the ID in `column`. Return None if `record` could not be parsed: the store then assigns an ID."""
    if not isinstance(record, Mapping):
        return None
    value = get_value(record, column)
    if isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**63:
        return int(value)
    text = parse_example(index, record, ColumnMapping((column,))).input
    if not text:
        raise ShotcallerError(f"Row {index} of {source_name}, counting from 0, has no id in {column!r}.")
    return text
