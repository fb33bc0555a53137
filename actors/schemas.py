"""The columns that the stages store. Their names, types and order are part of the run format."""

from typing import TYPE_CHECKING

import pyarrow as pa

from shotcaller.config.variants import REGRESSION

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.data.pool import Pool
    from shotcaller.data.store import ExampleStore

type Columns = dict[str, pa.DataType]

VARIANT_COLUMNS: Columns = {"method": pa.string(), "seed": pa.int64(), "arm": pa.int64()}
COST_COLUMNS: Columns = {"select_tokens": pa.float64(), "select_microseconds": pa.float64()}
LABEL_COLUMNS: Columns = {"label": pa.string(), "label_probability": pa.float64()}
GRADE_COLUMNS: Columns = {
    "output": pa.string(),
    "answer": pa.string(),
    "gold": pa.string(),
    "correct": pa.bool_(),
    "score": pa.float64(),
    "relaxed": pa.bool_(),
}
COMPLETION_COLUMNS: Columns = {"finish": pa.string(), "output_tokens": pa.int64()}
MESSAGE_FIELDS: Columns = {"role": pa.string(), "content": pa.string()}
FUNCTION_TYPE = pa.struct({"name": pa.string(), "arguments": pa.string()})
TOOL_CALL_FIELDS: Columns = {
    "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": FUNCTION_TYPE})),
    "tool_call_id": pa.string(),
}


def get_id_type(store: ExampleStore) -> pa.DataType:
    """Return the Arrow type of the ids of `store`."""
    return pa.string() if store.has_string_ids else pa.int64()


def build_selection_columns(pool: Pool, *, has_labels: bool) -> Columns:
    """Return the stored attributes of a `Selection` from `pool`, with the label columns if `has_labels` is true."""
    id_list_type = pa.list_(get_id_type(pool.store))
    message_fields = MESSAGE_FIELDS | TOOL_CALL_FIELDS if pool.store.has_tool_calls else MESSAGE_FIELDS
    columns = {
        "demo_ids": id_list_type,
        "scores": pa.list_(pa.float64()),
        "entropy": pa.float64(),
        "prompt": pa.string(),
        "messages": pa.list_(pa.struct(message_fields)),
        "token_ids": pa.list_(pa.int32()),
        "dropped_ids": id_list_type,
        "copies": pa.int64(),
    }
    return columns | LABEL_COLUMNS if has_labels else columns


def build_selection_schema(config: ResolvedConfig, pool: Pool, queries: ExampleStore) -> pa.Schema:
    """Return the schema of the selections that `config` makes from `pool` for `queries`."""
    columns = {"id": get_id_type(queries), "row": pa.int64(), "input": pa.string()}
    if config.seed_count:
        columns |= VARIANT_COLUMNS | COST_COLUMNS
    has_labels = config.settings.labels or any(variant.title == REGRESSION for variant in config.variants)
    columns |= build_selection_columns(pool, has_labels=has_labels)
    columns["prompt_tokens"] = pa.int64()
    if config.settings.likelihood:
        columns["gold_likelihood"] = pa.float64()
    columns["error"] = pa.string()
    return pa.schema(columns)


def build_result_schema(config: ResolvedConfig, pool: Pool, queries: ExampleStore) -> pa.Schema:
    """Return the schema of the graded results: that of `build_selection_schema`, followed by the output's columns."""
    output_columns = GRADE_COLUMNS | COMPLETION_COLUMNS
    if config.settings.generates_on_driver:
        output_columns["whole_output"] = pa.string()
    return pa.schema([*build_selection_schema(config, pool, queries), *output_columns.items()])
