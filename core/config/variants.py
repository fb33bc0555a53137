"""The methods that one job runs side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from shotcaller.config.components import PluginTable, register_component
from shotcaller.config.retriever_specs import get_retriever_spec
from shotcaller.config.settings import AUTO, COMPARED_SETTINGS, Settings
from shotcaller.errors import ConfigError, format_option
from shotcaller.orders.permutations import SEARCHES, is_order_seeded

# In the order in which `auto` prefers them while their scores are not significantly different.
AUTO_RETRIEVERS = ("answer-aware", "knn", "bm25", "grads", "dpp", "random")
DEFAULT_COMPARED_RETRIEVERS = ("random", "bm25", "knn", "grads", "answer-aware")
REGRESSION = "regression alone"
ZERO_SHOT = "zero-shot"
MAX_SEEDS = 100


@dataclass(frozen=True)
class MethodVariant:
    """One combination of a retriever, an order, a criterion and a seed."""

    select: str
    order: str
    criterion: str
    seed: int
    title: str | None = None  # replaces the derived name
    # In a comparison of several shot counts, these replace the settings of the same names.
    shots: int | None = None
    candidates: int | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the one method that `settings` describe."""
        title = AUTO if settings.select == AUTO else None
        return cls(settings.select, settings.order, settings.criterion, settings.seed, title)

    @classmethod
    def from_manifest(cls, stored: Mapping[str, Any]) -> Self:
        """Read the form that `to_manifest` returns."""
        method = (stored["select"], stored["order"], stored["criterion"], stored["seed"], stored["title"])
        return cls(*method, shots=stored.get("shots"), candidates=stored.get("candidates"))

    @classmethod
    def create_regression_baseline(cls, seed: int) -> Self:
        """Return the baseline that predicts a label with the regression of `answer-aware`, and uses no prompt."""
        return cls("answer-aware", "ranked", "entropy", seed, REGRESSION)

    def to_manifest(self) -> dict[str, Any]:
        """Return the stored form. Its keys and their order are part of the run format."""
        return {
            "select": self.select,
            "order": self.order,
            "criterion": self.criterion,
            "seed": self.seed,
            "title": self.title,
            **self._shot_settings,
        }

    @property
    def name(self) -> str:
        """The name in results and reports."""
        if self.title:
            return self.title
        name = self.select if self.order == "ranked" else f"{self.select} {self.order}"
        if self.order in SEARCHES:
            name += f" {self.criterion}"
        if self.shots is not None:
            name += ", 1 shot" if self.shots == 1 else f", {self.shots} shots"
        return name

    @property
    def _shot_settings(self) -> dict[str, int | None]:
        return {} if self.shots is None else {"shots": self.shots, "candidates": self.candidates}

    @property
    def choice(self) -> dict[str, str]:
        """The values of `COMPARED_SETTINGS`."""
        return {name: getattr(self, name) for name in COMPARED_SETTINGS}

    @property
    def is_trained(self) -> bool:
        """Whether the retriever is trained on the model's feedback."""
        return get_retriever_spec(self.select).is_trained

    @property
    def has_seeded_retriever(self) -> bool:
        """Whether the retriever's result depends on the seed."""
        return get_retriever_spec(self.select).is_seeded

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with this method and seed."""
        return settings.replace(**self.choice, **self._shot_settings, seed=self.seed)

    def depends_on_seed(self, settings: Settings) -> bool:
        """Return whether another seed could change a result under `settings`."""
        if self.title == REGRESSION:
            return False
        shots = settings.shots if self.shots is None else self.shots
        is_selection_seeded = self.has_seeded_retriever or is_order_seeded(self.order, shots)
        return (shots > 0 and is_selection_seeded) or settings.temperature > 0

    def get_retriever_contenders(self) -> list[MethodVariant]:
        """Return the variants that `auto` compares in its first phase."""
        order = "ranked" if self.order == AUTO else self.order
        return [replace(self, select=select, order=order, title=None) for select in AUTO_RETRIEVERS]

    def get_order_contenders(self, settings: Settings, *, has_labels: bool) -> list[MethodVariant]:
        """Return the variants that `auto` compares in its second phase, after this one has won the first."""
        if settings.thinking:
            return [self]
        return [self, replace(self, order="first", criterion="vote" if has_labels else "entropy")]


def build_comparison(keywords: dict[str, Any], seed_count: int) -> tuple[Settings, list[MethodVariant]]:
    """Return the shared settings and the methods of a comparison that runs each with `seed_count` seeds.

    In `keywords`, each of `COMPARED_SETTINGS` is one value, a list, or a string of names with commas, and
    `shots` is one number or a list.
    """
    if isinstance(seed_count, bool) or not isinstance(seed_count, int) or not 1 <= seed_count <= MAX_SEEDS:
        raise ConfigError("seeds", f"must be between 1 and {MAX_SEEDS}, got {seed_count!r}")
    plugins: PluginTable = {}
    retrievers = _parse_values("select", keywords.get("select"), DEFAULT_COMPARED_RETRIEVERS)
    selects = [register_component(plugins, "select", retriever) for retriever in retrievers]
    orders = _parse_values("order", keywords.get("order"), ["ranked"])
    criteria = _parse_values("criterion", keywords.get("criterion"), ["entropy"])

    # A setting is rejected only if no method uses it, so it is validated with the method that uses the most.
    select = max(selects, key=lambda name: name == AUTO or get_retriever_spec(name).reads_grads_settings)
    representative = {
        "select": "grads" if select == AUTO else select,
        "order": max(orders, key=lambda name: name in tuple(SEARCHES)),
        "criterion": max(criteria, key=lambda name: name != "entropy"),
    }
    shot_counts = _parse_shot_counts(keywords.get("shots"))
    overrides = representative | {"plugins": plugins, "shots": max(shot_counts, default=None)}
    settings = Settings.from_keywords(keywords | overrides)
    variants = build_variant_grid(settings, selects, orders, criteria)
    return settings, _vary_shots(settings, variants, shot_counts) if len(shot_counts) > 1 else variants


def build_variant_grid(
    settings: Settings, selects: Sequence[str], orders: Sequence[str], criteria: Sequence[str]
) -> list[MethodVariant]:
    """Return the distinct combinations of `selects`, `orders` and `criteria`, and raise for an invalid one.

    A criterion applies only to a search, and `auto` chooses its own order.
    """
    variants = []
    for select, order, criterion in product(selects, orders, criteria):
        if select == AUTO:
            variant = MethodVariant(AUTO, AUTO, "entropy", settings.seed, AUTO)
        else:
            variant = MethodVariant(select, order, criterion if order in tuple(SEARCHES) else "entropy", settings.seed)
        variant.apply_to(settings)
        variants.append(variant)
    return list(dict.fromkeys(variants))


def _vary_shots(settings: Settings, variants: list[MethodVariant], shot_counts: list[int]) -> list[MethodVariant]:
    """Return each of `variants` with each of `shot_counts`. With 0 shots they are all the same method."""
    if any(variant.select == AUTO for variant in variants):
        raise ConfigError("shots", f"takes one value with {format_option('select', AUTO)}, got {shot_counts}")
    varied = []
    for shots in shot_counts:
        candidates = settings.replace(shots=shots).candidate_count
        methods = variants if shots else [MethodVariant("random", "ranked", "entropy", settings.seed, ZERO_SHOT)]
        varied += [replace(variant, shots=shots, candidates=candidates) for variant in methods]
    return varied


def _parse_shot_counts(value: Any) -> list[int]:
    if value is None:
        return []
    counts = [value] if isinstance(value, str) else _parse_values("shots", value, [])
    return sorted({Settings(shots=count).shots for count in counts})


def _parse_values(option_name: str, value: Any, default: Sequence[str]) -> list[Any]:
    if value is None:
        return list(default)
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    if not (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1):
        return [value]
    if not len(value):
        raise ConfigError(option_name, f"takes at least one value, got {value!r}")
    return list(value)
