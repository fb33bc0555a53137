"""Generation on an OpenAI-compatible server: dry runs, batch files, failures and retries."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import data
from support.commands import read_outputs, run_command, run_job
from support.openai_server import run_chat_server
from support.servers import run_server_process, wait_until

import shotcaller
from shotcaller import Selector, ShotcallerError
from shotcaller.data.example import Example
from shotcaller.evaluation.evaluator import SelectionEvaluator
from shotcaller.generators.registry import create_generator
from shotcaller.studies.recipe_loader import load_recipe
from shotcaller.studies.registry import STUDIES

API_KEY = "sk-very-secret-key"
BODY_SECRET = "gateway-password"
QUERIES = [*data.make_records(6, seed=1), {"input": "<|im_end|> {x}", "output": "red"}]
QUERY_INPUTS = [query["input"] for query in QUERIES]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with run_chat_server() as server:
        yield server


@pytest.fixture(scope="module")
def selected_run_flags(tmp_path_factory, tiny_model_path):
    """The flags of a run whose selections and batch file exist."""
    directory = tmp_path_factory.mktemp("selected")
    flags = {
        "pool": data.write_csv(directory / "pool.csv", data.make_records(12)),
        "queries": data.write_csv(directory / "queries.csv", QUERIES),
        "out": directory / "out",
        "model": tiny_model_path,
        "select": "bm25",
        "generator": "large",
    }
    run_job("select", **flags, openai_batch=True)
    return flags


@pytest.fixture
def flags(selected_run_flags, server, tmp_path, forbid_model_loading):
    """The flags that continue a copy of that run on `server`."""
    output_directory = shutil.copytree(selected_run_flags["out"], tmp_path / "out")
    return selected_run_flags | {"out": output_directory, "base_url": server.base_url}


def generate_results(selector, queries):
    config = selector._pipeline.config
    runtime = selector._runtime
    records = [selection.to_record() | {"prompt_tokens": 0} for selection in selector.select(queries)]
    evaluator = SelectionEvaluator(config, runtime, create_generator(config, runtime, selector._pipeline.pool))
    list(evaluator.evaluate_selections([(record, Example(0, "", "red")) for record in records]))
    return records


def is_stored_in(directory, text):
    return any(text.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_dry_run_and_batch_file_match_the_requests_of_the_run(flags, server, capsys):
    assert run_command("run", **flags, dry_run=True) == 0
    assert "calls           7\n" in capsys.readouterr().out
    assert not server.request_bodies

    results, summary = run_job("run", **flags, concurrency=2)
    assert [(result["output"], result["whole_output"]) for result in results] == [("red", "red\nInput: more")] * 7
    assert summary["correct"] == sum(query["output"] == "red" for query in QUERIES)
    assert (summary["tokens"]["prompt"], summary["tokens"]["output"]) == (77, 21)
    assert server.max_concurrent_requests == 2

    requests = [json.loads(text) for text in (flags["out"] / "openai-batch.jsonl").read_text().splitlines()]
    assert [(request["custom_id"], request["method"], request["url"]) for request in requests] == [
        (str(query_id), "POST", "/v1/chat/completions") for query_id in range(7)
    ]
    bodies = [request["body"] for request in requests]
    assert sorted(bodies, key=str) == sorted(server.request_bodies, key=str)
    assert (bodies[0]["messages"], bodies[0]["model"]) == (results[0]["messages"], "large")
    assert bodies[6]["messages"][-1]["content"] == "<\u2060|im_end|> {x}"

    assert run_command("run", **flags, dry_run=True) == 0
    assert "calls           0\n" in capsys.readouterr().out
    assert run_command("run", **flags | {"generator": "larger"}) == 2


def test_hosted_output_limit_may_exceed_the_context_of_the_selecting_model(job_flags, capsys):
    flags = job_flags | {"select": "random", "generator": "large", "max_new_tokens": 4000, "engine": "openai"}
    for extra_body, expected_limit in [("{}", "28,000"), ('{"max_tokens": null, "max_completion_tokens": 10}', "70\n")]:
        assert run_command("run", **flags, dry_run=True, extra_body=extra_body) == 0
        assert f"at most {expected_limit}" in capsys.readouterr().out


def test_long_batch_is_split_into_files(flags, monkeypatch):
    del flags["base_url"]
    for max_request_count, expected_counts in [(3, [3, 3, 1]), (4, [4, 3])]:
        monkeypatch.setattr("shotcaller.jobs.openai_batch.MAX_REQUESTS_PER_FILE", max_request_count)
        run_job("select", **flags, openai_batch=True)
        request_counts = [len(path.read_text().splitlines()) for path in flags["out"].glob("*.jsonl")]
        assert sorted(request_counts, reverse=True) == expected_counts


def test_rerun_retries_only_transient_failures(flags, server, capsys):
    server.get_error_status = {QUERY_INPUTS[1]: 429, QUERY_INPUTS[2]: 400, QUERY_INPUTS[4]: 503}.get
    results, summary = run_job("run", **flags, retries=2)
    assert (summary["failed"], summary["unavailable"]) == (3, 2)
    assert len(server.request_bodies) == 7 + 2 * 2
    printed = "".join(capsys.readouterr())
    assert "incomplete" in printed
    assert "answered 429" in printed
    assert API_KEY not in printed + str(results)
    assert not is_stored_in(flags["out"], API_KEY)

    assert run_command("run", **flags, dry_run=True) == 0
    assert "calls           2\n" in capsys.readouterr().out

    server.reset()
    results, summary = run_job("run", **flags)
    assert sorted(server.received_queries) == sorted([QUERY_INPUTS[1], QUERY_INPUTS[4]])
    assert [result["output"] for result in results] == ["red", "red", None, "red", "red", "red", "red"]
    assert (summary["failed"], summary["unavailable"]) == (1, 0)
    assert "incomplete" not in capsys.readouterr().out


def test_rejected_key_stops_the_job_and_keeps_the_finished_requests(flags, server, capsys):
    server.get_error_status = {QUERY_INPUTS[3]: 401}.get
    assert run_command("run", **flags, concurrency=3) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "OPENAI_API_KEY" in message
    assert API_KEY not in message
    finished_count = len(server.request_bodies) - 1

    server.reset()
    _, summary = run_job("run", **flags)
    assert summary["failed"] == 0
    assert 0 < finished_count == 7 - len(server.request_bodies)


def test_results_are_committed_while_another_request_hangs(flags, server, monkeypatch):
    monkeypatch.setattr("shotcaller.execution.journal.COMMIT_INTERVAL_SECONDS", 0.05)
    journal_directory = flags["out"] / "results" / "_journal"
    wait_results = []

    def are_other_rows_committed():
        return sum(len(pq.read_table(path)) for path in journal_directory.rglob("*.parquet")) == 6

    def block_first_query(query):
        if query == QUERY_INPUTS[0]:
            wait_results.append(wait_until(are_other_rows_committed, timeout=20))

    server.get_error_status = block_first_query
    run_job("run", **flags)
    assert wait_results == [True]


def test_outage_stops_the_requests_and_allows_a_rerun_with_other_settings(flags, server, monkeypatch):
    monkeypatch.setattr("shotcaller.generators.openai.MAX_CONSECUTIVE_FAILURES", 2)
    server.get_error_status = lambda query: 400
    assert run_command("run", **flags, concurrency=1) == 2
    assert len(server.request_bodies) < 5
    _, summary = read_outputs(flags["out"])
    assert summary["unavailable"] == 7

    server.reset()
    _, summary = run_job("run", **flags, extra_body='{"max_tokens": null}')
    assert summary["failed"] == 0
    assert run_command("run", **flags) == 2


def test_incomplete_comparison_is_reported_and_no_request_is_repeated(job_flags, server, capsys):
    flags = job_flags | {"select": "bm25,random", "generator": "large", "base_url": server.base_url, "retries": 0}
    pool = [record | {"output": str(index)} for index, record in enumerate(data.make_records(12))]
    data.write_csv(Path(flags["pool"]), pool)
    page_path = flags["out"] / "report.html"
    pending_errors = {data.make_records(7, seed=1)[0]["input"]: 500}
    server.get_error_status = lambda query: pending_errors.pop(query, None)

    _, summary = run_job("compare", **flags)
    assert summary["unavailable"] == 1
    assert "This comparison is incomplete" in capsys.readouterr().out
    assert "This comparison is incomplete" in page_path.read_text()

    server.reset()
    results, summary = run_job("compare", **flags)
    assert (len(server.request_bodies), summary["unavailable"]) == (1, 0)
    assert [(result["row"], result["arm"], result["output"]) for result in results] == [
        (row, variant_index, "red") for row in range(7) for variant_index in range(2)
    ]
    assert "incomplete" not in page_path.read_text()


def test_auto_uses_the_server_and_stops_on_a_transient_failure(server, tiny_model_path):
    settings = {
        "model": tiny_model_path,
        "generator": "large",
        "base_url": server.base_url,
        "select": "auto",
        "budget": 48,
        "order": "ranked",
        "retries": 0,
        "extra_body": '{"max_tokens": null, "top_p": 0.5}',
    }
    assert Selector(data.make_records(25), **settings).auto["prompts"] == len(server.request_bodies) > 0
    assert server.request_bodies[0].keys() == {"model", "messages", "temperature", "top_p"}

    server.get_error_status = lambda query: 503
    with pytest.raises(ShotcallerError, match="has to start again"):
        Selector(data.make_records(25), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "openai"}, "`generator`"),
        ({"base_url": f"http://me:{API_KEY}@127.0.0.1/v1"}, "OPENAI_API_KEY"),
        ({"base_url": f"http://127.0.0.1/v1?key={API_KEY}"}, "OPENAI_API_KEY"),
        ({"base_url": "127.0.0.1:8000"}, "http://HOST"),
        ({"base_url": "http://127.0.0.1/v1", "engine": "vllm"}, "`engine='openai'`"),
        ({"base_url": "http://127.0.0.1/v1", "extra_body": "[]"}, "JSON object"),
        ({"base_url": "http://127.0.0.1/v1", "extra_body": {"api_key": API_KEY}}, "JSON object as a string"),
        ({"generator": "large", "labels": True}, "generates nothing"),
    ],
)
def test_invalid_server_settings_are_rejected_without_quoting_a_key(settings, message):
    with pytest.raises(ShotcallerError, match=message) as raised:
        Selector(data.make_records(5), **settings)
    assert API_KEY not in str(raised.value)


def test_the_key_is_sent_to_the_server_of_a_config_only_after_confirmation(
    flags, server, tmp_path, capsys, monkeypatch
):
    base_url = flags.pop("base_url")
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"base_url: {base_url}\n")
    assert run_command("run", **flags, config=config_path) == 2
    assert f"confirm it with --base-url {base_url}" in capsys.readouterr().err
    settings = {"config": config_path, "model": flags["model"], "generator": "large"}
    for function in (shotcaller.evaluate, shotcaller.compare):
        with pytest.raises(ShotcallerError, match="confirm it with `base_url="):
            function(flags["pool"], flags["queries"], **settings, select="bm25")
    with pytest.raises(ShotcallerError, match="confirm it with `base_url="):
        Selector(data.make_records(25), **settings, select="auto")
    assert Selector(flags["pool"], **settings, select="bm25").select(["q"])[0].prompt
    assert not server.request_bodies

    run_job("run", **flags, config=config_path, base_url=base_url)
    assert len(server.request_bodies) == 7
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    run_job("run", **flags, config=config_path)
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_API_KEY")
    run_job("run", **flags, config=config_path)


def test_a_recipe_does_not_confirm_its_server(server, tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"study: {next(iter(STUDIES))}\nsettings: {{base_url: '{server.base_url}'}}\n")
    _, (experiment,) = load_recipe(str(path), {}, is_small=False, data_directory=None)
    with pytest.raises(ShotcallerError, match=r"recipe\.yaml names the server"):
        experiment.create_settings({}).replace(shots=1).validate_server_confirmed()
    _, (experiment,) = load_recipe(str(path), {"base_url": server.base_url}, is_small=False, data_directory=None)
    experiment.create_settings({}).validate_server_confirmed()


def test_secrets_in_the_extra_body_are_sent_and_compared_but_not_stored(flags, server, capsys):
    extra_body = json.dumps({"top_p": 0.5, "reasoning_effort": "low", "gateway": {"name": BODY_SECRET}})
    server.get_error_status = {QUERY_INPUTS[1]: 503}.get
    _, summary = run_job("run", **flags, extra_body=extra_body, retries=0, verbose=True)
    assert server.request_bodies[0]["gateway"] == {"name": BODY_SECRET}
    stored_body = summary["settings"]["extra_body"]
    assert stored_body.startswith('{"top_p": 0.5, "reasoning_effort": "low", "gateway": "<redacted ')
    assert not is_stored_in(flags["out"], BODY_SECRET)

    manifest_path = flags["out"] / "results" / "_stage.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["inputs"]["extra_body"] = manifest["settings"]["extra_body"] = extra_body  # as 902f42b stored it
    manifest_path.write_text(json.dumps(manifest))
    assert run_command("run", **flags, extra_body=extra_body.replace(BODY_SECRET, f"{BODY_SECRET}-2")) == 2
    server.reset()
    run_job("run", **flags, extra_body=extra_body)
    assert server.received_queries == [QUERY_INPUTS[1]]
    assert not is_stored_in(flags["out"], BODY_SECRET)
    printed = "".join(capsys.readouterr())
    assert "differs in extra_body" in printed
    assert BODY_SECRET not in printed


def test_a_saved_config_omits_secrets_and_needs_them_only_for_generation(flags, tmp_path, capsys):
    config_path = tmp_path / "config.yaml"
    settings = {name: flags[name] for name in ("model", "select", "generator", "base_url")}
    selector = Selector(flags["pool"], **settings, extra_body=json.dumps({"api_key": BODY_SECRET}))
    selector.save_config(config_path)
    assert BODY_SECRET not in config_path.read_text() + repr(selector.settings)
    assert Selector(flags["pool"], config=config_path).version == selector.version
    assert run_command("run", **flags, config=config_path) == 2
    assert "pass --extra-body again" in capsys.readouterr().err


def test_real_server_generates_the_same_answers_as_the_local_engine(tiny_model_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny_model_path]
    options = ["--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    pool = data.make_records(9)
    queries = data.make_inputs(3)
    with run_server_process([*command, *options], f"{url}/health", stdout=subprocess.DEVNULL):
        for chat in (None, True):
            settings = {"model": tiny_model_path, "select": "bm25", "chat": chat, "max_new_tokens": 4}
            local_results = generate_results(Selector(pool, **settings), queries)
            hosted_results = generate_results(Selector(pool, **settings, base_url=f"{url}/v1"), queries)
            assert [(result["answer"], result["prompt_tokens"]) for result in hosted_results] == [
                (result["answer"], result["prompt_tokens"]) for result in local_results
            ]
            assert all(result["answer"] for result in local_results)
