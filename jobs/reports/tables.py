"""Converts summaries to rows of strings, and renders those as text or HTML."""

import html

from shotcaller.config.variants import REGRESSION
from shotcaller.errors import escape_control_characters, format_option, is_using_flag_names
from shotcaller.jobs.reports.summary import Summary

SIGNIFICANCE_LEVEL = 0.05
MIN_SHOWN_P_VALUE = 0.001
FIELD_NAME_WIDTH = 16

type Table = list[list[str]]


def render_summary_text(summary: Summary) -> str:
    """Return the `summary` of a run or a comparison as plain text."""
    if _is_comparison(summary):
        notes = "\n".join(build_comparison_notes(summary))
        parts = [align_columns(build_comparison_rows(summary)), notes, align_fields(build_job_rows(summary))]
    else:
        parts = [align_fields(build_run_rows(summary))]
    if summary["auto"]:
        parts.insert(0, render_auto_text(summary["auto"]))
    return "\n\n".join(parts)


def render_summary_html(summary: Summary) -> str:
    """Return the `summary` of a run or a comparison as an HTML fragment, in which all text is escaped."""
    elements = []
    if evidence := summary["auto"]:
        elements.append(_render_element("p", _describe_auto_choice(evidence)))
        elements.append(render_html_table(build_auto_rows(evidence)))
        elements.extend(_render_element("p", note) for note in _build_auto_notes(evidence))
    if _is_comparison(summary):
        elements.append(render_html_table(build_comparison_rows(summary)))
        items = "".join(_render_element("li", note) for note in build_comparison_notes(summary))
        elements.append(f"<ul>{items}</ul>")
        elements.append(render_html_table(build_job_rows(summary), has_header=False))
    else:
        elements.append(render_html_table(build_run_rows(summary), has_header=False))
    return "\n".join(elements)


def render_auto_text(evidence: Summary) -> str:
    """Return the choice and the standings in the `evidence` of `auto` as plain text."""
    standings = align_columns(build_auto_rows(evidence))
    return "\n".join([_describe_auto_choice(evidence), standings, *_build_auto_notes(evidence)])


def render_html_table(rows: Table, *, has_header: bool = True) -> str:
    """Return `rows` as an HTML table with escaped cells. `has_header` says that the first row names the columns."""
    lines = ["<table>"]
    for index, row in enumerate(rows):
        tag = "th" if has_header and index == 0 else "td"
        lines.append(f"<tr>{''.join(_render_element(tag, cell) for cell in row)}</tr>")
    lines.append("</table>")
    return "\n".join(lines)


def align_columns(rows: Table) -> str:
    """Return `rows` as text, with each column padded to its widest cell."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def align_fields(rows: Table) -> str:
    """Return `rows`, each a name and a value, as text in which the values start at a fixed column."""
    return "\n".join(f"{name:<{FIELD_NAME_WIDTH}}{value}" for name, value in rows)


def build_run_rows(summary: Summary) -> Table:
    """Return the names and values that describe the `summary` of a run with one method."""
    settings = summary["settings"]
    rows = build_grade_rows(summary)
    if summary["exact_match"] is not None and not settings["labels"]:
        rows.append(["cut off", f"{summary['cut_off']:,} at {settings['max_new_tokens']:,} new tokens"])
    stop_advice = f"see {format_option('stop')}, and the column whole_output"
    for name, key, explanation in [
        ("shortened", "queries_with_dropped_demonstrations", "which lost demonstrations to fit the context"),
        ("went on", "went_on", f"whose replies were cut at the stop string; {stop_advice}"),
        ("in the pool", "queries_with_copies", "whose copies were kept out of their prompts"),
    ]:
        if summary[key]:
            rows.append([name, f"{summary[key]:,} of the queries, {explanation}"])
    if summary["unavailable"]:
        rows.append(["incomplete", _describe_unavailable(summary)])
    rows.append(["demonstrations", f"{summary['distinct_demonstrations']:,} distinct"])
    return rows + build_job_rows(summary)


def build_grade_rows(summary: Summary) -> Table:
    """Return the names and values of the scores and the failure counts in `summary`."""
    is_graded = summary["exact_match"] is not None
    rows = _build_score_rows(summary) if is_graded else [["queries", f"{summary['queries']:,}"]]
    if summary["gold_likelihood"] is not None:
        rows.append(["gold likelihood", f"{summary['gold_likelihood']:.3f} nats a token"])
    failures = f"{summary['failed']:,}"
    if summary["failed"]:
        if is_graded:
            failures += ", counted as wrong"
        failures += f" (first: {escape_control_characters(summary['first_error'])})"
    rows.append(["failed", failures])
    for outcome in ("unanswered", "refused"):
        if summary[outcome]:
            rows.append([outcome, f"{summary[outcome]:,} of the queries, counted as wrong"])
    return rows


def build_job_rows(summary: Summary) -> Table:
    """Return the names and values that describe the pool and the stages' times in `summary`."""
    rows = []
    if duplicate_count := summary["queries_with_near_copies"]:
        checked_count = summary["queries_checked_for_near_copies"]
        rows.append(["near-copies", f"{duplicate_count:,} of {checked_count:,} queries have one in the pool"])
    rows.append(["pool", describe_pool(summary["pool"], summary["pool"]["encoded"])])
    rows.append(["time", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in summary["seconds"].items())])
    return rows


def build_comparison_rows(summary: Summary) -> Table:
    """Return a header, and a row for each method in the `summary` of a comparison."""
    has_likelihood = summary["settings"]["likelihood"]
    header = ["method", "score", "sd of seeds", "95% interval", "against the best", "p", "select", "tokens"]
    if has_likelihood:
        header.append("gold likelihood")
    rows = [header]
    for method in summary["methods"]:
        cost = method["cost"]
        deviation = method["deviation"]
        row = [
            method["method"],
            f"{method['mean']:.1%}",
            "ran once" if deviation is None else f"{100 * deviation:.1f} ({len(method['by_seed'])})",
            _format_interval(method["interval"]),
            _compare_with_best(method, summary["best"]),
            _format_p_value(method["p"]),
            f"{cost['select_microseconds'] / 1000:,.1f} ms",
            " + ".join(f"{cost[name]:,.0f}" for name in ("select_tokens", "prompt_tokens", "output_tokens")),
        ]
        if has_likelihood:
            row.append(f"{method['gold_likelihood']:.3f}" if "gold_likelihood" in method else "")
        rows.append(row)
    return rows


def build_comparison_notes(summary: Summary) -> list[str]:
    """Return the sentences that explain and qualify the table of the comparison `summary`."""
    methods = summary["methods"]
    notes = []
    if summary["unavailable"]:
        notes.append(f"This comparison is incomplete: {_describe_unavailable(summary)}.")
    notes.append(f"Differences are paired, in points; * marks p < {SIGNIFICANCE_LEVEL} after Holm's correction.")
    notes.append("Cost is for one query: time to select, and the model's tokens to select + prompt + output.")
    unseeded_names = [method["method"] for method in methods if method["deviation"] is None]
    if summary["seeds"] > 1 and unseeded_names:
        notes.append(f"No seed changes these, so they ran once: {', '.join(unseeded_names)}.")
    if any(_is_unbeaten_regression(method) for method in methods):
        notes.append("No method is shown to beat the regression alone, which gives the LLM no prompt.")
    if failed_counts := _list_outcome_counts(methods, "failed"):
        first_error = escape_control_characters(str(summary["first_error"]))
        notes.append(f"Failed, and counted as wrong: {failed_counts} (first: {first_error}).")
    for outcome in ("unanswered", "refused"):
        if counts := _list_outcome_counts(methods, outcome):
            notes.append(f"{outcome.capitalize()}, and counted as wrong: {counts}.")
    if summary["best"] is None and not all(method["bound"] for method in methods):
        notes.append("Every method scores 0, so none is the best: compare `output` with `gold` in the results.")
    return notes


def build_auto_rows(evidence: Summary) -> Table:
    """Return, for each phase in the `evidence` of `auto`, a header and a row for each method."""
    rows = []
    for phase, standings in evidence["heats"].items():
        if standings:
            rows.append([phase, "rows", "score", "95% interval", "against the choice", ""])
        for standing in standings:
            row = [
                standing["method"],
                f"{standing['rows']:,}",
                f"{standing['score']:.1%}",
                _format_interval(standing["interval"]),
                "chosen" if standing["difference"] is None else _format_difference(standing),
                "dropped" if standing["dropped"] else "",
            ]
            rows.append(row)
    return rows


def describe_pool(pool_summary: Summary, encoded_count: int | None) -> str:
    """Return the counts in `pool_summary` as one line, with `encoded_count` unless no embeddings were needed."""
    parts = [f"{pool_summary['rows']:,} rows"]
    if encoded_count is not None:
        parts.append(f"{encoded_count:,} newly encoded")
    for key, description in [
        ("duplicates", "exact copies left out"),
        ("skipped", "bad rows left out"),
        ("conflicting", "rows whose answers conflict"),
    ]:
        if pool_summary[key]:
            parts.append(f"{description}: {pool_summary[key]:,}")
    return ", ".join(parts)


def _is_comparison(summary: Summary) -> bool:
    return "methods" in summary


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _build_score_rows(summary: Summary) -> Table:
    counts = f"{summary['correct']:,} of {summary['queries']:,}"
    interval = _format_interval(summary["exact_match_interval"])
    rows = [["exact match", f"{summary['exact_match']:.1%} ({counts}; 95% interval {interval})"]]
    if criterion := summary.get("bound"):
        side = "an upper" if criterion == "ideal" else "a lower"
        rows.append(["", f"{side} bound, not a score: the {criterion} criterion looks at the gold answers"])
    if summary["score"] != summary["exact_match"]:
        rows.append(["mean score", f"{summary['score']:.1%}"])
    if summary["relaxed_match"] is not None:
        rows.append(["relaxed match", f"{summary['relaxed_match']:.1%}"])
    return rows


def _describe_unavailable(summary: Summary) -> str:
    rerun = "the same command" if is_using_flag_names() else f"the same call with {format_option('out')}"
    return f"{summary['unavailable']:,} of the rows failed for a transient reason, and {rerun} tries them again"


def _describe_auto_choice(evidence: Summary) -> str:
    prompts = f"{evidence['prompts']:,} of {evidence['budget']:,} prompts"
    return f"auto chose {evidence['name']}, on rows held out of the pool, with {prompts}."


def _build_auto_notes(evidence: Summary) -> list[str]:
    """Return a note on the methods whose interval does not lie below the chosen one, if there are any."""
    close_names = [
        standing["method"]
        for standings in evidence["heats"].values()
        for standing in standings
        if standing["difference"] is not None and standing["difference_interval"][1] >= 0
    ]
    if not close_names:
        return []
    return [
        f"It is not shown to beat {', '.join(close_names)}. A later method needs a clear lead over an earlier one, "
        f"and a larger {format_option('budget')} tells more of them apart."
    ]


def _is_unbeaten_regression(method: Summary) -> bool:
    """Return whether `method` is the regression baseline, and the best method is not significantly better."""
    if method["method"] != REGRESSION or method["p"] is None:
        return False
    return method["difference"] >= 0 or method["p"] >= SIGNIFICANCE_LEVEL


def _list_outcome_counts(methods: list[Summary], outcome: str) -> str:
    return ", ".join(f"{method['method']} {method[outcome]:,}" for method in methods if method[outcome])


def _compare_with_best(method: Summary, best_name: str | None) -> str:
    if method["difference"] is not None:
        return _format_difference(method)
    if method["bound"]:
        return "a bound"
    return "best" if method["method"] == best_name else ""


def _format_interval(interval: list[float]) -> str:
    lower, upper = interval
    return f"{lower:.1%} to {upper:.1%}"


def _format_difference(statistics: Summary) -> str:
    """Return the paired difference in `statistics` and its interval, in percentage points."""
    lower, upper = (min(max(bound, -1), 1) for bound in statistics["difference_interval"])
    return f"{100 * statistics['difference']:+.1f} ({100 * lower:+.1f} to {100 * upper:+.1f})"


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    text = f"<{MIN_SHOWN_P_VALUE}" if p_value < MIN_SHOWN_P_VALUE else f"{p_value:.3f}"
    return f"{text} *" if p_value < SIGNIFICANCE_LEVEL else text
