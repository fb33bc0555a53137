"""Loads a task from a preset, a YAML file or a dictionary. The presets are task files too."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from shotcaller.data.formats.yaml import convert_value, read_yaml
from shotcaller.errors import ShotcallerError, format_option, validate_names
from shotcaller.graders.registry import create_grader
from shotcaller.plugins import Plugin
from shotcaller.prompts.task import Task

PRESET_PATHS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}
# The type of each key of a layout. These keys may also stand at the top level, where they apply to every layout.
COLUMN_TYPES = {"input": list, "output": str, "gold": str, "match": str, "context": str}
# The `Task` field and the type of each key that needs no further parsing.
SIMPLE_KEYS = {
    "instruction": ("instruction", str),
    "separator": ("separator", str),
    "frame": ("frame", list),
    "chat": ("uses_chat", bool),
    "multiline": ("is_multiline", bool),
    "stop": ("stops", list),
    "max_new_tokens": ("max_new_tokens", int),
}
TASK_KEYS = ["extends", "layouts", "names", "format", "grader", *COLUMN_TYPES, *SIMPLE_KEYS]
# Overriding a column of an inherited layout also discards the column that was chosen to accompany it.
DEPENDENT_COLUMNS = {"input": "match", "output": "gold"}
FORMAT_PATTERN = re.compile(
    r"(?P<input_prefix>.*?)\{input\}(?P<input_suffix>.*?)(?P<output_prefix> ?)\{output\}\n?", re.DOTALL
)


def load_task(source: str | os.PathLike[str] | Mapping[str, Any], base_directory: Path = Path()) -> Task:
    """Load the task `source`: a preset's name, a task file's path, or a mapping with the keys of a task file.

    A relative path, including one inside a mapping, starts at `base_directory`.
    """
    if not isinstance(source, Mapping):
        return _load_task_file(os.fspath(source), base_directory, ())
    document = {str(key): _convert_to_text(value) for key, value in source.items() if value is not None}
    return _parse_task(document, format_option("task"), base_directory, ())


def _load_task_file(name: str, base_directory: Path, extending_paths: tuple[Path, ...]) -> Task:
    """Load the preset or file `name`. `extending_paths` are the files that extend it, directly or indirectly."""
    path = PRESET_PATHS.get(name) or Path(os.path.abspath(base_directory / os.path.expanduser(name)))
    if not path.is_file():
        if name.lower().endswith((".yaml", ".yml")):
            raise ShotcallerError(f"The task file {path} does not exist.")
        validate_names([name], PRESET_PATHS, "There is no task file or preset")
    if path in extending_paths:
        raise ShotcallerError(f"{path} extends itself.")
    return _parse_task(read_yaml(path), str(path), path.parent, (*extending_paths, path))


def _convert_to_text(value: Any) -> Any:
    """Return `value` as `read_yaml` would, with every scalar as text, so that both are validated by the same code."""
    match value:
        case Mapping():
            return {str(_convert_to_text(key)): _convert_to_text(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_text(item) for item in value]
        case bool():
            return "true" if value else "false"
        case Real():
            return str(value)
        case os.PathLike():
            return os.fspath(value)
    return value


def _parse_task(document: dict[str, Any], origin: str, base_directory: Path, extending_paths: tuple[Path, ...]) -> Task:
    """Build the task that `document` defines. `origin` names the document in error messages."""
    validate_names(document, TASK_KEYS, f"{origin} has the unknown key")
    base_task = Task()
    if "extends" in document:
        base_name = _get_value(document, "extends", str, origin)
        base_task = _load_task_file(base_name, base_directory, extending_paths)

    fields = _parse_simple_keys(document, origin)
    if "format" in document:
        fields |= _parse_format(_get_value(document, "format", str, origin), origin)
    if "names" in document:
        fields["label_names"] = _parse_label_names(document["names"], origin)
    if "grader" in document:
        grader = document["grader"]
        if not callable(grader) and not isinstance(grader, Plugin):
            grader = _get_value(document, "grader", str, origin)
        fields["grader"] = create_grader(grader, base_directory)
    return replace(base_task, layouts=_parse_layouts(document, base_task, origin), **fields)


def _get_value(document: Mapping[str, Any], key: str, expected_type: type, origin: str) -> Any:
    return convert_value(document[key], expected_type, f"`{key}` in {origin}")


def _parse_simple_keys(document: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return the values of the `SIMPLE_KEYS` in `document`, by `Task` field."""
    fields: dict[str, Any] = {}
    for key, (field_name, expected_type) in SIMPLE_KEYS.items():
        if key in document:
            value = _get_value(document, key, expected_type, origin)
            fields[field_name] = [value] if expected_type is list and isinstance(value, str) else value

    frame_length = len(fields.get("frame", ()))
    if frame_length not in (0, 2):
        raise ShotcallerError(
            f"`frame` in {origin} takes two texts, for before and after the demonstrations, got {frame_length}."
        )
    if "" in fields.get("stops", ()):
        raise ShotcallerError(f"`stop` in {origin} must not hold an empty string, got {fields['stops']!r:.80}.")
    if fields.get("max_new_tokens", 1) < 1:
        raise ShotcallerError(f"`max_new_tokens` in {origin} must be at least 1, got {fields['max_new_tokens']}.")
    return fields


def _parse_format(format_text: str, origin: str) -> dict[str, str]:
    """Split `format_text` at its placeholders into the corresponding `Task` fields."""
    match = FORMAT_PATTERN.fullmatch(format_text)
    if not match or format_text.count("{input}") > 1 or format_text.count("{output}") > 1:
        raise ShotcallerError(
            f"`format` in {origin} must hold {{input}} once, and end in {{output}}, got {format_text!r:.80}."
        )
    return match.groupdict()


def _parse_label_names(names: Any, origin: str) -> dict[str, str]:
    """Map each stored answer to its name. If `names` is a list, the stored answers are its indices."""
    if not isinstance(names, dict):
        names = dict(enumerate(convert_value(names, list, f"`names` in {origin}")))
    label_names = {
        str(stored_answer): convert_value(name, str, f"Each of `names` in {origin}")
        for stored_answer, name in names.items()
    }
    # An answer that is already a name maps to itself.
    return {name: name for name in label_names.values()} | label_names


def _parse_layouts(document: dict[str, Any], base_task: Task, origin: str) -> list[dict[str, Any]]:
    """Return the layouts of `document`, or else those of `base_task`, with the top-level column keys applied."""
    layouts = document.get("layouts", base_task.layouts)
    is_list = isinstance(layouts, list | tuple) and all(isinstance(layout, dict) for layout in layouts)
    if not is_list or not layouts:
        raise ShotcallerError(
            f"`layouts` in {origin} must be a list such as [{{input: text, output: label}}], got {layouts!r:.80}."
        )
    discarded_keys = set()
    if "layouts" not in document:
        discarded_keys = {dependent_key for key, dependent_key in DEPENDENT_COLUMNS.items() if key in document}

    parsed_layouts = []
    for layout in layouts:
        validate_names(layout, COLUMN_TYPES, f"A layout in {origin} has the unknown key")
        columns = {key: value for key, value in layout.items() if key not in discarded_keys} | document
        keys = [key for key in COLUMN_TYPES if key in columns]
        parsed_layouts.append({key: _get_value(columns, key, COLUMN_TYPES[key], origin) for key in keys})
    return parsed_layouts
