"""Loads recipes. A recipe applies a study to several models and tasks; flags alone describe one of each."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from shotcaller.config.fields import get_option_specs, pop_options
from shotcaller.config.files import apply_overrides, get_value_types, parse_keywords, read_versioned_yaml
from shotcaller.config.settings import COMPARED_SETTINGS, Settings
from shotcaller.data.formats.yaml import convert_value, read_yaml
from shotcaller.errors import ShotcallerError, validate_names
from shotcaller.studies.options import StudyOptions
from shotcaller.studies.registry import STUDIES

RECIPE_FORMAT = 1
RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
RECIPE_PATHS = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("[!_]*.yaml"))}
RECIPE_KEYS = ("study", "settings", "models", "tasks", "small")
VALUE_TYPES = get_value_types(Settings, StudyOptions) | {"pool": str, "queries": str}
DATA_PREFIX = "DATA/"  # in a recipe's paths, it stands for --data

type Keywords = dict[str, Any]


@dataclass(frozen=True)
class ExperimentConfig:
    """One model on one task."""

    title: str
    pool_path: str | None
    queries_path: str | None
    settings_keywords: Keywords
    compared_values: dict[str, list[str]]  # of those `COMPARED_SETTINGS` that were given
    options: StudyOptions

    @classmethod
    def from_keywords(cls, keywords: Keywords) -> Self:
        """Split `keywords`, which have the names in `VALUE_TYPES`, into the fields."""
        remaining = dict(keywords)
        options = pop_options(StudyOptions, remaining)
        pool_path = remaining.pop("pool", None)
        queries_path = remaining.pop("queries", None)
        compared_values = {}
        for name in COMPARED_SETTINGS:
            if name in remaining:
                compared_values[name] = [value.strip() for value in remaining.pop(name).split(",")]
        specs = get_option_specs(Settings)
        model_name = Path(remaining.get("model", specs["model"].default)).name
        task_name = Path(remaining.get("task", specs["task"].default)).stem
        return cls(f"{model_name}, {task_name}", pool_path, queries_path, remaining, compared_values, options)

    def create_settings(self, study_defaults: Keywords) -> Settings:
        """Return the experiment's settings, which override `study_defaults`, with the first value of `select`."""
        keywords = study_defaults | self.settings_keywords
        if "select" in self.compared_values:
            keywords["select"] = self.compared_values["select"][0]
        settings = Settings.from_keywords(keywords)
        settings.validate_not_auto()
        return settings


def load_recipe(
    name: str, flags: Keywords, *, is_small: bool, data_directory: str | None
) -> tuple[str, list[ExperimentConfig]]:
    """Return the study's name and its experiments. `name` is a study, a built-in recipe, or a recipe's path.

    `flags` override the recipe; `model` and `pool` among them replace its models and its tasks. `is_small` applies the
    recipe's `small` section, and `data_directory` replaces `DATA_PREFIX` in its paths.
    """
    if name in STUDIES:
        if is_small:
            raise ShotcallerError("--small applies only to a recipe; reduce a study with --limit and --pool-size.")
        return name, [ExperimentConfig.from_keywords(flags)]

    path = RECIPE_PATHS.get(name, Path(name))
    if not path.is_file():
        validate_names([name], [*STUDIES, *RECIPE_PATHS], "There is no study, recipe or file")
    recipe = read_versioned_yaml(path, RECIPE_FORMAT)
    validate_names(recipe, RECIPE_KEYS, f"{path} has the unknown key")
    study_name = convert_value(recipe.get("study", ""), str, f"`study` in {path}")
    validate_names([study_name], STUDIES, f"{path} has the unknown study")

    shared_keywords = parse_keywords(recipe.get("settings", {}), path, VALUE_TYPES)
    if is_small:
        overrides = read_yaml(RECIPE_DIRECTORY / "_small.yaml") | recipe.get("small", {})
        recipe |= overrides
        shared_keywords |= parse_keywords(overrides.get("settings", {}), path, VALUE_TYPES)
    models = [{}] if "model" in flags else _expand_models(recipe)
    tasks = [{}] if "pool" in flags else _expand_tasks(recipe)

    experiments = []
    for model, task in product(models, tasks):
        task_keywords = _resolve_data_paths(parse_keywords(task, path, VALUE_TYPES), data_directory)
        model_keywords = parse_keywords(model, path, VALUE_TYPES)
        keywords = apply_overrides(shared_keywords | task_keywords | model_keywords, flags, path)
        experiments.append(ExperimentConfig.from_keywords(keywords))
    if len({experiment.title for experiment in experiments}) < len(experiments):
        raise ShotcallerError(f"Two models or two tasks in {path} have the same name.")
    return study_name, experiments


def _expand_models(recipe: Keywords) -> list[Any]:
    return [{"model": model} if isinstance(model, str) else model for model in recipe.get("models", [{}])]


def _expand_tasks(recipe: Keywords) -> list[Any]:
    task_files = read_yaml(RECIPE_DIRECTORY / "_tasks.yaml")
    return [
        {"task": task} | task_files.get(task, {}) if isinstance(task, str) else task
        for task in recipe.get("tasks", [{}])
    ]


def _resolve_data_paths(keywords: Keywords, data_directory: str | None) -> Keywords:
    from shotcaller.storage import Location  # imports NumPy, which `--help` does not need

    resolved = dict(keywords)
    for name in ("pool", "queries", "text"):
        path = keywords.get(name, "")
        if not path.startswith(DATA_PREFIX):
            continue
        if not data_directory:
            raise ShotcallerError(f"This recipe reads {path}: pass that directory as --data, or use --small.")
        resolved[name] = str(Location.parse(data_directory) / path.removeprefix(DATA_PREFIX))
    return resolved
