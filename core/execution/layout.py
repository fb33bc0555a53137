"""Begins and ends a stage. Every executor uses this, so all cut the same batches and partitions."""

import logging
from typing import NamedTuple

from shotcaller.execution.scheduler import BatchScheduler
from shotcaller.execution.stage import Stage, StageStats
from shotcaller.resources import estimate_batch_size

PARTITIONS_PER_WORKER = 4  # so that a slow or late worker does not delay the end of the stage
MAX_BATCHES_PER_PARTITION = 16
MAX_TOKENS_PER_PARTITION = 2**24  # a partition's output stays in memory until it is finalized

logger = logging.getLogger(__name__)


class StageLayout(NamedTuple):
    """The `partitions` of a stage that need processing, and their `scheduler`, with at most one worker for each."""

    partitions: list[range]
    scheduler: BatchScheduler


def begin_stage(stage: Stage, worker_count: int) -> StageLayout:
    """Divide the store of `stage` into partitions for `worker_count` workers, and return what remains to be done."""
    estimate = stage.estimate
    batch_size = stage.batch_size or estimate_batch_size(estimate, worker_count)
    partition_size = stage.partition_size or _choose_partition_size(stage, batch_size, worker_count)
    stage.store.begin(estimate.row_count, partition_size)
    if stage.requirements is None and stage.batch_size is None:
        # Request concurrency drops at the end of each batch, so these batches are as large as possible.
        batch_size = stage.store.manifest.partition_size

    control_indices = range(estimate.row_count)
    if estimate.control_row_count:
        control_indices = range(estimate.row_count, estimate.row_count + estimate.control_row_count)
    partitions = stage.store.partitions if stage.retries_rows else stage.store.find_pending_partitions()
    scheduler = BatchScheduler(stage.name, batch_size, min(worker_count, len(partitions)), control_indices)
    logger.info(
        "Stage %s: %d rows in %d partitions, batches of %d, %d worker(s).",
        stage.name,
        sum(map(len, partitions)),
        len(partitions),
        batch_size,
        scheduler.worker_count,
    )
    return StageLayout(partitions, scheduler)


def end_stage(stage: Stage, stats: StageStats) -> None:
    """Report that all partitions of `stage` are finalized, with its `stats`."""
    logger.info("Stage %s finished in %.1f s.", stage.name, stats["seconds"])
    if stage.on_finished:
        stage.on_finished(stats)


def _choose_partition_size(stage: Stage, batch_size: int, worker_count: int) -> int:
    max_rows_for_balance = stage.estimate.row_count // (worker_count * PARTITIONS_PER_WORKER)
    max_rows_for_memory = int(MAX_TOKENS_PER_PARTITION / stage.estimate.tokens_per_row)
    batch_count = max(1, min(max_rows_for_balance, max_rows_for_memory) // batch_size)
    return batch_size * min(batch_count, MAX_BATCHES_PER_PARTITION)
