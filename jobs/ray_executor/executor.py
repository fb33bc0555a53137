"""The executor that runs workers in Ray actors, and so survives their crashes."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Self

from shotcaller.config.settings import Settings
from shotcaller.engine.hardware import Hardware
from shotcaller.execution.layout import begin_stage, end_stage
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.stage import Stage, StageStats
from shotcaller.imports import pause_garbage_collection
from shotcaller.jobs.ray_executor.session import is_ray_initialized, start_ray_session, uses_cluster
from shotcaller.resources import Node, WorkerRequirements, WorkerResources, parse_nodes, plan_resources
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

if TYPE_CHECKING:
    from shotcaller.jobs.ray_executor.cluster import Cluster
    from shotcaller.jobs.ray_executor.runner import StageRunner


class RayExecutor:
    """An `Executor` and a context manager. It starts a private Ray only once it needs one, and stops it on exit.

    `settings` give the device and how long to wait for nodes. `runtime` serves the stages that run in the driver.
    `uses_object_store` is passed to `start_ray_session`. Modules that import Ray are imported after it has started.
    """

    def __init__(
        self, settings: Settings, runtime: ModelRuntime, *, uses_object_store: bool = False, shows_progress: bool = True
    ) -> None:
        self._settings = settings
        self._uses_object_store = uses_object_store
        self._shows_progress = shows_progress
        self._driver_executor = LocalExecutor(runtime, shows_progress=shows_progress)
        self._exit_stack = ExitStack()
        self._is_connected = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    @property
    def is_local(self) -> bool:
        """Always false: workers run in other processes."""
        return False

    @cached_property
    def hardware(self) -> Hardware:
        """The device and memory that a worker gets."""
        if self._cluster:
            return self._cluster.detect_hardware(self._settings.device, self._settings.gpus_per_worker)
        return Hardware.detect("cuda" if self._settings.gpus_per_worker else self._settings.device)

    def get_nodes(self) -> list[Node]:
        """Return Ray's live nodes."""
        self._connect()
        import ray

        return parse_nodes(ray.nodes())

    def plan_workers(self, requirements: WorkerRequirements) -> WorkerResources:
        """Return the workers that a stage with `requirements` would get now, or raise if they cannot be provided."""
        uses_gpus = self.hardware.device == "cuda" or (self._cluster is not None and self._cluster.uses_gpu_nodes)
        if not uses_gpus:
            requirements = replace(requirements, gpus=0)
        if self._cluster:
            return self._cluster.plan_workers(requirements)
        if requirements.gpus:
            return plan_resources(requirements, self.get_nodes())
        import torch

        machine = Node(cpus=torch.get_num_threads(), gpus=0, memory_bytes=self.hardware.memory_bytes)
        return plan_resources(requirements, [machine], shares_cpus=True)

    def validate_shared_directory(self, directory: Location, option: str) -> None:
        """Raise if a node cannot see `directory`, which is the value of the setting `option`."""
        if not directory.is_remote and self._cluster:
            self._cluster.validate_shared_directory(directory, option)

    def run_stages(self, stages: Sequence[Stage]) -> list[StageStats]:
        """Compute the missing partitions of `stages`, in order. A single worker keeps its models between them."""
        all_stats: list[StageStats] = []
        while remaining_stages := stages[len(all_stats) :]:
            if remaining_stages[0].requirements is None:
                all_stats.extend(self._driver_executor.run_stages(remaining_stages[:1]))
                continue
            plan_and_run = partial(self._run_first_stages, remaining_stages)
            all_stats.extend(self._cluster.run_with_replanning(plan_and_run) if self._cluster else plan_and_run())
        return all_stats

    def _run_first_stages(self, stages: Sequence[Stage]) -> list[StageStats]:
        """Run the first of `stages` in actors, and those after it that can reuse them."""
        assert stages[0].requirements
        resources = self.plan_workers(stages[0].requirements)  # for each stage, because nodes come and go
        group = [stages[0], *takewhile(partial(self._can_reuse_actor, resources), stages[1:])]
        return self._run_in_actors(group, resources)

    def _can_reuse_actor(self, resources: WorkerResources, stage: Stage) -> bool:
        """Return whether `stage` can run in the actors, with `resources`, of the stage before it."""
        # Only a single worker is certain to finish one stage before it starts the next.
        if self._cluster or resources.worker_count > 1 or stage.requirements is None or stage.releases_models:
            return False
        return self.plan_workers(stage.requirements) == resources

    def _run_in_actors(self, stages: list[Stage], resources: WorkerResources) -> list[StageStats]:
        start_time = time.monotonic()
        worker_count = resources.count_workers(stages[0].estimate.seconds)
        layouts = [begin_stage(stage, worker_count) for stage in stages]
        if any(layout.partitions for layout in layouts):
            return self._runner.run_stages(stages, layouts, resources, start_time)
        all_stats = []
        for stage in stages:
            stats = StageStats(seconds=time.monotonic() - start_time)
            end_stage(stage, stats)
            all_stats.append(stats)
        return all_stats

    @cached_property
    def _cluster(self) -> Cluster | None:
        """The cluster, or None if all workers are on this machine."""
        has_several_nodes = is_ray_initialized() and len(self.get_nodes()) > 1  # in the caller's own session
        if not uses_cluster() and not has_several_nodes:
            return None
        working_directory = Path.cwd()
        self._connect()
        from shotcaller.jobs.ray_executor.cluster import Cluster

        cluster = Cluster(self._settings.wait)
        # Nodes that share a disk overwrite each other's installation, including a submitted job's working directory.
        cluster.wait_for_installation()
        os.chdir(working_directory)
        return cluster

    @cached_property
    def _runner(self) -> StageRunner:
        self._connect()
        with pause_garbage_collection():
            from shotcaller.jobs.ray_executor.runner import StageRunner

        runner = StageRunner(self._cluster, shows_progress=self._shows_progress)
        self._exit_stack.callback(runner.close)
        return runner

    def _connect(self) -> None:
        if not self._is_connected:
            self._exit_stack.enter_context(start_ray_session(uses_object_store=self._uses_object_store))
            self._is_connected = True
