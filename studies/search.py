"""Accuracy against the time of an order search. As in the paper, `random` draws new candidates for each query."""

from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from shotcaller.config.variants import build_variant_grid
from shotcaller.execution.stage import Record
from shotcaller.iteration import group_indices_by_key
from shotcaller.orders.criteria import BOUNDS
from shotcaller.orders.permutations import SEARCHES, count_permutations
from shotcaller.studies.base import PlotFunction, Study
from shotcaller.studies.runner import StudyRunner
from shotcaller.studies.sweeps import extract_method_score, get_prompted_methods

DEFAULT_ORDERS = ["random", "first", "first-last", "exhaustive"]
DEFAULT_CRITERIA = ["entropy", "ideal", "dumb"]
MAX_STUDIED_PERMUTATIONS = 1000  # excludes the exhaustive search over 16 candidates, as the paper does
NO_CRITERION = "none"  # in the record of an order that is not a search


class SearchStudy(Study):
    """The score and the time for each number of candidates, order and criterion."""

    default_settings: ClassVar[dict[str, Any]] = {"select": "random", "shots": 4}

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Run each order as a separate job, so that orders share no outputs and their times are independent."""
        settings = runner.settings
        orders = runner.experiment.compared_values.get("order", DEFAULT_ORDERS)
        criteria = runner.experiment.compared_values.get("criterion", DEFAULT_CRITERIA)
        instructions = ["", settings.instruction] if settings.instruction else [""]
        records: list[Record] = []
        for candidates, instruction, order in product(runner.options.parse_values([6, 16]), instructions, orders):
            permutation_count = count_permutations(order, candidates, settings.shots)
            if permutation_count > MAX_STUDIED_PERMUTATIONS:
                continue
            name = f"{order}-of-{candidates}-instructed" if instruction else f"{order}-of-{candidates}"
            variants = build_variant_grid(settings, [settings.select], [order], criteria)
            summary = runner.run_job(name, variants, candidates=candidates, instruction=instruction)
            parameters = {
                "candidates": candidates,
                "instructed": "yes" if instruction else "no",
                "order": order,
                "orders": permutation_count,
            }
            records.extend(parameters | _extract_result(method, summary) for method in get_prompted_methods(summary))
        return records

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return `records` with the fractions of score lost and of time saved, relative to the exhaustive search."""
        exhaustive_records = {_get_series(record): record for record in records if record["order"] == "exhaustive"}
        rows = []
        for record in records:
            row = record | {"lost": None, "time_saved": None}
            exhaustive = exhaustive_records.get(_get_series(record))
            if exhaustive:
                row["time_saved"] = 1 - record["ms"] / exhaustive["ms"]
                if exhaustive["score"]:
                    row["lost"] = 1 - record["score"] / exhaustive["score"]
            rows.append(row)
        return rows

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plot of the score against the time."""
        return {"search": _plot_score_by_time}


class _Series(NamedTuple):
    criterion: str
    candidates: int
    has_instruction: bool

    @property
    def label(self) -> str:
        name = "no search" if self.criterion == NO_CRITERION else self.criterion
        label = f"{name}, of {self.candidates}"
        return f"{label}, instructed" if self.has_instruction else label


def _get_series(record: Record) -> _Series:
    return _Series(record["criterion"], record["candidates"], record["instructed"] == "yes")


def _extract_result(method: dict[str, Any], summary: dict[str, Any]) -> Record:
    criterion = method["criterion"] if method["order"] in SEARCHES else NO_CRITERION
    score = extract_method_score(method)
    milliseconds = score.pop("select_ms")
    if criterion in BOUNDS:  # a bound searches by generating with every order
        stats = summary["stages"].get("generate", {})
        seconds_per_query = stats.get("working_seconds", 0) * stats.get("workers", 1) / max(1, stats.get("rows", 1))
        milliseconds += 1000 * seconds_per_query / len(method["by_seed"])
    return {"criterion": criterion, **score, "ms": milliseconds, "queries": summary["queries"]}


def _plot_score_by_time(axes: Axes, records: list[Record]) -> None:
    criteria = list(dict.fromkeys(record["criterion"] for record in records))
    for series, indices in group_indices_by_key(map(_get_series, records)).items():
        series_records = sorted((records[index] for index in indices), key=lambda record: record["orders"])
        color = f"C{criteria.index(series.criterion)}"
        marker = "o" if series.candidates == records[0]["candidates"] else "s"
        _plot_series(axes, series, series_records, color, marker)

    search_times = [record["ms"] for record in records if record["criterion"] != NO_CRITERION]
    exponents = np.floor(np.log10(search_times or [1]))
    axes.set(xscale="log", xlim=(10 ** exponents.min(), 10 ** (exponents.max() + 1)), ylim=(-3, 106))
    axes.set(xlabel="ms per query (each point shows its number of orders)", ylabel="score in %")
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(alpha=0.25)
    axes.legend(fontsize="xx-small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _plot_series(axes: Axes, series: _Series, records: list[Record], color: str, marker: str) -> None:
    line_style = ":" if series.has_instruction else "-"
    scores = [100 * record["score"] for record in records]
    if series.criterion == NO_CRITERION:
        axes.axhline(scores[0], color="grey", linestyle=line_style, label=series.label)
        return
    times = [record["ms"] for record in records]
    fill_style = "none" if series.has_instruction else "full"
    axes.plot(times, scores, marker + line_style, fillstyle=fill_style, color=color, label=series.label)
    for record, point in zip(records, zip(times, scores, strict=True), strict=True):
        axes.annotate(str(record["orders"]), point, (3, 3), textcoords="offset points", fontsize="xx-small")
