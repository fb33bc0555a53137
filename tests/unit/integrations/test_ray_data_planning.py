"""The actors of `add_selections` on a cluster whose head offers no CPUs, and whose workers start at zero."""

from types import SimpleNamespace

import pytest

from shotcaller.config.settings import Settings
from shotcaller.integrations.ray_data import MIN_ACTOR_CPUS, _plan_actors
from shotcaller.resources import Node


@pytest.mark.parametrize(
    ("worker_node", "settings", "expected"),
    [
        (Node(cpus=8, gpus=1), {}, (0, 1, float("inf"), 8)),
        (Node(cpus=8, gpus=1), {"workers": 1}, (0, 1, 1, 8)),
        (Node(cpus=8, gpus=1), {"device": "cpu"}, (MIN_ACTOR_CPUS, 0, 1, 8)),
        (Node(cpus=4, gpus=0), {}, (MIN_ACTOR_CPUS, 0, 1, 4)),
    ],
)
def test_actors_are_planned_for_the_node_that_the_autoscaler_adds(worker_node, settings, expected):
    nodes = [Node(cpus=0, gpus=0)]
    cluster = SimpleNamespace(
        autoscales=True, get_nodes=nodes.copy, detect_hardware=lambda *_: nodes.append(worker_node)
    )
    resources, options = _plan_actors(Settings(**settings), cluster)
    assert (options["num_cpus"], options["num_gpus"], options["compute"].max_size, resources.thread_count) == expected
