"""Chooses the decompressor and the reader of each file by its extension."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from shotcaller.data.cells import NESTING_ERROR
from shotcaller.data.formats.delimited import read_csv, read_text, read_tsv
from shotcaller.data.formats.excel import read_workbook
from shotcaller.data.formats.headers import HeaderMatcher
from shotcaller.data.formats.json import read_json, read_json_lines
from shotcaller.data.formats.parquet import read_parquet
from shotcaller.data.formats.streams import open_once
from shotcaller.data.formats.text import SourceFile
from shotcaller.data.globbing import find_data_files
from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.storage import Location

SAMPLE_PREFIX = "sample:"
SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample"
WORKBOOK_WITH_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)
# A reader raises ValueError for invalid content. The other errors come from storage and the decompressors.
READ_ERRORS = (ValueError, OSError, EOFError, lzma.LZMAError, zlib.error)


class Shard(NamedTuple):
    """The records of one file or table, and its name for messages."""

    name: str
    records: Iterator[Any]


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(stream, compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
READERS: dict[str, Callable[[SourceFile, HeaderMatcher], Iterable[Any]]] = {
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".json": lambda file, _: read_json(file),
    ".jsonl": lambda file, _: read_json_lines(file),
    ".ndjson": lambda file, _: read_json_lines(file),
    ".parquet": lambda file, _: read_parquet(file),
    ".txt": read_text,
    ".label": read_text,
}


def open_shards(
    path: str, source_name: str, match_header: HeaderMatcher, query_path: str | None = None, encoding: str | None = None
) -> list[Shard]:
    """Return a shard for each file of `path`, which messages call `source_name`. Each is opened when it is read.

    `match_header` identifies the header row of a table. A directory or a glob excludes the files of `query_path`.
    `encoding` applies to the text files that are not Unicode.
    """
    source, sheet_name = _parse_path(path)
    query_files = _find_query_files(query_path, source, sheet_name) if query_path else []
    shards = []
    for location in find_data_files(source, source_name, query_files):
        name = source_name if location == source else str(location)
        extension, _ = _split_extensions(location.name)
        if extension not in READERS:
            glob_advice = "" if location == source else "exclude it with a glob, or "
            raise ShotcallerError(
                f"{name} has no known file extension: {glob_advice}save it as one of {', '.join(READERS)}, "
                f"optionally followed by one of {', '.join(DECOMPRESSORS)}."
            )
        shards.append(Shard(name, _read_file(location, name, sheet_name, match_header, encoding)))
    return shards


def _parse_path(path: str) -> tuple[Location, str | None]:
    """Return the location of `path`, and the name of its worksheet if it has one."""
    sheet_name = None
    if match := WORKBOOK_WITH_SHEET.fullmatch(path):
        path, sheet_name = match.groups()
    if path.startswith(SAMPLE_PREFIX):
        path = str(SAMPLE_DIRECTORY / path.removeprefix(SAMPLE_PREFIX))
    return Location.parse(path), sheet_name


def _find_query_files(query_path: str, pool_source: Location, pool_sheet_name: str | None) -> list[Location]:
    """Return the files of `query_path` that the pool at `pool_source` must exclude.

    There are none if both name the same source, which is a leave-one-out evaluation, or different worksheets.
    """
    query_source, query_sheet_name = _parse_path(query_path)
    has_other_sheet = pool_sheet_name and query_sheet_name and pool_sheet_name != query_sheet_name
    if query_source == pool_source or has_other_sheet:
        return []
    return find_data_files(query_source, query_path)


def _split_extensions(file_name: str) -> tuple[str, str | None]:
    """Return the extension of the format, and that of the compression if there is one."""
    path = Path(file_name.lower())
    if path.suffix in DECOMPRESSORS:
        return Path(path.stem).suffix, path.suffix
    return path.suffix, None


def _read_file(
    location: Location, name: str, sheet_name: str | None, match_header: HeaderMatcher, encoding: str | None
) -> Iterator[Any]:
    extension, compression = _split_extensions(location.name)
    try:
        with open_once(location) as open_stream:
            file = SourceFile(name, partial(_open_decompressed, open_stream, compression), encoding)
            if sheet_name:
                yield from read_workbook(file, match_header, sheet_name)
            else:
                yield from READERS[extension](file, match_header)
    except READ_ERRORS as error:
        raise ShotcallerError(f"{name} cannot be read: {summarize_error(error)}.") from None
    except RecursionError:
        raise ShotcallerError(f"{name} is {NESTING_ERROR}.") from None


@contextmanager
def _open_decompressed(open_stream: Callable[[], IO[bytes]], compression: str | None) -> Iterator[IO[bytes]]:
    with open_stream() as stream:
        yield DECOMPRESSORS[compression](stream) if compression else stream
