"""The last token's hidden state under every permutation of a query's demonstrations."""

import math
import warnings
from itertools import permutations
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.errors import ConfigError, ShotcallerError
from shotcaller.execution.stage import Record
from shotcaller.imports import require_module
from shotcaller.studies.base import PlotFunction, Study, compute_mean
from shotcaller.studies.plotting import create_panel_grid, label_axes
from shotcaller.studies.runner import StudyRunner
from shotcaller.studies.workers import AnalyzedPrompt, ModelContext

PLOTTED_LAYER_COUNT = 6
MARKERS = "os^vDP"  # one for each demonstration
MIN_SHOTS = 4
MAX_SHOTS = len(MARKERS)


class ClustersStudy(Study):
    """Whether the hidden states of a prompt's permutations cluster by their first and last demonstration."""

    default_settings: ClassVar[dict[str, Any]] = {"select": "random", "shots": 5, "limit": 100}

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return a record for each query. The first also has the projections and the pairwise distances."""
        require_module("umap", "papers")
        shots = runner.settings.shots
        if not MIN_SHOTS <= shots <= MAX_SHOTS:
            raise ConfigError("shots", f"must be from {MIN_SHOTS} to {MAX_SHOTS} to try every order, got {shots}")
        records = runner.analyze_prompts("orders", _measure_permutations)
        first_record = records[0]
        if "states" not in first_record:
            raise ShotcallerError("The projections use the first query, which has no prompt.")
        layer_states = {layer: np.array(states, np.float32) for layer, states in first_record.pop("states").items()}
        final_states = list(layer_states.values())[-1]
        first_record["umap"] = {layer: _project_with_umap(states) for layer, states in layer_states.items()}
        first_record["tsne"] = _project_with_tsne(final_states)
        first_record["distances"] = torch.pdist(torch.from_numpy(final_states)).tolist()
        return records

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return one row with the means of `records`."""
        frequencies = compute_mean(records, "frequencies")
        row = {
            "distance_same_first": compute_mean(records, "same_first"),
            "distance_same_last": compute_mean(records, "same_last"),
            "share_first": frequencies[0],
            "share_middle": frequencies[1:-1].mean(),
            "share_last": frequencies[-1],
            "queries": len(records),
        }
        return [row]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the two projections, the histogram of distances, and the clusters' purity."""
        return {"umap": _plot_umap, "tsne": _plot_tsne, "distances": _plot_distances, "frequencies": _plot_frequencies}

    def build_extra_figures(self, records: list[Record]) -> dict[str, Figure]:
        """Return the UMAP projection of the first of `records` at several layers."""
        projections = records[0]["umap"]
        figure, panels = create_panel_grid(len(projections))
        for axes, (layer, points) in zip(panels, projections.items(), strict=True):
            _plot_projection(axes, points)
            axes.set_title(f"UMAP after layer {layer}", fontsize="medium")
        return {"layers": figure}


def summarize_permutations(orders: np.ndarray, states: np.ndarray) -> Record:
    """Summarize the [orders, width] `states` of the [orders, shots] `orders`.

    `frequencies` is, for each position, the mean fraction of a K-Means cluster that has the cluster's most common
    demonstration there. `same_first` and `same_last` are the mean distances between orders that share only that end,
    relative to the mean distance between orders that share neither.
    """
    from sklearn.cluster import KMeans

    shots = orders.shape[1]
    labels = KMeans(shots * (shots - 1), n_init=3, random_state=0).fit_predict(states)
    clusters = [orders[labels == label] for label in np.unique(labels)]
    frequencies = [[np.bincount(column).max() / len(column) for column in cluster.T] for cluster in clusters]

    left, right = np.triu_indices(len(orders), 1)  # the pairs in the order of `pdist`
    has_same_first = orders[left, 0] == orders[right, 0]
    has_same_last = orders[left, -1] == orders[right, -1]
    distances = torch.pdist(torch.from_numpy(states)).double().numpy()
    distances /= distances[~has_same_first & ~has_same_last].mean()
    return {
        "frequencies": np.mean(frequencies, axis=0).tolist(),
        "same_first": distances[has_same_first & ~has_same_last].mean(),
        "same_last": distances[has_same_last & ~has_same_first].mean(),
    }


def _measure_permutations(context: ModelContext, prompt: AnalyzedPrompt) -> Record:
    orders = np.array(list(permutations(range(len(prompt.demonstrations)))))
    token_ids = context.prompt_builder.encode_prompts(
        [([prompt.demonstrations[index] for index in order], *prompt.query.query_parts) for order in orders]
    )

    def compute_states(layer: int) -> np.ndarray:
        return context.engine.encode(token_ids, HiddenStateSpec("output", layer, "last")).cpu().numpy()

    last_layer = context.config.checkpoint.layer_count - 1
    if prompt.index > 0:  # only the first query's states are plotted
        return summarize_permutations(orders, compute_states(last_layer))
    layers = np.unique(np.linspace(0, last_layer, PLOTTED_LAYER_COUNT).round().astype(int)).tolist()
    layer_states = {layer: compute_states(layer) for layer in layers}
    record = summarize_permutations(orders, layer_states[last_layer])
    return record | {"states": {layer: states.tolist() for layer, states in layer_states.items()}}


def _project_with_umap(states: np.ndarray) -> list[list[float]]:
    # UMAP warns that TensorFlow is missing, and that a seed disables its parallelism.
    with warnings.catch_warnings(action="ignore"):
        from umap import UMAP

        return UMAP(random_state=0, min_dist=0.5).fit_transform(states).tolist()


def _project_with_tsne(states: np.ndarray) -> list[list[float]]:
    from sklearn.manifold import TSNE

    return TSNE(perplexity=min(30, len(states) / 4), random_state=0).fit_transform(states).tolist()


def _plot_projection(axes: Axes, points: list[list[float]]) -> None:
    shots = next(count for count in range(MAX_SHOTS + 1) if math.factorial(count) == len(points))
    for (x, y), order in zip(points, permutations(range(shots)), strict=True):
        axes.plot(x, y, MARKERS[order[-1]], color=f"C{order[0]}", markersize=5, alpha=0.7)
    axes.set(xticks=[], yticks=[], xlabel="color: the first demonstration; shape: the last")


def _plot_umap(axes: Axes, records: list[Record]) -> None:
    _plot_projection(axes, list(records[0]["umap"].values())[-1])


def _plot_tsne(axes: Axes, records: list[Record]) -> None:
    _plot_projection(axes, records[0]["tsne"])


def _plot_distances(axes: Axes, records: list[Record]) -> None:
    axes.hist(records[0]["distances"], bins=60, alpha=0.7)
    label_axes(axes, "distance between two orders", "pairs")


def _plot_frequencies(axes: Axes, records: list[Record]) -> None:
    percentages = 100 * compute_mean(records, "frequencies")
    positions = range(1, len(percentages) + 1)
    axes.plot(positions, percentages, "o-")
    axes.set(xticks=positions, ylim=(0, 105))
    label_axes(axes, "position in the prompt", "% of a cluster with its most\ncommon demonstration there")
