"""Column mappings: which columns supply the fields of an example, and which mapping fits a source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shotcaller.data.cells import MISSING, get_value
from shotcaller.data.templates import get_field_columns
from shotcaller.errors import ShotcallerError, format_option

MAX_VOTING_RECORDS = 20  # in a source with mixed records, the most common mapping among this many is preferred
TASK_ONLY_FIELDS = ("match", "context", "gold")
TASK_KEY_PREFIX = "the task's "
INSTRUCTION_COLUMN = "instruction"  # of Alpaca's records

# Limits on the list of columns in an error message.
MAX_LISTED_RECORDS = 100
MAX_LISTED_COLUMNS = 30
MAX_LISTED_DEPTH = 4


@dataclass(frozen=True)
class ColumnMapping:
    """The column path or template that supplies each field of an example, and the rules for reading answers."""

    inputs: tuple[str, ...]
    output: str | None = None
    id: str | None = None
    group: str | None = None
    match: str | None = None
    context: str | None = None
    gold: str | None = None
    label_names: Mapping[str, str] = field(default_factory=dict)  # from a stored answer to the text that is shown
    splits_lists: bool = False  # an answer that is a list holds several correct answers
    splits_list_text: bool = False  # so does text that spells a list of strings, as in a CSV cell
    stores_record_json: bool = False  # set `Example.record_json`
    requires_output: bool = True  # false for a user's grader, which may read other columns
    is_prediction: bool = False  # the input is a model's output to be graded, and may be blank
    reads_instruction: bool = False  # `INSTRUCTION_COLUMN`, if a record has it, precedes or replaces `input`
    encoding: str | None = None  # of a text file that is not Unicode; None detects it

    @property
    def query_columns(self) -> list[str]:
        """The columns that a query must have."""
        fields = filter(None, [*self.inputs, self.group, self.match, self.context])
        return list(dict.fromkeys(column for source in fields for column in get_field_columns(source)))

    @cached_property
    def required_columns(self) -> dict[str, str]:
        """Each column that a source must have, mapped to the name of the setting or task key that refers to it."""
        input_setting = "prediction" if self.is_prediction else "input"
        fields: list[tuple[str | None, str]] = [(source, input_setting) for source in self.inputs]
        if self.requires_output:
            fields.append((self.output, "gold" if self.is_prediction else "output"))
        fields += [(self.id, "id"), (self.group, "group")]
        fields += [(getattr(self, key), f"{TASK_KEY_PREFIX}{key}") for key in TASK_ONLY_FIELDS]
        return {column: setting for source, setting in fields if source for column in get_field_columns(source)}

    def find_missing_columns(self, records: Sequence[Any]) -> list[str]:
        """Return the required columns that none of `records` has."""
        missing_columns = [column for column in self.required_columns if not _has_column(records, column)]
        if missing_columns and self.reads_instruction and _has_column(records, INSTRUCTION_COLUMN):
            return [column for column in missing_columns if column != "input"]
        return missing_columns

    def count_present_columns(self, records: Sequence[Any]) -> int:
        """Count the required columns that at least one of `records` has."""
        return len(self.required_columns) - len(self.find_missing_columns(records))


def choose_mapping(records: Sequence[Any], mappings: Sequence[ColumnMapping]) -> ColumnMapping:
    """Return the first of `mappings` whose columns `records` all have, or else the one with the most present."""
    for mapping in mappings:
        if not mapping.find_missing_columns(records):
            return mapping
    return max(mappings, key=lambda mapping: mapping.count_present_columns(records))


def resolve_mapping(
    records: Sequence[Mapping[Any, Any]], mappings: Sequence[ColumnMapping], source_name: str
) -> ColumnMapping:
    """Return the one of `mappings` that fits most `records`.

    Raise `ShotcallerError`, which names `source_name` and lists its columns, if a required column is missing.
    """
    votes = Counter(mappings.index(choose_mapping([record], mappings)) for record in records[:MAX_VOTING_RECORDS])
    most_common_index, _ = votes.most_common(1)[0]
    mapping = choose_mapping(records, [mappings[most_common_index], *mappings])
    missing_columns = mapping.find_missing_columns(records)
    if not missing_columns:
        return mapping
    column = missing_columns[0]
    setting = mapping.required_columns[column]
    if not setting.startswith(TASK_KEY_PREFIX):
        setting = format_option(setting)
    raise ShotcallerError(
        f"{source_name} has no column {column!r} ({setting}); its columns are {_format_columns(records)}."
    )


def _has_column(records: Sequence[Any], column: str) -> bool:
    return any(get_value(record, column) is not MISSING for record in records)


def _format_columns(records: Sequence[Mapping[Any, Any]]) -> str:
    paths = [path for record in records[:MAX_LISTED_RECORDS] for path in _list_paths(record, MAX_LISTED_DEPTH)]
    distinct_paths = list(dict.fromkeys(paths))
    names = [repr(path[:60]) for path in distinct_paths[:MAX_LISTED_COLUMNS]]
    if len(distinct_paths) > MAX_LISTED_COLUMNS:
        names.append("...")
    return ", ".join(names)


def _list_paths(record: Mapping[Any, Any], max_depth: int) -> list[str]:
    paths: list[str] = []
    for key, value in record.items():
        if isinstance(value, Mapping) and value and max_depth > 1:
            paths.extend(f"{key}.{path}" for path in _list_paths(value, max_depth - 1))
        else:
            paths.append(str(key))
    return paths
