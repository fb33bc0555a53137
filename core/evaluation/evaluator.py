"""Turns selections into graded results."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from shotcaller.data.example import Example
from shotcaller.execution.stage import Record
from shotcaller.generators.base import UNAVAILABLE, Completion, Failure, Generator, Outcome, SamplingParams
from shotcaller.graders.base import Grade
from shotcaller.graders.finish_reasons import STOPPED
from shotcaller.pipeline.selection import Selection

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.runtime import ModelRuntime


class SelectionEvaluator:
    """Generates and grades the outputs of selection records. Equal prompts are generated once.

    `generator` may be None if every selection already has a label, or if nothing is generated.
    """

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, generator: Generator | None = None) -> None:
        self.completion_count = 0  # of the completions that `generator` has returned
        self._generator = generator
        # A user's generator can read the demonstrations' other columns, which the prompt does not show.
        self._requests_depend_on_ids = config.settings.get_plugin("generator") is not None
        self._grader = config.task.grader
        self._params_by_variant = [
            SamplingParams.from_config(config.apply_variant(variant), runtime) for variant in config.seeded_variants
        ]

    def evaluate_selections(self, pairs: Sequence[tuple[Record, Example]]) -> Iterator[Record]:
        """Add the result columns to each selection record of `pairs`, in place, and yield it as soon as it has them.

        Each pair is a selection record and its query.
        """
        for record, query in pairs:
            if record["error"]:
                yield self._store_outcome(record, query, Failure(record["error"]))
            elif _has_label(record):
                yield self._store_outcome(record, query, Completion(record["label"], STOPPED, 0))
        for params, groups in self.group_requests([record for record, _ in pairs]).items():
            assert self._generator is not None
            requests = [Selection.from_record(pairs[indices[0]][0]) for indices in groups]
            for request_index, outcome in self._generator.generate(requests, params):
                self.completion_count += isinstance(outcome, Completion)
                for index in groups[request_index]:
                    yield self._store_outcome(*pairs[index], outcome)

    def group_requests(self, records: Sequence[Record]) -> dict[SamplingParams, list[list[int]]]:
        """Return the indices of the `records` that need generation, by sampling parameters and then by prompt."""
        groups: dict[SamplingParams, dict[Hashable, list[int]]] = {}
        for index, record in enumerate(records):
            if not record["error"] and not _has_label(record):
                params = self._params_by_variant[record.get("arm", 0)]
                demo_ids = tuple(record["demo_ids"]) if self._requests_depend_on_ids else ()
                prompt_key = (record["prompt"], tuple(record["token_ids"]), demo_ids)
                groups.setdefault(params, {}).setdefault(prompt_key, []).append(index)
        return {params: list(indices_by_prompt.values()) for params, indices_by_prompt in groups.items()}

    def regrade_result(self, record: Record, query: Example) -> Record:
        """Return the stored result `record` of `query` with the grade of the current grader."""
        grade = self._grade_record(record, query)
        if record["output"] is None:  # the row keeps the error that explains why it has no output
            return record | {"gold": grade.gold}
        return record | grade.to_columns()

    def _store_outcome(self, record: Record, query: Example, outcome: Outcome) -> Record:
        if isinstance(outcome, Failure):
            record.update(self._grader.grade_output(None, query).to_columns())
            record["error"] = outcome.reason
            record["finish"] = UNAVAILABLE if outcome.is_retryable else None
            record["output_tokens"] = 0
            return record
        record["output"] = outcome.output
        record["whole_output"] = outcome.whole_output
        record["finish"] = outcome.finish_reason
        record["output_tokens"] = outcome.output_token_count
        if outcome.prompt_token_count:
            record["prompt_tokens"] = outcome.prompt_token_count
        record.update(self._grade_record(record, query).to_columns())
        return record

    def _grade_record(self, record: Record, query: Example) -> Grade:
        starts_in_reasoning = not _has_label(record) and self._params_by_variant[0].starts_in_reasoning
        return self._grader.grade_output(
            record["output"], query, record["finish"], starts_in_reasoning=starts_in_reasoning
        )


def _has_label(record: Record) -> bool:
    """Return whether selection has already predicted the output of `record`."""
    return record.get("label") is not None
