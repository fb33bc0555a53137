"""Reads and writes config files, which `select="auto"` and `Selector.save_config` produce and `config` names."""

import os
import reprlib
from pathlib import Path
from typing import Any

from shotcaller.config.components import COMPONENT_INTERFACES
from shotcaller.config.fields import OptionModel, get_option_specs
from shotcaller.config.retriever_specs import get_retriever_spec
from shotcaller.config.settings import COMPARED_SETTINGS, GRADS_SETTINGS, Settings
from shotcaller.data.formats.yaml import convert_value, read_yaml
from shotcaller.errors import ShotcallerError, format_option, validate_names
from shotcaller.orders.permutations import ORDERS, SEARCHES
from shotcaller.plugins import is_plugin_reference
from shotcaller.prompts.task_loader import PRESET_PATHS

CONFIG_FORMAT = 1
PATH_SETTINGS = ("task", "grader", "model", "generator", "encoder", "index")
OBJECT_PLACEHOLDER = "<Python object>"  # stands for a component that a file cannot hold


def load_settings(keywords: dict[str, Any], config_path: str | os.PathLike[str] | None = None) -> Settings:
    """Return the settings of `keywords`, with the file at `config_path` supplying the missing ones."""
    validate_names(keywords, get_option_specs(Settings), "There is no setting")
    return Settings.from_keywords(merge_config_file(keywords, config_path))


def merge_config_file(keywords: dict[str, Any], config_path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Return the settings in the file at `config_path`, overridden by those of `keywords` that are not None."""
    overrides = {name: value for name, value in keywords.items() if value is not None}
    if config_path is None:
        return overrides
    path = Path(os.path.expanduser(config_path))
    stored = parse_keywords(read_versioned_yaml(path, CONFIG_FORMAT), path, get_value_types(Settings))
    order = overrides.get("order")
    if isinstance(order, str) and order in ORDERS and order not in SEARCHES:
        stored.pop("criterion", None)  # it belonged to the file's search
    for name, value in stored.items():
        if value == OBJECT_PLACEHOLDER and name not in overrides:
            raise ShotcallerError(f"`{name}` in {path} was a Python object: pass {format_option(name)} again.")
    return apply_overrides(_resolve_paths(stored, path.parent), overrides, path)


def apply_overrides(file_keywords: dict[str, Any], overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `file_keywords`, which were read from `path`, updated with the user's `overrides`.

    Someone else may have written the file, so the result records whether it alone names the server.
    """
    keywords = file_keywords | overrides
    base_url = file_keywords.get("base_url")
    environment_url = os.environ.get("OPENAI_BASE_URL", "")
    if base_url and "base_url" not in overrides and base_url.rstrip("/") != environment_url.rstrip("/"):
        keywords["base_url_file"] = str(path)
    return keywords


def get_value_types(*models: type[OptionModel]) -> dict[str, type]:
    """Return the type of each option of `models`."""
    return {name: spec.value_type for model in models for name, spec in get_option_specs(model).items()}


def read_versioned_yaml(path: Path, expected_format: int) -> dict[str, Any]:
    """Read the mapping in `path` without its `format` key, which must be absent or `expected_format`."""
    document = read_yaml(path)
    stored_format = convert_value(document.pop("format", str(expected_format)), int, f"`format` in {path}")
    if stored_format != expected_format:
        raise ShotcallerError(f"{path} has a newer format than {expected_format}: upgrade shotcaller.")
    return document


def parse_keywords(mapping: Any, path: Path, value_types: dict[str, type]) -> dict[str, Any]:
    """Convert `mapping`, which was read from `path`, to keywords with the types in `value_types`."""
    if not isinstance(mapping, dict):
        raise ShotcallerError(f"{path} has {reprlib.repr(mapping):.60} where it needs `key: value` pairs.")
    keywords = {}
    for key, value in mapping.items():
        if key in ("pool", "queries", "out") and key not in value_types:
            raise ShotcallerError(f"{path} cannot set `{key}`: pass it as {format_option(key)}.")
        name = key.replace("-", "_")
        validate_names([name], value_types, f"{path} has the unknown setting")
        if name in keywords:
            raise ShotcallerError(f"{path} sets {name!r} twice.")
        keywords[name] = _parse_value(name, value, value_types[name], f"`{name}` in {path}")
    return keywords


def format_config(settings: Settings, choice: dict[str, str]) -> str:
    """Return the config file of `settings` with the method `choice`, without what concerns one job or machine."""
    import yaml

    omitted = {"budget", "likelihood"}
    if not get_retriever_spec(choice["select"]).reads_grads_settings:
        omitted.update(GRADS_SETTINGS)
    specs = get_option_specs(Settings)
    saved_names = {name for name, spec in specs.items() if spec.stage or name == "encoding"} - omitted
    values = {name: value for name, value in settings.to_keywords().items() if name in saved_names}
    values |= choice
    for name in COMPONENT_INTERFACES:
        plugin = settings.plugins.get((name, values.get(name)))
        if plugin and plugin.is_object:
            values[name] = OBJECT_PLACEHOLDER
    document = {"format": CONFIG_FORMAT, "model": settings.model} | _resolve_paths(values, Path())
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _parse_value(name: str, value: Any, value_type: type, description: str) -> Any:
    if name == "task" and isinstance(value, dict):
        return value
    if name == "extra_body":  # `Settings` validates it without quoting it
        return value
    if name not in COMPARED_SETTINGS:
        return convert_value(value, value_type, description)
    names = convert_value(value, list, description)
    return ",".join(names) if isinstance(names, list) else names


def _resolve_paths(keywords: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `keywords` with the values that name files made absolute, relative to `directory`."""

    def make_absolute(path: str) -> str:
        return os.path.abspath(directory / os.path.expanduser(path))

    def resolve_reference(value: str) -> str:
        return make_absolute(value.strip()) if is_plugin_reference(value.strip()) else value

    resolved = dict(keywords)
    for name in PATH_SETTINGS:
        value = keywords.get(name)
        if isinstance(value, str) and _is_path(name, value, directory):
            resolved[name] = make_absolute(value)
    if isinstance(keywords.get("select"), str):
        resolved["select"] = ",".join(map(resolve_reference, keywords["select"].split(",")))
    task = keywords.get("task")
    if isinstance(task, dict) and isinstance(task.get("grader"), str):
        resolved["task"] = task | {"grader": resolve_reference(task["grader"])}
    return resolved


def _is_path(name: str, value: str, directory: Path) -> bool:
    if name == "task":
        return value not in PRESET_PATHS
    if name == "index":
        return "://" not in value
    if is_plugin_reference(value):
        return True
    return name != "grader" and (directory / os.path.expanduser(value)).is_dir()
