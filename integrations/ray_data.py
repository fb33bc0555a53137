"""A selection stage for the user's own Ray Data pipeline."""

from typing import Any

import pyarrow as pa
import ray.data
from ray.data.context import DEFAULT_EXECUTION_NO_PROGRESS_TIMEOUT_S

from shotcaller.actors.schemas import build_selection_columns
from shotcaller.config.files import load_settings
from shotcaller.config.settings import Settings
from shotcaller.config.sources import build_column_mappings, read_pool
from shotcaller.data.columns import INSTRUCTION_COLUMN
from shotcaller.errors import ShotcallerError
from shotcaller.jobs.ray_executor.cluster import Cluster
from shotcaller.resources import WorkerRequirements, WorkerResources, plan_resources
from shotcaller.selector import Selector

DEFAULT_BATCH_SIZE = 256
MIN_ACTOR_CPUS = 0.01  # keeps an actor off the nodes that offer no CPUs, such as a dedicated head

type ColumnTypes = dict[str, pa.DataType]


def add_selections(dataset: Any, pool: Any, *, prefix: str = "", config: Any = None, **settings: Any) -> Any:
    """Return `dataset` with the selection of each row in new columns, whose names start with `prefix`.

    `pool`, `config` and `settings` are those of `Selector`. The pool is read immediately and sent through Ray's object
    store, so only the calling process needs access to it.
    """
    selector_settings = load_settings(settings, config)
    selector_settings.validate_not_bound()
    selector_settings.validate_not_auto()
    portable_pool = read_pool(pool, selector_settings).make_portable()
    columns = build_selection_columns(portable_pool, has_labels=selector_settings.labels) | {"error": pa.string()}
    schema = dataset.schema(fetch_if_missing=False)
    if schema:
        _validate_columns(schema.names, columns, prefix, selector_settings)

    pool_ref = ray.put(portable_pool)  # also starts Ray, which planning queries
    resources, ray_options = _plan_actors(selector_settings, Cluster(selector_settings.wait))
    result = dataset.map_batches(
        SelectionActor,
        fn_constructor_args=([pool_ref], selector_settings, columns, prefix, resources.thread_count),
        batch_format="pyarrow",
        batch_size=selector_settings.batch_size or DEFAULT_BATCH_SIZE,
        **ray_options,
    )
    # The first task encodes the pool, which can exceed Ray's default timeout. A timeout that the caller set is kept.
    if result.context.execution_no_progress_timeout_s == DEFAULT_EXECUTION_NO_PROGRESS_TIMEOUT_S:
        result.context.execution_no_progress_timeout_s = -1
    return result


class SelectionActor:
    """Appends `columns` to each batch. `pool_refs` holds the pool's reference, in a list so that Ray keeps it as is."""

    def __init__(
        self, pool_refs: list[Any], settings: Settings, columns: ColumnTypes, prefix: str, thread_count: int
    ) -> None:
        self._pool_ref = pool_refs[0]
        self._settings = settings
        self._columns = columns
        self._prefix = prefix
        self._thread_count = thread_count
        self._selector: Selector | None = None

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Return `batch` with the selection of each row."""
        if self._selector is None:  # Ray Data would retry a failure in the constructor indefinitely
            import torch

            _validate_columns(batch.column_names, self._columns, self._prefix, self._settings)
            torch.set_num_threads(self._thread_count)
            self._selector = Selector.from_settings(ray.get(self._pool_ref), self._settings)
        selections = self._selector.select(batch)
        for name, column_type in self._columns.items():
            values = pa.array([getattr(selection, name) for selection in selections], column_type)
            batch = batch.append_column(self._prefix + name, values)
        return batch


def _plan_actors(settings: Settings, cluster: Cluster) -> tuple[WorkerResources, dict[str, Any]]:
    """Return the actors that `settings` need on `cluster`, and their options for `map_batches`."""
    if cluster.autoscales and not any(node.gpus for node in cluster.get_nodes()):
        # Ray reports only live nodes, so request a worker node as a job does: one with a GPU, if the cluster has any.
        cluster.detect_hardware(settings.device, settings.gpus_per_worker)
    nodes = cluster.get_nodes()
    uses_gpu = settings.device == "cuda" or (settings.device is None and any(node.gpus for node in nodes))
    gpus = settings.gpus_per_worker or int(uses_gpu)
    worker_nodes = [node for node in nodes if (node.gpus >= gpus if gpus else node.cpus)]
    requirements = WorkerRequirements(gpus, worker_count=settings.workers)
    # An actor that reserved every CPU would leave none for the neighboring stages, and Ray Data would deadlock.
    resources = plan_resources(requirements, worker_nodes or nodes, autoscales=True, shares_cpus=True)
    actor_count = resources.count_workers(seconds=0)
    if gpus and cluster.autoscales and not settings.workers:
        compute = ray.data.ActorPoolStrategy(min_size=actor_count)
    else:
        compute = ray.data.ActorPoolStrategy(size=actor_count)
    avoids_head = not gpus and len(worker_nodes) < len(nodes)
    return resources, {"compute": compute, "num_cpus": MIN_ACTOR_CPUS if avoids_head else 0, "num_gpus": gpus}


def _validate_columns(column_names: list[str], added_columns: ColumnTypes, prefix: str, settings: Settings) -> None:
    """Raise if `column_names` has a column that would be added, or lacks one that a query needs."""
    for name in added_columns:
        if prefix + name in column_names:
            raise ShotcallerError(f"The data set already has the column {prefix + name!r}: set `prefix`.")

    normalized_names = {name.strip().casefold() for name in column_names}

    def is_present(path: str) -> bool:
        top_level_name = path.partition(".")[0]
        return path.casefold() in normalized_names or top_level_name.casefold() in normalized_names

    mappings = build_column_mappings(settings, settings.load_task(), has_answers=False)
    if mappings[0].reads_instruction and is_present(INSTRUCTION_COLUMN):
        normalized_names.add("input")
    if not any(all(map(is_present, mapping.query_columns)) for mapping in mappings):
        missing_path = next(path for path in mappings[0].query_columns if not is_present(path))
        raise ShotcallerError(f"The data set has no column {missing_path!r}; its columns are {column_names}.")
