"""Measures the time and the memory of a function call or of a `shotcaller` command."""

import ctypes
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SHOTCALLER = str(Path(sys.executable).with_name("shotcaller"))
GIB = 2**30


class Timing[T](NamedTuple):
    """The duration and the return value of a call."""

    seconds: float
    result: T


class CommandUsage(NamedTuple):
    """The duration of a command, and the peak resident size of its driver process."""

    seconds: float
    driver_gib: float


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> Timing[T]:
    """Time `function(*args, **kwargs)`, including the GPU work that it queues."""
    _synchronize_gpu()
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    _synchronize_gpu()
    return Timing(time.perf_counter() - start_time, result)


def run_shotcaller(*arguments: object) -> CommandUsage:
    """Run `shotcaller` with `arguments`, sampling its memory ten times a second, and exit if it fails."""
    peak_bytes = 0
    start_time = time.perf_counter()
    with psutil.Popen([SHOTCALLER, *map(str, arguments)], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, driver.memory_info().rss)
            time.sleep(0.1)
    if driver.returncode:
        sys.exit(driver.returncode)
    return CommandUsage(time.perf_counter() - start_time, peak_bytes / GIB)


def measure_peak_gpu_bytes(function: Callable[[], object]) -> int:
    """Return the peak GPU memory that `function` allocates."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - initial_bytes


def measure_peak_resident_bytes(function: Callable[[], object]) -> int:
    """Return the peak growth of this process's resident size while `function` runs."""
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    initial_bytes = peak_bytes = process.memory_info().rss
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        while not future.done():
            time.sleep(0.005)
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        future.result()
    return peak_bytes - initial_bytes


def print_table_row(*cells: object) -> None:
    """Print `cells` as one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _synchronize_gpu() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
