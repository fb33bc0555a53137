"""Converts one record to an example."""

import json
from typing import Any

from shotcaller.data.cells import (
    MAX_CELL_LENGTH,
    MISSING,
    NESTING_ERROR,
    RECORD_TYPES,
    ClassIndex,
    InvalidRecord,
    convert_for_json,
    format_list_items,
    format_value,
    get_value,
    parse_string_list,
    remove_class_names,
)
from shotcaller.data.chats import find_tool_call_content
from shotcaller.data.columns import INSTRUCTION_COLUMN, ColumnMapping
from shotcaller.data.example import Example, ExampleId, prepend_text
from shotcaller.data.templates import is_template, render_template
from shotcaller.errors import InvalidRowError


def parse_example(example_id: ExampleId, record: Any, mapping: ColumnMapping) -> Example:
    """Return the example with `example_id` that `mapping` extracts from `record`.

    An invalid record does not raise: its example has only an `id` and an `error`.
    """
    if isinstance(record, InvalidRecord):
        return Example(example_id, error=record.reason)
    if not isinstance(record, RECORD_TYPES):
        return Example(example_id, error=f"it is {type(record).__name__}, not a record with named fields")
    try:
        return _build_example(example_id, record, mapping)
    except InvalidRowError as error:
        return Example(example_id, error=str(error))
    except RecursionError:
        return Example(example_id, error=f"it is {NESTING_ERROR}")


def _build_example(example_id: ExampleId, record: Any, mapping: ColumnMapping) -> Example:
    if mapping.is_prediction:
        input_text = _read_prediction(record, mapping.inputs[0])
    elif mapping.reads_instruction and get_value(record, INSTRUCTION_COLUMN) is not MISSING:
        input_text = _read_instructed_input(record, mapping.inputs[0])
    else:
        input_text = _read_input(record, mapping.inputs)
    answers = _read_answers(record, mapping.output, mapping)
    output = answers[0] if answers else None
    group = _read_group(record, mapping.group) if mapping.group else None
    match = _read_input(record, (mapping.match,)) if mapping.match else None
    context = _read_context(record, mapping.context) if mapping.context else None
    gold = None
    if mapping.gold:
        gold = _format_gold(_read_answers(record, mapping.gold, mapping))
    elif len(answers) > 1:
        gold = _format_gold(answers)
    record_json = None
    if mapping.stores_record_json:
        record_json = json.dumps(dict(record), default=convert_for_json, skipkeys=True)
    tool_call_content = None
    if mapping.output and output and output.startswith(('{"name": ', '[{"name": ')):
        tool_call_content = find_tool_call_content(record, mapping.output)
    return Example(example_id, input_text, output, group, None, match, context, gold, record_json, tool_call_content)


def _read_field(record: Any, field: str) -> str | None:
    """Return the text of the column path or template `field`, or None if the cell is missing or null."""
    # This runs for every cell, so the first test spares plain column names a call.
    value = render_template(field, record) if "{" in field and is_template(field) else get_value(record, field)
    try:
        text = value if type(value) is str and value.isascii() else format_value(value)
    except UnicodeError:
        raise InvalidRowError(f"{field!r:.80} is not valid Unicode text") from None
    if text and len(text) > MAX_CELL_LENGTH:
        raise InvalidRowError(f"{field!r:.80} has {len(text):,} characters, and the limit is {MAX_CELL_LENGTH:,}")
    return text


def _read_input(record: Any, fields: tuple[str, ...]) -> str:
    """Return the text of a single field, or one line with the name and text of each of several `fields`."""
    lines = []
    for field in fields:
        text = _read_field(record, field)
        if text is None:
            raise InvalidRowError(f"{field!r} is missing")
        if text.strip():  # one of several columns may be blank, such as an optional context
            lines.append(text if len(fields) == 1 else f"{field}: {text}")
    if not lines:
        raise InvalidRowError(f"{fields[0]!r:.80} is empty")
    return "\n".join(lines)


def _read_instructed_input(record: Any, field: str) -> str:
    """Return the instruction of `record` and the text of `field`, either of which may be blank."""
    instruction = _read_field(record, INSTRUCTION_COLUMN) or ""
    return prepend_text(instruction, _read_field(record, field) or "") or _read_input(record, (field,))


def _remove_class_names(record: Any) -> dict[Any, Any]:
    return {column: remove_class_names(value) for column, value in record.items()}


def _read_prediction(record: Any, field: str) -> str:
    if isinstance(get_value(record, field), list):
        # Only the `grade` command reads predictions.
        raise InvalidRowError(f"{field!r} holds a list: name one output, as in --prediction {field}.0")
    return _read_field(record, field) or ""


def _read_group(record: Any, field: str) -> str:
    if isinstance(get_value(record, field), ClassIndex):
        record = _remove_class_names(record)  # a query that is a dict has only the number
    group = (_read_field(record, field) or "").strip()
    if not group:
        raise InvalidRowError(f"its group, {field!r}, is empty")
    return group


def _read_context(record: Any, field: str) -> str:
    context = _read_field(record, field)
    if context is None:
        raise InvalidRowError(f"{field!r} is missing")
    return context


def _read_answers(record: Any, field: str | None, mapping: ColumnMapping) -> list[str]:
    """Return the correct answers in `field`, translated by `mapping.label_names`. An empty cell has none."""
    if not field:
        return []
    if mapping.label_names:
        record = _remove_class_names(record)  # the task's names replace those of the data set
    text = _read_field(record, field)
    if not text or not text.strip():
        return []
    answers = [text]
    if mapping.splits_lists and text.startswith("["):
        items = None if is_template(field) else format_list_items(get_value(record, field))
        if not items and mapping.splits_list_text:
            items = parse_string_list(text)
        answers = items or answers
    if not mapping.label_names:
        return answers
    for answer in answers:
        if answer.strip() not in mapping.label_names:
            raise InvalidRowError(f"its answer, {answer!r:.40}, is not among the task's names")
    return [mapping.label_names[answer.strip()] for answer in answers]


def _format_gold(answers: list[str]) -> str:
    """Return several `answers` as a JSON list, a single one as it is, and none as an empty string."""
    return json.dumps(answers, ensure_ascii=False) if len(answers) > 1 else "".join(answers)
