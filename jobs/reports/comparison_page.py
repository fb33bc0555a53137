"""Renders a comparison as one HTML page that loads no other file."""

import io
from collections import defaultdict
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from shotcaller.data.store import ExampleStore
from shotcaller.execution.stage import Record
from shotcaller.execution.store import ROW_GROUP_SIZE, StageStore
from shotcaller.jobs.reports.comparison import Comparison, MethodSummary
from shotcaller.jobs.reports.summary import Summary
from shotcaller.jobs.reports.tables import (
    build_auto_rows,
    build_comparison_notes,
    build_comparison_rows,
    render_html_table,
)

MAX_SHOWN_QUERIES = 200
PLOT_WIDTH_INCHES = 5.6
MARKERS = "osD^"  # the marker changes when the color cycle repeats
COLOR_COUNT = 10
MAX_PLOT_LABEL_LENGTH = 36
TEMPLATE_PATH = Path(__file__).with_suffix(".html")


def render_comparison_page(summary: Summary, comparison: Comparison, results: StageStore, queries: ExampleStore) -> str:
    """Return a page with the table of `summary`, the plots of `comparison`, and `results` where the methods differ."""
    differing_rows = np.flatnonzero(np.ptp(comparison.scores, axis=0) > 0)
    shown_count = min(len(differing_rows), MAX_SHOWN_QUERIES)
    shown_rows = differing_rows[np.linspace(0, len(differing_rows) - 1, shown_count).astype(int)].tolist()
    method_names = [method["method"] for method in comparison.methods]
    results_by_row = _read_results_by_row(results, shown_rows)
    cases = []
    for row, query in zip(shown_rows, queries.fetch_examples(shown_rows), strict=True):
        row_results = sorted(results_by_row[row], key=lambda result: method_names.index(result["method"]))
        cases.append((query, comparison.scores[:, row].tolist(), row_results))
    shot_counts = {method["shots"] for method in comparison.methods if "shots" in method}
    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    return template.render(
        summary=summary,
        shot_counts=sorted(shot_counts) or [summary["settings"]["shots"]],
        comparison_table=render_html_table(build_comparison_rows(summary)),
        notes=build_comparison_notes(summary),
        auto_table=render_html_table(build_auto_rows(summary["auto"])) if summary["auto"] else None,
        plots=[_encode_svg(_plot_scores(comparison.methods)), _encode_svg(_plot_costs(comparison.methods))],
        method_names=method_names,
        cases=cases,
        differing_count=len(differing_rows),
    )


def _read_results_by_row(results: StageStore, rows: list[int]) -> dict[int, list[Record]]:
    """Read the `results` of the ascending `rows` in short ranges, since each read loads whole row groups."""
    results_by_row: dict[int, list[Record]] = defaultdict(list)
    for first_row in rows:
        if first_row not in results_by_row:
            nearby_rows = [row for row in rows if first_row <= row < first_row + ROW_GROUP_SIZE]
            for result in results.read_rows(nearby_rows).to_pylist():
                results_by_row[result["row"]].append(result)
    return results_by_row


def _create_figure(method_count: int) -> Figure:
    height_inches = max(3, 0.8 + 0.3 * method_count)
    return Figure(figsize=(PLOT_WIDTH_INCHES, height_inches), layout="constrained")


def _format_plot_label(method_name: str) -> str:
    """Return the end of `method_name`, which may start with a long path, with matplotlib's math delimiter escaped."""
    if len(method_name) > MAX_PLOT_LABEL_LENGTH:
        method_name = "…" + method_name[1 - MAX_PLOT_LABEL_LENGTH :]
    return method_name.replace("$", r"\$")


def _plot_scores(methods: list[MethodSummary]) -> Figure:
    figure = _create_figure(len(methods))
    axes = figure.subplots()
    for index, method in enumerate(methods):
        color = f"C{index}"
        seed_percentages = np.multiply(method["by_seed"], 100)
        axes.hlines(index, *np.multiply(method["interval"], 100), color=color, alpha=0.4, linewidth=4)
        axes.plot(seed_percentages, [index] * len(seed_percentages), "|", color=color)
        axes.plot(100 * method["mean"], index, "o", color=color)
    axes.set_yticks(range(len(methods)), [_format_plot_label(method["method"]) for method in methods])
    axes.set(xlabel="score in %, with its 95% interval and each seed", ylim=(len(methods) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return figure


def _plot_costs(methods: list[MethodSummary]) -> Figure:
    figure = _create_figure(len(methods))
    axes = figure.subplots()
    for index, method in enumerate(methods):
        token_count = sum(count for name, count in method["cost"].items() if name.endswith("tokens"))
        marker = MARKERS[index // COLOR_COUNT % len(MARKERS)]
        axes.plot(
            token_count, 100 * method["mean"], marker, color=f"C{index}", label=_format_plot_label(method["method"])
        )
    axes.set(xlabel="the model's tokens for a query", ylabel="score in %", xlim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def _encode_svg(figure: Figure) -> str:
    """Return `figure` as an SVG element, without the XML header and the metadata."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
