"""Stages whose workers follow a script and load no model, for testing executors."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pyarrow as pa

from shotcaller.execution.stage import Stage, Worker
from shotcaller.resources import WorkerRequirements, WorkEstimate

ONE_WORKER = WorkerRequirements(gpus=0)


class ScriptedWorker(Worker):
    """For each row, raises or calls its entry in `actions`, if any, and then describes the batch and the process."""

    schema = pa.schema(
        {
            "row": pa.int64(),
            "batch": pa.list_(pa.int64()),
            "process_id": pa.int64(),
            "runtime_id": pa.int64(),
            "gpus": pa.string(),
            "home": pa.string(),
            "error": pa.string(),
        }
    )

    def __init__(self, actions, runtime):
        self.actions = actions
        self.runtime = runtime

    def process_batch(self, indices):
        for index in indices:
            action = self.actions.get(index)
            if isinstance(action, BaseException):
                raise action
            if action:
                action()
            record = {
                "row": index,
                "batch": list(indices),
                "process_id": os.getpid(),
                "runtime_id": id(self.runtime),
                "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
                "home": os.environ["HOME"],
            }
            yield [record]


def build_stage(run_store, name, row_count, actions=None, max_batch_size=1, **fields):
    """Return a stage of `ScriptedWorker` in `run_store`. `fields` override those of `Stage`."""
    defaults = {
        "name": name,
        "store": run_store.get_stage(name),
        "create_worker": partial(ScriptedWorker, actions or {}),
        "estimate": WorkEstimate(row_count, seconds_per_row=0, max_batch_size=max_batch_size),
        "requirements": ONE_WORKER,
    }
    return Stage(**defaults | fields)


def read_records(stage):
    return stage.store.read_rows(range(stage.estimate.row_count)).to_pylist()


def kill_own_process():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_file(path, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.05)
