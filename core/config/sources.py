"""Reads the pool and the queries with the columns that the settings describe."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shotcaller.config.sections import TaskSettings
from shotcaller.config.settings import Settings
from shotcaller.data.chats import CHAT_LAYOUTS
from shotcaller.data.columns import INSTRUCTION_COLUMN, ColumnMapping, choose_mapping
from shotcaller.data.example import Example
from shotcaller.data.formats.frames import iter_frame_records
from shotcaller.data.parsing import parse_example
from shotcaller.data.pool import Pool
from shotcaller.data.readers import is_path, read_examples
from shotcaller.data.store import ExampleStore
from shotcaller.data.templates import get_field_paths, is_template
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.prompts.task import Task


def build_column_mappings(settings: TaskSettings, task: Task, *, has_answers: bool = True) -> list[ColumnMapping]:
    """Return the column mappings to try: those of `task`, with the columns that `settings` name substituted.

    If `settings` name no column, the chat layouts are tried too. Without `has_answers`, no answer column is read.
    """
    chat_layouts = [] if settings.input or settings.output else CHAT_LAYOUTS
    mappings = [_build_mapping(settings, task, dict(layout)) for layout in [*task.layouts, *chat_layouts]]
    if has_answers:
        return mappings
    return [replace(mapping, output=None, gold=None, stores_record_json=False) for mapping in mappings]


def load_pool(source: Any, settings: Settings, *, keep_records: bool = False, query_source: Any = None) -> Pool:
    """Read the pool in `source`. With `keep_records`, each example also holds the user's whole row.

    If `source` is a directory or a glob, the files of `query_source` are excluded from it.
    """
    mappings = build_column_mappings(settings, settings.load_task())
    return Pool(read_examples(source, mappings, keep_records=keep_records, query_source=query_source))


def read_pool(source: Any, settings: Settings, *, keep_records: bool = False, query_source: Any = None) -> Pool:
    """Call `load_pool`, unless `source` is a `Pool`, and validate the size of the pool against `settings`."""
    if isinstance(source, Pool):
        pool = source
    else:
        pool = load_pool(source, settings, keep_records=keep_records, query_source=query_source)
    if len(pool) < settings.shots:
        raise ShotcallerError(f"{pool.name} has {len(pool)} distinct usable rows, too few for {settings.shots} shots.")
    settings.validate_search_size(pool.max_group_size)
    return pool


def read_job_pool(source: Any, settings: Settings, query_source: Any) -> Pool:
    """Read a job's pool without the files of `query_source`, with the records that the user's components receive."""
    keep_records = settings.get_plugin("generator") is not None or _needs_typed_records(source, settings)
    return read_pool(source, settings, keep_records=keep_records, query_source=query_source)


def read_queries(source: Any, settings: Settings, *, is_graded: bool) -> ExampleStore:
    """Read the queries of a job from `source`. If `is_graded`, at least one must have a gold answer."""
    task = settings.load_task()
    mappings = build_column_mappings(settings, task, has_answers=is_graded or settings.likelihood)
    mappings = [replace(mapping, requires_output=not task.grader.is_custom) for mapping in mappings]
    name = str(source) if is_path(source) else "`queries`"
    keep_records = _needs_typed_records(source, settings)
    queries = read_examples(source, mappings, "test", settings.limit, name=name, keep_records=keep_records)
    if all(query.error for query in queries):
        raise ShotcallerError(f"{name} has no usable row: in the first, {queries[0].error}.")
    if is_graded and not any(map(task.grader.can_grade, queries)):
        if any(query.output for query in queries):
            raise ShotcallerError(
                f"The {task.grader.name} grader reads no gold answer in {name}: set {format_option('grader')}."
            )
        raise ShotcallerError(f"{name} has no answers in {mappings[0].output!r}: `shotcaller select` needs none.")
    return queries


def _needs_typed_records(source: Any, settings: Settings) -> bool:
    """Return whether a grader in this process receives the rows of `source`, whose values JSON might change."""
    return settings.get_plugin("grader") is not None and not is_path(source)


def parse_queries(queries: Any, mappings: list[ColumnMapping]) -> list[Example]:
    """Convert `queries`, which are strings, dicts or the rows of a table, with `mappings` that read no answers."""
    if is_path(queries) or isinstance(queries, dict):
        raise ShotcallerError("`select` takes a list of queries: put this one in a list.")
    mappings = [replace(mapping, id=None) for mapping in mappings]
    columns = mappings[0].query_columns
    examples = []
    for index, query in enumerate(iter_frame_records(queries)):
        if query is None or (isinstance(query, float) and math.isnan(query)):
            examples.append(Example(index, error="the query is null"))
        elif not isinstance(query, str):
            examples.append(parse_example(index, query, choose_mapping([query], mappings)))
        elif len(columns) == 1:
            examples.append(parse_example(index, {columns[0]: query}, mappings[0]))
        else:
            raise ShotcallerError(f"With these settings a query is a dict with the keys {columns}, not a string.")
    return examples


def _build_mapping(settings: TaskSettings, task: Task, layout: dict[str, Any]) -> ColumnMapping:
    task_inputs = _split_fields(layout.get("input", "input"))
    inputs = _split_fields(settings.input) if settings.input else task_inputs
    if not inputs or not all(inputs):
        raise ShotcallerError(f"The input, {settings.input or inputs!r}, holds an empty column name.")
    mapping = ColumnMapping(
        inputs=tuple(dict.fromkeys(inputs)),
        output=settings.output or layout.get("output", "output"),
        id=settings.id,
        group=settings.group,
        match=None if settings.input else layout.get("match"),
        context=layout.get("context"),
        gold=None if settings.output else layout.get("gold"),
        label_names=task.label_names,
        splits_lists=task.grader.accepts_alternatives,
        splits_list_text=task.grader.extracts_answer,
        stores_record_json=task.grader.is_custom,
        encoding=settings.encoding,
    )
    if not settings.input and mapping.inputs == ("input",):
        other_fields = filter(None, [mapping.output, mapping.gold, mapping.context])
        is_instruction_used = any(INSTRUCTION_COLUMN in get_field_paths(field) for field in other_fields)
        mapping = replace(mapping, reads_instruction=not is_instruction_used)
    replaced_inputs = task_inputs if settings.input else []
    for query_field in filter(None, [*mapping.inputs, mapping.group, mapping.match, mapping.context]):
        for answer_field in filter(None, [mapping.output, mapping.gold]):
            if _leaks_answer(query_field, answer_field, replaced_inputs):
                raise ShotcallerError(
                    f"{query_field!r} holds the output, {answer_field!r}, which would show each query its answer."
                )
    return mapping


def _split_fields(fields: str | Sequence[str]) -> Sequence[str]:
    if not isinstance(fields, str):
        return fields
    return [fields] if is_template(fields) else [name.strip() for name in fields.split(",")]


def _leaks_answer(query_field: str, answer_field: str, replaced_inputs: Sequence[str]) -> bool:
    """Return whether `query_field` exposes `answer_field`. `replaced_inputs` are the task's, if `input` is set.

    An answer's template may read a column that the query shows, such as the options of a question, and two templates
    may split one column between them.
    """
    answer_paths = get_field_paths(answer_field)
    exposed_paths: set[str] = set()
    for query_path in get_field_paths(query_field):
        exposed_paths.update(path for path in answer_paths if not query_path or f"{path}.".startswith(f"{query_path}."))
    if replaced_inputs and exposed_paths.difference(*map(get_field_paths, replaced_inputs)):
        return True
    splits_column = is_template(query_field) and is_template(answer_field)
    return bool(exposed_paths) and exposed_paths == answer_paths and not splits_column
