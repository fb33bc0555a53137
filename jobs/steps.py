"""The steps of a run. Each one records its inputs in a manifest before its stage runs, and its outcome afterwards."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow.compute as pc

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.stage import Stage
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.generators.base import UNAVAILABLE
from shotcaller.graders.base import GRADING_VERSION
from shotcaller.iteration import map_in_threads
from shotcaller.jobs.executors import LOCAL, RAY
from shotcaller.jobs.inputs import Inputs, build_auto_choice_inputs, build_encoding_inputs
from shotcaller.jobs.reports.summary import count_near_duplicates, get_package_versions, summarize_pool
from shotcaller.jobs.stages import JobStages, build_regrading_stage
from shotcaller.runtime import ModelRuntime

logger = logging.getLogger(__name__)


def prepare_selection(stages: JobStages, inputs: Inputs) -> Stage:
    """Run the stages that selection depends on, and return the selection stage, whose inputs begin with `inputs`."""
    selections = stages.store.selections
    # The rows that an earlier attempt excluded stay excluded, or the selections would come from two different pools.
    known_errors = dict(selections.manifest.unencoded_rows) if selections.has_work else {}
    errors = stages.encode_pool(known_errors)
    inputs = inputs | build_encoding_inputs(stages.config, errors)
    if stages.config.trained_variants:
        stages.preparer.train_retrievers()
    settings = _serialize_settings(stages)
    auto_evidence = None
    if stages.config.auto_variant:
        race = stages.store.race
        race.validate_inputs(inputs)
        race.update_manifest(inputs=inputs, derived_settings=stages.config.derived_settings)
        auto_evidence = stages.preparer.choose_method(race)
        inputs |= build_auto_choice_inputs(auto_evidence)
    selections.validate_inputs(inputs)
    selections.update_manifest(
        inputs=inputs,
        derived_settings=stages.config.derived_settings,
        unencoded_rows=list(errors.items()),
        auto_evidence=auto_evidence,
    )
    pool_summary = summarize_pool(stages.pool_index.pool)
    near_duplicates = count_near_duplicates(stages.pool_index.pool, stages.queries)

    def finish_selections() -> None:
        selections.finish(
            is_graded=False,
            settings=settings,
            stage_stats=stages.stats,
            versions=_get_versions(stages.config),
            pool_summary=pool_summary,
            near_duplicates=near_duplicates,
        )

    return stages.build_selection_stage(finish_selections)


def can_select_and_generate_together(config: ResolvedConfig) -> bool:
    """Return whether the worker that selects can also generate, which saves starting one and loading the model."""
    return config.settings.engine == "transformers" and config.shares_engine


def generate_results(
    stages: JobStages, inputs: Inputs, *, has_mixed_grades: bool, preceding_stages: Sequence[Stage] = ()
) -> None:
    """Run `preceding_stages`, and then answer and grade the selections that have no final result.

    If `has_mixed_grades`, another grader graded the results that are already stored.
    """
    config = stages.config
    selections = stages.store.selections
    results = stages.store.results
    if not results.has_answers:
        results.clear()  # at most a copy of the selections, or failed requests
    results.update_manifest(
        inputs=inputs,
        derived_settings=config.derived_settings,
        is_graded=True,
        is_finished=False,
        all_requests_failed=False,
        grader_name=None if has_mixed_grades else config.task.grader.name,
        grading_version=GRADING_VERSION,
    )
    stages.executor.run_stages([*preceding_stages, stages.build_generation_stage()])
    outcomes = _count_request_outcomes(results) if config.settings.generates_on_driver else None
    results.finish(
        settings=_serialize_settings(stages),
        stage_stats=selections.manifest.stage_stats | stages.stats,
        unavailable_count=outcomes["unavailable"] if outcomes else 0,
        all_requests_failed=outcomes is not None and not outcomes["answered"],
        pool_summary=selections.manifest.pool_summary,
        near_duplicates=selections.manifest.near_duplicates,
        auto_evidence=selections.manifest.auto_evidence,
        variants=[variant.to_manifest() for variant in config.seeded_variants],
        seed_count=config.seed_count,
        versions=_get_versions(config),
    )


def copy_selections(store: RunStore) -> None:
    """Make the selections in `store` its results."""
    store.results.clear()
    store.results.copy_manifest(store.selections)
    copy_partition = partial(store.results.copy_partition, store.selections)
    list(map_in_threads(copy_partition, store.selections.partitions))
    store.results.finish()


def regrade_stored_results(
    config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, queries: ExampleStore, results: StageStore
) -> None:
    """Replace the grades in the finished stage `results` with those of the grader of `config`."""
    grader_name = config.task.grader.name
    logger.warning("Grading the stored outputs with %s.", grader_name)
    results.update_manifest(grader_name=None)  # until the end, the partitions have the grades of two graders
    try:
        LocalExecutor(runtime, shows_progress=False).run_stages([build_regrading_stage(config, pool, queries, results)])
    finally:
        results.finish()  # every output is still stored, whichever grade it has
    settings = results.manifest.settings | {"grader": config.settings.grader}
    results.update_manifest(grader_name=grader_name, grading_version=GRADING_VERSION, settings=settings)


def _count_request_outcomes(results: StageStore) -> Counter[str]:
    """Count the `results` that the generator answered, and those that were unavailable and can be retried."""
    outcomes = Counter(answered=0, unavailable=0)
    for table in results.read_tables(["finish"]):
        # A result that failed permanently has no finish reason.
        finished_count = len(table) - table["finish"].null_count
        unavailable_count = len(table.filter(pc.field("finish") == UNAVAILABLE))
        outcomes.update(answered=finished_count - unavailable_count, unavailable=unavailable_count)
    return outcomes


def _serialize_settings(stages: JobStages) -> dict[str, Any]:
    """Return the resolved settings of `stages`, with the executor that runs them."""
    return stages.config.settings.to_dict() | {"executor": LOCAL if stages.executor.is_local else RAY}


def _get_versions(config: ResolvedConfig) -> dict[str, str]:
    return get_package_versions() | {"model": config.checkpoint.fingerprint}
