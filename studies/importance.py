"""How much the last token's hidden state depends on each part of a prompt, and attends to the prompt's two ends."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from shotcaller.execution.stage import Record
from shotcaller.studies.base import PlotFunction, Study, compute_mean, stack_by_key
from shotcaller.studies.jacobians import estimate_token_norms
from shotcaller.studies.plotting import label_axes
from shotcaller.studies.runner import StudyRunner
from shotcaller.studies.workers import AnalyzedPrompt, ModelContext

CHUNK_COUNT = 10
LAYER_GROUP_COUNT = 4


class ImportanceStudy(Study):
    """The Jacobian norm of the last hidden state with respect to each tenth of the prompt, by the number of shots."""

    default_settings: ClassVar[dict[str, Any]] = {"select": "random", "limit": 50}

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return a record for each query and number of shots."""
        analyze = partial(_measure_importance, runner.options.probes)
        records = []
        for shots in sorted(runner.options.parse_values(default=[2, 5, 10])):
            for record in runner.analyze_prompts(f"shots-{shots}", analyze, shots=shots):
                records.append(record | {"shots": shots})
        return records

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return a row for each number of shots in `records`."""
        return [
            {"shots": shots, **summarize_chunks(chunks.mean(axis=0)), "prompts": len(chunks)}
            for shots, chunks in stack_by_key(records, "shots", "chunks").items()
        ]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plots of the norm by position, and of the ratio between the two ends."""
        return {"importance": self._plot_chunks, "ratio": self._plot_ratio}

    def _plot_chunks(self, axes: Axes, records: list[Record]) -> None:
        for shots, chunks in stack_by_key(records, "shots", "chunks").items():
            axes.plot(chunks.mean(axis=0), "o-", label=f"{shots} shots")
        label_axes(axes, "tenth of the prompt", "Jacobian norm")

    def _plot_ratio(self, axes: Axes, records: list[Record]) -> None:
        rows = self.build_table(records)
        shot_counts = [row["shots"] for row in rows]
        axes.plot(shot_counts, [row["first"] / row["last"] for row in rows], "o-")
        axes.set_xticks(shot_counts)
        label_axes(axes, "shots", "first tenth / last tenth")


class AttentionStudy(Study):
    """The last token's attention to the first token and to itself, by layer."""

    default_settings: ClassVar[dict[str, Any]] = {"select": "random", "shots": 5, "limit": 100}

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return a record for each query."""
        return runner.analyze_prompts("attention", _measure_attention)

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return the mean attention weights in `records` for each quarter of the layers."""
        first_weights = compute_mean(records, "first")
        last_weights = compute_mean(records, "last")
        return [
            {
                "layers": f"{layers[0]} to {layers[-1]}",
                "first": first_weights[layers].mean(),
                "last": last_weights[layers].mean(),
                "prompts": len(records),
            }
            for layers in np.array_split(np.arange(len(first_weights)), LAYER_GROUP_COUNT)
            if len(layers)
        ]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plot of both weights by layer."""
        return {"attention": _plot_attention}


def average_chunks(token_norms: Tensor) -> list[float]:
    """Return the mean of each tenth of `token_norms`, excluding the last token, whose state was differentiated."""
    return token_norms[:-1].repeat_interleave(CHUNK_COUNT).view(CHUNK_COUNT, -1).mean(dim=1).tolist()


def summarize_chunks(chunks: np.ndarray) -> Record:
    """Return the first value of `chunks`, the mean of the middle values, and the last value."""
    return {"first": chunks[0], "middle": chunks[1:-1].mean(), "last": chunks[-1]}


def _embed_prompt(context: ModelContext, prompt: AnalyzedPrompt) -> Tensor:
    (token_ids,) = context.prompt_builder.encode_prompts([prompt.parts])
    return context.embed_tokens(token_ids)


def _measure_importance(probe_count: int, context: ModelContext, prompt: AnalyzedPrompt) -> Record:
    def compute_last_state(batch: Tensor) -> Tensor:
        return context.eager_model.base_model(inputs_embeds=batch, use_cache=False).last_hidden_state[:, -1]

    token_norms = estimate_token_norms(compute_last_state, _embed_prompt(context, prompt), probe_count)
    return {"chunks": average_chunks(token_norms)}


def _measure_attention(context: ModelContext, prompt: AnalyzedPrompt) -> Record:
    batch = _embed_prompt(context, prompt)[None]
    attentions = context.eager_model.base_model(inputs_embeds=batch, output_attentions=True).attentions
    # The last token's weights, averaged over the heads: [layers, tokens].
    weights = torch.stack([attention[0, :, -1].float().mean(0).cpu() for attention in attentions])
    return {"first": weights[:, 0].tolist(), "last": weights[:, -1].tolist()}


def _plot_attention(axes: Axes, records: list[Record]) -> None:
    for position in ("first", "last"):
        axes.plot(compute_mean(records, position), ".-", label=f"to the {position} token")
    label_axes(axes, "layer", "the last token's attention")
