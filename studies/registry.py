"""The studies by name. Their modules are imported on demand, so that listing them is fast."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from shotcaller.studies.base import Study


class StudySpec(NamedTuple):
    """The `module:Class` of a study in this package, and its line in `--help`."""

    class_path: str
    description: str


STUDIES = {
    "relevance": StudySpec("flow:RelevanceStudy", "GradS, Figure 2: correctness by relevance and knowledge"),
    "flow": StudySpec("flow:FlowStudy", "GradS, Figures 3 to 18, Table 6: gradient flow by layer and by effectiveness"),
    "theorem": StudySpec("theory:TheoremStudy", "GradS, Theorem 1, on multi-layer linear attention"),
    "baselines": StudySpec("sweeps:BaselinesStudy", "GradS, Tables 2, 7 and 8: each selector's score and time"),
    "layers": StudySpec("sweeps:LayersStudy", "GradS, Table 3: the layer that is read"),
    "ablations": StudySpec("sweeps:AblationsStudy", "GradS, Table 9: without similarity, or without information"),
    "shots": StudySpec("sweeps:ShotsStudy", "the number of demonstrations; Cluster-based Search, Table 7"),
    "clusters": StudySpec(
        "clusters:ClustersStudy", "Cluster-based Search, Figures 1, 2, 3a, 4 and 9: the embeddings of all orders"
    ),
    "importance": StudySpec("importance:ImportanceStudy", "Cluster-based Search, Figures 3b and 8: token importance"),
    "attention": StudySpec(
        "importance:AttentionStudy", "Cluster-based Search, Figure 5: attention to the first and last token"
    ),
    "convergence": StudySpec("theory:ConvergenceStudy", "Cluster-based Search, Proposition 4.1, on its own dynamics"),
    "masks": StudySpec(
        "masks:MasksStudy", "Cluster-based Search, Figure 6: Transformers trained with and without a causal mask"
    ),
    "search": StudySpec(
        "search:SearchStudy", "Cluster-based Search, Tables 1 to 6, Figure 7: accuracy against search time"
    ),
}


def create_study(name: str) -> Study:
    """Import and instantiate the study `name`."""
    study_class = resolve_name(f"shotcaller.studies.{STUDIES[name].class_path}")
    return study_class()
