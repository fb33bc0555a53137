"""How the scheduler attributes crashes to rows, with simulated workers."""

import random

import pytest

from shotcaller.execution.scheduler import BatchScheduler, WorkerCrashError, WorkerUsage


def simulate_partition(row_count, batch_size, causes_crash):
    """Return the rows that were stored as failed, and the number of crashes."""
    partition = range(row_count)
    scheduler = BatchScheduler("select", batch_size, worker_count=1, control_indices=partition)
    missing_indices = set(partition)
    failed_indices = set()
    while missing_indices:
        scheduler.open_partition(partition, sorted(missing_indices))
        while batch := scheduler.take_batch(partition):
            if batch.error:
                failed_indices.update(batch.indices)
            elif causes_crash(batch.indices):
                break
            if not batch.is_control:
                assert missing_indices.issuperset(batch.indices)
                missing_indices.difference_update(batch.indices)
    return failed_indices, scheduler.restart_count


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_poison_rows_fail_after_few_crashes(seed):
    generator = random.Random(seed)
    row_count = generator.randint(200, 5000)
    batch_size = generator.choice([1, 2, 7, 64, 4096])
    run_start = generator.randrange(row_count - 12)
    poison_indices = set(generator.sample(range(row_count), 2))
    poison_indices.update(range(run_start, run_start + generator.randint(0, 12)))
    failed_indices, crash_count = simulate_partition(row_count, batch_size, poison_indices.intersection)
    assert failed_indices == poison_indices
    assert crash_count <= 6 * len(poison_indices)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_two_random_crashes_fail_no_row(batch_size):
    crashes = iter([False, True, True])
    assert simulate_partition(30, batch_size, lambda _: next(crashes, False)) == (set(), 2)


@pytest.mark.parametrize("row_count", [1, 3, 100])
def test_workers_that_crash_on_every_row_end_the_job(row_count):
    with pytest.raises(WorkerCrashError, match="keep dying whatever the row"):
        simulate_partition(row_count, 8, lambda _: True)


def test_only_consecutive_failed_starts_end_the_job():
    scheduler = BatchScheduler("select", 1, worker_count=1, control_indices=range(1))
    for _ in range(10):  # a long job survives any number of lost nodes
        scheduler.record_worker_starting()
        scheduler.record_worker_ready()
    for _ in range(3):
        scheduler.record_worker_starting()
    with pytest.raises(WorkerCrashError, match="keep dying while they start"):
        scheduler.record_worker_starting()


def test_progress_includes_earlier_commits_and_stats_do_not():
    scheduler = BatchScheduler("select", 2, worker_count=2, control_indices=range(6))
    scheduler.open_partition(range(6), [2, 3, 4, 5])
    scheduler.record_commit(range(6), 1, WorkerUsage("first", memory_bytes=9, gpu_memory_bytes=1))
    scheduler.record_commit(range(6), 2, WorkerUsage("second", memory_bytes=5, gpu_memory_bytes=7))
    assert scheduler.get_progress().completed_row_count == 5
    stats = scheduler.build_stats(start_time=0)
    assert (stats["rows"], stats["rows_by_node"]) == (3, {"first": 1, "second": 2})
    assert (stats["memory"], stats["gpu_memory"]) == (9, 7)
