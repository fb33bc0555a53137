"""The command line, on the local executor."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import data, models
from support.commands import build_arguments, run_command, run_job

from shotcaller import Selector
from shotcaller.errors import is_using_flag_names
from shotcaller.execution.lease import acquire_lease
from shotcaller.jobs.cli import COMMANDS
from shotcaller.orders.permutations import build_permutations
from shotcaller.storage import Location

SAMPLE_FLAGS = {
    "pool": "sample:tickets-pool.csv",
    "queries": "sample:tickets-queries.csv",
    "input": "ticket",
    "output": "queue",
}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_imported_packages(statements):
    """Run `statements` in a new process, and return the top-level packages that it has imported by the end."""
    script = f"import sys\nfrom shotcaller.jobs import cli\n{statements}\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


def test_index_select_and_run_reuse_each_others_work(job_flags, tmp_path, capsys):
    index_flags = {"model": job_flags["model"], "index": job_flags["index"]}
    run_job("index", pool=job_flags["pool"], **index_flags)
    assert "12 newly encoded" in capsys.readouterr().out
    records = data.make_records(12)
    edited_records = records[2:] + data.convert_pairs((records[0]["input"], "corrected"), ("added", "red"))
    run_job("index", pool=data.write_csv(tmp_path / "edited.csv", edited_records), **index_flags)
    assert "12 rows, 2 newly encoded" in capsys.readouterr().out
    index_files = read_files(job_flags["index"])

    selections, summary = run_job("select", **job_flags, order="first", batch_size=1)
    assert read_files(job_flags["index"]) == index_files
    assert (summary["pool"]["encoded"], summary["exact_match"]) == (0, None)
    selector = Selector(job_flags["pool"], model=job_flags["model"], order="first")
    expected = selector.select(data.make_inputs(7, seed=1))
    assert [(row["id"], row["demo_ids"], row["prompt"], row["token_ids"]) for row in selections] == [
        (index, selection.demo_ids, selection.prompt, selection.token_ids) for index, selection in enumerate(expected)
    ]

    capsys.readouterr()
    results, summary = run_job("run", **job_flags, order="first")
    assert not re.search(r"select *:", capsys.readouterr().err)
    assert [row["token_ids"] for row in results] == [row["token_ids"] for row in selections]
    assert summary["tokens"]["output"] > 0


def test_a_finished_run_reopens_without_a_model_and_rejects_other_inputs(job_flags, tmp_path, capsys, request):
    flags = job_flags | {"order": "first"}
    run_job("run", **flags)
    request.getfixturevalue("forbid_model_loading")
    output_files = read_files(flags["out"])
    run_job("run", **flags)
    run_job("select", **flags)
    other_pool = data.make_records(11) + data.convert_pairs(("new", "red"))
    other_answers = [record | {"output": "x"} for record in data.make_records(7, seed=1)]
    changes = {
        "seed": {"seed": 1},
        "instruction": {"instruction": "Be brief."},
        "model": {"model": models.GPT2},
        "dtype": {"dtype": "bfloat16"},
        "pool": {"pool": data.write_csv(tmp_path / "other_pool.csv", other_pool)},
        "queries": {"limit": 3},
        "temperature": {"temperature": 1},
        "gold answers": {"queries": data.write_csv(tmp_path / "other_answers.csv", other_answers)},
    }
    for input_name, change in changes.items():
        capsys.readouterr()
        assert run_command("run", **flags | change) == 2
        assert input_name in capsys.readouterr().err.split("differs in")[1]
    assert read_files(flags["out"]) == output_files


def test_invalid_rows_fail_alone_and_gold_answers_follow_ids(job_flags, tmp_path, capsys):
    pool = [
        {"key": f"d{index}", **record, "team": "b" if index == 0 else "a"}
        for index, record in enumerate(data.make_records(6, labels="01"))
    ]
    queries = [
        {"key": "q9", "input": pool[1]["input"] + " ", "output": "gold 9", "team": "a"},
        {"key": "q1", "input": "word " * 600, "output": "gold 1", "team": "a"},
        {"key": "q5", "input": "short", "output": "gold 5", "team": "b"},
        {"key": "q2", "input": "unknown group", "output": "gold 2", "team": "c"},
        {"key": "q3", "input": "no gold", "output": "", "team": "a"},
    ]
    data.write_csv(tmp_path / "pool.csv", [*pool, {"key": "d9", "input": "x", "output": "", "team": "a"}])
    data.write_csv(tmp_path / "queries.csv", queries)
    results, summary = run_job("run", **job_flags, id="key", group="team", select="bm25", order="first", batch_size=1)
    expected_golds = [(query["key"], query["output"] or None) for query in queries]
    assert [(row["id"], row["gold"]) for row in results] == expected_golds
    assert [row["error"] is not None for row in results] == [False, True, False, True, True]
    assert not {"d0", "d1"} & set(results[0]["demo_ids"])
    assert results[2]["demo_ids"] == ["d0"]
    assert (summary["queries"], summary["failed"], summary["queries_with_copies"]) == (5, 3, 1)
    assert summary["pool"]["skipped_rows"] == [{"id": "d9", "error": "its answer is empty"}]
    printed = capsys.readouterr()
    assert "3, counted as wrong" in printed.out
    assert "its answer is empty" in printed.err

    # Generation continues from the tokens that the search scored, which include the answers' shared space.
    model, tokenizer = models.load_reference_model(job_flags["model"])
    row = results[0]
    assert tokenizer.decode(row["token_ids"]) == row["prompt"] + " "
    continuation = tokenizer.decode(models.generate_reference_tokens(model, row["token_ids"], row["output_tokens"]))
    assert row["output"] == " " + continuation.split("\n")[0]


@pytest.mark.parametrize(("criterion", "combine"), [("ideal", any), ("dumb", all)])
def test_bounds_equal_brute_force(job_flags, tmp_path, capsys, criterion, combine):
    pool = data.make_records(3)
    model, tokenizer = models.load_reference_model(job_flags["model"])
    demonstrations = [f"Input: {record['input']}\nOutput: {record['output']}" for record in pool]

    def generate_answer(permutation, text):
        prompt = "\n\n".join([*(demonstrations[index] for index in permutation), f"Input: {text}\nOutput:"])
        return tokenizer.decode(models.generate_reference_tokens(model, tokenizer.encode(prompt), 1)).strip()

    permutations = build_permutations("first", "entropy", [0, 1, 2], shots=2, seed=0)
    queries = []
    expected = []
    for index, text in enumerate(data.make_inputs(6)):
        answers = [generate_answer(permutation, text) for permutation in permutations]
        gold = [*answers, "never generated"][index % 4]
        queries.append({"input": text, "output": gold})
        expected.append(combine(answer == gold for answer in answers))
    data.write_csv(tmp_path / "pool.csv", pool)
    data.write_csv(tmp_path / "queries.csv", queries)
    flags = {"select": "random", "order": "first", "shots": 2, "max_new_tokens": 1, "batch_size": 4}
    results, summary = run_job("run", **job_flags, **flags, criterion=criterion)
    assert [(row["id"], row["correct"]) for row in results] == list(enumerate(expected))
    assert (summary["bound"], summary["queries"], summary["cut_off"]) == (criterion, 6, 6)
    assert "bound, not a score" in capsys.readouterr().out


def test_a_thinking_run_grades_the_text_after_the_reasoning(job_flags, reasoning_model_path, tmp_path):
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(("6 x 7", "<think>so</think> 42"), ("1 + 1", "2")))
    flags = job_flags | {"model": reasoning_model_path, "engine": "transformers"}
    results, summary = run_job("run", **flags, shots=0, thinking=True, stop="\\n")
    assert [(row["output"], row["answer"]) for row in results] == [("<think>\n well</think>\n\n42", "42")] * 2
    assert (summary["exact_match"], summary["cut_off"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("run", {"pool": "absent.csv"}, "absent.csv does not exist"),
        ("run", {"output": "answer"}, "pool.csv has no column 'answer'"),
        ("run", {"shots": 13}, "too few for 13 shots"),
        ("run", {"shots": "many"}, "--shots: invalid int"),
        ("run", {"max_new_tokens": 0}, "--max-new-tokens must be at least 1, got 0"),
        ("run", {"shot": 3}, "unrecognized arguments"),
        ("run", {"context": 128, "max_new_tokens": 256}, "128 tokens has no room for a query beside 256"),
        ("run", {**SAMPLE_FLAGS, "order": "exhaustive", "shots": 8, "candidates": 30}, "235,989,936,000"),
        ("run", {"out": "/dev/null/out"}, "cannot be written"),
        ("run", {"index": "/dev/null/index"}, "cannot be written"),
        ("run", {"queries": "sample:tickets-queries.csv"}, "no column 'input'"),
        ("run", {"executor": "local", "workers": 2}, "--workers 2"),
        ("run", {"select": "absent.py:Retriever"}, "--select absent.py:Retriever"),
        ("select", {"order": "first", "criterion": "ideal"}, "gold answers"),
    ],
)
def test_invalid_input_prints_one_line_before_weights_load(
    job_flags, forbid_model_loading, capsys, command, flags, message
):
    assert run_command(command, **job_flags | flags) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_an_empty_query_file_is_an_error(job_flags, forbid_model_loading, capsys):
    Path(job_flags["queries"]).write_text("input,output\n")
    assert run_command("run", **job_flags) == 2
    assert "queries.csv has no rows" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["results/notes.txt", "summary.json"])
def test_a_users_file_in_the_output_directory_is_not_overwritten(job_flags, forbid_model_loading, name):
    path = job_flags["out"] / name
    path.parent.mkdir(parents=True)
    path.write_text("a user's text")
    assert run_command("run", **job_flags) == 2
    assert path.read_text() == "a user's text"


def test_two_jobs_cannot_share_an_output_directory(job_flags, forbid_model_loading, capsys):
    with acquire_lease(Location.parse(job_flags["out"])):
        assert run_command("run", **job_flags) == 2
    assert "Another job" in capsys.readouterr().err


def test_verbose_logs_the_settings_the_executor_and_the_stages(job_flags, tmp_path, capsys):
    run_job("run", **job_flags, verbose=True)
    log = capsys.readouterr().err
    for pattern in (
        "Settings: .*dtype='float32'",
        "Executor: local, because",
        "Stage select: 7 rows",
        "Stage generate finished in",
    ):
        assert re.search(rf"\d\d:\d\d:\d\d\.\d{{3}} {pattern}", log), log
    run_job("run", **job_flags | {"out": tmp_path / "quiet"})
    assert "Executor" not in capsys.readouterr().err


def test_verbose_shows_a_traceback_and_the_command_restores_global_state(job_flags, capsys):
    assert run_command("run", **job_flags, shots=13, verbose=True) == 2
    log = capsys.readouterr().err
    assert "Traceback" in log
    assert log.splitlines()[-1].startswith("shotcaller: ")
    package_logger = logging.getLogger("shotcaller")
    assert (package_logger.handlers, package_logger.level, package_logger.propagate) == ([], logging.NOTSET, True)
    assert not is_using_flag_names()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, help=True)
    assert "--verbose" in capsys.readouterr().out


def test_parsing_arguments_imports_nothing_heavy():
    packages = list_imported_packages("cli.build_parser(set(cli.COMMANDS) - {'study'})")
    assert not packages & {"numpy", "pyarrow", "torch", "transformers", "ray"}


def test_a_small_job_does_not_import_ray(job_flags):
    packages = list_imported_packages(f"assert cli.main({build_arguments('run', **job_flags)}) == 0")
    assert not packages & {"ray", "matplotlib"}
