"""Plans how many workers fit on a set of nodes, and how many CPUs, GPUs and threads each gets."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from shotcaller.errors import ShotcallerError, format_option

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig

MIN_SECONDS_PER_NEW_WORKER = 300  # a new node takes minutes to start, so less work does not justify requesting one
PROCESS_OVERHEAD_BYTES = 2**29  # Python with PyTorch and transformers, without weights


class InsufficientResourcesError(ShotcallerError):
    """The nodes cannot hold the requested workers."""


@dataclass(frozen=True)
class Node:
    """The resources of one machine. Memory is not checked if `memory_bytes` is None."""

    cpus: int
    gpus: int
    memory_bytes: int | None = None


@dataclass(frozen=True)
class WorkerRequirements:
    """What each worker of a stage needs, and the `worker_count` that the user requested, if any."""

    gpus: int  # on one node; executors ignore it if the model runs on CPUs
    weight_bytes: int = 0
    worker_count: int | None = None

    @classmethod
    def from_config(cls, config: ResolvedConfig, gpus: int | None = None) -> Self:
        """Return the requirements of the model of `config`, with `gpus` in place of its GPU count if given."""
        worker_count = config.settings.workers
        # Counting the weights builds a model, and only several workers on one machine need the result.
        weight_bytes = config.checkpoint.weight_bytes if worker_count and worker_count > 1 else 0
        return cls(gpus or config.checkpoint.gpu_count, weight_bytes, worker_count)


@dataclass(frozen=True)
class WorkerResources:
    """The workers of a stage. Each reserves either `cpus` or `gpus` on a single node, or nothing if both are 0."""

    cpus: int
    gpus: int
    thread_count: int
    worker_count: int  # as requested, or else as many as fit now
    min_worker_count: int = 1  # the job fails if the cluster can never hold this many
    can_scale_up: bool = False
    workers_per_node: int = 1
    excluded_node_ids: tuple[str, ...] = ()  # no worker may be placed on these nodes

    def count_workers(self, seconds: float) -> int:
        """Return the number of workers to request for work that would take one worker `seconds`."""
        justified_count = int(seconds / MIN_SECONDS_PER_NEW_WORKER) if self.can_scale_up else 0
        return max(1, self.worker_count, justified_count)

    def count_slots(self, nodes: Collection[Node]) -> int:
        """Return the number of these workers that fit on `nodes`."""
        return sum(_count_slots_by_node(nodes, self.cpus, self.gpus))

    def describe_worker(self) -> str:
        """Return what one worker reserves, for a message."""
        return f"{self.gpus} GPU(s)" if self.gpus else f"{self.cpus} CPU(s)"

    def build_capacity_error(self, nodes: Collection[Node]) -> InsufficientResourcesError:
        """Return the error that explains why `min_worker_count` workers do not fit on `nodes`."""
        max_gpus = max((node.gpus for node in nodes), default=0)
        if self.gpus and not max_gpus:
            message = f"A worker needs {self.gpus} GPU(s), and Ray has no such node and can add none."
        elif self.gpus > max_gpus:
            message = (
                f"A worker needs {self.gpus} GPUs on one node, and Ray's largest has {max_gpus}: "
                f"lower {format_option('gpus_per_worker')}, or use larger nodes or a smaller model."
            )
        else:
            message = (
                f"The job asks for {self.min_worker_count} worker(s) with {self.describe_worker()} each, and Ray has "
                f"room for {self.count_slots(nodes)} and can add no node: lower {format_option('workers')}."
            )
        return InsufficientResourcesError(message)


def parse_nodes(ray_nodes: Iterable[Mapping[str, Any]]) -> list[Node]:
    """Return the live nodes among `ray_nodes`, the result of `ray.nodes()`."""
    node_resources = [node["Resources"] for node in ray_nodes if node["Alive"]]
    return [Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0))) for resources in node_resources]


def plan_resources(
    requirements: WorkerRequirements, nodes: Collection[Node], *, autoscales: bool = False, shares_cpus: bool = False
) -> WorkerResources:
    """Return the workers that `nodes` provide for `requirements`.

    By default the workers fill the nodes: one without GPUs reserves as many CPUs as the smallest node has, or as many
    as let the requested number fit. With `shares_cpus`, workers reserve no CPUs and divide the cores as threads, and
    the default is one worker unless they use GPUs.

    Raise `InsufficientResourcesError` if the workers do not fit, unless the cluster `autoscales`.
    """
    if shares_cpus:
        resources = _plan_shared_cpus(requirements, nodes)
    else:
        resources = _plan_reserved_cpus(requirements, nodes, autoscales=autoscales)
    if autoscales:
        return resources
    if shares_cpus and not requirements.gpus:
        _validate_memory(requirements, resources.workers_per_node, nodes)
    elif resources.count_slots(nodes) < resources.min_worker_count:
        raise resources.build_capacity_error(nodes)
    return resources


def _plan_reserved_cpus(
    requirements: WorkerRequirements, nodes: Collection[Node], *, autoscales: bool
) -> WorkerResources:
    gpus = requirements.gpus
    min_worker_count = requirements.worker_count or 1
    if gpus:
        cpus = 0
        thread_count = min((node.cpus // (node.gpus // gpus) for node in nodes if node.gpus >= gpus), default=1)
    else:
        cpus = min((node.cpus for node in nodes if node.cpus), default=1)
        while cpus > 1 and not autoscales and sum(_count_slots_by_node(nodes, cpus, gpus=0)) < min_worker_count:
            cpus -= 1
        thread_count = cpus
    slot_counts = _count_slots_by_node(nodes, cpus, gpus)
    return WorkerResources(
        cpus=cpus,
        gpus=gpus,
        thread_count=max(1, thread_count),
        worker_count=requirements.worker_count or sum(slot_counts),
        min_worker_count=min_worker_count,
        can_scale_up=autoscales and not requirements.worker_count,
        workers_per_node=max([1, *slot_counts]),
    )


def _plan_shared_cpus(requirements: WorkerRequirements, nodes: Collection[Node]) -> WorkerResources:
    gpus = requirements.gpus
    gpu_slot_count = sum(_count_slots_by_node(nodes, 0, gpus)) if gpus else 0
    worker_count = requirements.worker_count or max(1, gpu_slot_count)
    workers_per_node = math.ceil(worker_count / len(nodes))
    cpus_per_node = sum(node.cpus for node in nodes) // len(nodes)
    return WorkerResources(
        cpus=0,
        gpus=gpus,
        thread_count=max(1, cpus_per_node // workers_per_node),
        worker_count=worker_count,
        min_worker_count=requirements.worker_count or 1,
        workers_per_node=workers_per_node,
    )


def _validate_memory(requirements: WorkerRequirements, worker_count: int, nodes: Collection[Node]) -> None:
    """Raise unless `worker_count` workers, which can share a core but not their weights, fit on each of `nodes`."""
    required_bytes = worker_count * (requirements.weight_bytes + PROCESS_OVERHEAD_BYTES)
    for node in nodes:
        if worker_count > 1 and node.memory_bytes is not None and required_bytes > node.memory_bytes:
            raise InsufficientResourcesError(
                f"{worker_count} workers need {required_bytes / 2**30:.0f} GiB, and this machine has "
                f"{node.memory_bytes / 2**30:.0f}: use fewer {format_option('workers')}."
            )


def _count_slots_by_node(nodes: Collection[Node], cpus: int, gpus: int) -> list[int]:
    if gpus:
        return [node.gpus // gpus for node in nodes]
    return [node.cpus // max(cpus, 1) for node in nodes]
