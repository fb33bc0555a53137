"""The studies that consist of ordinary runs."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from matplotlib.axes import Axes

from shotcaller.config.variants import REGRESSION, build_variant_grid
from shotcaller.errors import ConfigError
from shotcaller.execution.stage import Record
from shotcaller.studies.base import PlotFunction, Study
from shotcaller.studies.plotting import label_axes
from shotcaller.studies.runner import StudyRunner

BASELINES = ["bm25", "mmr", "mod", "influence", "dicl", "genicl", "icl-grad", "topick", "grads-literal", "grads"]
LAYER_STRIDE = 5
SCORE_LABEL = "score in %, with its 95% interval"


class SweepStudy(Study):
    """The score for each of several values of the setting `swept_setting`."""

    swept_setting: ClassVar[str]

    @abstractmethod
    def list_values(self, runner: StudyRunner) -> list[Any]:
        """Return the values of `swept_setting` to run with `runner`."""

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return the score of one run for each value."""
        records = []
        for value in self.list_values(runner):
            label = "nothing" if value is None else value
            summary = runner.run_job(f"{self.swept_setting}-{label}", **{self.swept_setting: value})
            records.append({self.swept_setting: label, **extract_run_score(summary)})
        return records

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plot of the score by value."""
        return {"score": self._plot_scores}

    def _plot_scores(self, axes: Axes, records: list[Record]) -> None:
        values = [record[self.swept_setting] for record in records]
        if isinstance(values[0], str):
            _plot_score_bars(axes, values, records)
            axes.set_ylabel(self.swept_setting)
            return
        axes.plot(values, _get_percentages(records, "score"), "o-")
        axes.vlines(values, _get_percentages(records, "low"), _get_percentages(records, "high"), alpha=0.4)
        axes.set_xticks(values)
        label_axes(axes, self.swept_setting, SCORE_LABEL)


class LayersStudy(SweepStudy):
    """The score by the layer that GradS reads."""

    swept_setting = "layer"

    def list_values(self, runner: StudyRunner) -> list[Any]:
        """Return the requested layers as non-negative indices; by default every fifth and the last."""
        _validate_uses_grads(runner)
        layer_count = runner.resolve_config().checkpoint.layer_count
        layers = runner.options.parse_values(default=[*range(0, layer_count - 1, LAYER_STRIDE), layer_count - 1])
        for layer in layers:
            runner.resolve_config(layer=layer)  # rejects a layer that the model lacks, before any run starts
        return sorted({layer % layer_count for layer in layers})


class AblationsStudy(SweepStudy):
    """The score of GradS with each of its terms removed."""

    swept_setting = "without"

    def list_values(self, runner: StudyRunner) -> list[Any]:
        """Return None, for the full method, and each term."""
        _validate_uses_grads(runner)
        return [None, "similarity", "information"]


class ShotsStudy(SweepStudy):
    """The score by the number of demonstrations."""

    swept_setting = "shots"

    def list_values(self, runner: StudyRunner) -> list[Any]:
        """Return the requested numbers of shots in ascending order."""
        return sorted(runner.options.parse_values(default=[0, 1, 2, 4, 8]))


class BaselinesStudy(Study):
    """The score and the selection time of each retriever, and the zero-shot score."""

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return a record for each retriever, and one for zero-shot."""
        retrievers = runner.experiment.compared_values.get("select", BASELINES)
        variants = build_variant_grid(runner.settings, retrievers, ["ranked"], ["entropy"])
        records = [
            {
                "select": method["method"],
                **extract_method_score(method),
                "p": method["p"],
                "queries": len(runner.queries),
            }
            for method in get_prompted_methods(runner.run_job("selectors", variants))
        ]
        zero_shot_score = extract_run_score(runner.run_job("zero", shots=0))
        records.append(dict.fromkeys(records[0]) | {"select": "zero-shot"} | zero_shot_score)
        return records

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the bar charts of the scores and of the times."""
        return {"score": _plot_retriever_scores, "time": _plot_retriever_times}


def get_prompted_methods(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the methods in the `summary` of a comparison, except the regression baseline, which uses no prompt."""
    return [method for method in summary["methods"] if method["method"] != REGRESSION]


def extract_run_score(summary: dict[str, Any]) -> Record:
    """Return the score and its interval from the `summary` of a run."""
    low, high = summary["exact_match_interval"]
    return {"score": summary["exact_match"], "low": low, "high": high, "queries": summary["queries"]}


def extract_method_score(method: dict[str, Any]) -> Record:
    """Return the score, its interval and the selection time from one `method` of a comparison's summary."""
    low, high = method["interval"]
    milliseconds = method["cost"]["select_microseconds"] / 1000
    return {"score": method["mean"], "low": low, "high": high, "sd": method["deviation"], "select_ms": milliseconds}


def _validate_uses_grads(runner: StudyRunner) -> None:
    if not runner.settings.retriever_spec.reads_grads_settings:
        raise ConfigError("select", f"must be grads or grads-literal in this study, got {runner.settings.select!r}")


def _get_percentages(records: list[Record], key: str) -> np.ndarray:
    return 100 * np.array([record[key] for record in records])


def _plot_score_bars(axes: Axes, labels: list[str], records: list[Record]) -> None:
    scores = _get_percentages(records, "score")
    errors = np.abs([scores - _get_percentages(records, "low"), _get_percentages(records, "high") - scores])
    axes.barh(labels, scores, xerr=errors, alpha=0.6, ecolor="grey")
    axes.invert_yaxis()
    label_axes(axes, SCORE_LABEL, "")


def _plot_retriever_scores(axes: Axes, records: list[Record]) -> None:
    _plot_score_bars(axes, [record["select"] for record in records], records)


def _plot_retriever_times(axes: Axes, records: list[Record]) -> None:
    times = {record["select"]: record["select_ms"] for record in records if record["select_ms"]}
    retrievers = sorted(times, key=lambda retriever: -times[retriever])
    axes.barh(retrievers, [times[retriever] for retriever in retrievers], log=True, alpha=0.6)
    label_axes(axes, "selection time per query in ms", "")
