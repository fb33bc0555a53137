"""Jobs whose workers count the rows that they compute, pause until they are killed, or crash on a row.

The faults occur in real Ray actors. The computation runs in the test's process, which has already imported PyTorch and
transformers, so that restarting an actor takes one second instead of ten. Each actor gets a new worker and runtime.

`python -m support.faults DIRECTORY run --pool ...` is the command line with the faults of the injector in DIRECTORY.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

from support.workers import kill_own_process

from shotcaller.execution.partition import find_missing_rows
from shotcaller.execution.stage import Worker
from shotcaller.runtime import ModelRuntime

COMMIT_INTERVAL_SECONDS = 0.1
TIMEOUT_SECONDS = 300
IMPORT_PATH_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}  # lets other processes import `support`


class FaultInjector:
    """Configures and observes faults through files in `directory`, which every process of a job can see."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.address_file = self.directory / "server-address"
        self.paused_worker_file = self.directory / "paused-worker"

    def get_fault_file(self, fault, stage_name):
        return self.directory / f"{fault}-{stage_name}"

    def pause_at_row(self, stage_names, index):
        """Make the first worker that reaches the row at `index` in each of `stage_names` wait to be killed."""
        for stage_name in stage_names:
            self.get_fault_file("pause", stage_name).write_text(str(index))

    def crash_at_row(self, stage_name, index):
        """Make every worker of `stage_name` kill itself at the row at `index`."""
        self.get_fault_file("crash", stage_name).write_text(str(index))

    def wait_for_paused_worker(self, is_job_running):
        """Return the process id and the node id of the next worker that pauses."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.paused_worker_file.exists():
            assert is_job_running() and time.monotonic() < deadline
            time.sleep(0.1)
        process_id, node_id = json.loads(self.paused_worker_file.read_text())
        self.paused_worker_file.unlink()
        return process_id, node_id

    def count_computed_rows(self, stage_name):
        return len(self.get_fault_file("computed", stage_name).read_text())

    @contextmanager
    def start_driver(self, arguments):
        """Run the command line with `arguments` and these faults in a child process, which gets SIGTERM at the end."""
        command = [sys.executable, "-m", "support.faults", self.directory, *arguments]
        with subprocess.Popen(command, env=os.environ | IMPORT_PATH_ENVIRONMENT) as driver:
            try:
                yield driver
            finally:
                driver.terminate()

    @contextmanager
    def patch_executors(self):
        """Apply the faults to all stages that this process runs."""
        from shotcaller.execution.local import LocalExecutor
        from shotcaller.jobs.ray_executor.executor import RayExecutor

        with ExitStack() as stack:
            stack.enter_context(
                mock.patch("shotcaller.execution.journal.COMMIT_INTERVAL_SECONDS", COMMIT_INTERVAL_SECONDS)
            )
            for executor_class in (LocalExecutor, RayExecutor):
                run_stages = self._wrap_run_stages(executor_class.run_stages)
                stack.enter_context(mock.patch.object(executor_class, "run_stages", run_stages))
            yield

    @contextmanager
    def serve_workers(self):
        """Compute in this process whatever the `_WorkerProxy` of an actor requests."""
        with Listener(family="AF_UNIX", backlog=16) as listener:
            self.address_file.write_text(listener.address)
            thread = threading.Thread(target=_answer_requests, args=(listener,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                with Client(listener.address) as connection:
                    connection.send(None)
                thread.join()

    def _wrap_run_stages(self, run_stages):
        def run_faulty_stages(executor, stages):
            faulty_stages = []
            for stage in stages:
                factory = _UnpickledAsBytes(stage.create_worker)
                create_worker = partial(_FaultyWorker, self.directory, stage.name, stage.store, factory)
                faulty_stages.append(replace(stage, create_worker=create_worker))
            return run_stages(executor, faulty_stages)

        return run_faulty_stages


class _UnpickledAsBytes:
    """Arrives in an actor as the pickle of `value`, so that the actor does not import the modules of `value`."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return bytes, (pickle.dumps(self.value),)


class _WorkerProxy:
    """Forwards method calls to a worker that the server at `address` creates from `pickled_factory`."""

    def __init__(self, address, pickled_factory):
        self._address = address
        self._request_prefix = (uuid.uuid4(), pickled_factory)

    def __getattr__(self, method_name):
        return partial(self._call_method, method_name)

    def _call_method(self, method_name, *args):
        with Client(self._address) as connection:
            connection.send((*self._request_prefix, method_name, args))
            result = connection.recv()
        if isinstance(result, Exception):
            raise result
        return result


def _answer_requests(listener):
    workers = {}
    while True:
        with suppress(EOFError, OSError), listener.accept() as connection:  # the actor may have been killed
            request = connection.recv()
            if request is None:
                return
            worker_id, pickled_factory, method_name, args = request
            try:
                if worker_id not in workers:
                    workers[worker_id] = pickle.loads(pickled_factory)(ModelRuntime())
                result = getattr(workers[worker_id], method_name)(*args)
                connection.send(list(result) if isinstance(result, Iterator) else result)
            except Exception as error:
                connection.send(error)


class _FaultyWorker(Worker):
    def __init__(self, directory, stage_name, store, factory, runtime):
        self._injector = FaultInjector(directory)
        self._stage_name = stage_name
        self._store = store
        if isinstance(factory, bytes):
            self._worker = _WorkerProxy(self._injector.address_file.read_text(), factory)
        else:
            self._worker = factory.value(runtime)

    def process_batch(self, indices):
        if self._has_fault("crash", indices):
            kill_own_process()
        if self._has_fault("pause", indices):
            self._pause(indices[0])
        yield from self._worker.process_batch(indices)
        with self._injector.get_fault_file("computed", self._stage_name).open("a") as counter_file:
            counter_file.write("." * len(indices))

    def build_error_records(self, indices, message):
        return self._worker.build_error_records(indices, message)

    def build_table(self, records):
        return self._worker.build_table(records)

    def _has_fault(self, fault, indices):
        fault_file = self._injector.get_fault_file(fault, self._stage_name)
        return fault_file.exists() and int(fault_file.read_text()) in indices

    def _pause(self, index):
        """Wait until the rows before `index` are committed, announce this process, and wait to be killed."""
        import ray

        (partition,) = (partition for partition in self._store.partitions if index in partition)
        while find_missing_rows(self._store.read_journal(partition), range(partition.start, index)):
            time.sleep(COMMIT_INTERVAL_SECONDS)
        fault_file = self._injector.get_fault_file("pause", self._stage_name)
        fault_file.write_text(json.dumps([os.getpid(), ray.get_runtime_context().get_node_id()]))
        fault_file.rename(self._injector.paused_worker_file)
        time.sleep(TIMEOUT_SECONDS)


if __name__ == "__main__":
    from support import faults  # actors can import its classes, but not those of `__main__`

    from shotcaller.jobs.cli import main

    with faults.FaultInjector(sys.argv[1]).patch_executors():
        sys.exit(main(sys.argv[2:]))
