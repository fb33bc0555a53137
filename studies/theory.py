"""Numerical checks of the papers' two proofs, on the systems that they describe. They use no language model."""

from itertools import product
from typing import ClassVar

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor
from torch.nn.functional import normalize

from shotcaller.execution.stage import Record
from shotcaller.studies.base import PlotFunction, Study, stack_by_key
from shotcaller.studies.plotting import label_axes
from shotcaller.studies.runner import StudyRunner

NETWORK_COUNT = 200  # with scalar weights, and again with random weights
WEIGHT_SCALE = 0.2  # small enough that the cubic layers do not diverge
MONOTONICITY_TOLERANCE = 1e-9

SEQUENCE_PAIR_COUNT = 20
TOKEN_COUNT = 12
TOKEN_WIDTH = 16
TOTAL_TIME = 30
TIME_STEP = 0.1


class TheoremStudy(Study):
    """GradS's Theorem 1: the flow ratio of a more and a less effective demonstration does not decrease with depth."""

    uses_pool: ClassVar[bool] = False

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return the flow ratios of each trial in which the first demonstration is more effective at the input."""
        generator = torch.Generator().manual_seed(runner.settings.seed)
        options = runner.options
        records = []
        for has_scalar_weights in [True] * NETWORK_COUNT + [False] * NETWORK_COUNT:
            weights, demonstrations, query = _draw_trial(options.depth, options.width, has_scalar_weights, generator)
            flows, factors = compute_linear_attention_flow(weights, demonstrations[0], query)
            other_flows, other_factors = compute_linear_attention_flow(weights, demonstrations[1], query)
            is_more_effective = (factors >= other_factors).all(dim=1)  # by layer
            if not is_more_effective[0]:
                continue
            if has_scalar_weights:
                category = "scalar weights"
            elif is_more_effective.all():
                category = "random, ahead at every layer"
            else:
                category = "random, overtaken"
            records.append({"networks": category, "ratios": (flows / other_flows).tolist()})
        return records

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return a row for each category of network in `records`."""
        return [
            {
                "networks": category,
                "trials": len(ratios),
                "never_falls": (np.diff(ratios) >= -MONOTONICITY_TOLERANCE).all(axis=1).mean(),
                "first_ratio": np.median(ratios[:, 0]),
                "last_ratio": np.median(ratios[:, -1]),
            }
            for category, ratios in stack_by_key(records, "networks", "ratios").items()
        ]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plot of the ratio by layer."""
        return {"theorem": _plot_ratios}


class ConvergenceStudy(Study):
    """Cluster-based Search's Equation 1 with identity Q, K and V, from two sequences that share only one token."""

    uses_pool: ClassVar[bool] = False

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return the distance between the sequences' last tokens over time, by mask and by shared token."""
        generator = torch.Generator().manual_seed(runner.settings.seed)
        records = []
        for is_causal, shared_position in product((True, False), ("first", "middle")):
            shared_index = 0 if shared_position == "first" else TOKEN_COUNT // 2
            distances = _simulate_attention(_draw_sequence_pairs(shared_index, generator), is_causal=is_causal)
            mask_name = "causal mask" if is_causal else "no mask"
            records.append({"case": f"{mask_name}, same {shared_position} token", "distances": distances})
        return records

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return the initial and the final distance of each of `records`."""
        return [
            {"case": record["case"], "before": record["distances"][0], "after": record["distances"][-1]}
            for record in records
        ]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plot of the distance by depth."""
        return {"convergence": _plot_distances}


def compute_linear_attention_flow(weights: Tensor, demonstration: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Return, by layer, ‖∂ output of `query` / ∂ `demonstration`‖ and the two factors of Definition 1.

    `weights` has the shape [layers, 2, width, width], with the matrices P and M of each layer.
    """

    def run_network(d: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.stack([d, query], dim=1)
        outputs = []
        factors = []
        for p, m in weights:
            knowledge = (p @ state[:, 0]).norm()
            relevance = (state[:, 0] @ m @ state[:, 1]).abs()
            factors.append(torch.stack([knowledge, relevance]))
            state = state + p @ state @ (state.T @ m @ state)
            outputs.append(state[:, 1])
        return torch.stack(outputs), torch.stack(factors)

    jacobians, factors = torch.func.jacfwd(run_network, has_aux=True)(demonstration)
    return jacobians.norm(dim=(1, 2)), factors


def _draw_trial(
    depth: int, width: int, has_scalar_weights: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a network's weights, two demonstrations of which the first is the longer vector, and a query.

    With scalar weights the three vectors are collinear, so Lemma 1's condition holds by construction.
    """

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    directions = normalize(draw_normal(3, width))
    lengths = torch.rand(3, 1, generator=generator, dtype=torch.float64) / 2 + 0.5
    lengths[:2] = lengths[:2].sort(dim=0, descending=True).values
    if has_scalar_weights:
        weights = draw_normal(depth, 2, 1, 1).sigmoid() * torch.eye(width)
        directions = directions[:1]
    else:
        weights = draw_normal(depth, 2, width, width) / width**0.5
    vectors = directions * lengths
    return weights * WEIGHT_SCALE * (4 / depth) ** 0.5, vectors[:2], vectors[2]


def _draw_sequence_pairs(shared_index: int, generator: torch.Generator) -> Tensor:
    """Return unit vectors of the shape [2, pairs, tokens, width]. A pair shares the token at `shared_index`."""
    shape = (2, SEQUENCE_PAIR_COUNT, TOKEN_COUNT, TOKEN_WIDTH)
    tokens = normalize(torch.randn(shape, generator=generator, dtype=torch.float64), dim=-1)
    tokens[..., 0].abs_()  # all in one hemisphere, which is the paper's hypothesis (H)
    tokens[1, :, shared_index] = tokens[0, :, shared_index]
    return tokens


def _simulate_attention(tokens: Tensor, *, is_causal: bool) -> list[float]:
    """Integrate Equation 1 from `tokens`, and return the mean distance between a pair's last tokens at each step."""
    is_masked = torch.ones(TOKEN_COUNT, TOKEN_COUNT).triu(1).bool() & is_causal
    distances = []
    for _ in range(int(TOTAL_TIME / TIME_STEP)):
        distances.append((tokens[0, :, -1] - tokens[1, :, -1]).norm(dim=-1).mean().item())
        attention_output = (tokens @ tokens.mT).masked_fill(is_masked, -torch.inf).softmax(-1) @ tokens
        tangent = attention_output - (attention_output * tokens).sum(-1, keepdim=True) * tokens
        tokens = normalize(tokens + TIME_STEP * tangent, dim=-1)
    return distances


def _plot_ratios(axes: Axes, records: list[Record]) -> None:
    for category, ratios in stack_by_key(records, "networks", "ratios").items():
        lower_quartile, median, upper_quartile = np.percentile(ratios, [25, 50, 75], axis=0)
        layers = range(1, len(median) + 1)
        axes.plot(layers, median, "o-", label=category)
        axes.fill_between(layers, lower_quartile, upper_quartile, alpha=0.15)
        axes.set_xticks(layers)
    label_axes(axes, "layer", "flow of the more / the less effective:\nmedian and quartiles")


def _plot_distances(axes: Axes, records: list[Record]) -> None:
    for record in records:
        times = TIME_STEP * np.arange(len(record["distances"]))
        axes.semilogy(times, record["distances"], label=record["case"])
    label_axes(axes, "depth", "distance between the last tokens")
