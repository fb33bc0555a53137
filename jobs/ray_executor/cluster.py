"""Queries a connected Ray instance: its nodes, its autoscaler, and the files that its nodes can see."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shotcaller.engine.hardware import Hardware
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.execution.partition import build_worker_error
from shotcaller.resources import (
    InsufficientResourcesError,
    Node,
    WorkerRequirements,
    WorkerResources,
    parse_nodes,
    plan_resources,
)
from shotcaller.storage import Location

POLL_INTERVAL_SECONDS = 1.0
INFEASIBLE_TIMEOUT_SECONDS = 10  # how long a request must stay infeasible, since the autoscaler's report lags
MAX_REPLACED_NODES = 3  # once this many nodes have failed their installation, the job asks for no more nodes
MAX_UNATTRIBUTED_SETUP_ERRORS = 2  # failed installations that succeed when they are repeated
MAX_CAUSE_LENGTH = 1000
INSTALLER_ERROR_PATTERN = re.compile(r"(ERROR|error):|\N{MULTIPLICATION SIGN} ")  # how pip and uv begin an error

logger = logging.getLogger(__name__)


class NodeRequestRefusedError(InsufficientResourcesError):
    """The autoscaler cannot add a node to `nodes` for the planned `resources`. Another plan may still fit."""

    def __init__(self, resources: WorkerResources, nodes: list[Node]) -> None:
        super().__init__(*resources.build_capacity_error(nodes).args)
        self.resources = resources


class NodeSetupError(ShotcallerError):
    """A node could not install the job's runtime environment."""


class Cluster:
    """A Ray cluster that the job did not start. The job waits at most `wait_seconds` for a node that it needs."""

    def __init__(self, wait_seconds: float) -> None:
        self.wait_seconds = wait_seconds
        self.uses_gpu_nodes = False  # set by `detect_hardware`, even if PyTorch cannot use their GPUs
        self._setup_errors: dict[str, NodeSetupError] = {}  # by the id of each node that the job no longer uses
        self._has_reached_max_size = False

    @cached_property
    def autoscales(self) -> bool:
        """Whether the cluster has an autoscaler. Only its response to a request shows whether it can add a node."""
        from ray.autoscaler.v2.utils import is_autoscaler_v2

        return is_autoscaler_v2(fetch_from_server=True)  # Ray's cached value may be that of an earlier cluster

    def wait_for_installation(self) -> None:
        """Return once every node has installed the job's package and working directory."""
        self._call_on_every_node(lambda: None)

    def get_nodes(self) -> list[Node]:
        """Return the live nodes, except those whose installation failed."""
        return parse_nodes(self._get_usable_nodes())

    def plan_workers(self, requirements: WorkerRequirements) -> WorkerResources:
        """Return the workers for `requirements` on the current nodes, or raise if they can never fit."""
        if self._setup_errors:
            return self._plan_without_failed_nodes(requirements)
        if self._has_reached_max_size:
            with suppress(InsufficientResourcesError):  # the cluster may have shrunk since
                return plan_resources(requirements, self.get_nodes())
        return plan_resources(requirements, self.get_nodes(), autoscales=self.autoscales)

    def run_with_replanning[T](self, plan_and_run: Callable[[], T]) -> T:
        """Return the result of `plan_and_run`, which calls `plan_workers`. Repeat it if another plan could succeed.

        That is the case after a node has failed its installation, and when the autoscaler first refuses a node.
        """
        unattributed_count = 0
        while True:
            try:
                return plan_and_run()
            except NodeSetupError:
                unattributed_count += not self._exclude_failed_node()
                if unattributed_count > MAX_UNATTRIBUTED_SETUP_ERRORS:
                    raise
            except NodeRequestRefusedError as error:
                if self._setup_errors:
                    raise self._build_capacity_error(error.resources) from None
                if self._has_reached_max_size or error.resources.cpus <= 1:  # no worker can do with fewer CPUs
                    raise
                self._has_reached_max_size = True

    def detect_hardware(self, device: str | None, gpus_per_worker: int | None) -> Hardware:
        """Return the hardware of a worker node for `device` and `gpus_per_worker`. The head often has no GPU."""
        if device == "cuda" or gpus_per_worker:
            return self._probe_hardware(device, gpus_per_worker or 1)
        if device is None:
            try:
                return self._probe_hardware(device, gpus=1)
            except InsufficientResourcesError:
                logger.warning("The cluster has no GPU and can add none, so the model runs on CPUs.")
        return self._probe_hardware("cpu", gpus=0)

    def validate_shared_directory(self, directory: Location, option: str) -> None:
        """Raise unless every node sees a file written to `directory`, the value of the setting `option`.

        A node that joins later confirms the job's lease before it starts working.
        """
        marker = directory / f".{uuid.uuid4().hex}.probe"
        try:
            directory.create_directory()
            marker.write_bytes(b"")
        except OSError as error:
            raise ShotcallerError(
                f"The directory {directory} cannot be written ({summarize_error(error)}): "
                f"set {format_option(option)} to another."
            ) from None
        try:
            visibilities = self._call_on_every_node(marker.exists)
        finally:
            marker.remove()
        if not all(visibilities):
            raise ShotcallerError(
                f"{format_option(option, str(directory))} is on this node's own disk, which "
                f"{visibilities.count(False)} of the {len(visibilities)} nodes cannot see: use a shared mount or s3://."
            )

    def has_infeasible_requests(self) -> bool:
        """Return whether the autoscaler has a request that it cannot meet, and no node is starting."""
        if not self.autoscales:
            return False
        from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        state = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state
        is_adding_nodes = state.pending_instances or state.pending_instance_requests
        return bool(state.infeasible_resource_requests) and not is_adding_nodes

    def _get_usable_nodes(self) -> list[dict[str, Any]]:
        return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self._setup_errors]

    def _plan_without_failed_nodes(self, requirements: WorkerRequirements) -> WorkerResources:
        """Return the workers for `requirements`, or as many as the usable nodes hold."""
        nodes = self.get_nodes()
        resources = plan_resources(requirements, nodes, autoscales=True)
        resources = replace(resources, min_worker_count=1, excluded_node_ids=tuple(self._setup_errors))
        if self.autoscales and len(self._setup_errors) < MAX_REPLACED_NODES:
            return resources
        slot_count = resources.count_slots(nodes)
        if not slot_count:
            raise self._build_capacity_error(resources)
        return replace(resources, worker_count=min(resources.worker_count, slot_count), can_scale_up=False)

    def _build_capacity_error(self, resources: WorkerResources) -> ShotcallerError:
        """Return the error for `resources` that no usable node holds. It quotes a failed node that would hold them."""
        for node in ray.nodes():
            error = self._setup_errors.get(node["NodeID"])
            if error and resources.count_slots(parse_nodes([node | {"Alive": True}])):
                return ShotcallerError(f"No node is left that can run a worker. {error}")
        return resources.build_capacity_error(self.get_nodes())

    def _call_on_every_node[T](self, function: Callable[[], T]) -> list[T]:
        """Return the results of `function` on the nodes that can install the job, and exclude the other nodes."""
        return [result for result in self._iterate_node_results(function) if not isinstance(result, NodeSetupError)]

    def _exclude_failed_node(self) -> bool:
        """Find and exclude a node whose installation fails, and return whether there is one. Ray does not name it."""
        return any(isinstance(result, NodeSetupError) for result in self._iterate_node_results(lambda: None))

    def _iterate_node_results[T](self, function: Callable[[], T]) -> Iterator[T | NodeSetupError]:
        """Yield the result of `function` on each usable node as it arrives, or the error that excludes the node."""
        task = ray.remote(num_cpus=0)(lambda: function())
        nodes_by_ref = {}
        for node in self._get_usable_nodes():
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            nodes_by_ref[task.options(scheduling_strategy=strategy).remote()] = node
        while nodes_by_ref:
            (result_ref,), _ = ray.wait(list(nodes_by_ref))
            node = nodes_by_ref.pop(result_ref)
            try:
                with translate_ray_errors():
                    result = ray.get(result_ref)
            except NodeSetupError as error:
                # Ray caches the failure on the node, and would keep placing workers there.
                self._setup_errors[node["NodeID"]] = error
                logger.warning("%s Continuing without the node %s.", error, node["NodeManagerAddress"])
                result = error
            yield result

    def _run_hardware_probe(self, device: str | None, gpus: int) -> Hardware:
        resources = self.plan_workers(WorkerRequirements(gpus))
        options = build_ray_options(resources) | {"num_cpus": min(resources.cpus, 1), "max_calls": 1}
        result_ref = ray.remote(**options)(_detect_hardware).remote(device)
        try:
            return wait_for_result(result_ref, CapacityMonitor(self, resources).validate_capacity)
        except BaseException:
            # Cancelling a task whose result has just arrived can abort this process in Ray 2.61.
            if not ray.wait([result_ref], timeout=0)[0]:
                ray.cancel(result_ref)
            raise

    def _probe_hardware(self, device: str | None, gpus: int) -> Hardware:
        hardware = self.run_with_replanning(lambda: self._run_hardware_probe(device, gpus))
        self.uses_gpu_nodes = gpus > 0
        if hardware.device == "cuda":
            return hardware
        if gpus:
            logger.warning("PyTorch sees no GPU on the cluster's GPU nodes, so the model runs on their CPUs.")
        # Ray's figure accounts for a container's memory limit.
        node_resources = [node["Resources"] for node in self._get_usable_nodes()]
        limits = [entry["memory"] for entry in node_resources if entry.get("CPU") and entry.get("memory")]
        return replace(hardware, memory_bytes=int(min([hardware.memory_bytes, *limits])))


class CapacityMonitor:
    """Detects that `cluster` will not provide `resources`, for which Ray would wait indefinitely."""

    def __init__(self, cluster: Cluster, resources: WorkerResources) -> None:
        self._cluster = cluster
        self._resources = resources
        self._last_feasible_time = time.monotonic()
        self._last_available_time = time.monotonic()
        self._has_logged_wait = False

    def validate_capacity(self) -> None:
        """Raise if the workers have been infeasible, or without any node, for too long. Call this periodically."""
        nodes = self._cluster.get_nodes()
        slot_count = self._resources.count_slots(nodes)
        now = time.monotonic()
        if slot_count >= self._resources.min_worker_count or not self._cluster.has_infeasible_requests():
            self._last_feasible_time = now
        if slot_count:
            self._last_available_time = now
            self._has_logged_wait = False
        if now - self._last_feasible_time > INFEASIBLE_TIMEOUT_SECONDS:
            raise NodeRequestRefusedError(self._resources, nodes)

        waited_seconds = now - self._last_available_time
        timeout_seconds = self._cluster.wait_seconds
        node_description = f"a node with {self._resources.describe_worker()}"
        if waited_seconds > timeout_seconds:
            raise ShotcallerError(
                f"The cluster has lacked {node_description} for {timeout_seconds:g} s: "
                f"see `ray status`, or raise {format_option('wait')}."
            )
        if waited_seconds > INFEASIBLE_TIMEOUT_SECONDS and not self._has_logged_wait:
            self._has_logged_wait = True
            logger.warning("Waiting up to %g s for the cluster to add %s.", timeout_seconds, node_description)


def build_ray_options(resources: WorkerResources) -> dict[str, Any]:
    """Return the options of a Ray task or actor that reserves what one worker of `resources` does."""
    options: dict[str, Any] = {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
    if resources.excluded_node_ids:
        options["label_selector"] = {"ray.io/node-id": f"!in({','.join(resources.excluded_node_ids)})"}
    return options


def wait_for_result(result_ref: Any, poll: Callable[[], None]) -> Any:
    """Return the value of `result_ref`, and call `poll` every `POLL_INTERVAL_SECONDS` until it is ready."""
    with translate_ray_errors():
        while not ray.wait([result_ref], timeout=POLL_INTERVAL_SECONDS)[0]:
            poll()
        return ray.get(result_ref)


@contextmanager
def translate_ray_errors() -> Iterator[None]:
    """Raise a worker's `ShotcallerError` or `OSError` unwrapped, and any other Ray error as a `ShotcallerError`."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, ShotcallerError | OSError):
            cause.__notes__ = []  # Ray Data adds advice about its own retry options
            raise cause from None
        if isinstance(cause, ray.exceptions.RuntimeEnvSetupError):
            raise NodeSetupError(f"A node could not install the job: {_extract_setup_cause(cause)}.") from error
        if isinstance(cause, ray.exceptions.RayError):
            # The first line of Ray's own errors is generic, and the cause follows it.
            description = " ".join(str(cause).split())[:MAX_CAUSE_LENGTH].rstrip(".")
            raise ShotcallerError(f"A worker failed: {type(cause).__name__}: {description}.") from error
        raise build_worker_error(cause) from error


def _extract_setup_cause(error: Exception) -> str:
    """Return the installer's error messages in `error`, which also quotes a traceback, or else its last lines."""
    lines = [line.strip().rstrip(".") for line in str(error).splitlines() if line.strip()]
    first_index = next((index for index, line in enumerate(lines) if INSTALLER_ERROR_PATTERN.match(line)), -3)
    return "; ".join(lines[first_index:])[-MAX_CAUSE_LENGTH:]


def _detect_hardware(device: str | None) -> Hardware:
    return Hardware.detect(device)
