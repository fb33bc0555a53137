"""One copy of the model, which serves the registry's current version of the pool."""

import asyncio
import uuid
from typing import Any

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.hashing import hash_values
from shotcaller.selector import Selector
from shotcaller.serve.batcher import Batcher
from shotcaller.serve.messages import replica_logger
from shotcaller.serve.metrics import ReplicaMetrics, format_metrics
from shotcaller.serve.pool_registry import Heartbeat, LoadFailure, PoolVersion

HEARTBEAT_INTERVAL_SECONDS = 1.0


def build_registry_key(pool_path: str, settings: Settings) -> str:
    """Return the key of `pool_path` with `settings` in the `PoolRegistry`. It changes with a plugin's source."""
    plugins = [settings.get_plugin(name) for name in ("select", "encoder")]
    fingerprints = [plugin.fingerprint for plugin in plugins if plugin]
    return hash_values(pool_path, settings.to_dict(), fingerprints)


def _validate_row_count(row_count: int, previous_row_count: int) -> None:
    if 2 * row_count < previous_row_count:
        raise ShotcallerError(
            f"The pool has {row_count:,} rows, under half of the previous {previous_row_count:,}: "
            "if its file is complete, use `shotcaller reload --force` or POST /reload?force=true."
        )


class Replica:
    """Serves the pool at `pool_path` with `settings`. `registry` is a Serve handle of the `PoolRegistry`.

    A reload replaces `selector`. A request keeps the selector that it started with, so it never sees two versions.
    """

    selector: Selector  # set by `start`
    _version: PoolVersion

    def __init__(self, replica_id: str, pool_path: str, settings: Settings, registry: Any) -> None:
        self.metrics = ReplicaMetrics()
        self.batcher = Batcher(self.metrics.batch_size.observe)
        self.metrics.queue_length.set_function(lambda: self.batcher.queue_length)
        self.heartbeats: dict[str, Heartbeat] = {}  # of every live replica
        self._replica_id = replica_id
        self._pool_path = pool_path
        self._settings = settings
        self._registry = registry
        self._registry_key = build_registry_key(pool_path, settings)
        self._is_loaded = False
        self._load_failure: LoadFailure | None = None
        self._update_lock = asyncio.Lock()
        self._update_task: asyncio.Task[None] | None = None
        self._heartbeat_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Load the registry's current version, first publishing one if there is none, and start the heartbeats."""
        if not await self._fetch_current_version():
            await self._publish_version(await asyncio.to_thread(self._read_version), overwrite=False)
        # Another replica may publish a version while this one is loading.
        while await self._load_current_version():
            pass
        self._heartbeat_task = asyncio.create_task(self._run_heartbeat_loop())

    async def reload_pool(self, *, force: bool = False) -> Selector:
        """Read the pool and the task again, and return their selector once every replica serves that version.

        Without `force`, a pool that has lost over half of its rows is rejected, since its file may be half written.
        This replica encodes the new rows. The others find the embeddings in the index, if they share it.
        """
        async with self._update_lock:
            version = await asyncio.to_thread(self._read_version)
            if not force:
                _validate_row_count(len(version.pool), len(self._version.pool))
            await self._publish_version(version, overwrite=True)
        selector = self.selector
        await self._wait_for_replicas(self._version.id)
        return selector

    async def check_health(self) -> None:
        """Raise if the model no longer works. After a CUDA error, every query fails until the process is replaced."""
        if self.batcher.has_crashed:
            await asyncio.to_thread(self.selector.warm_up)
            self.batcher.has_crashed = False

    def export_metrics(self) -> bytes:
        """Return the metrics of every replica in Prometheus's text format."""
        metrics_by_replica = {replica_id: heartbeat.metrics for replica_id, heartbeat in self.heartbeats.items()}
        metrics_by_replica[self._replica_id] = self.metrics.collect_samples()
        return format_metrics(metrics_by_replica)

    async def _fetch_current_version(self) -> PoolVersion | None:
        return await self._registry.get_version.remote(self._registry_key)

    def _read_version(self) -> PoolVersion:
        task = self._settings.load_task()
        pool = read_pool(self._pool_path, self._settings.replace(loaded_task=task))
        return PoolVersion(uuid.uuid4().hex, pool.make_portable(), task)

    async def _publish_version(self, version: PoolVersion, *, overwrite: bool) -> None:
        # The selector is created first, so that an unusable pool never reaches the other replicas.
        selector = await asyncio.to_thread(self._create_selector, version)
        await self._registry.publish_version.remote(self._registry_key, version, overwrite=overwrite)
        self._activate_version(version, selector)

    async def _load_current_version(self) -> bool:
        """Switch to the registry's current version, and return whether that is a change."""
        version = await self._fetch_current_version()
        if version is None or (self._is_loaded and version.id == self._version.id):
            return False
        try:
            selector = await asyncio.to_thread(self._create_selector, version)
        except Exception as error:
            self._load_failure = LoadFailure(version.id, summarize_error(error))
            raise
        self._activate_version(version, selector)
        return True

    def _create_selector(self, version: PoolVersion) -> Selector:
        try:
            if self._is_loaded:
                selector = self.selector.with_pool(version.pool, task=version.task)
            else:
                selector = Selector.from_settings(version.pool, self._settings.replace(loaded_task=version.task))
            selector.warm_up()
        except ShotcallerError as error:
            if error.__cause__:  # such as an exception in a user's retriever or encoder
                replica_logger.exception("The pool cannot be loaded.")
            raise
        return selector

    def _activate_version(self, version: PoolVersion, selector: Selector) -> None:
        self._version = version
        self.selector = selector
        self._is_loaded = True
        self.metrics.pool_rows.clear()
        self.metrics.pool_rows.labels(selector.version).set(selector.rows)

    async def _wait_for_replicas(self, version_id: str) -> None:
        """Wait until every replica serves `version_id`, or a later reload has replaced it."""
        while await self._send_heartbeat() == version_id:
            heartbeats = self.heartbeats.values()
            if all(heartbeat.version_id == version_id for heartbeat in heartbeats):
                return
            for heartbeat in heartbeats:
                failure = heartbeat.load_failure
                if failure and failure.version_id == version_id:
                    raise ShotcallerError(f"A replica still serves the previous version: {failure.message}.")
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS / 4)

    async def _send_heartbeat(self) -> str | None:
        """Report this replica's status, update `heartbeats`, and return the id of the registry's current version."""
        heartbeat = Heartbeat(self._version.id, self.metrics.collect_samples(), self._load_failure)
        version_id, self.heartbeats = await self._registry.record_heartbeat.remote(
            self._registry_key, self._replica_id, heartbeat
        )
        return version_id

    async def _run_heartbeat_loop(self) -> None:
        while True:
            try:
                await self._synchronize_with_registry()
            except Exception as error:
                # Requests do not use the registry, so they continue while it is unavailable.
                replica_logger.warning("The pool registry is unavailable: %s", summarize_error(error))
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)

    async def _synchronize_with_registry(self) -> None:
        version_id = await self._send_heartbeat()
        if version_id is None:  # Serve has restarted the registry
            await self._registry.publish_version.remote(self._registry_key, self._version, overwrite=False)
            return
        has_failed = self._load_failure is not None and self._load_failure.version_id == version_id
        is_updating = self._update_task is not None and not self._update_task.done()
        if version_id != self._version.id and not has_failed and not is_updating:
            # Loading can take minutes, and the heartbeats must continue meanwhile.
            self._update_task = asyncio.create_task(self._update_version())

    async def _update_version(self) -> None:
        async with self._update_lock:
            try:
                await self._load_current_version()
            except Exception as error:
                replica_logger.warning("The current pool version cannot be loaded: %s", summarize_error(error))
