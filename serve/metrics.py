"""Prometheus metrics. A scrape reaches one arbitrary replica, so each replica reports the metrics of all."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BATCH_SIZE_BUCKETS = tuple(2**exponent for exponent in range(11))


class ReplicaMetrics:
    """The metrics of one replica."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.request_count = Counter("shotcaller_requests", "Requests to /select.", ["status"], registry=registry)
        self.query_count = Counter("shotcaller_queries", "Accepted queries.", ["outcome"], registry=registry)
        self.request_seconds = Histogram(
            "shotcaller_request_seconds", "Latency of successful requests.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.batch_size = Histogram(
            "shotcaller_batch_queries", "Queries in a batch.", buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        self.queue_length = Gauge("shotcaller_waiting_queries", "Queries in the queue.", registry=registry)
        self.pool_rows = Gauge("shotcaller_pool_rows", "Rows in the current pool.", ["version"], registry=registry)

    def collect_samples(self) -> list[Metric]:
        """Return a picklable snapshot of every metric."""
        return list(self._registry.collect())


def format_metrics(metrics_by_replica: Mapping[str, list[Metric]]) -> bytes:
    """Return `metrics_by_replica` in Prometheus's text format, with a `replica` label on every sample."""
    return generate_latest(_MergingCollector(metrics_by_replica))


@dataclass(frozen=True)
class _MergingCollector:
    metrics_by_replica: Mapping[str, list[Metric]]

    def collect(self) -> Iterable[Metric]:
        merged_metrics: dict[str, Metric] = {}
        for replica_id, metrics in self.metrics_by_replica.items():
            for metric in metrics:
                merged = merged_metrics.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                for sample in metric.samples:
                    merged.samples.append(sample._replace(labels=sample.labels | {"replica": replica_id}))
        return merged_metrics.values()
