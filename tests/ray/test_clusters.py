"""Jobs on real clusters of several nodes. Their GPUs are only declared to Ray, so the model runs on the CPU."""

import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
from support import clusters, data, failing_install
from support.commands import build_arguments, read_outputs, run_command, run_job
from support.faults import IMPORT_PATH_ENVIRONMENT, FaultInjector
from support.workers import build_stage, read_records

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.engine.hardware import Hardware
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.store import RunStore
from shotcaller.jobs.ray_executor.executor import RayExecutor
from shotcaller.resources import InsufficientResourcesError, Node, WorkerRequirements, WorkerResources
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

GPU_NODE = {"num_cpus": 1, "num_gpus": 1}


@pytest.fixture
def assert_rejected(capsys):
    def assert_rejected(message, **flags):
        capsys.readouterr()
        assert run_command("select", **flags) == 2
        error_output = capsys.readouterr().err
        assert message in error_output.splitlines()[-1]
        assert "%|" not in error_output  # no stage has started

    return assert_rejected


def test_a_submitted_job_ships_itself_and_works_on_both_nodes(job_flags, tmp_path):
    python = clusters.create_bare_python(tmp_path / "bare")
    assert subprocess.run([python, "-c", "import shotcaller"], cwd=tmp_path, capture_output=True).returncode
    tree = clusters.copy_tree(tmp_path / "tree")
    clusters.build_wheel(tree)
    del job_flags["index"]
    with clusters.start_cluster([GPU_NODE, GPU_NODE], python, has_dashboard=True) as cluster:
        job = cluster.submit_job(tree, "shotcaller", *build_arguments("run", **job_flags, order="first"))
        assert job.returncode == 0, job.stdout + job.stderr
        job = cluster.submit_job(tree, "shotcaller", *build_arguments("run", **job_flags | {"out": "runs/first"}))
        assert job.returncode
        assert "temporary copy" in job.stdout

    results, summary = read_outputs(job_flags["out"])
    assert [set(stats["rows_by_node"]) for stats in summary["stages"].values()] == [set(cluster.node_ids)] * 3
    assert summary["settings"]["index"] == str(tmp_path / "shotcaller-index")
    selector = Selector(job_flags["pool"], model=job_flags["model"], order="first")
    expected = [
        (selection.demo_ids, selection.token_ids) for selection in selector.select(data.make_records(7, seed=1))
    ]
    assert [(row["demo_ids"], row["token_ids"]) for row in results] == expected


def test_a_fixed_cluster_rejects_what_it_cannot_do(job_flags, tmp_path, monkeypatch, assert_rejected):
    with clusters.start_cluster([GPU_NODE, GPU_NODE]) as cluster:
        cluster.configure_driver(monkeypatch)
        assert_rejected("2 GPUs on one node, and Ray's largest has 1", **job_flags, gpus_per_worker=2)
        # This path resolves differently in every process, as a path on the head's own disk does on every node.
        monkeypatch.chdir(tmp_path)
        assert_rejected("own disk", **job_flags | {"out": "/proc/self/cwd/private"}, device="cpu")
    assert not [path for path in (tmp_path / "private").rglob("*") if path.is_file()]


def test_an_autoscaling_cluster_grows_and_rejects_what_it_cannot_add(job_flags, tmp_path, monkeypatch, assert_rejected):
    injector = FaultInjector(tmp_path)  # without faults: it only spares the actors from loading the model
    with (
        clusters.start_autoscaling_cluster({"CPU": 1, "GPU": 2}, 2, IMPORT_PATH_ENVIRONMENT) as cluster,
        injector.serve_workers(),
        injector.patch_executors(),
    ):
        cluster.configure_driver(monkeypatch)
        _, summary = run_job("select", **job_flags, select="bm25", gpus_per_worker=2, workers=2, batch_size=1)
        stats = summary["stages"]["select"]
        assert stats["rows"] == 7
        assert cluster.node_ids[0] not in stats["rows_by_node"]
        monkeypatch.setattr("shotcaller.jobs.ray_executor.cluster.INFEASIBLE_TIMEOUT_SECONDS", 1)
        assert_rejected("4 GPUs on one node", **job_flags, gpus_per_worker=4)


def test_a_job_survives_nodes_whose_installation_fails(tmp_path, monkeypatch, caplog):
    failing_node = {"num_cpus": 0, "num_gpus": 4, "environment": failing_install.FAILING_NODE_ENVIRONMENT}
    environment = IMPORT_PATH_ENVIRONMENT | failing_install.CLUSTER_ENVIRONMENT
    directory = Location.parse(tmp_path)
    with clusters.start_cluster([GPU_NODE], environment=environment) as cluster:
        cluster.configure_driver(monkeypatch)
        for name, value in failing_install.DRIVER_ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
        with acquire_lease(directory) as lease, RayExecutor(Settings(), ModelRuntime()) as executor:
            executor.hardware = Hardware("cuda", 2**34)
            executor.validate_shared_directory(directory, "out")
            cluster.add_node(failing_node)  # after the job has checked its nodes
            run_store = RunStore(directory, lease)
            stage = build_stage(run_store, "select", 4, requirements=WorkerRequirements(gpus=1, worker_count=2))
            executor.run_stages([stage])
            assert [(record["row"], record["error"]) for record in read_records(stage)] == [(n, None) for n in range(4)]
            assert failing_install.PIP_ERROR in caplog.text
            with pytest.raises(ShotcallerError, match=r"No node is left.*No space left on device"):
                executor.run_stages([build_stage(run_store, "large", 1, requirements=WorkerRequirements(gpus=4))])
            # The failed node would not have helped, so this is the error after which a job falls back to CPUs.
            with pytest.raises(InsufficientResourcesError):
                executor.plan_workers(WorkerRequirements(gpus=8))


def test_workers_get_fewer_cpus_once_the_autoscaler_refuses_a_node(monkeypatch):
    from shotcaller.jobs.ray_executor import cluster as cluster_module

    monkeypatch.setattr(cluster_module, "INFEASIBLE_TIMEOUT_SECONDS", 0)
    cluster = cluster_module.Cluster(wait_seconds=60)
    vars(cluster).update(autoscales=True, get_nodes=lambda: [Node(4, 0)], has_infeasible_requests=lambda: True)

    def plan_and_monitor(worker_count):
        resources = cluster.plan_workers(WorkerRequirements(gpus=0, worker_count=worker_count))
        cluster_module.CapacityMonitor(cluster, resources).validate_capacity()
        return resources

    assert cluster.run_with_replanning(partial(plan_and_monitor, 2)).cpus == 2
    with pytest.raises(ShotcallerError, match="asks for 5 worker"):
        cluster.run_with_replanning(partial(plan_and_monitor, 5))


def test_an_error_of_ray_keeps_its_cause():
    from ray.exceptions import OutOfMemoryError

    from shotcaller.jobs.ray_executor.cluster import translate_ray_errors

    with pytest.raises(ShotcallerError, match=r"was killed\. Memory on the node was 99%\.$"), translate_ray_errors():
        raise OutOfMemoryError("The task was killed.\nMemory on the node was 99%.")


def test_a_node_that_never_arrives_ends_the_wait():
    from shotcaller.jobs.ray_executor.cluster import CapacityMonitor

    empty_cluster = SimpleNamespace(wait_seconds=0, get_nodes=list, has_infeasible_requests=lambda: False)
    monitor = CapacityMonitor(empty_cluster, WorkerResources(cpus=0, gpus=8, thread_count=1, worker_count=1))
    with pytest.raises(ShotcallerError, match="has lacked a node with 8 GPU"):
        monitor.validate_capacity()
