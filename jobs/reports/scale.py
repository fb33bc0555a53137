"""The table and the plots of a scaling sweep."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shotcaller.execution.lease import DirectoryLease
from shotcaller.jobs.output_files import write_output_file
from shotcaller.jobs.reports.exports import encode_csv, encode_png
from shotcaller.jobs.reports.tables import align_columns

type Measurement = dict[str, Any]
"""One row of scale.csv."""

CSV_FILE_NAME = "scale.csv"
PNG_FILE_NAME = "scale.png"
# For each plot's title, the columns that it shows and their legend labels. The only line of a plot has no label.
PLOTS: dict[str, dict[str, str | None]] = {
    "exact match": {"exact_match": None},
    "queries a second": {"select_per_second": "select", "generate_per_second": "generate"},
    "ms to select for one query": {"select_latency_ms": None},
    "peak GiB of a selecting worker": {"worker_gib": "process", "gpu_gib": "GPU"},
}
# For each printed column, its title and its format specification.
PRINTED_COLUMNS = {
    "varies": ("varies", ""),
    "pool_size": ("pool", ","),
    "shots": ("shots", ""),
    "candidates": ("candidates", ""),
    "workers": ("workers", ""),
    "exact_match": ("exact match", ".1%"),
    "failed": ("failed", ","),
    "select_per_second": ("select/s", ",.1f"),
    "generate_per_second": ("generate/s", ",.1f"),
    "select_latency_ms": ("latency ms", ",.1f"),
    "worker_gib": ("GiB", ".2f"),
}


def write_scale_report(rows: list[Measurement], lease: DirectoryLease) -> str:
    """Write `rows` to scale.csv and scale.png in the directory of `lease`, and return the text to print."""
    csv_path = write_output_file(lease, CSV_FILE_NAME, encode_csv(rows))
    png_path = write_output_file(lease, PNG_FILE_NAME, encode_png(_plot_sweeps(rows)))
    header = [title for title, _ in PRINTED_COLUMNS.values()]
    table = align_columns([header, *(_format_row(row) for row in rows)])
    return f"{table}\n{csv_path}\n{png_path}"


def _format_row(row: Measurement) -> list[str]:
    return ["" if row[name] is None else format(row[name], spec) for name, (_, spec) in PRINTED_COLUMNS.items()]


def _plot_sweeps(rows: list[Measurement]) -> Figure:
    """Return a grid with a row for each of `PLOTS`, and a column for each setting that `rows` vary."""
    swept_names = list(dict.fromkeys(row["varies"] for row in rows))
    figure = Figure(figsize=(1 + 3.2 * len(swept_names), 10), layout="constrained")
    grid = figure.subplots(len(PLOTS), len(swept_names), squeeze=False, sharex="col", sharey="row")
    for axes_column, swept_name in zip(grid.T, swept_names, strict=True):
        _plot_sweep(list(axes_column), swept_name, [row for row in rows if row["varies"] == swept_name])
    for axes, title in zip(grid[:, 0], PLOTS, strict=True):
        axes.set(ylabel=title, ylim=(0, 1.1 * axes.get_ylim()[1]))
        handles, _ = axes.get_legend_handles_labels()
        if handles:
            axes.legend()
    return figure


def _plot_sweep(axes_column: list[Axes], swept_name: str, rows: list[Measurement]) -> None:
    """Draw each of `PLOTS` for `rows`, against the setting `swept_name`."""
    x_values = [row[swept_name] for row in rows]
    for axes, labels_by_column in zip(axes_column, PLOTS.values(), strict=True):
        for column, label in labels_by_column.items():
            y_values = [row[column] for row in rows]
            if label is None or any(y_values):
                axes.plot(x_values, y_values, "o-", label=label)
        axes.grid(alpha=0.3)
    lower_bounds = [row["exact_match_low"] for row in rows]
    upper_bounds = [row["exact_match_high"] for row in rows]
    axes_column[0].vlines(x_values, lower_bounds, upper_bounds, alpha=0.4)
    bottom_axes = axes_column[-1]
    bottom_axes.set(xlabel=swept_name.replace("_", " "), xscale="log" if swept_name == "pool_size" else "linear")
    bottom_axes.set_xticks(x_values, [f"{value:,}" for value in x_values])
    bottom_axes.set_xticks([], minor=True)
