"""The Parquet reader."""

import io
from collections.abc import Iterator
from typing import Any

from shotcaller.data.formats.arrow import BATCH_ROWS, iter_arrow_records
from shotcaller.data.formats.streams import READ_BUFFER_BYTES
from shotcaller.data.formats.text import SourceFile
from shotcaller.errors import summarize_error


def read_parquet(file: SourceFile) -> Iterator[Any]:
    """Yield the records of `file`, decoding one batch at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with file.open_stream() as stream:
        # Parquet's metadata is at the end of the file, to which a decompressor cannot seek.
        is_seekable = type(stream) is io.BufferedReader and stream.seekable()
        source = stream if is_seekable else pa.BufferReader(stream.read())
        try:
            parquet_file = pq.ParquetFile(source, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
            yield from iter_arrow_records(
                parquet_file.schema_arrow, lambda columns: parquet_file.iter_batches(BATCH_ROWS, columns=columns)
            )
        except pa.ArrowException as error:
            raise ValueError(summarize_error(error)) from None
