"""Batch sizes that are large enough to fill a device, and small enough to be committed within seconds.

They come from operation counts and never from a clock. A resumed job therefore cuts the same batches as an
uninterrupted one, and its floating-point results are bitwise identical.
"""

import math
from dataclasses import dataclass

TARGET_BATCH_SECONDS = 8
MIN_SECONDS_PER_ROW = 1e-9


@dataclass(frozen=True)
class WorkEstimate:
    """The size and the estimated cost of a stage."""

    row_count: int
    seconds_per_row: float
    max_batch_size: int
    min_batch_size: int = 1
    tokens_per_row: float = 1  # in the output
    control_row_count: int = 0  # rows after the last one that are known to be valid, for testing a worker
    total_row_count: int | None = None  # set if `row_count` is a remainder, which must not determine the batch size

    @property
    def seconds(self) -> float:
        """The time that one worker would take for all rows."""
        return self.row_count * self.seconds_per_row


def estimate_batch_size(estimate: WorkEstimate, worker_count: int | None = None) -> int:
    """Return the rows per batch for `estimate`, limited to one worker's share if `worker_count` is given."""
    target_size = int(TARGET_BATCH_SECONDS / max(estimate.seconds_per_row, MIN_SECONDS_PER_ROW))
    batch_size = min(estimate.max_batch_size, max(estimate.min_batch_size, target_size))
    if worker_count:
        row_count = estimate.total_row_count or estimate.row_count
        batch_size = min(batch_size, math.ceil(row_count / worker_count))
    return max(1, batch_size)
