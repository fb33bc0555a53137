"""Measures `shotcaller serve` against `Selector`, under overload, and after a replica dies. This is the client."""

import argparse
import asyncio
import itertools
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import public_data
from measurement import GIB, SHOTCALLER, Timing, time_call

from shotcaller import Selector
from shotcaller.config.settings import Settings

CLIENT_COUNT = 32
MEMORY_SAMPLE_COUNT = 5
REPLACEMENT_TIMEOUT_SECONDS = 300


class Response(NamedTuple):
    """The HTTP status, the body and the latency of one request."""

    status: int
    body: Any
    seconds: float


class EndpointClient:
    """Sends requests through `session`, and inspects the processes of `server`."""

    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process) -> None:
        self._session = session
        self._server = server

    async def post_select(self, body: dict[str, Any]) -> Response:
        """Send `body` to /select."""
        start_time = time.perf_counter()
        async with self._session.post("/select", json=body) as response:
            response_body = await response.json() if response.ok else await response.read()
        return Response(response.status, response_body, time.perf_counter() - start_time)

    async def run_closed_loop(self, queries: list[str], client_count: int) -> Timing[list[Response]]:
        """Send `queries` from `client_count` clients, each of which waits for a response before its next request."""
        pending_queries = enumerate(queries)
        responses = {}
        start_time = time.perf_counter()

        async def run_client() -> None:
            for index, query in pending_queries:
                responses[index] = await self.post_select({"query": query})

        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return Timing(time.perf_counter() - start_time, [responses[index] for index in range(len(queries))])

    async def measure_latency(self, queries: list[str]) -> float:
        """Return the median milliseconds of `queries` from a single client."""
        _, responses = await self.run_closed_loop(queries, 1)
        return 1e3 * statistics.median(response.seconds for response in responses)

    async def fetch_replica_metrics(self) -> set[str]:
        """Return one line of /metrics for each live replica."""
        async with self._session.get("/metrics") as response:
            metrics = await response.text()
        return {line for line in metrics.splitlines() if line.startswith("shotcaller_pool_rows{")}

    def find_replica_processes(self) -> set[psutil.Process]:
        """Return the processes of the server's replicas."""
        replicas = set()
        for process in self._list_processes():
            with suppress(psutil.Error):
                if ":Endpoint" in " ".join(process.cmdline()):
                    replicas.add(process)
        return replicas

    def measure_memory_gib(self) -> float:
        """Return the total resident size of the server's processes."""
        return sum(process.memory_info().rss for process in self._list_processes()) / GIB

    def _list_processes(self) -> list[psutil.Process]:
        return [self._server, *self._server.children(recursive=True)]


@asynccontextmanager
async def start_server(*flags: str) -> AsyncIterator[EndpointClient]:
    """Run `shotcaller serve` with `flags`, and yield its client."""
    start_time = time.perf_counter()
    with psutil.Popen([SHOTCALLER, "serve", "--port=0", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().rpartition(" at ")[2].partition(";")[0]
            print(f"started in {time.perf_counter() - start_time:.0f} s")
            async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
                yield EndpointClient(session, server)
        finally:
            server.terminate()


async def report_latency(client: EndpointClient, selector: Selector, queries: list[str]) -> None:
    """Print the median latency of `queries` at the endpoint and in `selector`."""
    direct_durations = []
    served_durations = []
    for query in queries:
        direct_durations.append(time_call(selector.select, [query]).seconds)
        await asyncio.sleep(0.05)  # The pauses let the other process's threads stop spinning.
        response = await client.post_select({"query": query})
        served_durations.append(response.seconds)
        await asyncio.sleep(0.05)
    served_ms = 1e3 * statistics.median(served_durations)
    direct_ms = 1e3 * statistics.median(direct_durations)
    print(f"one client: p50 {served_ms:.1f} ms against {direct_ms:.1f} ms, {served_ms - direct_ms:+.1f} ms")


async def report_throughput(client: EndpointClient, selector: Selector, queries: list[str], round_count: int) -> float:
    """Print the endpoint's throughput relative to that of `selector`, and return it in queries a second."""
    rates = []
    one_batch_ratios = []
    equal_batch_ratios = []
    one_request_ratios = []
    for _ in range(round_count):
        one_batch_seconds, selections = time_call(selector.select, queries)
        served_seconds, responses = await client.run_closed_loop(queries, CLIENT_COUNT)
        served_ids = [response.body["demo_ids"] for response in responses]
        assert served_ids == [selection.demo_ids for selection in selections]
        batch_response = await client.post_select({"queries": queries})
        batches = itertools.batched(queries, CLIENT_COUNT, strict=False)
        equal_batch_seconds = sum(time_call(selector.select, list(batch)).seconds for batch in batches)

        rates.append(len(queries) / served_seconds)
        one_batch_ratios.append(one_batch_seconds / served_seconds)
        equal_batch_ratios.append(equal_batch_seconds / served_seconds)
        one_request_ratios.append(one_batch_seconds / batch_response.seconds)
    rate = statistics.median(rates)
    print(
        f"{CLIENT_COUNT} clients: {rate:.1f} queries/s, {statistics.median(one_batch_ratios):.0%} of one batch, "
        f"{statistics.median(equal_batch_ratios):.0%} of batches of {CLIENT_COUNT}"
    )
    print(f"all in one request: {statistics.median(one_request_ratios):.0%} of one batch")
    return rate


async def report_overload(client: EndpointClient, queries: list[str], rate: float, seconds: float) -> None:
    """Send `rate` requests a second for `seconds` without waiting for responses, and print the statuses and memory."""
    latency_before = await client.measure_latency(queries[:50])
    status_counts: Counter[int] = Counter()
    memory_samples = []
    running_tasks = set()

    async def send_query(query: str) -> None:
        response = await client.post_select({"query": query})
        status_counts[response.status] += 1

    request_count = int(rate * seconds)
    start_time = time.perf_counter()
    for index in range(request_count):
        await asyncio.sleep(start_time + index / rate - time.perf_counter())
        task = asyncio.create_task(send_query(queries[index % len(queries)]))
        running_tasks.add(task)
        task.add_done_callback(running_tasks.discard)
        if (index + 1) % (request_count // MEMORY_SAMPLE_COUNT) == 0:
            memory_samples.append(f"{client.measure_memory_gib():.2f}")
    await asyncio.gather(*running_tasks)
    assert status_counts.total() == request_count, "a connection failed"
    print(f"{seconds:g} s at {rate:.0f} a second: {dict(status_counts)}; GiB at equal intervals:", *memory_samples)
    latency_after = await client.measure_latency(queries[:50])
    print(f"p50 of one client: {latency_before:.1f} ms before, {latency_after:.1f} ms after")


async def report_failover(client: EndpointClient, selector: Selector, queries: list[str]) -> None:
    """Kill one of two replicas under load, and print the outcomes of the requests until it has been replaced."""
    expected_ids = [selection.demo_ids for selection in selector.select(queries)]
    killed_replica, surviving_replica = client.find_replica_processes()
    initial_metrics = await client.fetch_replica_metrics()
    outcome_counts: Counter[str] = Counter()
    start_time = time.perf_counter()
    asyncio.get_running_loop().call_later(0.5, killed_replica.kill)
    while await client.fetch_replica_metrics() <= initial_metrics:
        assert time.perf_counter() - start_time < REPLACEMENT_TIMEOUT_SECONDS, "the replica was not replaced"
        _, responses = await client.run_closed_loop(queries, 8)
        for response, demo_ids in zip(responses, expected_ids, strict=True):
            if response.status != 200:
                outcome_counts[str(response.status)] += 1
            elif response.body["demo_ids"] == demo_ids:
                outcome_counts["correct"] += 1
            else:
                outcome_counts["incorrect"] += 1
    assert surviving_replica in client.find_replica_processes()
    seconds = time.perf_counter() - start_time
    print(f"a killed replica was replaced within {seconds:.0f} s; meanwhile {dict(outcome_counts)}")


async def main() -> None:
    """Run the reports against one replica, and then against two."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=public_data.DATA_HELP)
    parser.add_argument("--seconds", type=float, default=300, help="of overload; 0 skips that part")
    parser.add_argument("--queries", type=int, default=256, help="in each round of the throughput measurement")
    parser.add_argument("--rounds", type=int, default=3, help="of the throughput measurement")
    parser.add_argument("--model", default=Settings().model)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        pool_path, _ = public_data.write_splits(args.data, "banking77", 500, 1, Path(temporary_directory))
        records = public_data.sample_plain_records(args.data, "banking77", "test", args.queries)
        queries = [record["input"] for record in records]
        selector = Selector(pool_path, model=args.model, dtype="float32")
        server_flags = [f"--pool={pool_path}", f"--model={args.model}", "--dtype=float32"]

        async with start_server(*server_flags, "--replicas=1") as client:
            await report_latency(client, selector, queries[:100])
            capacity = await report_throughput(client, selector, queries, args.rounds)
            if args.seconds:
                await report_overload(client, queries, 2 * capacity, args.seconds)

        async with start_server(*server_flags, "--replicas=2") as client:
            await asyncio.sleep(2)  # The replicas need this time to discover each other.
            await report_failover(client, selector, queries[:64])


if __name__ == "__main__":
    asyncio.run(main())
