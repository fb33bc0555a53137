"""Writes a study's table, records and figures."""

import json
import re
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from shotcaller.execution.lease import DirectoryLease
from shotcaller.execution.stage import Record
from shotcaller.jobs.output_files import NamePattern, write_output_file
from shotcaller.jobs.reports.exports import encode_csv, encode_png
from shotcaller.jobs.reports.tables import align_columns
from shotcaller.studies.base import Study
from shotcaller.studies.plotting import create_panel_grid

DATA_FORMAT = 1
TABLE_FILE_NAME = "table.csv"
DATA_FILE_NAME = "data.json"


def list_report_files(study: Study, titles: Iterable[str]) -> list[NamePattern]:
    """Return the files that `write_report` may write for the experiments of `study` with `titles`."""
    plot_names = [f"{name}.png" for name in study.get_plots()]
    extra_figure_patterns = [re.compile(rf".+-{re.escape(format_file_name(title))}\.png") for title in titles]
    return [TABLE_FILE_NAME, DATA_FILE_NAME, *plot_names, *extra_figure_patterns]


def write_report(study: Study, records_by_title: dict[str, list[Record]], lease: DirectoryLease) -> str:
    """Write the files of `study` to the directory of `lease`, and return its table and their paths as text.

    `records_by_title` has the records of each experiment.
    """
    rows = [{"on": title, **row} for title, records in records_by_title.items() for row in study.build_table(records)]
    files = {
        TABLE_FILE_NAME: encode_csv(rows),
        DATA_FILE_NAME: json.dumps({"format": DATA_FORMAT, "cells": records_by_title}).encode(),
    }
    for name, figure in _build_figures(study, records_by_title).items():
        files[f"{name}.png"] = encode_png(figure)
    paths = [str(write_output_file(lease, name, content)) for name, content in files.items()]

    header = list(rows[0])
    text_rows = [[_format_value(value) for value in row.values()] for row in rows]
    return "\n".join([align_columns([header, *text_rows]), "", *paths])


def format_file_name(title: str) -> str:
    """Return `title` with a hyphen for each run of characters other than letters, digits and periods."""
    characters = [character if character.isalnum() or character == "." else " " for character in title]
    return "-".join("".join(characters).split())


def _build_figures(study: Study, records_by_title: dict[str, list[Record]]) -> dict[str, Figure]:
    figures = {}
    for name, plot in study.get_plots().items():
        figures[name], panels = create_panel_grid(len(records_by_title))
        for axes, (title, records) in zip(panels, records_by_title.items(), strict=True):
            axes.set_title(title, fontsize="medium", parse_math=False)
            plot(axes, records)
    for title, records in records_by_title.items():
        for name, figure in study.build_extra_figures(records).items():
            figure.suptitle(title, parse_math=False)
            figures[f"{name}-{format_file_name(title)}"] = figure
    return figures


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
