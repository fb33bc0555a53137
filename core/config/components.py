"""Replaces users' components in the settings with labels, so that settings can be stored and compared as JSON."""

import inspect
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shotcaller.config.retriever_specs import RETRIEVERS
from shotcaller.config.sections import AUTO
from shotcaller.errors import ConfigError, summarize_error
from shotcaller.plugins import Plugin, is_plugin_reference

type PluginTable = dict[tuple[str, str], Plugin]
"""Maps the name of a setting and a label to the component."""

# The methods of a component that is not a function, and its description for error messages.
COMPONENT_INTERFACES = {
    "select": (("fit", "score"), "a built-in name, FILE.py:NAME, or an object with the methods `fit` and `score`"),
    "encoder": (("encode",), "a model name, FILE.py:NAME, a function, or an object with the method `encode`"),
    "generator": (("generate",), "a model name, FILE.py:NAME, a function, or an object with the method `generate`"),
    "grader": (("grade_output",), "a built-in name, FILE.py:NAME, or a function of `output` and `row`"),
}


def register_components(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each user's component replaced by its label, and the `PluginTable` under "plugins"."""
    values = dict(values)
    if isinstance(values.get("task"), Mapping):
        task = dict(values["task"])
        if not isinstance(task.get("grader", ""), str):
            task_grader = task.pop("grader")
            if values.get("grader") is None:
                values["grader"] = task_grader
        values["task"] = _convert_task_to_json(task)
    plugins = values["plugins"] = dict(values.get("plugins", {}))
    for option_name in COMPONENT_INTERFACES:
        if values.get(option_name) is not None:
            values[option_name] = register_component(plugins, option_name, values[option_name])
    return values


def register_component(plugins: PluginTable, option_name: str, value: object) -> str:
    """Add `value` to `plugins` if it is a user's component, and return the value of the setting `option_name`."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and value.endswith(".py") and Path(value).is_file():
        raise ConfigError(option_name, f"must have the form FILE.py:NAME, got {value!r}")
    is_file = is_plugin_reference(value) and option_name != "grader"  # a grader's file is read with the task
    if isinstance(value, str) and (not is_file or (option_name, value) in plugins):
        return value
    plugin = Plugin.from_value(option_name, value)
    if plugin.is_object:
        validate_plugin(plugin)
    label = plugin.label
    if option_name == "select" and plugin.is_object:
        label = _choose_retriever_label(plugins, plugin.name)
    plugins[option_name, label] = plugin
    return label


def _choose_retriever_label(plugins: PluginTable, name: str) -> str:
    """Return `name`, with a number if another retriever has it, since results identify a method by its label."""
    labels = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
    return next(label for label in labels if label not in (*RETRIEVERS, AUTO) and ("select", label) not in plugins)


def validate_plugin(plugin: Plugin) -> None:
    """Load `plugin`, which executes its file, and raise `ShotcallerError` unless it has its setting's interface."""
    option_name = plugin.option_name
    component = plugin.load()
    method_names, description = COMPONENT_INTERFACES[option_name]
    has_methods = all(callable(getattr(component, name, None)) for name in method_names)
    is_function = option_name != "select" and callable(component)
    if not (has_methods or is_function):
        raise ConfigError(
            option_name, f"takes {description}, got {component if plugin.is_object else plugin.label!r:.200}"
        )
    functions = [component, *(getattr(component, name, None) for name in method_names)]
    if any(map(inspect.iscoroutinefunction, functions)):
        raise ConfigError(option_name, f"must not be asynchronous, got {plugin.label}: wrap it in `asyncio.run`")


def _convert_task_to_json(task: dict[str, Any]) -> dict[str, Any]:
    """Return `task` as it is read back from a stored run, so that the resume check finds it equal."""
    try:
        return json.loads(json.dumps(task, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise ConfigError("task", f"must contain only JSON values ({summarize_error(error)})") from None
