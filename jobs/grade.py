"""Grades outputs that were generated elsewhere. It needs no model and no Ray."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from shotcaller.actors.schemas import GRADE_COLUMNS, get_id_type
from shotcaller.config.settings import Settings
from shotcaller.config.sources import build_column_mappings
from shotcaller.data.example import Example
from shotcaller.data.readers import read_examples
from shotcaller.data.store import CHUNK_ROWS, ExampleStore
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.manifest import RUN_FORMAT
from shotcaller.execution.repair import repair_manifest
from shotcaller.execution.stage import Record, Stage, Worker
from shotcaller.execution.store import RunStore
from shotcaller.graders.finish_reasons import REFUSED, STOPPED, parse_finish_reason
from shotcaller.graders.stops import find_output_end
from shotcaller.jobs.inputs import GRADED_FILE_KEY
from shotcaller.jobs.output_files import SUMMARY_FILE_NAME, reserve_output_files
from shotcaller.jobs.reports.summary import (
    Summary,
    count_grades,
    get_package_versions,
    remove_summary,
    write_summary,
)
from shotcaller.prompts.control_tokens import remove_word_joiners
from shotcaller.prompts.task import Task
from shotcaller.resources import WorkEstimate
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

FINISH_REASON_COLUMNS = ("finish", "finish_reason")
FAILED_FINISH_REASONS = ("abort", "error", "unavailable")


class GradeWorker(Worker):
    """Grades `examples`, whose `input` is a model's output. Each output ends where `run` would have ended a chat's."""

    def __init__(self, examples: ExampleStore, task: Task, stop: str | Sequence[str] | None) -> None:
        self.examples = examples
        self.task = task
        self.stops = [stop] if isinstance(stop, str) else stop or task.get_default_stops(is_chat=True)
        self.schema = pa.schema(
            {
                "id": get_id_type(examples),
                "row": pa.int64(),
                **GRADE_COLUMNS,
                "finish": pa.string(),
                "error": pa.string(),
            }
        )

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the graded records of the examples at `indices`."""
        examples = self.examples.fetch_examples(indices)
        yield [self._grade_example(index, example) for index, example in zip(indices, examples, strict=True)]

    def build_error_records(self, indices: Sequence[int], message: str) -> list[Record]:
        """Return records that count the examples at `indices` as wrong, with the error `message`."""
        examples = [example._replace(error=message) for example in self.examples.fetch_examples(indices)]
        return [self._grade_example(index, example) for index, example in zip(indices, examples, strict=True)]

    def _grade_example(self, index: int, example: Example) -> Record:
        columns = json.loads(example.record_json or "{}")
        reported_reason = next((columns[name] for name in FINISH_REASON_COLUMNS if name in columns), None)
        if reported_reason in FAILED_FINISH_REASONS and not example.error:
            example = example._replace(error=f"its finish reason is {reported_reason!r}")
        finish_reason = parse_finish_reason(reported_reason)
        output_end = find_output_end(example.input, self.stops, self.task.demonstration_marker)
        if output_end is not None and finish_reason != REFUSED:
            finish_reason = STOPPED
        output = None if example.error else remove_word_joiners(example.input[:output_end])
        grade = self.task.grader.grade_output(output, example, finish_reason)
        return {
            "id": example.id,
            "row": index,
            "output": example.input,
            **grade.to_columns(),
            "finish": finish_reason,
            "error": example.error or grade.error,
        }


def grade_file(
    file: str, prediction_column: str, gold_column: str | None, settings: Settings, output_directory: Location
) -> Summary:
    """Grade `prediction_column` of `file` against `gold_column`, by default the task's, and return the summary."""
    task = settings.load_task()
    task.grader.load_function()
    examples = _read_predictions(file, prediction_column, gold_column, settings, task)
    task = replace(task, grader=task.grader.with_labels(examples))
    with acquire_lease(output_directory) as lease:
        store = RunStore(output_directory, lease)
        reserve_output_files(lease, [SUMMARY_FILE_NAME])
        if not store.selections.directory.exists():
            repair_manifest(store.results)
        _validate_not_a_run(store)
        inputs = {GRADED_FILE_KEY: examples.digest}
        store.results.validate_inputs(inputs)
        remove_summary(lease)
        store.results.clear()  # the grader may have changed
        store.results.update_manifest(inputs=inputs, is_graded=True)
        stage = Stage(
            name="grade",
            store=store.results,
            create_worker=lambda _: GradeWorker(examples, task, settings.stop),
            estimate=WorkEstimate(len(examples), seconds_per_row=0, max_batch_size=CHUNK_ROWS),
            requirements=None,
            partition_size=CHUNK_ROWS,
        )
        LocalExecutor(ModelRuntime(), shows_progress=False).run_stages([stage])
        store.results.finish()
        summary = {
            "format": RUN_FORMAT,
            **count_grades(store.results),
            "settings": {
                "file": file,
                "prediction": prediction_column,
                "gold": gold_column,
                "task": settings.task,
                "grader": task.grader.name,
            },
            "versions": get_package_versions(),
        }
        write_summary(lease, summary)
    return summary


def _read_predictions(
    file: str, prediction_column: str, gold_column: str | None, settings: Settings, task: Task
) -> ExampleStore:
    """Read `file` into examples whose `input` is the prediction and whose `output` is the gold answer."""
    mappings = [
        replace(
            mapping,
            inputs=(prediction_column,),
            output=gold_column or mapping.gold or mapping.output,
            gold=None,
            match=None,
            context=None,
            is_prediction=True,
            stores_record_json=True,
            requires_output=not task.grader.is_custom,
        )
        for mapping in build_column_mappings(settings, task)
    ]
    if any(mapping.output == prediction_column for mapping in mappings):
        raise ShotcallerError(
            f"{prediction_column!r} would be graded against itself: name the gold answers with {format_option('gold')}."
        )
    return read_examples(file, mappings, limit=settings.limit)


def _validate_not_a_run(store: RunStore) -> None:
    """Raise if the directory of `store` has the output of any command other than `grade`."""
    manifest = store.results.manifest
    has_other_results = bool(manifest.inputs) and GRADED_FILE_KEY not in manifest.inputs
    if has_other_results or store.selections.directory.exists():
        raise ShotcallerError(f"{store.directory} holds a run: choose another {format_option('out')}.")
