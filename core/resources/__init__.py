"""Sizes work and workers with arithmetic alone: batch sizes, worker counts and thread counts."""

from shotcaller.resources.costs import CostModel
from shotcaller.resources.estimates import WorkEstimate, estimate_batch_size
from shotcaller.resources.workers import (
    InsufficientResourcesError,
    Node,
    WorkerRequirements,
    WorkerResources,
    parse_nodes,
    plan_resources,
)

__all__ = [
    "CostModel",
    "InsufficientResourcesError",
    "Node",
    "WorkEstimate",
    "WorkerRequirements",
    "WorkerResources",
    "estimate_batch_size",
    "parse_nodes",
    "plan_resources",
]
