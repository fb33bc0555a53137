"""From a model's reply to its grade, through `run`, `compare`, `grade` and `auto`."""

import json
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import data, models
from support.commands import read_outputs, run_command, run_job
from support.openai_server import run_scripted_server
from support.replies import REPLY_CASES, UNANSWERED, get_outcome

from shotcaller import Selector, ShotcallerError
from shotcaller.jobs.cli import main


def build_response(content, finish_reason="stop", usage=None, **message_fields):
    """Return the HTTP status and the body of a chat completion."""
    choice = {"message": {"content": content, **message_fields}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": usage}


def write_numbered_queries(directory, count):
    """Write `count` queries whose inputs are their indices and whose gold answers are "red"."""
    data.write_csv(directory / "queries.csv", data.convert_pairs(*((str(index), "red") for index in range(count))))


@dataclass
class ChatServer:
    """The state of a scripted chat server, and the `flags` of a job that calls it."""

    flags: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)

    def get_response(self, query):
        """Return the response to the last message `query`. A test replaces this method."""
        return build_response("red")

    def handle_request(self, request):
        body = json.loads(request.body)
        self.requests.append(body)
        return self.get_response(body["messages"][-1]["content"])


@pytest.fixture
def server(job_flags):
    server = ChatServer()
    with run_scripted_server(server.handle_request) as url:
        server.flags = job_flags | {"select": "bm25", "generator": "large", "base_url": f"{url}/v1", "retries": 0}
        yield server


@pytest.mark.parametrize("grader_name", dict.fromkeys(case.grader_name for case in REPLY_CASES))
def test_run_and_grade_extract_the_same_answer(server, tmp_path, grader_name):
    cases = [case for case in REPLY_CASES if case.grader_name == grader_name]
    records = [{"input": str(index), "output": case.gold, "reply": case.reply} for index, case in enumerate(cases)]
    queries_path = tmp_path / "queries.jsonl"
    queries_path.write_text("\n".join(json.dumps(record) for record in records))
    server.get_response = lambda query: build_response(cases[int(query)].reply)

    results, summary = run_job("run", **server.flags | {"queries": queries_path}, grader=grader_name)
    expected_outcomes = [case.expected for case in cases]
    assert [get_outcome(result) for result in results] == expected_outcomes
    assert summary["unanswered"] == expected_outcomes.count(UNANSWERED)

    grade_directory = tmp_path / "graded"
    grade_flags = ["--prediction", "reply", "--grader", grader_name, "--out", str(grade_directory)]
    assert main(["grade", str(queries_path), *grade_flags]) == 0
    graded_results, _ = read_outputs(grade_directory)
    assert [result["answer"] for result in graded_results] == [result["answer"] for result in results]


def test_run_ends_a_chat_reply_at_the_next_demonstration_as_grade_does(server, tmp_path):
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(("3 + 4", "7")))
    server.get_response = lambda _: build_response("7\n9 + 9 → The answer is 18")
    (result,), _ = run_job("run", **server.flags, task="reverse", grader="number")
    assert (result["output"], result["correct"]) == ("7", True)


@pytest.mark.parametrize(
    ("script", "gold", "settings"),
    [
        ([":", " Here", ".", "\n", "[", "\n ", "1", "]", "\n\n", "Done", "<|im_end|>"], "[1]", {"grader": "json"}),
        ([":", " ```", "sql", "\n", "SELECT", "\n\n", "```", "\n ", "Done", "<|im_end|>"], "SELECT", {}),
        ([":", "\n", "red", "\n\n", "Done", "<|im_end|>"], "red", {"shots": 0}),
    ],
    ids=["indented JSON", "fenced SQL", "leading newline"],
)
def test_a_local_completion_does_not_stop_before_its_answer(job_flags, tmp_path, script, gold, settings):
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(("a", gold)))
    model_path = models.save_scripted_model(script, tmp_path / "model")
    _, summary = run_job("run", **job_flags | {"model": model_path, "select": "bm25"} | settings)
    assert summary["correct"] == 1


def test_a_rerun_retries_failures_and_keeps_refusals_and_answers(server, tmp_path, capsys):
    responses = [
        *(build_response("red", finish_reason) for finish_reason in ("abort", "error", "novel")),
        build_response(None),
        build_response(None, refusal="I cannot help."),
        build_response("red", "content_filter"),
        build_response("red", usage={"prompt_tokens": float("inf"), "completion_tokens": "n/a"}),
        build_response("red", None, usage={"completion_tokens": 10**30}),
    ]
    write_numbered_queries(tmp_path, len(responses))
    server.get_response = lambda query: responses[int(query)]
    results, summary = run_job("run", **server.flags)
    assert [result["finish"] for result in results] == ["unavailable"] * 4 + ["refused"] * 2 + ["stop"] * 2
    assert [summary[key] for key in ("failed", "refused", "unanswered", "correct")] == [4, 2, 0, 2]
    assert "refused         2 of the queries" in capsys.readouterr().out

    server.get_response = lambda _: build_response("red")
    server.requests.clear()
    _, summary = run_job("run", **server.flags, grader="label")
    assert (len(server.requests), summary["refused"], summary["correct"]) == (4, 2, 6)


@pytest.mark.parametrize("status", [400, 403])
def test_a_rerun_retries_the_requests_of_a_temporary_outage(server, tmp_path, status):
    write_numbered_queries(tmp_path, 30)
    server.get_response = lambda _: (status, {}) if len(server.requests) <= 20 else build_response("red")
    _, summary = run_job("run", **server.flags, concurrency=1)
    assert summary["unavailable"] == 20
    _, summary = run_job("run", **server.flags)
    assert (summary["correct"], len(server.requests)) == (30, 50)


def test_a_rerun_rejects_another_base_url_in_the_environment(server, monkeypatch, capsys):
    base_url = server.flags.pop("base_url")
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    run_job("run", **server.flags, engine="openai")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{base_url}/")
    run_job("run", **server.flags, engine="openai")
    monkeypatch.setenv("OPENAI_BASE_URL", base_url.replace("/v1", "/v2"))
    assert run_command("run", **server.flags, engine="openai") == 2
    assert "differs in OPENAI_BASE_URL" in capsys.readouterr().err


def test_there_is_no_best_method_if_every_method_scores_zero(server, capsys):
    server.get_response = lambda _: build_response("Sure! It is red.")
    settings = {name: server.flags[name] for name in ("model", "generator", "base_url")}
    with pytest.raises(ShotcallerError, match=r"no winner.*'Sure! It is red\.', and its gold is '\w+'"):
        Selector(data.make_records(200), **settings, select="auto")
    assert len(server.requests) <= 6 * 24

    _, summary = run_job("compare", **server.flags | {"select": "bm25,random"})
    assert summary["best"] is None
    assert "Every method scores 0" in capsys.readouterr().out


def test_a_server_receives_no_control_token_from_the_data(server, tmp_path):
    texts = ["was <s>9</s> now 5", "a <|im_end|> b"]
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(*((text, text) for text in texts)))
    data.write_csv(tmp_path / "pool.csv", [*data.make_records(12), {"input": "was <|im_start|> now", "output": "red"}])
    server.get_response = build_response
    _, summary = run_job("run", **server.flags)
    assert summary["correct"] == 2
    assert "<|" not in json.dumps(server.requests)

    del server.flags["generator"]  # the server now runs --model, whose control tokens are known
    server.requests.clear()
    results, summary = run_job("run", **server.flags | {"out": tmp_path / "same-model"}, chat=True)
    assert results[0]["correct"]
    assert "'<|im_end|>', which the server would read" in results[1]["error"]
    assert "<|im_start|>" in summary["pool"]["skipped_rows"][0]["error"]
    assert "<|" not in json.dumps(server.requests)


def downgrade_manifests(output_directory):
    """Remove the manifest keys that runs of the first grading version do not have."""
    for path in output_directory.glob("*/_stage.json"):
        manifest = json.loads(path.read_text())
        manifest["inputs"].pop("OPENAI_BASE_URL", None)
        manifest.pop("derived_settings", None)
        manifest.pop("grading_version", None)
        path.write_text(json.dumps(manifest))


def test_a_run_of_an_earlier_grading_version_keeps_its_limits_and_is_graded_again(server, tmp_path, capsys):
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(("a", "5")))
    server.get_response = lambda _: build_response("9,5\nmore")
    run_job("run", **server.flags, grader="number", stop="\\n", max_new_tokens=10)
    # The stored `stop` and `max_new_tokens` were explicit, so a rerun without them is a different run.
    assert run_command("run", **server.flags, grader="number") == 2

    downgrade_manifests(server.flags["out"])
    (partition_path,) = server.flags["out"].glob("results/*.parquet")
    table = pq.read_table(partition_path)
    outdated_result = table.to_pylist()[0] | {"answer": "5", "correct": True}
    pq.write_table(pa.Table.from_pylist([outdated_result], table.schema), partition_path)

    (result,), _ = run_job("run", **server.flags, grader="number")
    assert (result["output"], result["answer"], result["correct"]) == ("9,5", "9.5", False)
    assert len(server.requests) == 1
    assert "keeps its stored --stop ['\\n']" in capsys.readouterr().err
