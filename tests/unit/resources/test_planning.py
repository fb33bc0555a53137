"""Worker counts, thread counts and batch sizes."""

import pytest

from shotcaller.engine.hardware import Hardware
from shotcaller.resources import (
    InsufficientResourcesError,
    Node,
    WorkerRequirements,
    WorkEstimate,
    estimate_batch_size,
    parse_nodes,
    plan_resources,
)

GIB = 2**30


@pytest.mark.parametrize(
    ("nodes", "gpus", "worker_count", "expected"),
    [
        ([Node(0, 0), Node(192, 8), Node(96, 8)], 1, None, (16, 12)),
        ([Node(8, 0), Node(64, 8), Node(48, 6), Node(8, 1)], 4, None, (3, 32)),
        ([Node(64, 8)], 2, 3, (3, 16)),
        ([Node(0, 0), Node(16, 0), Node(32, 0)], 0, None, (3, 16)),
        ([Node(16, 0), Node(16, 0)], 0, 5, (5, 5)),
    ],
)
def test_workers_and_their_threads_follow_the_nodes(nodes, gpus, worker_count, expected):
    resources = plan_resources(WorkerRequirements(gpus, worker_count=worker_count), nodes)
    assert (resources.count_workers(seconds=1e9), resources.thread_count) == expected


@pytest.mark.parametrize(
    ("gpus", "worker_count", "message"), [(8, None, "largest has 4"), (4, 3, "room for 2"), (0, 17, "room for 16")]
)
def test_a_request_beyond_the_nodes_is_rejected_unless_they_autoscale(gpus, worker_count, message):
    requirements = WorkerRequirements(gpus, worker_count=worker_count)
    nodes = [Node(8, 4)] * 2
    with pytest.raises(InsufficientResourcesError, match=message):
        plan_resources(requirements, nodes)
    assert plan_resources(requirements, nodes, autoscales=True).count_workers(seconds=1) == (worker_count or 1)


def test_only_enough_work_makes_a_cluster_grow():
    resources = plan_resources(WorkerRequirements(gpus=1), [Node(64, 8)], autoscales=True)
    assert [resources.count_workers(seconds) for seconds in (60, 6000)] == [8, 20]


@pytest.mark.parametrize(
    ("nodes", "gpus", "worker_count", "expected"),
    [
        ([Node(8, 0)], 0, None, (1, 8)),
        ([Node(2, 0)], 0, 3, (3, 1)),
        ([Node(16, 4)], 2, None, (2, 8)),
        ([Node(8, 0), Node(8, 0)], 0, 3, (3, 4)),
    ],
)
def test_workers_that_share_cpus_reserve_none(nodes, gpus, worker_count, expected):
    resources = plan_resources(WorkerRequirements(gpus, worker_count=worker_count), nodes, shares_cpus=True)
    assert (resources.worker_count, resources.thread_count) == expected
    assert (resources.cpus, resources.gpus) == (0, gpus)


def test_workers_can_share_cpus_but_not_memory_or_gpus():
    machine = Node(cpus=8, gpus=1, memory_bytes=8 * GIB)
    with pytest.raises(InsufficientResourcesError, match="2 workers need 9 GiB, and this machine has 8"):
        plan_resources(WorkerRequirements(0, 4 * GIB, worker_count=2), [machine], shares_cpus=True)
    with pytest.raises(InsufficientResourcesError, match="room for 1"):
        plan_resources(WorkerRequirements(1, worker_count=2), [machine], shares_cpus=True)


def test_dead_nodes_are_ignored():
    ray_nodes = [{"Alive": True, "Resources": {"CPU": 4.0}}, {"Alive": False, "Resources": {"GPU": 1.0}}]
    assert parse_nodes(ray_nodes) == [Node(4, 0)]


@pytest.mark.parametrize(
    ("estimate", "worker_count", "expected"),
    [
        (WorkEstimate(1000, 0.5, 64), 1, 16),
        (WorkEstimate(1000, 0, 64), 1, 64),
        (WorkEstimate(1000, 60, 64), 1, 1),
        (WorkEstimate(1000, 60, 64, min_batch_size=5), 1, 5),
        (WorkEstimate(9, 0, 64), 2, 5),
        (WorkEstimate(9, 0, 64, total_row_count=100), 2, 50),
    ],
)
def test_batch_sizes(estimate, worker_count, expected):
    assert estimate_batch_size(estimate, worker_count) == expected


@pytest.mark.parametrize(
    ("billion_parameters", "gpu_gib", "expected"), [(8, 80, 1), (8, 16, 2), (70, 80, 4), (70, 44, 4), (70, 24, 8)]
)
def test_a_large_model_gets_enough_gpus(billion_parameters, gpu_gib, expected):
    assert Hardware("cuda", gpu_gib * GIB).count_required_gpus(2 * billion_parameters * 10**9) == expected
