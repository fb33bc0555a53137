"""The text that each command prints when it ends."""

from shotcaller.jobs.output_files import PAGE_FILE_NAME
from shotcaller.jobs.reports.summary import Summary
from shotcaller.jobs.reports.tables import (
    align_columns,
    align_fields,
    build_comparison_notes,
    build_comparison_rows,
    build_grade_rows,
    build_job_rows,
    build_run_rows,
    describe_pool,
    render_auto_text,
)
from shotcaller.storage import Location


def format_run(summary: Summary, results_directory: Location) -> str:
    """Return the report of `run` or `select`, whose rows are in `results_directory`."""
    fields = align_fields([*build_run_rows(summary), ["results", str(results_directory)]])
    return _format_auto(summary, results_directory.parent) + fields


def format_comparison(summary: Summary, output_directory: Location) -> str:
    """Return the report of `compare`, whose page is in `output_directory`."""
    table = align_columns(build_comparison_rows(summary))
    notes = "\n".join(build_comparison_notes(summary))
    fields = align_fields([*build_job_rows(summary), ["report", str(output_directory / PAGE_FILE_NAME)]])
    return _format_auto(summary, output_directory) + "\n\n".join([table, notes, fields])


def format_grades(summary: Summary, output_directory: Location) -> str:
    """Return the report of `grade`, whose results are in `output_directory`."""
    return align_fields([*build_grade_rows(summary), ["results", str(output_directory / "results")]])


def format_dry_run(counts: dict[str, int], tokenizer_name: str) -> str:
    """Return the report of a dry run, whose prompt token `counts` come from the tokenizer of `tokenizer_name`."""
    is_unlimited = counts["calls"] > 0 and not counts["output_tokens"]
    rows = [
        ["calls", f"{counts['calls']:,}"],
        ["prompt tokens", f"about {counts['prompt_tokens']:,}, by the tokenizer of {tokenizer_name}"],
        ["output tokens", "no limit is set" if is_unlimited else f"at most {counts['output_tokens']:,}"],
    ]
    advice = "Nothing was generated. The same command without --dry-run continues from these selections."
    return f"{align_fields(rows)}\n{advice}"


def format_batch_files(files: list[Location]) -> str:
    """Return the line that lists the OpenAI batch `files`."""
    return align_fields([["batch", ", ".join(str(file) for file in files)]])


def format_index(index_summary: Summary) -> str:
    """Return the report of `index`."""
    rows = [
        ["pool", describe_pool(index_summary["pool"], index_summary["rows"])],
        ["time", f"{index_summary['seconds']:.1f} s"],
        ["index", index_summary["index"]],
    ]
    return align_fields(rows)


def _format_auto(summary: Summary, output_directory: Location) -> str:
    """Return the standings of `auto` and a blank line, or an empty string if the job did not use it."""
    if not summary["auto"]:
        return ""
    return f"{render_auto_text(summary['auto'])}\nReuse it with --config {output_directory / 'auto.yaml'}\n\n"
