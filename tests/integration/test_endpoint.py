"""The routes of a replica, without Ray."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import data
from support.retrieval_plugins import write_plugin_file
from support.servers import (
    LocalRegistryHandle,
    send_partial_request,
    start_endpoint,
    wait_until,
    write_failing_plugin_file,
)

from shotcaller import Selector, ShotcallerError
from shotcaller.config.files import load_settings
from shotcaller.errors import use_flag_names
from shotcaller.orders.permutations import ORDERS
from shotcaller.serve.messages import replica_logger
from shotcaller.serve.schemas import serialize_selection

TOKEN = "0123456789abcdef"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
HTML_TEXT = '<img src=x onerror="window.hit=1"><script>window.hit=1</script> {{ x }}'
LIMITS = {"max_body": 2000, "max_query_length": 1200, "max_queries": 5, "max_shots": 6, "max_orders": 40}
RECORDS = data.make_records(12, labels=("0", "1"))
PROXY_HEADER_NAMES = ["Via", "Forwarded", "X-Real-IP", "X-Forwarded-For", "X-Forwarded-Proto", "CF-Connecting-IP"]
CHROMIUM_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def assert_result_equals(result, selection):
    expected = serialize_selection(selection)
    for name in ("scores", "entropy"):  # rounding depends on the batch
        if expected[name]:
            expected[name] = pytest.approx(expected[name], 1e-4)
    assert {name: result[name] for name in expected} == expected


@pytest.fixture(scope="module")
def pool_path(tmp_path_factory):
    return data.write_csv(tmp_path_factory.mktemp("pool") / "pool.csv", RECORDS)


@pytest.fixture(scope="module")
def endpoint(pool_path, tiny_model_path):
    with start_endpoint(pool_path, LIMITS, model=tiny_model_path) as client:
        yield client


@pytest.fixture
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr("shotcaller.serve.replica.HEARTBEAT_INTERVAL_SECONDS", 0.05)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"shots": 0}, {"shots": 5}, {"order": "random"}, {"order": "first"}, {"shots": 1, "order": "sampled"}],
)
def test_request_equals_selector_created_with_its_settings(endpoint, pool_path, tiny_model_path, overrides):
    queries = data.make_inputs(3)
    expected = Selector(pool_path, model=tiny_model_path, **overrides).select(queries)
    single = endpoint.post({"query": queries[0]} | overrides).json()
    batch = endpoint.post({"queries": queries} | overrides).json()

    for result, selection in zip([single, *batch["results"]], [expected[0], *expected], strict=True):
        assert_result_equals(result, selection)
    assert single["version"] == batch["version"] == endpoint.get("/health").json()["version"]
    assert single["demonstrations"] == [RECORDS[demo_id] for demo_id in single["demo_ids"]]


def test_shots_override_raises_default_candidate_count(endpoint, pool_path, tiny_model_path):
    selector = endpoint.replica.selector
    queries = data.make_inputs(2)
    expected = Selector(pool_path, model=tiny_model_path, shots=8, order="first").select(queries)
    assert selector.select(queries, shots=8, order="first") == expected
    with pytest.raises(ShotcallerError, match="too few for 13 shots"):
        selector.select(queries, shots=13)
    with pytest.raises(ShotcallerError, match="with 0 shots"):
        Selector(pool_path, model=tiny_model_path, shots=0).select(queries, shots=1)


def test_explain_returns_searched_orders_best_first(endpoint):
    result = endpoint.post({"query": "apple", "order": "first", "explain": True}).json()
    assert len({order["demo_ids"][0] for order in result["orders"]}) == 6
    assert result["orders"][0] == {"demo_ids": result["demo_ids"], "cost": result["entropy"]}
    assert result["orders"] == sorted(result["orders"], key=lambda order: order["cost"])


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"query": "a" * 3000}, 413, "2,000 (--max-body)"),
        ({"query": "a" * 1300}, 413, "1,200 (--max-query-length)"),
        ({"query": {"input": "a" * 1300}}, 413, "1,200 (--max-query-length)"),
        ({"queries": ["a"] * 6}, 413, "5 (--max-queries)"),
        ({"query": "a", "shots": 10**30}, 422, "6 (--max-shots)"),
        ({"query": "a", "order": "exhaustive"}, 422, "120 orders to search, and the limit is 40 (--max-orders)"),
        ({"queries": ["a", "b"], "order": "first-last"}, 422, "60 orders"),
        ({"query": "a", "order": "best"}, 422, "'ranked'"),
        ({"query": "a", "shots": "two"}, 422, "`shots`"),
        ({"query": "a", "shot": 2}, 422, "not 'shot'"),
        ({"query": ["a"]}, 422, "`queries`"),
        ({"query": "a", "queries": ["a"]}, 422, "either"),
        (["a"], 422, "an object"),
        ({"query": " "}, 422, "is empty"),
        ({"query": "\ud800"}, 422, "not valid Unicode"),
        ({"query": "1" * 600}, 422, "a context of 512"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_error_response_names_cause(endpoint, body, status, message):
    response = endpoint.post(body)
    assert response.status_code == status
    assert list(response.json()) == ["error"]
    assert message in response.json()["error"]


def test_error_spells_request_fields_as_fields_and_server_settings_as_flags(pool_path, tiny_model_path):
    with start_endpoint(pool_path, model=tiny_model_path, select="bm25", candidates=10) as client, use_flag_names():
        shots_error = client.post({"query": "a", "shots": 11}).json()["error"]
        order_error = client.post({"query": "a", "shots": 10, "order": "exhaustive"}).json()["error"]
    assert shots_error == "--candidates must be at least `shots` (11), got 10."
    assert order_error.startswith("`order` exhaustive")
    assert "--order" not in order_error


def test_malformed_and_chunked_bodies_are_rejected(endpoint):
    chunked_body = iter([b" " * 1500] * 2)
    for body, status in [(b"{", 400), (b"\xff", 400), (b"[" * 1500, 400), (chunked_body, 413)]:
        assert endpoint.post(None, data=body).status_code == status


def test_stalled_bodies_time_out_and_delay_no_other_request(pool_path, tiny_model_path):
    with start_endpoint(pool_path, {"body_timeout": 2}, model=tiny_model_path) as client, ExitStack() as stack:
        connections = [stack.enter_context(send_partial_request(client.url)) for _ in range(100)]
        assert client.get("/health").ok
        assert client.post({"query": "apple"}).ok
        for connection in connections:
            with connection.makefile() as stream:
                response = stream.read()  # returns once the server has closed the connection
            assert response.startswith("HTTP/1.1 408")
            assert response.endswith('2 s (--body-timeout)."}')


def test_object_queries_with_groups(tmp_path, tiny_model_path):
    records = [record | {"size": "1.10", "shop": "b"} for record in data.make_records(6)]
    records[0]["shop"] = "a"
    path = data.write_csv(tmp_path / "pool.csv", records)
    queries = ",".join(f'{{"input": "x", "size": 1.10, "shop": "{shop}"}}' for shop in "abc")
    with start_endpoint(path, model=tiny_model_path, input="input,size", group="shop") as client:
        small_group, large_group, unknown_group = client.post(None, data=f'{{"queries": [{queries}]}}').json()[
            "results"
        ]
        assert '["input", "size", "shop"]' in client.post({"query": "x"}).json()["error"]
    assert small_group["demo_ids"] == [0]
    assert small_group["prompt"].endswith("input: x\nsize: 1.10\nOutput:")
    assert len(large_group["demo_ids"]) == 3
    assert 0 not in large_group["demo_ids"]
    assert "no rows in the group 'c'" in unknown_group["error"]


class BlockedModel:
    """Replaces `Selector.select`: it records each batch, waits for `unblocked`, and raises on the query "crash"."""

    def __init__(self, client, threads):
        self.client = client
        self.batches = []
        self.unblocked = threading.Event()
        self._threads = threads
        self._original_select = client.replica.selector.select

    def select(self, queries, **options):
        self.batches.append(list(queries))
        self.unblocked.wait(60)
        if "crash" in queries:
            raise RuntimeError("a secret path")
        return self._original_select(queries, **options)

    def enqueue_request(self, body, expected_queue_length):
        """Send `body` from another thread, and return the future of its response once it is queued."""
        future = self._threads.submit(self.client.post, body)
        wait_until(lambda: self.batches and self.client.replica.batcher.queue_length == expected_queue_length)
        return future


@pytest.fixture
def blocked_model(pool_path, tiny_model_path, monkeypatch):
    with start_endpoint(pool_path, {"max_queue": 100}, model=tiny_model_path) as client, ThreadPoolExecutor(8) as pool:
        model = BlockedModel(client, pool)
        monkeypatch.setattr(client.replica.selector, "select", model.select)
        model.enqueue_request({"query": "first"}, 0)
        yield model
        model.unblocked.set()


def test_queued_requests_share_batch_and_fail_independently(blocked_model):
    queries = ["apple", "crash", "", "river"]
    futures = [blocked_model.enqueue_request({"query": query}, length) for length, query in enumerate(queries, 1)]
    blocked_model.unblocked.set()
    responses = [future.result() for future in futures]

    assert [response.status_code for response in responses] == [200, 500, 422, 200]
    assert blocked_model.batches[:2] == [["first"], queries]
    assert responses[3].json()["prompt"].endswith("river\nOutput:")
    assert "secret" not in responses[1].text


def test_full_queue_rejects_and_large_request_does_not_block_small_one(blocked_model):
    client = blocked_model.client
    queries = data.make_inputs(99)
    large_future = blocked_model.enqueue_request({"queries": queries}, 99)
    small_future = blocked_model.enqueue_request({"query": "small"}, 100)

    rejected = client.post({"query": "late"})
    assert rejected.status_code == 429
    assert rejected.headers["Retry-After"] == "1"
    assert "--max-queue" in rejected.json()["error"]
    assert [client.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200, 429, 200]

    blocked_model.unblocked.set()
    prompts = [result["prompt"] for result in large_future.result().json()["results"]]
    assert [prompt.rpartition("Input: ")[2] for prompt in prompts] == [f"{query}\nOutput:" for query in queries]
    assert small_future.result().ok
    assert blocked_model.batches[1][1] == "small"
    assert client.get("/ready").ok


def test_disconnected_client_leaves_queue(blocked_model):
    client = blocked_model.client
    with send_partial_request(client.url) as connection:
        connection.sendall(b'"apple"}')
        wait_until(lambda: client.replica.batcher.queue_length == 1)
    wait_until(lambda: client.replica.batcher.queue_length == 0)


def test_without_token_only_local_requests_are_accepted(endpoint):
    proxy_headers = [{name: "127.0.0.1"} for name in PROXY_HEADER_NAMES]
    for headers in [
        {"Host": "shop.example"},
        {"Origin": "http://shop.example"},
        {"X-Forwarded-For": "192.0.2.1"},
        *proxy_headers,
    ]:
        for path in ("/select", "/reload"):
            assert endpoint.post({"query": "a"}, path, headers=headers).status_code == 403
    assert endpoint.post({"query": "a"}, headers={"Host": "localhost:1", "Origin": "http://localhost:1"}).ok


def test_token_is_required_except_for_health_and_pages(pool_path, tiny_model_path):
    routes = [("POST", "/select"), ("POST", "/reload"), ("GET", "/settings"), ("GET", "/metrics")]
    cases = [("", 401), (f"Bearer {TOKEN}x", 401), ("Bearer \xe9", 401), (f"Bearer {TOKEN}", 200)]
    with start_endpoint(pool_path, token=TOKEN, model=tiny_model_path) as client:
        for authorization, status in cases:
            headers = {"Authorization": authorization, "Host": "shop.example"}
            for method, path in routes:
                response = requests.request(method, client.url + path, json={"query": "a"}, headers=headers)
                assert response.status_code == status
        assert all(client.get(path).ok for path in ("/", "/docs", "/openapi.json", "/health", "/ready"))
        assert requests.head(f"{client.url}/health").ok


def get_engine(client):
    selector = client.replica.selector
    return selector._runtime.get_engine(selector._pipeline.config.checkpoint)


def get_request_counts(client):
    families = {family.name: family for family in text_string_to_metric_families(client.get("/metrics").text)}
    samples = families["shotcaller_requests"].samples if "shotcaller_requests" in families else []
    return [(sample.labels, sample.value) for sample in samples]


def test_replicas_switch_pool_together_and_only_on_reload(tmp_path, tiny_model_path, fast_heartbeats):
    path = tmp_path / "pool.csv"
    handle = LocalRegistryHandle()
    options = {"registry": handle, "model": tiny_model_path, "index": tmp_path / "index"}
    data.write_csv(path, data.make_records(9))
    with start_endpoint(path, **options) as first:
        initial_status = first.get("/health").json()
        engine = get_engine(first)
        data.write_csv(path, [*data.make_records(9), *data.convert_pairs(("new row", "red"), ("no answer", ""))])
        with start_endpoint(path, **options) as second:
            assert second.get("/health").json() == initial_status
            wait_until(lambda: len(first.replica.heartbeats) == 2)

            initial_token_count = engine.computed_tokens
            with pytest.warns(UserWarning, match="Left out 1"):
                reload_result = first.post(None, "/reload").json()
            assert engine.computed_tokens - initial_token_count < 40
            assert get_engine(first) is engine
            reloaded_status = second.get("/health").json()
            assert reload_result["previous"] == initial_status["version"]
            assert reloaded_status == {"version": reload_result["version"], "rows": 10}
            assert "row 10" in reload_result["warnings"][0]
            with pytest.warns(UserWarning):
                (expected,) = Selector(path, model=tiny_model_path).select(["new rows"])
            assert_result_equals(second.post({"query": "new rows"}).json(), expected)

            path.write_text("text,label\na,b\n")
            rejected = second.post(None, "/reload")
            assert rejected.status_code == 409
            assert "has no column 'input'" in rejected.json()["error"]

            handle.registry.versions.clear()  # as when Serve restarts the registry
            wait_until(lambda: handle.registry.versions)
            assert first.get("/health").json() == second.get("/health").json() == reloaded_status
            assert wait_until(lambda: get_request_counts(first)) == [({"replica": second.url, "status": "200"}, 1)]


def test_edited_task_files_take_effect_only_on_reload(pool_path, tmp_path, tiny_model_path, fast_heartbeats):
    base_path = tmp_path / "base.yaml"
    base_path.write_text("instruction: Old.\n")
    task_path = tmp_path / "task.yaml"
    task_path.write_text("extends: base.yaml\n")
    options = {"registry": LocalRegistryHandle(), "model": tiny_model_path, "select": "bm25", "task": task_path}
    body = {"query": "apple", "shots": 1}
    with start_endpoint(pool_path, **options) as first:
        old_result = first.post(body).json()
        assert old_result["prompt"].startswith("Old.")
        base_path.write_text("instruction: New.\n")
        task_path.write_text("extends: base.yaml\nformat: [half")
        with start_endpoint(pool_path, **options) as second:
            assert second.post(body).json() == old_result
            assert first.post(None, "/reload").status_code == 409

            task_path.write_text("extends: base.yaml\n")
            wait_until(lambda: len(first.replica.heartbeats) == 2)
            assert first.post(None, "/reload").ok
            assert second.post(body).json()["prompt"].startswith("New.")
            assert second.post(body).json() == first.post(body).json()


def test_reload_reports_replica_that_cannot_load_pool(pool_path, tiny_model_path, fast_heartbeats, monkeypatch):
    def raise_memory_error(_pool, **_options):
        raise MemoryError("out of memory")

    options = {"registry": LocalRegistryHandle(), "model": tiny_model_path, "select": "bm25"}
    with start_endpoint(pool_path, **options) as first, start_endpoint(pool_path, **options) as second:
        wait_until(lambda: len(first.replica.heartbeats) == 2)
        monkeypatch.setattr(second.replica.selector, "with_pool", raise_memory_error)
        response = first.post(None, "/reload")
        assert response.status_code == 409
        assert "previous version: out of memory" in response.json()["error"]
        assert second.post({"query": "apple"}).ok


@pytest.mark.parametrize(
    "keywords",
    [
        {"select": "{file}:LengthRetriever"},
        {"select": "{file}:length_retriever"},
        {"select": "knn", "encoder": "{file}:count_letters"},
    ],
    ids=["retriever class", "retriever instance", "encoder"],
)
def test_plugins_work_without_their_file_and_after_reload(tmp_path, tiny_model_path, keywords):
    plugin_file = write_plugin_file(tmp_path)
    keywords = {name: value.format(file=plugin_file) for name, value in keywords.items()}
    keywords |= {"model": tiny_model_path, "index": tmp_path / "index"}
    query = "apple river stone"
    old_records = data.make_records(9)
    new_records = data.make_records(14, seed=5)
    (old_expected,) = Selector(old_records, **keywords).select([query])
    (new_expected,) = Selector(new_records, **keywords).select([query])
    settings = pickle.loads(pickle.dumps(load_settings(keywords)))  # as Serve sends them to a replica
    plugin_file.unlink()

    path = tmp_path / "pool.csv"
    with start_endpoint(data.write_csv(path, old_records), settings=settings) as client:
        assert_result_equals(client.post({"query": query}).json(), old_expected)
        old_selector = client.replica.selector
        data.write_csv(path, new_records)
        assert client.post(None, "/reload").json()["rows"] == 14
        assert_result_equals(client.post({"query": query}).json(), new_expected)
        # A request that was queued before the reload still uses the previous version.
        assert old_selector.select([query])[0].demo_ids == old_expected.demo_ids


@pytest.mark.parametrize(
    ("keywords", "function_name"),
    [({"select": "{file}:FailingRetriever"}, "score"), ({"select": "knn", "encoder": "{file}:encode"}, "encode")],
    ids=["retriever", "encoder"],
)
def test_plugin_exception_is_logged_with_traceback(tmp_path, tiny_model_path, keywords, function_name, caplog):
    plugin_file = write_failing_plugin_file(tmp_path)
    keywords = {name: value.format(file=plugin_file) for name, value in keywords.items()}
    path = tmp_path / "pool.csv"
    data.write_csv(path, RECORDS)
    replica_logger.addHandler(caplog.handler)  # Ray's loggers do not propagate to the root logger
    try:
        with start_endpoint(path, model=tiny_model_path, index=tmp_path / "index", **keywords) as client:
            assert client.post({"query": "crash"}).status_code == 500
            assert f"in {function_name}" in caplog.text
            assert "KeyError: 'crash'" in caplog.text

            caplog.clear()
            data.write_csv(path, [*RECORDS, *data.convert_pairs(("crash", "0"))])
            assert client.post(None, "/reload").status_code == 409
            assert f'File "{plugin_file}"' in caplog.text
    finally:
        replica_logger.removeHandler(caplog.handler)


def test_schemathesis_finds_no_server_error(endpoint, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{endpoint.url}/openapi.json",
        "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
        "--max-examples=40",
        "--seed=0",
        "--phases=examples,coverage,fuzzing",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_takes_key_presses_renders_pool_as_text_and_loads_no_other_origin(tmp_path, tiny_model_path):
    from playwright.sync_api import sync_playwright

    records = [
        {"input": f"{HTML_TEXT} {index}", "output": f"<b>{index}</b>", "key": f"<i>{index}"} for index in range(7)
    ]
    path = data.write_csv(tmp_path / "pool.csv", records)
    with start_endpoint(path, token=TOKEN, model=tiny_model_path, id="key") as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS, chromium_sandbox=os.getuid() != 0
        )
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(client.url)
        # `page.fill` would set a value without key events, and so pass on a page that cancels them.
        page.click("#token")
        page.keyboard.type(TOKEN)
        page.click("#login button")
        page.click("#fields textarea")
        page.keyboard.type(f"{HTML_TEXT}\nab")
        page.keyboard.press("Backspace")
        query = f"{HTML_TEXT}\na"
        assert page.input_value("#fields textarea") == query
        page.keyboard.press("Tab")
        page.keyboard.type("2")  # replaces the number of shots
        assert [text.strip() for text in page.locator("#order option").all_text_contents()] == list(ORDERS)
        page.keyboard.press("Tab")
        page.keyboard.type("f")  # chooses the order "first"
        page.click("#submit")
        page.click("#copy")
        page.get_by_text("Copied").wait_for()

        body = {"query": query, "shots": 2, "order": "first", "explain": True}
        expected = client.post(body, headers=AUTHORIZATION).json()
        assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#prompt") == expected["prompt"]
        displayed_inputs = page.locator("#demonstrations td:nth-child(2)").all_text_contents()
        assert displayed_inputs == [demonstration["input"] for demonstration in expected["demonstrations"]]
        displayed_costs = page.locator("#orders td:last-child").all_text_contents()
        assert displayed_costs == [f"{order['cost']:.4f}" for order in expected["orders"]]
        assert page.locator("main img, main b, main i, main script").count() == 0

        page.click("#fields textarea")
        for key in ("ControlOrMeta+a", "Space", "Control+Enter"):
            page.keyboard.press(key)
        page.get_by_text("is empty").wait_for()
        page.get_by_role("link", name="API").click()
        page.wait_for_url(f"{client.url}/docs")
        assert page.get_by_text("POST /select").count() == 1
        browser.close()
    assert all(url.startswith(client.url) for url in requested_urls)
