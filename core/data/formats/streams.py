"""Reads one version of a file any number of times, through a single file handle."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from shotcaller.storage import Location

READ_BUFFER_BYTES = 2**22  # the size of one request to an object store


@contextmanager
def open_once(location: Location) -> Iterator[Callable[[], IO[bytes]]]:
    """Open `location`, and yield a function that returns a new stream over it on each call.

    A local file that is replaced by a rename stays readable through the handle. If the file is overwritten in place,
    or if an object is replaced, a read raises `ValueError`.
    """
    with location.open_stream(io.DEFAULT_BUFFER_SIZE) as handle:

        def get_version() -> object:
            if location.is_on_disk:
                status = os.fstat(handle.fileno())
                return status.st_size, status.st_mtime_ns
            # An object store serves each range from the current version, so the handle does not pin one.
            with location.open_file() as file:
                return _get_object_version(file)

        initial_version = get_version() if location.is_on_disk else _get_object_version(handle.raw)

        def validate_version() -> None:
            if get_version() != initial_version:
                raise ValueError("it changed while it was being read, so try again")

        size = handle.seek(0, io.SEEK_END)
        yield lambda: io.BufferedReader(_Cursor(handle, size, validate_version), READ_BUFFER_BYTES)


def _get_object_version(file: Any) -> object:
    """Return the size of the open Arrow `file`, and its S3 ETag or Google Cloud Storage generation."""
    metadata = file.metadata()
    return file.size(), metadata.get("ETag"), metadata.get("generation")


class _Cursor(io.RawIOBase):
    """A stream with its own position in a shared `handle` of `size` bytes. Closing it leaves `handle` open."""

    def __init__(self, handle: io.BufferedReader, size: int, validate_version: Callable[[], None]) -> None:
        self._handle = handle
        self._size = size
        self._validate_version = validate_version
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._handle.seek(self._position)
        byte_count = self._handle.readinto(buffer)
        self._validate_version()
        self._position += byte_count
        return byte_count
