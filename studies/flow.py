"""The mechanism that GradS proposes, measured with one random demonstration for each query."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from shotcaller.execution.stage import Record
from shotcaller.prompts.tokenizer import count_common_prefix
from shotcaller.studies.base import PlotFunction, Study, compute_mean
from shotcaller.studies.jacobians import estimate_layer_norms
from shotcaller.studies.plotting import label_axes
from shotcaller.studies.runner import StudyRunner
from shotcaller.studies.workers import AnalyzedPrompt, ModelContext

ONE_SHOT_SETTINGS = {"select": "random", "shots": 1}
FACTORS = ("relevance", "knowledge")
CONTOUR_RESOLUTION = 100


class RelevanceStudy(Study):
    """Whether a demonstration's relevance d·Mq and knowledge ‖Pd‖ predict a correct answer."""

    default_settings: ClassVar[dict[str, Any]] = ONE_SHOT_SETTINGS

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return both factors and the correctness for each query."""
        is_correct = runner.measure_correctness("one-shot", shots=1)
        records = runner.analyze_prompts("factors", _measure_factors, shots=1)
        return [record | {"correct": bool(is_correct[record["row"]])} for record in records]

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return each factor's ROC AUC as a predictor of correctness in `records`. Chance is 0.5."""
        from sklearn.metrics import roc_auc_score

        is_correct = [record["correct"] for record in records]
        correct_count = sum(is_correct)
        has_both_classes = 0 < correct_count < len(records)
        row: Record = {"right": correct_count, "wrong": len(records) - correct_count}
        for factor in FACTORS:
            values = [record[factor] for record in records]
            row[f"auc_{factor}"] = roc_auc_score(is_correct, values) if has_both_classes else None
        return [row]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the scatter plot of the two factors."""
        return {"relevance": _plot_factors}


class FlowStudy(Study):
    """The gradient flow by layer, for queries that are answered incorrectly with no shots.

    A demonstration is effective if the answer becomes correct with it.
    """

    default_settings: ClassVar[dict[str, Any]] = ONE_SHOT_SETTINGS

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Return the flows and the effectiveness for each such query."""
        incorrect_indices = np.flatnonzero(~runner.measure_correctness("zero-shot", shots=0)).tolist()
        is_correct = runner.measure_correctness("one-shot", shots=1)
        analyze = partial(_measure_flows, runner.options.probes)
        records = runner.analyze_prompts("flow", analyze, incorrect_indices, shots=1)
        return [record | {"effective": bool(is_correct[record["row"]])} for record in records]

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return one row that compares the effective demonstrations in `records` with the ineffective ones."""
        effective_count = sum(record["effective"] for record in records)
        row = {"effective": effective_count, "ineffective": len(records) - effective_count}
        flows = _compute_class_means(records, "flow")
        accumulated = _compute_class_means(records, "accumulated")
        if flows is None or accumulated is None:
            return [row | dict.fromkeys(["layers_where_larger", "first_ratio", "last_ratio", "trend"])]
        ratios = accumulated.effective / accumulated.ineffective
        row["layers_where_larger"] = (flows.effective > flows.ineffective).mean()
        row["first_ratio"] = ratios[0]
        row["last_ratio"] = ratios[-1]
        row["trend"] = np.corrcoef(ratios, np.arange(len(ratios)))[0, 1]
        return [row]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return the plots of the flow, and of the ratio of the accumulated flows."""
        return {"flow": _plot_flows, "ratio": _plot_flow_ratio}


class _ClassMeans(NamedTuple):
    effective: np.ndarray
    ineffective: np.ndarray


def _compute_class_means(records: list[Record], key: str) -> _ClassMeans | None:
    """Return each class's mean of `key` by layer, or None unless both classes occur."""
    effective = [record for record in records if record["effective"]]
    ineffective = [record for record in records if not record["effective"]]
    if not effective or not ineffective:
        return None
    return _ClassMeans(compute_mean(effective, key), compute_mean(ineffective, key))


def _measure_factors(context: ModelContext, prompt: AnalyzedPrompt) -> Record:
    """Compute the factors on the vectors of `grads-literal`, which follow the paper's definition."""
    task = context.config.task
    texts = [task.format_demonstration(*prompt.demonstrations[0]), task.format_query(prompt.query.retrieval_text)]
    d, q = context.encoders.get_encoder("grads-literal").encode_texts(texts)
    p, m = context.attention_matrices
    return {"relevance": float(d @ m.to(d) @ q), "knowledge": float((p.to(d) @ d).norm())}


def _measure_flows(probe_count: int, context: ModelContext, prompt: AnalyzedPrompt) -> Record:
    query_text, query_context = prompt.query.query_parts
    token_ids, blank_demonstration_ids, blank_query_ids = context.prompt_builder.encode_prompts(
        [prompt.parts, ([("", "")], query_text, query_context), (prompt.demonstrations, "", query_context)]
    )
    # The demonstration's span starts where a blank demonstration would differ, and ends where a blank query would.
    start = count_common_prefix(token_ids, blank_demonstration_ids)
    span = slice(start, count_common_prefix(token_ids, blank_query_ids))
    inputs = context.embed_tokens(token_ids)

    def compute_layer_states(batch: Tensor) -> list[Tensor]:
        output = context.eager_model.base_model(inputs_embeds=batch, output_hidden_states=True, use_cache=False)
        return [states.to(batch.device) for states in output.hidden_states[1:]]

    def compute_last_states(batch: Tensor) -> Tensor:
        return torch.stack([states[:, -1] for states in compute_layer_states(batch)], dim=1)

    flows = []
    for flow, states in zip(context.layer_flows, compute_layer_states(inputs[None]), strict=True):
        d = states[0, span].float().mean(0, keepdim=True).cpu()
        terms = flow.compute_query_terms(states[0, -1:].float().cpu())
        flows.append(float(flow.score(terms, terms.b @ d.T, terms.c @ d.T, flow.compute_information(d))))
    accumulated = estimate_layer_norms(compute_last_states, inputs, span, probe_count)
    return {"flow": flows, "accumulated": accumulated.tolist()}


def _plot_factors(axes: Axes, records: list[Record]) -> None:
    points = np.array([[record[factor] for factor in FACTORS] for record in records])
    is_correct = np.array([record["correct"] for record in records])
    for mask, color, label in [(~is_correct, "C0", "incorrect"), (is_correct, "C3", "correct")]:
        axes.scatter(points[mask, 0], points[mask, 1], s=12, color=color, alpha=0.6, label=label)
    if 0 < is_correct.sum() < len(records) and np.ptp(points, axis=0).all():
        _plot_decision_boundary(axes, points, is_correct)
    label_axes(axes, "relevance, d·Mq", "knowledge, ‖Pd‖")


def _plot_decision_boundary(axes: Axes, points: np.ndarray, is_correct: np.ndarray) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures, StandardScaler

    classifier = make_pipeline(StandardScaler(), PolynomialFeatures(2), LogisticRegression(class_weight="balanced"))
    classifier.fit(points, is_correct)
    mesh = np.meshgrid(*np.linspace(points.min(axis=0), points.max(axis=0), CONTOUR_RESOLUTION).T)
    log_odds = classifier.decision_function(np.stack(mesh, axis=-1).reshape(-1, 2))
    axes.contour(*mesh, log_odds.reshape(mesh[0].shape), [0], colors="black", linestyles="dashed")


def _plot_flows(axes: Axes, records: list[Record]) -> None:
    flows = _compute_class_means(records, "flow")
    if flows:
        axes.semilogy(flows.effective, ".-", color="C3", label="effective", alpha=0.7)
        axes.semilogy(flows.ineffective, ".-", color="C0", label="ineffective", alpha=0.7)
    label_axes(axes, "layer", "Equation 2's norm")


def _plot_flow_ratio(axes: Axes, records: list[Record]) -> None:
    accumulated = _compute_class_means(records, "accumulated")
    if accumulated:
        axes.plot(accumulated.effective / accumulated.ineffective, ".-", color="C2")
    axes.axhline(1, color="grey", linewidth=1)
    label_axes(axes, "layer", "accumulated flow,\neffective / ineffective")
