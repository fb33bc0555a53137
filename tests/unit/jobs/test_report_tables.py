"""Outcome counts, and summaries as text and HTML."""

import pyarrow as pa
import pytest

from shotcaller.errors import use_flag_names
from shotcaller.jobs.reports.summary import classify_outcomes
from shotcaller.jobs.reports.tables import (
    align_columns,
    build_comparison_rows,
    build_run_rows,
    render_html_table,
    render_summary_html,
    render_summary_text,
)

MARKUP = "<script>alert(1)</script>"
JOB_SUMMARY = {
    "queries": 10,
    "failed": 1,
    "first_error": MARKUP,
    "unavailable": 0,
    "auto": None,
    "queries_with_near_copies": 0,
    "queries_checked_for_near_copies": 10,
    "pool": {"rows": 1200, "encoded": None, "duplicates": 2, "skipped": 0, "conflicting": 0},
    "seconds": {"select": 0.31, "generate": 2.0},
    "settings": {"labels": False, "likelihood": False, "max_new_tokens": 8},
}
RUN_SUMMARY = JOB_SUMMARY | {
    "correct": 5,
    "exact_match": 0.5,
    "exact_match_interval": (0.237, 0.763),
    "score": 0.5,
    "relaxed_match": None,
    "gold_likelihood": None,
    "unanswered": 0,
    "refused": 0,
    "bound": None,
    "cut_off": 0,
    "went_on": 3,
    "distinct_demonstrations": 20,
    "queries_with_copies": 0,
    "queries_with_dropped_demonstrations": 0,
}
BEST_METHOD = {
    "method": "bm25",
    "bound": False,
    "mean": 0.5,
    "by_seed": [0.5],
    "deviation": None,
    "interval": (0.237, 0.763),
    "difference": None,
    "difference_interval": None,
    "p": None,
    "failed": 1,
    "unanswered": 0,
    "refused": 0,
    "cost": {"select_microseconds": 1500, "select_tokens": 0, "prompt_tokens": 1200, "output_tokens": 2},
}
OTHER_METHOD = BEST_METHOD | {
    "method": MARKUP,
    "mean": 0.1,
    "by_seed": [0.0, 0.2],
    "deviation": 0.141,
    "interval": (0.018, 0.404),
    "difference": -0.4,
    "difference_interval": (-1.2, -0.1),
    "p": 0.0004,
}
COMPARISON_SUMMARY = JOB_SUMMARY | {"seeds": 2, "best": "bm25", "methods": [BEST_METHOD, OTHER_METHOD]}


def test_outcomes_are_disjoint():
    table = pa.table(
        {
            "error": ["timeout", None, None, None, None],
            "answer": [None, None, None, "blue", None],
            "score": [0.0, 0.0, 0.0, 0.0, 1.0],
            "finish": [None, "refused", "length", "stop", "stop"],
        }
    )
    rows = {outcome: mask.nonzero()[0].tolist() for outcome, mask in classify_outcomes(table).items()}
    assert rows == {"failed": [0], "refused": [1], "unanswered": [2]}


def test_run_rows_spell_options_as_the_caller_does():
    rows = dict(build_run_rows(RUN_SUMMARY))
    assert rows["exact match"] == "50.0% (5 of 10; 95% interval 23.7% to 76.3%)"
    assert rows["pool"] == "1,200 rows, exact copies left out: 2"
    assert rows["time"] == "select 0.3 s, generate 2.0 s"
    assert "see `stop`" in rows["went on"]
    with use_flag_names():
        assert "see --stop" in dict(build_run_rows(RUN_SUMMARY))["went on"]


def test_comparison_rows_pair_each_method_with_the_best():
    _, best_row, other_row = build_comparison_rows(COMPARISON_SUMMARY)
    assert best_row == ["bm25", "50.0%", "ran once", "23.7% to 76.3%", "best", "", "1.5 ms", "0 + 1,200 + 2"]
    assert other_row[1:6] == ["10.0%", "14.1 (2)", "1.8% to 40.4%", "-40.0 (-100.0 to -10.0)", "<0.001 *"]


@pytest.mark.parametrize("summary", [RUN_SUMMARY, COMPARISON_SUMMARY], ids=["run", "comparison"])
def test_summary_renders_as_text_and_as_escaped_html(summary):
    text = render_summary_text(summary)
    assert "50.0%" in text and MARKUP in text
    fragment = render_summary_html(summary)
    assert "50.0%" in fragment and "&lt;script&gt;" in fragment
    assert "<script>" not in fragment


def test_rows_render_with_aligned_columns_and_an_optional_header():
    rows = [["a", "b"], ["long", ""]]
    assert align_columns(rows) == "a     b\nlong"
    assert "<tr><th>a</th><th>b</th></tr>\n<tr><td>long</td><td></td></tr>" in render_html_table(rows)
    assert "<th>" not in render_html_table(rows, has_header=False)
