"""Dynamic batching of the queries of concurrent requests. An idle model starts on a query immediately."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shotcaller.iteration import group_indices_by_key
from shotcaller.pipeline.selection import Selection
from shotcaller.selector import Selector
from shotcaller.serve.messages import replica_logger

MAX_BATCH_PROMPTS = {"cpu": 64, "cuda": 1024}
MAX_WAIT_FRACTION = 0.25  # of the duration of the previous batch
INTERNAL_ERROR = "the server failed on this query"


@dataclass(frozen=True)
class BatchKey:
    """The arguments that queries must share to go into one call of `Selector.select`."""

    selector: Selector
    shots: int | None = None
    order: str | None = None
    explain: bool = False


@dataclass
class _PendingRequest:
    key: BatchKey
    queries: list[Any]
    permutation_count: int  # per query
    result: asyncio.Future[list[Selection]]
    dequeued_count: int = 0
    selections: list[Selection] = field(default_factory=list)

    @property
    def max_batch_size(self) -> int:
        """The number of queries like these that fill a batch."""
        max_prompts = MAX_BATCH_PROMPTS[str(self.key.selector.settings.device)]
        return math.ceil(max_prompts / self.permutation_count)


class _BatchItem(NamedTuple):
    request: _PendingRequest
    query: Any


class Batcher:
    """Queues queries on one event loop, and runs them in batches on one thread.

    `on_batch` is called with the size of each batch. `has_crashed` becomes true when a query raises an exception, and
    the health check resets it.
    """

    def __init__(self, on_batch: Callable[[int], object]) -> None:
        self.queue_length = 0  # in queries
        self.has_crashed = False
        self._on_batch = on_batch
        self._requests: deque[_PendingRequest] = deque()
        self._request_arrived = asyncio.Event()
        self._model_thread = ThreadPoolExecutor(1)
        self._processing_task: asyncio.Task[None] | None = None

    async def select_examples(self, key: BatchKey, queries: list[Any], permutation_count: int = 1) -> list[Selection]:
        """Queue `queries`, each of which searches `permutation_count` orders, and return their selections."""
        request = _PendingRequest(key, queries, permutation_count, asyncio.get_running_loop().create_future())
        self._requests.append(request)
        self.queue_length += len(queries)
        self._request_arrived.set()
        if not self._processing_task or self._processing_task.done():
            self._processing_task = asyncio.create_task(self._process_queue())
        try:
            return await request.result
        finally:
            # If the client has disconnected, its remaining queries leave the queue.
            self.queue_length -= len(queries) - request.dequeued_count

    async def _process_queue(self) -> None:
        while batch := self._dequeue_batch():
            start_time = time.monotonic()
            self._on_batch(len(batch))
            completed_count = await self._process_batch(batch)
            expected_length = min(self.queue_length + completed_count, batch[0].request.max_batch_size)
            await self._wait_for_queries(expected_length, timeout=MAX_WAIT_FRACTION * (time.monotonic() - start_time))

    def _dequeue_batch(self) -> list[_BatchItem]:
        """Take queries from the requests round-robin, so that a large request does not block small ones."""
        batch = []
        filled_fraction = 0.0
        while self._requests and filled_fraction < 1:
            request = self._requests.popleft()
            if request.result.done():  # cancelled
                continue
            batch.append(_BatchItem(request, request.queries[request.dequeued_count]))
            request.dequeued_count += 1
            self.queue_length -= 1
            filled_fraction += 1 / request.max_batch_size
            if request.dequeued_count < len(request.queries):
                self._requests.append(request)
        return batch

    async def _process_batch(self, batch: list[_BatchItem]) -> int:
        """Select for the queries of `batch`, and return the number of requests that this completes."""
        loop = asyncio.get_running_loop()
        completed_count = 0
        for key, indices in group_indices_by_key(item.request.key for item in batch).items():
            queries = [batch[index].query for index in indices]
            selections = await loop.run_in_executor(self._model_thread, self._select_isolating_errors, key, queries)
            for index, selection in zip(indices, selections, strict=True):
                request = batch[index].request
                request.selections.append(selection)
                if len(request.selections) == len(request.queries) and not request.result.done():
                    request.result.set_result(request.selections)
                    completed_count += 1
        return completed_count

    async def _wait_for_queries(self, expected_length: int, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queue to reach `expected_length`.

        Closed-loop clients send their next request immediately. Starting a batch without them would split the clients
        into small batches permanently.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while expected_length > max(1, self.queue_length):
                    self._request_arrived.clear()
                    await self._request_arrived.wait()

    def _select_isolating_errors(self, key: BatchKey, queries: list[Any]) -> list[Selection]:
        """Select for `queries`, bisecting on an exception so that only the query that raises it fails."""
        try:
            return key.selector.select(queries, shots=key.shots, order=key.order, explain=key.explain)
        except Exception:
            if len(queries) == 1:
                replica_logger.exception("A query failed.")
                self.has_crashed = True
                return [Selection(error=INTERNAL_ERROR)]
        middle = len(queries) // 2
        first_half = self._select_isolating_errors(key, queries[:middle])
        return first_half + self._select_isolating_errors(key, queries[middle:])
