"""One interface to local paths, shared mounts, object stores and this process's memory.

PyArrow is imported on first use, so reading a local text file does not pay for it.
"""

import errno
import io
import logging
import os
import posixpath
import random
import re
import shutil
import stat
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self

import numpy as np

from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.iteration import map_in_threads

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import fs

# Ranges this close are fetched in one read, since reading the gap costs less than another request.
MAX_GAP_BYTES = {"local": 2**12, "remote": 2**18}
MAX_READ_BYTES = 2**26
MAX_CONCURRENT_READS = 32
UPLOAD_BUFFER_BYTES = 2**23

# PyArrow retries a request to S3 for only about 6 s. Its client for Google Cloud Storage retries for 15 minutes.
RETRY_TIMEOUT_SECONDS = 180.0
INITIAL_RETRY_DELAY_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 15.0
TRANSIENT_S3_ERROR = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|NETWORK_CONNECTION"
    r"|UNKNOWN \(HTTP status (429|50[0234])\))"
)

REMOTE_SCHEMES = ("s3", "gs")
MEMORY_SCHEME = "memory"
# Only the addresses that `Location.create_in_memory` generates, so a user's output cannot go to memory by mistake.
MEMORY_ADDRESS = re.compile(rf"{MEMORY_SCHEME}://([0-9a-f]{{32}}(?:/.*)?)")

logger = logging.getLogger(__name__)
_memory_filesystem_lock = threading.Lock()

type RangeReader = Callable[[int, int], bytes]  # takes a length and an offset, as `os.pread` does


@dataclass(frozen=True, order=True)
class Location:
    """The address of a file or directory. Another process can use it, and connects with its own credentials."""

    path: str  # an absolute path, or bucket/key
    scheme: str = ""
    options: str = ""  # the query string of a URI, such as ?region=eu-west-1

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> Self:
        """Parse `name`, which is a local path, a file://, s3:// or gs:// URI, or the `str` of a location."""
        address = os.fspath(name).removeprefix("file://")
        if "://" not in address:
            return cls(os.path.abspath(os.path.expanduser(address)))
        if match := MEMORY_ADDRESS.fullmatch(address):
            return cls(posixpath.normpath(match[1]), MEMORY_SCHEME)
        scheme, _, remainder = address.partition("://")
        if scheme not in REMOTE_SCHEMES:
            raise ShotcallerError(f"{scheme}:// is not a storage scheme of shotcaller: use a path, s3:// or gs://.")
        path, question_mark, query = remainder.partition("?")
        # The address is stored with the run and appears in messages, so it must hold no credentials.
        if ":" in path.split("/")[0]:
            raise ShotcallerError(f"Give {scheme}:// credentials in the environment, not in the address.")
        return cls(posixpath.normpath(path), scheme, question_mark + query)

    @classmethod
    def create_in_memory(cls) -> Self:
        """Create an empty directory that only this process can see. `remove` frees its memory."""
        directory = cls(uuid.uuid4().hex, MEMORY_SCHEME)
        directory.create_directory()
        return directory

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}{self.options}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        """The last component of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        """The enclosing directory. A bucket is its own parent."""
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    @property
    def is_remote(self) -> bool:
        """Whether this location is in an object store."""
        return self.scheme in REMOTE_SCHEMES

    @property
    def is_in_memory(self) -> bool:
        """Whether this location is in the memory of this process."""
        return self.scheme == MEMORY_SCHEME

    @property
    def is_on_disk(self) -> bool:
        """Whether `path` is a path of the operating system."""
        return not self.scheme

    @property
    def filesystem(self) -> fs.FileSystem:
        """The PyArrow file system in which `path` is valid."""
        if self.is_on_disk:
            return _connect_filesystem("")
        if self.is_in_memory:
            # `cache` lets racing threads each create a file system, and all of them must share one.
            with _memory_filesystem_lock:
                return _connect_filesystem("mock:///")
        bucket = self.path.split("/")[0]
        options = self.options
        if self.scheme == "s3":
            # A small file then takes one request, instead of the three of a multipart upload.
            options += f"{'&' if options else '?'}allow_delayed_open=true"
        return _connect_filesystem(f"{self.scheme}://{bucket}{options}")

    def exists(self) -> bool:
        """Return whether a file or directory is at this location."""
        return self._get_entry_type() is not None

    def is_directory(self) -> bool:
        """Return whether a directory is at this location."""
        return self._get_entry_type() == "directory"

    def list_children(self, extension: str = "", *, recursive: bool = False) -> list[Self]:
        """Return the sorted entries whose names end with `extension`, at any depth if `recursive` is true."""
        from pyarrow import fs

        # On Google Cloud Storage, PyArrow omits directories that have no marker object, but lists the files in them.
        infers_directories = self.scheme == "gs"
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive or infers_directories)
        paths = {entry.path for entry in _call_with_retries(self.filesystem.get_file_info, selector)}
        if infers_directories:
            paths = _infer_entries(self.path, paths, recursive=recursive)
        return sorted(replace(self, path=path) for path in paths if path.endswith(extension))

    def open_file(self) -> pa.NativeFile | RemoteFile:
        """Open the file for random access."""
        file = _call_with_retries(self.filesystem.open_input_file, self.path)
        return RemoteFile(file) if self.is_remote else file

    def open_stream(self, buffer_size: int) -> io.BufferedReader:
        """Open the file as a seekable Python stream that reads `buffer_size` bytes at a time."""
        if not self.is_on_disk:
            return io.BufferedReader(self.open_file(), buffer_size)
        file = io.FileIO(self.path)
        if not file.seekable():
            file.close()
            raise OSError(f"{self} is a pipe or a device, not a regular file")
        return io.BufferedReader(file, buffer_size)

    def read_bytes(self) -> bytes:
        """Return the content of the file."""
        with self.open_file() as file:
            return file.read()

    def create_directory(self) -> None:
        """Create this directory and its parents. An object store has no directories, so nothing happens there."""
        if self.is_on_disk:
            Path(self.path).mkdir(parents=True, exist_ok=True)
        elif self.is_in_memory:
            self.filesystem.create_dir(self.path)

    def write_bytes(self, content: bytes | pa.Buffer) -> None:
        """Atomically replace the file with `content`."""
        if self.is_remote:
            _call_with_retries(self._put_object, content)
            return
        with self._replace_atomically() as temporary, temporary._open_output() as file:
            file.write(content)

    def copy_from(self, source: Self) -> None:
        """Atomically replace the file with a copy of `source`, which the same file system must hold.

        An object store copies the bytes without sending them to this process.
        """
        if self.is_remote:
            _call_with_retries(self.filesystem.copy_file, source.path, self.path)
            return
        with self._replace_atomically() as temporary:
            self.filesystem.copy_file(source.path, temporary.path)

    def upload_file(self, source: IO[bytes]) -> None:
        """Stream all of the seekable `source` to a new file. This is not atomic: readers must wait for it.

        On a disk, only the users who can write to the file's directory can read it.
        """
        if self.is_on_disk:
            write_permissions = Path(self.parent.path).stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            Path(self.path).touch(stat.S_IRUSR | stat.S_IWUSR | write_permissions << 1)

        def upload() -> None:
            source.seek(0)
            with self._open_output() as file:
                shutil.copyfileobj(source, file, UPLOAD_BUFFER_BYTES)

        _call_with_retries(upload)

    def remove(self) -> None:
        """Delete the file, or the directory with its content, if it exists."""
        with suppress(FileNotFoundError):
            delete = self.filesystem.delete_dir if self.is_directory() else self.filesystem.delete_file
            _call_with_retries(delete, self.path)

    def _put_object(self, content: bytes | pa.Buffer) -> None:
        """Write `content` to an object, which appears only when it is complete."""

        def write_content() -> None:
            with self._open_output() as file:
                file.write(content)

        # Closing the stream stores the object, so a KeyboardInterrupt in the main thread could store an empty one.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(write_content).result()

    def _get_entry_type(self) -> Literal["file", "directory"] | None:
        if not self.is_on_disk:
            from pyarrow import fs

            file_type = _call_with_retries(self.filesystem.get_file_info, self.path).type
            if file_type == fs.FileType.NotFound:
                return None
            return "directory" if file_type == fs.FileType.Directory else "file"
        try:
            mode = Path(self.path).stat().st_mode
        except OSError as error:
            # Any other error, such as a denied permission, does not show that the path is absent.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise
        return "directory" if stat.S_ISDIR(mode) else "file"

    @contextmanager
    def _replace_atomically(self) -> Iterator[Location]:
        """Yield a temporary location and then move it here, so that a crash or a full disk leaves no partial file."""
        temporary = self.parent / f".{uuid.uuid4().hex}.partial"
        try:
            yield temporary
            if self.is_on_disk:
                with Path(temporary.path).open("rb") as file:
                    os.fsync(file.fileno())
            self.filesystem.move(temporary.path, self.path)
        except BaseException:
            with suppress(OSError):
                temporary.remove()
            raise

    def _open_output(self) -> IO[bytes]:
        if self.is_on_disk:
            return Path(self.path).open("wb")
        return self.filesystem.open_output_stream(self.path, compression=None)


class RemoteFile(io.RawIOBase):
    """The open `file` of an object store, whose reads are retried. It has the read methods of `pa.NativeFile`."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._position = 0
        self.size = file.size
        self.metadata = file.metadata

    def read_at(self, length: int, offset: int) -> bytes:
        """Return `length` bytes from `offset`, without changing the position."""
        return _call_with_retries(self._file.read_at, length, offset)

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset` from the origin `whence`, and return the new position."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size()}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Return the next `size` bytes, or all remaining bytes if `size` is negative."""
        remaining_count = max(0, self.size() - self._position)
        byte_count = remaining_count if size < 0 else min(size, remaining_count)
        content = self.read_at(byte_count, self._position) if byte_count else b""
        self._position += len(content)
        return content

    def readall(self) -> bytes:
        """Return all remaining bytes."""
        return self.read()

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with the next bytes, and return their count."""
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        """Close the file."""
        self._file.close()
        super().close()


def _call_with_retries[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`. Retry transient S3 errors with exponential backoff, for `RETRY_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    delay_seconds = 0.0
    while True:
        try:
            return function(*args)
        except OSError as error:
            if not TRANSIENT_S3_ERROR.search(str(error)) or time.monotonic() >= deadline:
                raise
            if not delay_seconds:
                logger.warning("Retrying for up to %g s: %s.", RETRY_TIMEOUT_SECONDS, summarize_error(error))
        delay_seconds = min(2 * delay_seconds or INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
        time.sleep(random.uniform(delay_seconds / 2, delay_seconds))


def _infer_entries(directory: str, descendants: set[str], *, recursive: bool) -> set[str]:
    """Return the children of `directory` on the paths to `descendants`, and all deeper entries if `recursive`."""
    entries: set[str] = set()
    for path in descendants:
        names = path.removeprefix(directory).strip("/").split("/")
        max_depth = len(names) if recursive else 1
        entries.update("/".join([directory, *names[:depth]]) for depth in range(1, max_depth + 1) if names[0])
    return entries


@cache
def _connect_filesystem(uri: str) -> fs.FileSystem:
    """Return the file system at `uri`, or the local one if `uri` is empty."""
    import pyarrow as pa
    from pyarrow import fs

    try:
        return _call_with_retries(fs.FileSystem.from_uri, uri)[0] if uri else fs.LocalFileSystem()
    except (OSError, pa.ArrowException) as error:
        raise ShotcallerError(f"{uri.partition('?')[0]} cannot be reached: {summarize_error(error)}.") from None


def read_ranges(read_at: RangeReader, starts: np.ndarray, ends: np.ndarray, *, is_remote: bool = False) -> bytes:
    """Return the concatenated bytes of the ascending, disjoint ranges from `starts` to `ends`.

    Nearby ranges share one call of `read_at`. If `is_remote` is true, the calls run concurrently.
    """
    if not len(starts):
        return b""
    # Merge the ranges that touch.
    before_gap = np.flatnonzero(starts[1:] != ends[:-1])
    starts = starts[np.r_[0, before_gap + 1]]
    ends = ends[np.r_[before_gap, -1]]

    # A read ends before a large gap, and at each multiple of MAX_READ_BYTES.
    ends_read = starts[1:] - ends[:-1] > MAX_GAP_BYTES["remote" if is_remote else "local"]
    ends_read |= np.diff(starts // MAX_READ_BYTES) > 0
    read_boundaries = [0, *(np.flatnonzero(ends_read) + 1).tolist(), len(starts)]
    start_offsets = starts.tolist()
    end_offsets = ends.tolist()

    def read_block(indices: range) -> bytes:
        base = start_offsets[indices[0]]
        block = read_at(end_offsets[indices[-1]] - base, base)
        return b"".join(block[start_offsets[index] - base : end_offsets[index] - base] for index in indices)

    blocks = [range(first, stop) for first, stop in pairwise(read_boundaries)]
    return b"".join(map_in_threads(read_block, blocks, MAX_CONCURRENT_READS if is_remote else 0))
