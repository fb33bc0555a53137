"""Chooses between the local executor and Ray, and opens the chosen one. Only the Ray executor imports Ray."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from shotcaller.config.settings import Settings
from shotcaller.engine.hardware import Hardware
from shotcaller.errors import ConfigError, format_option
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.stage import Executor
from shotcaller.jobs.ray_executor.session import uses_cluster
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

if TYPE_CHECKING:
    from shotcaller.jobs.ray_executor.executor import RayExecutor

logger = logging.getLogger(__name__)

LOCAL = "local"
RAY = "ray"
# Beyond this, Ray's start-up time is negligible, and its recovery from crashed workers is worth having.
MAX_LOCAL_SECONDS = 15 * 60


class ExecutorChoice(NamedTuple):
    """The name of an executor, and the reason for choosing it."""

    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class JobProfile:
    """The properties of a job, other than its settings, that the choice of an executor depends on."""

    is_in_memory: bool = False  # its output directory
    uses_vllm: bool = False
    gpu_worker_count: int = 0  # the workers that this machine's GPUs can hold
    estimated_seconds: float = 0.0  # for one worker
    follows_crash: bool = False  # the previous attempt ended without releasing its lease


def choose_executor(settings: Settings, profile: JobProfile) -> ExecutorChoice:
    """Return the executor for a job with `settings` and `profile`."""
    if choice := get_required_executor(settings, is_in_memory=profile.is_in_memory):
        return choice
    if profile.uses_vllm:
        return ExecutorChoice(RAY, "vLLM generates")
    if settings.workers is None and profile.gpu_worker_count > 1:
        return ExecutorChoice(RAY, f"the visible GPUs hold {profile.gpu_worker_count} workers")
    if profile.follows_crash:
        return ExecutorChoice(RAY, "the previous attempt crashed, and only Ray can isolate a row that kills a process")
    duration = f"the job needs about {profile.estimated_seconds:,.0f} s"
    if profile.estimated_seconds > MAX_LOCAL_SECONDS:
        return ExecutorChoice(RAY, f"{duration}, more than {MAX_LOCAL_SECONDS} s")
    return ExecutorChoice(LOCAL, f"{duration} on one worker" if profile.estimated_seconds else "one worker is enough")


def get_required_executor(settings: Settings, *, is_in_memory: bool = False) -> ExecutorChoice | None:
    """Return the executor that `settings` and the environment require whatever the job's size, or None.

    `is_in_memory` says whether the job's output directory is in this process's memory.
    """
    ray_option = _find_option_requiring_ray(settings)
    if settings.executor == LOCAL and ray_option:
        raise ConfigError("executor", f"must be {RAY!r} for {ray_option}, got {LOCAL!r}")
    if settings.executor:
        return ExecutorChoice(settings.executor, f"{format_option('executor', settings.executor)} is set")
    if ray_option:
        return ExecutorChoice(RAY, f"{ray_option} is set")
    if settings.has_object_plugins:
        return ExecutorChoice(LOCAL, "a component is a Python object of this process")
    if is_in_memory:
        return ExecutorChoice(LOCAL, "the results are kept in memory")
    if uses_cluster():
        return ExecutorChoice(RAY, "RAY_ADDRESS names a cluster")
    return None


def runs_on_cluster(settings: Settings, *, is_in_memory: bool = False) -> bool:
    """Return whether the workers of a job with `settings` run on a cluster's nodes."""
    choice = get_required_executor(settings, is_in_memory=is_in_memory)
    return choice is not None and choice.name == RAY and uses_cluster()


def choose_engine(settings: Settings, device: str, *, is_local: bool) -> str | None:
    """Return the engine that generates on `device`, or None if none does. If `is_local`, vLLM is not the default."""
    if settings.labels:
        return None
    if settings.engine or settings.generates_on_driver:
        return settings.engine
    return "vllm" if device == "cuda" and not is_local and find_spec("vllm") else "transformers"


def detect_local_hardware(settings: Settings) -> Hardware:
    """Return the device of this machine that `settings` select."""
    return Hardware.detect("cuda" if settings.gpus_per_worker else settings.device)


def get_hardware(executor: Executor, settings: Settings) -> Hardware:
    """Return the hardware of the workers of `executor`."""
    if executor.is_local:
        return detect_local_hardware(settings)
    return cast("RayExecutor", executor).hardware


def count_gpu_workers(device: str, gpus_per_worker: int) -> int:
    """Return how many workers with `gpus_per_worker` GPUs this machine holds, which is 0 unless `device` is a GPU."""
    if device != "cuda":
        return 0
    import torch

    return torch.cuda.device_count() // gpus_per_worker


def uses_object_store(settings: Settings, output_directory: Location | None) -> bool:
    """Return whether `output_directory` or the index of `settings` is in an object store."""
    directories = [output_directory, Location.parse(settings.index) if settings.index else None]
    return any(directory is not None and directory.is_remote for directory in directories)


@contextmanager
def open_executor(
    settings: Settings,
    runtime: ModelRuntime,
    output_directory: Location | None = None,
    *,
    choice: ExecutorChoice | None = None,
    shows_progress: bool = True,
) -> Iterator[Executor]:
    """Open the executor that `choice` names, for jobs that write to `output_directory`.

    Without `choice`, choose one for several jobs of unknown size, from `settings` and this machine's GPUs.
    """
    choice = choice or get_required_executor(settings) or _choose_shared_executor(settings)
    logger.info("Executor: %s, because %s.", choice.name, choice.reason)
    if choice.name == LOCAL:
        yield LocalExecutor(runtime, shows_progress=shows_progress)
        return
    from shotcaller.jobs.ray_executor.executor import RayExecutor

    is_remote = uses_object_store(settings, output_directory)
    with RayExecutor(settings, runtime, uses_object_store=is_remote, shows_progress=shows_progress) as executor:
        yield executor


def _choose_shared_executor(settings: Settings) -> ExecutorChoice:
    device = detect_local_hardware(settings).device
    profile = JobProfile(
        uses_vllm=choose_engine(settings, device, is_local=False) == "vllm",
        gpu_worker_count=count_gpu_workers(device, settings.gpus_per_worker or 1),
    )
    return choose_executor(settings, profile)


def _find_option_requiring_ray(settings: Settings) -> str | None:
    """Return a setting that the local executor does not support, spelled for the caller, or None."""
    if settings.workers is not None and settings.workers > 1:
        return format_option("workers", settings.workers)
    if settings.engine == "vllm":
        return format_option("engine", "vllm")
    return None
