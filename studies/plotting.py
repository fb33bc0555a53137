"""The layout and style that the studies' figures share."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANEL_WIDTH_INCHES = 4.4
PANEL_HEIGHT_INCHES = 3.3
TITLE_HEIGHT_INCHES = 0.3
MAX_COLUMNS = 3


def create_panel_grid(panel_count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with `panel_count` panels, and their axes."""
    column_count = 2 if panel_count == 4 else min(panel_count, MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    width = PANEL_WIDTH_INCHES * column_count
    if panel_count == 1:
        width += 1
    figure = Figure(figsize=(width, PANEL_HEIGHT_INCHES * row_count + TITLE_HEIGHT_INCHES), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Give `axes` the labels `x_label` and `y_label`, a grid, and a legend if any series has a label."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend(fontsize="x-small")
