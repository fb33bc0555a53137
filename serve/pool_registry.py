"""The only state that replicas share: the current version of the pool, and the version that each replica serves.

A replica that starts later gets the pool and the task from the registry, so edits take effect only on a reload.
"""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from prometheus_client import Metric

    from shotcaller.data.pool import Pool
    from shotcaller.prompts.task import Task

HEARTBEAT_TIMEOUT_SECONDS = 10


class PoolVersion(NamedTuple):
    """The pool and the task as they were read at one time, with a unique `id`."""

    id: str
    pool: Pool
    task: Task


class LoadFailure(NamedTuple):
    """The error with which a replica failed to load the pool version `version_id`."""

    version_id: str
    message: str


@dataclass(frozen=True)
class Heartbeat:
    """The status that a replica sends periodically."""

    version_id: str
    metrics: list[Metric]
    load_failure: LoadFailure | None = None


class PoolRegistry:
    """Stores the current `PoolVersion` and the last `Heartbeat` of each replica.

    Each method takes a `key` that identifies a pool and its settings, because old and new replicas run at the same time
    while Serve applies a changed config.
    """

    def __init__(self) -> None:
        self.versions: dict[str, PoolVersion] = {}
        self._heartbeats: dict[str, dict[str, tuple[float, Heartbeat]]] = {}

    async def get_version(self, key: str) -> PoolVersion | None:
        """Return the current version under `key`, or None if none has been published."""
        return self.versions.get(key)

    async def publish_version(self, key: str, version: PoolVersion, *, overwrite: bool) -> None:
        """Make `version` current under `key`, unless there is one already and `overwrite` is false."""
        if overwrite or key not in self.versions:
            self.versions[key] = version

    async def record_heartbeat(
        self, key: str, replica_id: str, heartbeat: Heartbeat
    ) -> tuple[str | None, dict[str, Heartbeat]]:
        """Store the `heartbeat` of `replica_id`, and return the current version's id and each live replica's status."""
        now = time.monotonic()
        entries = self._heartbeats.setdefault(key, {})
        entries[replica_id] = (now, heartbeat)
        for other_id, (received_time, _) in list(entries.items()):
            if now - received_time > HEARTBEAT_TIMEOUT_SECONDS:
                del entries[other_id]
        version = self.versions.get(key)
        heartbeats = {other_id: last_heartbeat for other_id, (_, last_heartbeat) in entries.items()}
        return (version.id if version else None), heartbeats
