"""Real Ray clusters of several nodes on this machine, and the wheel that a job ships to them.

A cluster runs in a child process that executes this file, so it can use a Python without shotcaller. It inherits the
variables with which conftest.py keeps Ray on loopback.
"""

import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

ROOT = Path(__file__).parents[2]
RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
SUBMIT_COMMAND = [RAY_EXECUTABLE, "job", "submit", "--runtime-env", "cluster/runtime-env.yaml"]
OBJECT_STORE_BYTES = 100 << 20
PR_SET_CHILD_SUBREAPER = 36
FAST_FAILURE_DETECTION = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "health_check_timeout_ms": 10_000,  # a dead node refuses the connection at once, and a busy one must not time out
}
# Idle workers and metrics only cost CPU time.
LOW_OVERHEAD_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


def copy_tree(destination, source=ROOT):
    """Copy the working tree, because a build writes to build/ and the egg-info, which the editable install uses."""
    build_outputs = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    return Path(shutil.copytree(source, destination, ignore=build_outputs))


def build_wheel(tree):
    """Run `make wheel` in `tree`, with this environment's pip instead of a new one's."""
    command = ["make", "-s", "-o", "install", "wheel", "EXTRAS=", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=tree, check=True, env=os.environ | {"PIP_NO_INDEX": "1"})


def create_bare_python(directory, excluded_packages=()):
    """Return a Python with all installed packages except shotcaller and `excluded_packages`, as on a cluster node."""
    # The links are outside the environment, so Ray has little to clone and pip does not remove their targets.
    links_directory = directory / "packages"
    links_directory.mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "shotcaller" not in entry.name and entry.name.split("-")[0] not in excluded_packages:
            (links_directory / entry.name).symlink_to(entry)
    venv_directory = directory / "venv"
    venv.create(venv_directory, symlinks=True)
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    (site_packages / "packages.pth").write_text(f"{links_directory}\n")
    return venv_directory / "bin" / "python"


class RunningCluster:
    """A cluster in `process`. `environment` is the complete one for a driver, and `node_ids` lists the head first."""

    def __init__(self, process, environment):
        self._process = process
        self.environment = environment
        self.node_ids = []

    def add_node(self, node_options):
        """Start a node with `node_options` of `ray.cluster_utils.Cluster.add_node`, and return its id.

        The additional option `environment` holds variables for this node only.
        """
        self._process.stdin.write(json.dumps({"object_store_memory": OBJECT_STORE_BYTES} | node_options) + "\n")
        self._process.stdin.flush()
        reply = self._process.stdout.readline()
        assert reply, "the node did not start: see stderr"
        node_id, address_variables = json.loads(reply)
        self.environment.update(address_variables)
        self.node_ids.append(node_id)
        return node_id

    def kill_node(self, node_id):
        """Kill the raylet of `node_id` and its workers without warning, as when a machine is lost."""
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and f"--node_id={node_id}" in process.cmdline():
                    kill_processes([process, *process.children(recursive=True)])
                    return
        raise LookupError(f"no running node {node_id}")

    def submit_job(self, tree, *entrypoint, timeout=900):
        """Run the documented `ray job submit` command in `tree`, whose wheel is built. This needs the dashboard."""
        command = [*SUBMIT_COMMAND, "--", *map(str, entrypoint)]
        return subprocess.run(command, cwd=tree, env=self.environment, capture_output=True, text=True, timeout=timeout)

    def configure_driver(self, monkeypatch):
        """Make the jobs of this process use the cluster."""
        for name in ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_TMPDIR"):
            monkeypatch.setenv(name, self.environment[name])


@contextmanager
def start_cluster(nodes, python=sys.executable, has_dashboard=False, environment=None):
    """Start a cluster with token authentication and `nodes`, the head first. `environment` adds to the nodes'."""
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0", "Ray would not stay on loopback"
    # Ray caches a process's token, so all clusters that this process connects to must share one.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    # The directory is directly under /tmp, since the path of a Unix socket is limited to about 100 characters.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_directory:
        driver_environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_TMPDIR": ray_directory}
        # A job must find no shotcaller script except the one that it ships, and must download nothing.
        search_path = [entry for entry in os.get_exec_path() if not Path(entry, "shotcaller").exists()]
        node_environment = {
            **driver_environment,
            **LOW_OVERHEAD_ENVIRONMENT,
            "PATH": os.pathsep.join([str(Path(python).parent), *search_path]),
            "PIP_NO_INDEX": "1",
            "CUDA_VISIBLE_DEVICES": "90,91,92,93",  # enough for Ray to assign, and none that PyTorch will find
            **(environment or {}),
        }
        # In its own session, the child survives a Ctrl-C for long enough to stop the nodes. -P keeps the modules
        # beside this file off its import path.
        with subprocess.Popen(
            [python, "-P", __file__],
            env=node_environment,
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            cluster = RunningCluster(process, driver_environment)
            head_options = {
                "include_dashboard": has_dashboard,
                "dashboard_port": find_free_port(),
                "dashboard_agent_listen_port": 0,
                "_system_config": FAST_FAILURE_DETECTION,
            }
            for node_options in [head_options | nodes[0], *nodes[1:]]:
                cluster.add_node(node_options)
            yield cluster


@contextmanager
def start_autoscaling_cluster(worker_resources, max_workers, environment=None):
    """Start a head without CPUs, whose autoscaler (v2) adds nodes with `worker_resources`, such as {"CPU": 1}.

    This replaces `ray.cluster_utils.AutoscalingCluster`, which runs `ray stop --force` on the whole machine.
    """
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    port = find_free_port()
    config = {
        "cluster_name": "test",
        "max_workers": max_workers,
        "idle_timeout_minutes": 1,
        "provider": {
            "type": "external",  # the type fake_multinode needs a file of defaults that Ray's wheel lacks
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"object_store_memory": OBJECT_STORE_BYTES} | worker_resources,
                "node_config": {},
                "min_workers": 0,
                "max_workers": max_workers,
            },
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for phase in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        config[f"{phase}_commands"] = []
    autoscaler_environment = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config_file:
        json.dump(config, config_file)
        config_file.flush()
        head_options = {"num_cpus": 0, "gcs_server_port": port, "autoscaling_config": config_file.name}
        with start_cluster([head_options], environment=autoscaler_environment | (environment or {})) as cluster:
            yield cluster


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def assert_process_exits(process, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"{process} is still running"
            time.sleep(0.05)


def _run_nodes():
    """Start a node for each line of stdin. When stdin closes, even because the tests died, kill all descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans remain descendants of this process
    reply_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps whatever Ray prints out of the replies

    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    try:
        for request in sys.stdin:
            node_options = json.loads(request)
            with mock.patch.dict(os.environ, node_options.pop("environment", {})):
                node = cluster.add_node(**node_options)
            address_variables = {"RAY_ADDRESS": cluster.address}
            if cluster.webui_url:
                address_variables["RAY_API_SERVER_ADDRESS"] = f"http://{cluster.webui_url}"
            print(json.dumps([node.node_id, address_variables]), file=reply_file, flush=True)
    finally:
        while processes := psutil.Process().children(recursive=True):
            kill_processes(processes)
            psutil.wait_procs(processes, timeout=1)


if __name__ == "__main__":
    _run_nodes()
