"""Mutual exclusion for jobs that write one directory, on storage that has no locks.

A job writes its lease and then lists all leases; it proceeds only if there is no other. While it runs, it keeps
rewriting a heartbeat file. A lease is removed when its process is known to have exited or its heartbeat has stopped.
A job that was only suspended detects the removal before its next commit.
"""

import errno
import json
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.storage import Location

HEARTBEAT_INTERVAL_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 15.0
LEASES_DIRECTORY_NAME = "_claims"
CRASH_MARKER_NAME = "crashed"
LEASE_NAME_PATTERN = re.compile("[0-9a-f]{32}")
INPUT_COPY_EXTENSION = ".rows"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DirectoryLease:
    """The exclusive right to write `target`.

    `directory` also holds the job's scratch files, so they are removed with the lease. `follows_crash` is true if the
    previous holder exited without releasing its lease, or called `mark_crashed`.
    """

    directory: Location
    follows_crash: bool = field(default=False, compare=False)

    @property
    def target(self) -> Location:
        """The directory that the lease protects."""
        return self.directory.parent.parent

    @property
    def owner_file(self) -> Location:
        """The file that identifies the holder's process. The lease is valid while this file exists."""
        return self.directory / "owner.json"

    @property
    def heartbeat_file(self) -> Location:
        """The file that the holder rewrites every `HEARTBEAT_INTERVAL_SECONDS`."""
        return self.directory / "beat"

    def confirm(self) -> None:
        """Raise `ShotcallerError` if the lease has been removed or is not visible from this node."""
        try:
            self.owner_file.open_file().close()  # NFS answers `stat` from a cache, but revalidates on `open`
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno != errno.ESTALE:
                raise
            raise ShotcallerError(
                f"This job's lease on {self.target} is gone: another job took over the directory, or not every node "
                "sees the same files there."
            ) from None

    def mark_crashed(self) -> None:
        """Make `follows_crash` true for the next lease on `target`, even if this one is released normally."""
        with suppress(OSError):
            (self.directory.parent / CRASH_MARKER_NAME).write_bytes(b"")

    def is_alive(self) -> bool:
        """Return whether the holder is running, which can take up to `HEARTBEAT_TIMEOUT_SECONDS` to determine.

        This waits for the heartbeat to change instead of reading a timestamp, because machines' clocks differ.
        """
        if self.directory.is_in_memory:
            return self.owner_file.exists()
        first_heartbeat = self._read_heartbeat()
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
        has_valid_owner = True
        while time.monotonic() < deadline:
            try:
                if self._has_owner_exited():
                    return False
            except ValueError, KeyError, TypeError:
                if has_valid_owner:
                    logger.warning("%s is damaged: waiting for its job's heartbeat.", self.owner_file)
                has_valid_owner = False
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 4)
            if self._read_heartbeat() not in (first_heartbeat, None):
                return True
        return False

    def remove(self) -> None:
        """Invalidate the lease and delete its scratch files."""
        self.owner_file.remove()
        # The last worker of a crashed job may still be writing. The next job then deletes what remains.
        with suppress(OSError):
            self.directory.remove()

    def _read_heartbeat(self) -> bytes | None:
        try:
            return self.heartbeat_file.read_bytes()
        except FileNotFoundError:
            return None

    def _has_owner_exited(self) -> bool:
        try:
            owner = json.loads(self.owner_file.read_bytes())
            if owner["host"] != _get_host_identity():
                return False
            return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
        except FileNotFoundError, psutil.NoSuchProcess:
            return True


@contextmanager
def acquire_lease(directory: Location) -> Iterator[DirectoryLease]:
    """Hold the lease on `directory`, or raise `ShotcallerError` if a running job holds it or it is not writable."""
    try:
        lease = _create_exclusive_lease(directory)
    except OSError as error:
        raise ShotcallerError(
            f"The directory {directory} cannot be written ({summarize_error(error)}): choose another, or fix that."
        ) from None
    try:
        with nullcontext() if directory.is_in_memory else _send_heartbeats(lease):
            yield lease
    finally:
        with suppress(OSError):
            lease.remove()


def remove_abandoned_copies(root: Location, held_lease: DirectoryLease) -> None:
    """Remove each lease under `root` that holds a copy of a job's inputs, unless its job is running.

    `held_lease` is the caller's. The leases of other users, which the caller cannot remove, are left in place.
    """
    copies = []
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        copies = root.list_children(INPUT_COPY_EXTENSION, recursive=True)
    for lease in {DirectoryLease(file.parent) for file in copies} - {held_lease}:
        with suppress(OSError):
            if LEASE_NAME_PATTERN.fullmatch(lease.directory.name) and not lease.is_alive():
                lease.remove()
                lease.mark_crashed()


def _create_exclusive_lease(target: Location) -> DirectoryLease:
    follows_crash = _remove_expired_leases(target)
    while not (lease := _try_create_lease(target)):
        # Two jobs collided and both withdrew, so each backs off for a random time.
        time.sleep(random.random() * HEARTBEAT_INTERVAL_SECONDS)
        follows_crash |= _remove_expired_leases(target)
    crash_marker = target / LEASES_DIRECTORY_NAME / CRASH_MARKER_NAME
    if crash_marker.exists():
        crash_marker.remove()
        follows_crash = True
    return replace(lease, follows_crash=follows_crash)


def _remove_expired_leases(target: Location) -> bool:
    """Return whether `target` had a lease that its holder never released. Raise if a holder is still running."""
    has_expired_lease = False
    for lease in _list_leases(target):
        if not lease.owner_file.exists():  # another job may be about to write it
            continue
        if lease.is_alive():
            raise ShotcallerError(f"Another job is writing to {target}: wait for it to end, or stop it.")
        has_expired_lease |= lease.owner_file.exists()  # the holder may have released it in the meantime
        lease.remove()
    return has_expired_lease


def _try_create_lease(target: Location) -> DirectoryLease | None:
    """Return a new lease on `target`, or None if another job created one at the same time."""
    lease = DirectoryLease(target / LEASES_DIRECTORY_NAME / uuid.uuid4().hex)
    lease.directory.create_directory()
    owner = {"host": _get_host_identity(), "pid": os.getpid()}
    try:
        lease.owner_file.write_bytes(json.dumps(owner).encode())
    except FileNotFoundError:
        # In an object store, the bucket does not exist. On a disk, another job removed the still empty directory.
        if target.is_remote:
            raise
    leases = _list_leases(target)
    valid_leases = [other for other in leases if other.owner_file.exists()]
    if valid_leases != [lease]:
        lease.remove()
        return None
    for invalid_lease in set(leases) - {lease}:
        invalid_lease.remove()
    return lease


def _list_leases(target: Location) -> list[DirectoryLease]:
    children = (target / LEASES_DIRECTORY_NAME).list_children()
    return [DirectoryLease(child) for child in children if LEASE_NAME_PATTERN.fullmatch(child.name)]


@contextmanager
def _send_heartbeats(lease: DirectoryLease) -> Iterator[None]:
    stop_event = threading.Event()

    def write_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                lease.heartbeat_file.write_bytes(uuid.uuid4().bytes)

    thread = threading.Thread(target=write_until_stopped, name="lease-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _get_host_identity() -> str:
    """Return the host name and the PID namespace, because containers can share a host name but not process ids."""
    namespace_link = Path("/proc/self/ns/pid")
    namespace = namespace_link.readlink() if namespace_link.exists() else ""
    return f"{socket.gethostname()} {namespace}"
