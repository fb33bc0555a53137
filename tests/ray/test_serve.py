"""The endpoint on Ray Serve."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import requests
import yaml
from support import clusters, data
from support.commands import SHOTCALLER, build_arguments, run_command
from support.servers import run_server_process, send_partial_request, wait_until, write_failing_plugin_file

from shotcaller import Selector
from shotcaller.serve.options import TOKEN_VARIABLE

SERVE_CONFIG_PATH = Path(__file__).parents[2] / "serve" / "config.yaml"
TOKEN = "0123456789abcdef"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
QUERIES = data.make_inputs(6)
CLIENT_COUNT = 4
STALLED_CONNECTION_COUNT = 600  # more than the requests that a replica accepts at once
# The first process to fit this retriever fails, and the first one to receive the query "exit" dies.
UNRELIABLE_RETRIEVER_SOURCE = """
import os
from pathlib import Path


def is_first_occurrence(event_name):
    try:
        Path(__file__).with_name(event_name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class UnreliableRetriever(FailingRetriever):
    def fit(self, examples):
        if os.environ.get("RAY_JOB_ID") and is_first_occurrence("fit"):
            raise ConnectionError("a transient error")
        super().fit(examples)

    def score(self, queries):
        if any(query.input == "exit" for query in queries) and is_first_occurrence("exit"):
            os.kill(os.getpid(), 9)
        return super().score(queries)
"""


def write_unreliable_retriever(directory):
    """Write `UnreliableRetriever` to `directory`, and return the value of `select` that names it."""
    path = write_failing_plugin_file(directory)
    path.write_text(path.read_text() + UNRELIABLE_RETRIEVER_SOURCE)
    return f"{path}:UnreliableRetriever"


def assert_stalled_connections_time_out(url):
    with ExitStack() as stack:
        connections = [stack.enter_context(send_partial_request(url, TOKEN)) for _ in range(STALLED_CONNECTION_COUNT)]
        assert requests.get(f"{url}/health", timeout=60).ok
        assert requests.post(f"{url}/select", json={"query": "a"}, headers=AUTHORIZATION, timeout=60).ok
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 408"}


@contextmanager
def generate_load(url):
    """Run concurrent clients, and yield the list to which they append (query, response) pairs."""
    exchanges = []
    stop_event = threading.Event()

    def run_client(query):
        while not stop_event.wait(0.2):
            response = requests.post(f"{url}/select", json={"query": query}, headers=AUTHORIZATION, timeout=99)
            exchanges.append((query, response))

    with ThreadPoolExecutor(CLIENT_COUNT) as threads:
        futures = [threads.submit(run_client, query) for query in QUERIES[:CLIENT_COUNT]]
        try:
            wait_until(lambda: exchanges)
            yield exchanges
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def compute_expected_ids(job_flags, **settings):
    """Return the version of the current pool file, and the demonstration ids by query."""
    selector = Selector(job_flags["pool"], model=job_flags["model"], order="first", **settings)
    selections = selector.select(QUERIES)
    return selector.version, {query: selection.demo_ids for query, selection in zip(QUERIES, selections, strict=True)}


def assert_responses_match_their_version(exchanges, expected_by_version):
    for query, response in exchanges:
        if response.ok:
            result = response.json()
            assert result["demo_ids"] == expected_by_version[result["version"]][query]


def find_replica_processes(server):
    descendants = psutil.Process(server.pid).children(recursive=True)
    return {process for process in descendants if ":Endpoint" in str(get_command_line(process))}


def get_command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def get_pool_size_samples(url):
    lines = requests.get(f"{url}/metrics", headers=AUTHORIZATION).text.splitlines()
    return {line for line in lines if line.startswith("shotcaller_pool_rows{")}


def test_replicas_reload_under_load_and_killed_replica_is_replaced(job_flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    pool_path = Path(job_flags["pool"])
    port = clusters.find_free_port()
    url = f"http://127.0.0.1:{port}"
    flags = {name: job_flags[name] for name in ("pool", "model", "index")}
    retriever = write_unreliable_retriever(tmp_path)
    flags |= {"select": retriever, "order": "first", "body_timeout": 3}
    command = [SHOTCALLER, *build_arguments("serve", **flags, port=port, replicas=2)]
    old_version, old_ids = compute_expected_ids(job_flags, select=retriever)
    stderr_path = tmp_path / "stderr.txt"

    with (
        stderr_path.open("w") as stderr,
        run_server_process(command, f"{url}/health", stdout=subprocess.PIPE, stderr=stderr, text=True) as server,
    ):
        assert url in server.stdout.readline()
        assert 'raise ConnectionError("a transient error")' in stderr_path.read_text()  # that replica was retried
        assert requests.post(f"{url}/select", json={"query": "crash"}, headers=AUTHORIZATION).status_code == 500
        wait_until(lambda: 'raise KeyError("crash")' in stderr_path.read_text())
        assert_stalled_connections_time_out(url)
        assert requests.post(f"{url}/select", json={"query": "a"}).status_code == 401
        # A replica spells the server's settings as flags, and a request's as fields.
        body = {"query": "a", "shots": 10, "order": "exhaustive"}
        error = requests.post(f"{url}/select", json=body, headers=AUTHORIZATION).json()["error"]
        assert error.startswith("`order` exhaustive")
        assert "--candidates" in error

        data.write_csv(pool_path, data.make_records(15, seed=5))
        new_version, new_ids = compute_expected_ids(job_flags, select=retriever)
        expected_by_version = {old_version: old_ids, new_version: new_ids}
        with generate_load(url) as exchanges:
            assert run_command("reload", url=url) == 0
        assert new_version in capsys.readouterr().out
        assert all(response.ok for _, response in exchanges)
        assert_responses_match_their_version(exchanges, expected_by_version)

        pool_path.write_text("half a fi")  # the replacement replica must not read this
        descendants = psutil.Process(server.pid).children(recursive=True)
        initial_replicas = find_replica_processes(server)
        assert len(initial_replicas) == 2
        initial_samples = get_pool_size_samples(url)
        with generate_load(url) as exchanges:
            assert requests.post(f"{url}/select", json={"query": "exit"}, headers=AUTHORIZATION).ok
            wait_until(lambda: get_pool_size_samples(url) - initial_samples, interval=0.5)
        (replacement,) = find_replica_processes(server) - initial_replicas
        assert {response.json()["version"] for _, response in exchanges if response.ok} == {new_version}
        assert_responses_match_their_version(exchanges, expected_by_version)
        assert {response.status_code for _, response in exchanges} == {200}

    assert server.returncode == 0
    _, still_running = psutil.wait_procs([*descendants, replacement], timeout=20)
    assert not still_running


def test_serve_deploy_runs_config_with_plugin(job_flags, tmp_path):
    retriever = write_unreliable_retriever(tmp_path)
    (tmp_path / "fit").touch()  # the other test covers a failed start
    port = clusters.find_free_port()
    url = f"http://127.0.0.1:{port}"
    config = yaml.safe_load(SERVE_CONFIG_PATH.read_text())
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    del application["runtime_env"]  # shotcaller is installed on these nodes
    application["args"] = {name: str(job_flags[name]) for name in application["args"]}
    application["args"] |= {"select": retriever, "order": "first", "max-queries": 6, "body-timeout": 3}
    application["deployments"][0]["autoscaling_config"]["min_replicas"] = 1
    config_path = tmp_path / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))

    def assert_serves_current_pool():
        version, expected_ids = compute_expected_ids(job_flags, select=retriever)
        response = requests.post(f"{url}/select", json={"queries": QUERIES}).json()
        assert response["version"] == version
        assert [result["demo_ids"] for result in response["results"]] == list(expected_ids.values())

    with clusters.start_cluster([{"num_cpus": 4, "num_gpus": 1}], has_dashboard=True) as cluster:
        dashboard_address = cluster.environment["RAY_API_SERVER_ADDRESS"]
        command = [Path(sys.executable).with_name("serve"), "deploy", config_path, "-a", dashboard_address]
        subprocess.run(command, env=cluster.environment, check=True)
        wait_until(lambda: requests.get(f"{url}/health", timeout=5).ok, timeout=240, interval=0.5)
        assert_serves_current_pool()
        assert requests.post(f"{url}/select", json={"queries": QUERIES * 2}).status_code == 413
        remote_headers = {"X-Forwarded-For": "192.0.2.1"}  # the proxy uses this as the client's address
        assert requests.post(f"{url}/select", json={"query": "a"}, headers=remote_headers).status_code == 403

        data.write_csv(Path(job_flags["pool"]), data.make_records(15, seed=5))
        assert requests.post(f"{url}/reload").ok
        assert_stalled_connections_time_out(url)
        assert requests.post(f"{url}/select", json={"query": "exit"}).ok  # waits for the only replica's replacement
        assert (tmp_path / "exit").exists()
        assert_serves_current_pool()
