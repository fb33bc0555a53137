"""`shotcaller scale`, on the local executor."""

import csv

import pytest
from support.commands import read_outputs, run_command


def test_a_sweep_encodes_once_and_reports_its_runs(job_flags, capsys, request):
    flags = job_flags | {"executor": "local", "pool_sizes": "3,12"}
    assert run_command("scale", **flags) == 0
    table = capsys.readouterr().out
    small_point, large_point = csv.DictReader((flags["out"] / "scale.csv").read_text().splitlines())
    small_results, small_summary = read_outputs(flags["out"] / "runs" / small_point["run"])
    _, large_summary = read_outputs(flags["out"] / "runs" / large_point["run"])
    assert (small_summary["pool"]["rows"], small_summary["pool"]["encoded"]) == (3, 0)
    assert (large_summary["pool"]["rows"], large_summary["pool"]["encoded"]) == (12, 12)
    assert len({demo_id for row in small_results for demo_id in row["demo_ids"]}) == 3
    assert float(large_point["exact_match"]) == large_summary["exact_match"]
    assert all(float(small_point[name]) > 0 for name in ("select_per_second", "select_latency_ms", "worker_gib"))
    assert (flags["out"] / "scale.png").read_bytes().startswith(b"\x89PNG")

    request.getfixturevalue("forbid_model_loading")
    assert run_command("scale", **flags) == 0
    assert capsys.readouterr().out == table
    assert run_command("scale", **job_flags, pool_sizes=5, select="bm25") == 2
    assert "differs in select" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pool_sizes": "5,13"}, "between 1 and the 12 usable rows"),
        ({"pool_sizes": "2,12"}, "too small for 3 shots"),
        ({"pool_sizes": "a"}, "--pool-sizes"),
        ({"candidates": "4,6"}, "Only a search"),
        ({"candidates": "4,2", "order": "first"}, "at least --shots"),
        ({"workers": "1,100000"}, "--workers"),
        ({"workers": "1,2", "executor": "local"}, "--workers 2"),
    ],
)
def test_an_invalid_sweep_is_rejected_before_any_run(job_flags, forbid_model_loading, capsys, flags, message):
    assert run_command("scale", **job_flags, **flags) == 2
    assert message in capsys.readouterr().err
