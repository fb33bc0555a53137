"""Computes summary.json from the stored results."""

import json
import platform
from collections import Counter
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shotcaller.data.near_duplicates import MinHashSignatures
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.errors import ShotcallerError
from shotcaller.evaluation.statistics import compute_wilson_interval
from shotcaller.execution.lease import DirectoryLease
from shotcaller.execution.manifest import RUN_FORMAT
from shotcaller.execution.store import StageStore
from shotcaller.graders.finish_reasons import REFUSED, TRUNCATED
from shotcaller.jobs.output_files import SUMMARY_FILE_NAME, remove_output_file, write_output_file
from shotcaller.orders.criteria import BOUNDS

MAX_NEAR_DUPLICATE_QUERIES = 10_000
OUTCOME_COLUMNS = ("error", "answer", "score", "finish")  # those that `classify_outcomes` reads
AVERAGED_COLUMNS = ("correct", "score", "relaxed", "gold_likelihood")
PACKAGES = ("shotcaller", "torch", "transformers", "ray", "vllm", "bm25s", "sentence-transformers", "math-verify")

type Summary = dict[str, Any]
"""The content of summary.json, or a part of it."""


def classify_outcomes(table: pa.Table) -> dict[str, np.ndarray]:
    """Return disjoint masks of the `failed`, `refused` and `unanswered` rows of the result `table`.

    A row is unanswered if it scores 0 because the grader found no answer in its output. A table that is not graded
    has only the first mask.
    """
    is_failed = table["error"].is_valid().to_numpy()
    if "answer" not in table.column_names:
        return {"failed": is_failed}
    is_wrong = ~is_failed & (table["score"].to_numpy() == 0)
    is_refused = is_wrong & (table["finish"].to_numpy() == REFUSED)
    is_unanswered = is_wrong & ~is_refused & table["answer"].is_null().to_numpy()
    return {"failed": is_failed, "unanswered": is_unanswered, "refused": is_refused}


def count_grades(results: StageStore) -> Summary:
    """Return the counts and the mean scores of `results`. A score that `results` do not have is None."""
    stored_columns = results.column_names
    columns = [name for name in dict.fromkeys([*OUTCOME_COLUMNS, *AVERAGED_COLUMNS]) if name in stored_columns]
    averaged_columns = [name for name in AVERAGED_COLUMNS if name in stored_columns]
    row_count = 0
    first_error = None
    outcome_counts: Counter[str] = Counter()
    sums: Counter[str] = Counter()
    value_counts: Counter[str] = Counter()
    for table in results.read_tables(columns):
        row_count += len(table)
        first_error = first_error or get_first_error(table)
        outcome_counts.update({outcome: int(mask.sum()) for outcome, mask in classify_outcomes(table).items()})
        for name in averaged_columns:
            sums[name] += pc.sum(table[name]).as_py() or 0
            value_counts[name] += len(table) - table[name].null_count
    means = {name: sums[name] / value_counts[name] for name in averaged_columns if value_counts[name]}
    is_graded = "correct" in stored_columns
    return {
        "queries": row_count,
        "failed": outcome_counts["failed"],
        "first_error": first_error,
        "correct": sums["correct"] if is_graded else None,
        "exact_match": means.get("correct"),
        "exact_match_interval": compute_wilson_interval(sums["correct"], row_count) if is_graded else None,
        "score": means.get("score"),
        "relaxed_match": means.get("relaxed"),
        "gold_likelihood": means.get("gold_likelihood"),
        "unanswered": outcome_counts["unanswered"],
        "refused": outcome_counts["refused"],
    }


def get_first_error(table: pa.Table) -> str | None:
    """Return the first value of the `error` column of `table`, or None if no row has failed."""
    errors = table["error"].drop_null()
    return errors[0].as_py() if len(errors) else None


def summarize_run(results: StageStore) -> Summary:
    """Return the summary of a finished run with one method. `results` may also be selections that are not graded."""
    manifest = results.manifest
    columns = ["demo_ids", "dropped_ids", "prompt_tokens", "copies", "finish", "output_tokens", "whole_output"]
    stored_columns = results.column_names
    counts: Counter[str] = Counter()
    demonstration_ids = set()
    for table in results.read_tables([name for name in columns if name in stored_columns]):
        for row in table.to_pylist():
            demonstration_ids.update(row["demo_ids"])
            counts["dropped"] += bool(row["dropped_ids"])
            counts["copies"] += bool(row["copies"])
            counts["truncated"] += row.get("finish") == TRUNCATED
            counts["past_stop"] += bool(row.get("whole_output"))
            counts["prompt_tokens"] += row["prompt_tokens"]
            counts["output_tokens"] += row.get("output_tokens", 0)
    encode_stats = manifest.stage_stats.get("encode")
    criterion = manifest.settings["criterion"]
    return {
        "format": RUN_FORMAT,
        **count_grades(results),
        "bound": criterion if criterion in BOUNDS else None,
        "cut_off": counts["truncated"],
        "went_on": counts["past_stop"],
        "distinct_demonstrations": len(demonstration_ids),
        "queries_with_copies": counts["copies"],
        "queries_with_dropped_demonstrations": counts["dropped"],
        "tokens": {
            "encode": encode_stats["tokens"] if encode_stats else 0,
            "prompt": counts["prompt_tokens"],
            "output": counts["output_tokens"],
        },
        **summarize_job(results),
    }


def summarize_job(results: StageStore) -> Summary:
    """Return the part of a summary that comes from the manifest of `results`, for runs and comparisons alike."""
    manifest = results.manifest
    encode_stats = manifest.stage_stats.get("encode")
    return {
        **manifest.near_duplicates,
        "unavailable": manifest.unavailable_count,
        "auto": manifest.auto_evidence,
        "pool": manifest.pool_summary | {"encoded": encode_stats["rows"] if encode_stats else None},
        "seconds": {name: stats["seconds"] for name, stats in manifest.stage_stats.items()},
        "stages": manifest.stage_stats,
        "settings": manifest.settings,
        "versions": manifest.versions,
    }


def summarize_pool(pool: Pool) -> Summary:
    """Return the size of `pool`, and the rows that were left out of it."""
    return {
        "rows": len(pool),
        "duplicates": pool.duplicate_count,
        "conflicting": pool.count_conflicts(),
        "skipped": pool.skipped_count,
        "skipped_rows": [{"id": example.id, "error": example.error} for example in pool.skipped_examples],
    }


def count_near_duplicates(pool: Pool, queries: ExampleStore) -> dict[str, int]:
    """Return the size of an evenly spaced sample of `queries`, and how many have a near-duplicate in `pool`."""
    sample_size = min(len(queries), MAX_NEAR_DUPLICATE_QUERIES)
    sample = queries.fetch_examples(np.linspace(0, len(queries) - 1, sample_size).astype(int))
    query_signatures = MinHashSignatures([query.retrieval_text for query in sample])
    has_duplicate = query_signatures.mark_near_duplicates(
        MinHashSignatures([example.retrieval_text for example in chunk]) for chunk in pool.iter_chunks()
    )
    has_duplicate |= np.array([len(pool.find_copies(query)) > 0 for query in sample])
    return {"queries_with_near_copies": int(has_duplicate.sum()), "queries_checked_for_near_copies": sample_size}


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of those `PACKAGES` that are installed."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def write_summary(lease: DirectoryLease, summary: Summary) -> None:
    """Write `summary` to the directory of `lease`. It is the last file of a run, and marks the run as finished."""
    write_output_file(lease, SUMMARY_FILE_NAME, f"{json.dumps(summary, indent=2)}\n".encode())


def remove_summary(lease: DirectoryLease) -> None:
    """Remove the summary from the directory of `lease`, before its results change."""
    remove_output_file(lease, SUMMARY_FILE_NAME)


def validate_any_succeeded(summary: Summary) -> None:
    """Raise if every query of `summary` has failed."""
    if summary["failed"] == summary["queries"]:
        raise ShotcallerError(f"Every query failed; in the first, {summary['first_error']}.")
