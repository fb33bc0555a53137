"""The interface of a study."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shotcaller.execution.stage import Record
from shotcaller.iteration import group_indices_by_key
from shotcaller.studies.runner import StudyRunner

type PlotFunction = Callable[[Axes, list[Record]], None]


class Study(ABC):
    """Measures an experiment, and turns the records into a table and figures.

    The keys of the records and of the table's rows are the stored format of data.json and table.csv.
    """

    default_settings: ClassVar[dict[str, Any]] = {}
    uses_pool: ClassVar[bool] = True

    @abstractmethod
    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return the measurements of the experiment that `runner` runs."""

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return the rows that summarize `records`, all with the same keys. By default they are the records."""
        return records

    @abstractmethod
    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plots by name. Each becomes a file with one panel for each experiment."""

    def build_extra_figures(self, records: list[Record]) -> dict[str, Figure]:
        """Return, by name, the figures that need several panels for the `records` of one experiment."""
        return {}


def stack_by_key(records: list[Record], group_key: str, value_key: str) -> dict[Any, np.ndarray]:
    """Group `records` by their `group_key`, and stack each group's values of `value_key` into an array."""
    groups = group_indices_by_key(record[group_key] for record in records)
    return {group: np.array([records[index][value_key] for index in indices]) for group, indices in groups.items()}


def compute_mean(records: list[Record], key: str) -> Any:
    """Return the element-wise mean of the values of `key` in `records`."""
    return np.mean([record[key] for record in records], axis=0)
