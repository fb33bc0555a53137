"""A resumable job, which the command line and `shotcaller.evaluate` both run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any, Self

from shotcaller.config.files import format_config
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.settings import AUTO, COMPARED_SETTINGS, Settings
from shotcaller.config.variants import MethodVariant
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.lease import DirectoryLease, acquire_lease
from shotcaller.execution.repair import remove_damaged_files, repair_manifest
from shotcaller.execution.stage import Executor
from shotcaller.execution.store import RunStore
from shotcaller.hashing import hash_values
from shotcaller.imports import require_module
from shotcaller.jobs import steps
from shotcaller.jobs.copy_version import report_shown_copies, validate_copy_version
from shotcaller.jobs.costs import count_remaining_requests, estimate_encoding_seconds, estimate_run_seconds
from shotcaller.jobs.executors import (
    RAY,
    ExecutorChoice,
    JobProfile,
    choose_engine,
    choose_executor,
    count_gpu_workers,
    detect_local_hardware,
    get_hardware,
    get_required_executor,
    open_executor,
)
from shotcaller.jobs.inputs import Inputs, build_generation_inputs, build_selection_inputs
from shotcaller.jobs.output_files import (
    AUTO_CONFIG_NAME,
    PAGE_FILE_NAME,
    SUMMARY_FILE_NAME,
    reserve_output_files,
    write_output_file,
)
from shotcaller.jobs.ray_executor.session import uses_cluster
from shotcaller.jobs.reports.comparison import compare_methods, summarize_comparison
from shotcaller.jobs.reports.summary import (
    Summary,
    remove_summary,
    summarize_pool,
    summarize_run,
    validate_any_succeeded,
    write_summary,
)
from shotcaller.jobs.resume import ResumePlan, RunState, plan_resume, read_stored_defaults
from shotcaller.jobs.stages import JobStages
from shotcaller.prepare.preparer import INDEX_SCRATCH_NAME
from shotcaller.resolve import resolve_config
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

logger = logging.getLogger(__name__)


def require_engine_module(settings: Settings, *, is_generating: bool) -> None:
    """Raise if the package of the engine of `settings` is needed and not installed. Auto always generates."""
    if settings.is_hosted and (is_generating or settings.select == AUTO):
        require_module("openai", "openai")
    if settings.engine == "vllm" and is_generating:
        require_module("vllm", "vllm")


class Job:
    """Selects from `pool` for `queries`, and stores the results in `output_directory`.

    Entering the job resolves `config`, and leaving it closes its executor. `variants` and `seed_count` make it a
    comparison. Several jobs can share an `executor` and its `runtime`, which the caller then closes.

    Ray's workers cannot write to an `output_directory` in memory. If Ray is required, a temporary directory replaces it
    until the job is closed.
    """

    config: ResolvedConfig

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        queries: ExampleStore | None,
        output_directory: Location | None,
        *,
        variants: Sequence[MethodVariant] = (),
        seed_count: int | None = None,
        executor: Executor | None = None,
        runtime: ModelRuntime | None = None,
        shows_progress: bool = True,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.queries = queries
        self.output_directory = output_directory
        self.runtime = runtime or ModelRuntime()
        self._variants = variants
        self._seed_count = seed_count
        self._executor = executor
        self._shows_progress = shows_progress
        self._is_in_memory = output_directory is not None and output_directory.is_in_memory
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._open_required_executor()
            self._resolve_config()
        except BaseException:
            self._exit_stack.close()
            raise
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    @property
    def executor(self) -> Executor:
        """The job's executor. If none was chosen yet, it is chosen as for a small job."""
        return self._executor or self._choose_executor(JobProfile())

    def run(
        self, is_graded: bool = True, *, on_summary: Callable[[Summary, Location], None] | None = None
    ) -> tuple[Summary, Location]:
        """Do the work that the output directory lacks, and return the summary and the directory of its rows.

        Unless `is_graded`, stop after selection. Raise `ShotcallerError` if every query failed, but first pass the
        same two values to `on_summary`.
        """
        require_engine_module(self.settings, is_generating=is_graded)
        if is_graded or self.config.auto_variant:
            self.config.validate_evaluation()
        assert self.output_directory
        selection_inputs, inputs = self._resolve_inputs(is_graded=is_graded)
        with acquire_lease(self.output_directory) as lease:
            store = RunStore(self.output_directory, lease)
            plan = self._plan_resume(store, inputs, is_graded=is_graded)
            if plan.is_complete:
                logger.warning("%s already holds this run.", self.output_directory)
            else:
                self._run_steps(plan, store, selection_inputs, inputs)
            if plan.needs_regrading:
                remove_summary(lease)
                steps.regrade_stored_results(self.config, self.runtime, self.pool, self._get_queries(), store.results)
            if plan.reports_selections:
                reported_stage = store.selections
                summary = _add_executor(summarize_run(reported_stage))
            else:
                reported_stage = store.results
                summary = _add_executor(self._summarize_results(store))
                write_summary(lease, summary)
            self._write_auto_config(summary, lease)
        if on_summary:
            on_summary(summary, reported_stage.directory)
        validate_any_succeeded(summary)
        return summary, reported_stage.directory

    def run_dry(self) -> dict[str, int]:
        """Return the requests and tokens that generation still needs. The selections are stored for the real run."""
        require_engine_module(self.settings, is_generating=False)
        assert self.output_directory
        selection_inputs, inputs = self._resolve_inputs(is_graded=True)
        with acquire_lease(self.output_directory) as lease:
            store = RunStore(self.output_directory, lease)
            self._plan_resume(store, inputs, is_graded=True)
            if not store.selections.is_finished:
                if self.config.auto_variant:
                    raise ShotcallerError(
                        f"{format_option('select', AUTO)} has to generate to choose, up to {self.settings.budget:,} "
                        f"times ({format_option('budget')}): make a dry run with one retriever, which costs about as "
                        "much for the queries."
                    )
                stages = self._create_run_stages(ResumePlan(needs_selection=True), store)
                stages.executor.run_stages([steps.prepare_selection(stages, selection_inputs)])
            auto_evidence = store.selections.manifest.auto_evidence
            config = self.config.apply_auto_choice(auto_evidence) if auto_evidence else self.config
            return count_remaining_requests(config, self.runtime, self.pool, store)

    def build_index(self) -> dict[str, Any]:
        """Encode the rows of the pool that the index lacks, and return the pool's summary and the statistics."""
        # Jobs may share an index, so the lease covers only this pool's scratch files, which a later attempt removes.
        job_name = hash_values(self.config.get_selection_inputs(self.pool))
        scratch_directory = self.config.index_root / INDEX_SCRATCH_NAME / job_name
        with acquire_lease(scratch_directory) as lease:
            if not self._executor:
                seconds = estimate_encoding_seconds(self.config, self.runtime, self.pool)
                self._choose_executor(JobProfile(estimated_seconds=seconds, follows_crash=lease.follows_crash))
            stages = self.create_stages(RunStore(scratch_directory, lease))
            stages.encode_pool()
        return {"pool": summarize_pool(stages.pool_index.pool), **stages.stats["encode"]}

    def create_stages(self, store: RunStore) -> JobStages:
        """Return the job's stages, with their output in `store`."""
        return JobStages(self.config, self.runtime, self.pool, self.queries, self.executor, store)

    def _open_required_executor(self) -> None:
        """Open the executor if it does not depend on the job's size, since a cluster's hardware shapes the config."""
        if not self._executor and (choice := get_required_executor(self.settings, is_in_memory=self._is_in_memory)):
            self._open_executor(choice)
        if self._is_in_memory and not self.executor.is_local:
            temporary_directory = self._exit_stack.enter_context(TemporaryDirectory(prefix="shotcaller-"))
            self.output_directory = Location.parse(temporary_directory)

    def _choose_executor(self, profile: JobProfile) -> Executor:
        """Open the executor for a job with `profile` and this machine's GPUs."""
        checkpoint = self.config.checkpoint
        gpu_worker_count = count_gpu_workers(checkpoint.device, checkpoint.gpu_count)
        return self._open_executor(choose_executor(self.settings, replace(profile, gpu_worker_count=gpu_worker_count)))

    def _open_executor(self, choice: ExecutorChoice) -> Executor:
        executor_context = open_executor(
            self.settings, self.runtime, self.output_directory, choice=choice, shows_progress=self._shows_progress
        )
        self._executor = self._exit_stack.enter_context(executor_context)
        return self._executor

    def _resolve_config(self) -> None:
        """Resolve `config` and `pool`, and check that every node can reach the job's storage."""
        settings = self.settings
        executor = self._executor
        if executor and not executor.is_local and uses_cluster():
            # A wrong model name should fail before the job waits for a GPU node.
            Checkpoint.inspect(settings.model, trust_remote_code=settings.trust_remote_code)
        self.config, self.pool = resolve_config(
            settings,
            self.pool,
            self.runtime,
            hardware=get_hardware(executor, settings) if executor else detect_local_hardware(settings),
            variants=self._variants,
            seed_count=self._seed_count,
            stored_defaults=read_stored_defaults(self.output_directory) if self.output_directory else {},
        )
        if executor and self.output_directory:
            executor.validate_shared_directory(self.output_directory, "out")
        if executor and (self.config.embedding_types or self.config.trained_variants):
            executor.validate_shared_directory(self.config.index_root, "index")
        if self.pool.skipped_count:
            logger.warning(self.pool.describe_skipped())
        for notice in self.config.notices:
            logger.warning(notice)
        resolved_values = self.config.settings.to_dict()
        assignments = [f"{name}={value!r}" for name, value in resolved_values.items() if value is not None]
        logger.info("Settings: %s.", ", ".join(assignments))

    def _resolve_inputs(self, *, is_graded: bool) -> tuple[Inputs, Inputs]:
        """Return the inputs of selection and of the whole job. If `is_graded`, first resolve the engine of `config`."""
        queries = self._get_queries()
        selection_inputs = build_selection_inputs(self.config, self.pool, queries)
        if not is_graded:
            return selection_inputs, selection_inputs
        is_local = self._executor is not None and self._executor.is_local
        engine = choose_engine(self.settings, self.config.checkpoint.device, is_local=is_local)
        self.config = self.config.replace_settings(engine=engine)
        return selection_inputs, selection_inputs | build_generation_inputs(self.config, self.pool, queries)

    def _plan_resume(self, store: RunStore, inputs: Inputs, *, is_graded: bool) -> ResumePlan:
        """Validate and repair `store`, and return what a job with `inputs` has left to do there."""
        reserve_output_files(store.lease, self._list_output_names())
        for stage in (store.results, store.race):
            repair_manifest(stage, is_paid=self.settings.generates_on_driver)
        lost_selections = repair_manifest(store.selections)
        grader = self.config.task.grader if is_graded else None
        plan = plan_resume(RunState.from_store(store), inputs, grader)  # rejects another job's directory

        # A job that only selects has not validated its generator against that of the stored results.
        has_paid_results = store.results.has_answers and (self.settings.generates_on_driver or not is_graded)
        lost_results = remove_damaged_files(store.results, is_paid=has_paid_results)
        lost_selections |= remove_damaged_files(store.selections)
        if lost_results:
            remove_summary(store.lease)
        if lost_results or lost_selections:
            plan = plan_resume(RunState.from_store(store), inputs, grader)
            plan = replace(plan, needs_selection=plan.needs_selection or lost_selections)
        if plan.needs_selection:
            remove_damaged_files(store.race, is_paid=self.settings.generates_on_driver)
            for stage in (store.selections, store.results):
                validate_copy_version(stage, self.pool, self._get_queries())
        else:
            finished_stage = store.selections if store.selections.is_finished else store.results
            report_shown_copies(finished_stage, self.pool, self._get_queries())
        return plan

    def _list_output_names(self) -> list[str]:
        """Return the names of the files that `run` writes beside the directories of its stages."""
        names = [SUMMARY_FILE_NAME]
        if self.config.seed_count:
            names.append(PAGE_FILE_NAME)
        if self.config.auto_variant:
            names.append(AUTO_CONFIG_NAME)
        return names

    def _create_run_stages(self, plan: ResumePlan, store: RunStore) -> JobStages:
        """Return the stages for `plan`, choosing their executor if the job has none yet."""
        if not self._executor:
            profile = JobProfile(
                uses_vllm=plan.needs_generation and self.config.settings.engine == "vllm",
                estimated_seconds=estimate_run_seconds(self.config, self.runtime, self.pool, self._get_queries(), plan),
                follows_crash=store.lease.follows_crash,
            )
            self._choose_executor(profile)
        return self.create_stages(store)

    def _run_steps(self, plan: ResumePlan, store: RunStore, selection_inputs: Inputs, inputs: Inputs) -> None:
        """Run the steps of `plan` that come before regrading."""
        if plan.needs_selection or plan.needs_generation:
            stages = self._create_run_stages(plan, store)
            pending_stages = []
            if plan.needs_selection:
                pending_stages.append(steps.prepare_selection(stages, selection_inputs))
            elif auto_evidence := store.selections.manifest.auto_evidence:
                stages.restore_auto_choice(auto_evidence)
            if pending_stages and not (plan.needs_generation and steps.can_select_and_generate_together(self.config)):
                stages.executor.run_stages([pending_stages.pop()])
            if plan.needs_generation:
                remove_summary(store.lease)
                steps.generate_results(
                    stages, inputs, has_mixed_grades=plan.has_mixed_grades, preceding_stages=pending_stages
                )
        if plan.needs_copy:
            remove_summary(store.lease)
            steps.copy_selections(store)

    def _summarize_results(self, store: RunStore) -> Summary:
        """Return the summary of the results in `store`. A comparison also writes its page."""
        results = store.results
        if not self.config.seed_count:
            return summarize_run(results)
        comparison = compare_methods(results)
        summary = summarize_comparison(results, comparison)
        if not self._is_in_memory:
            from shotcaller.jobs.reports.comparison_page import render_comparison_page  # imports matplotlib

            page = render_comparison_page(summary, comparison, results, self._get_queries())
            write_output_file(store.lease, PAGE_FILE_NAME, page.encode())
        return summary

    def _write_auto_config(self, summary: Summary, lease: DirectoryLease) -> None:
        """Save the settings with the method that auto chose, if `summary` has one."""
        if summary["auto"] and not self._is_in_memory:
            choice = {name: summary["auto"][name] for name in COMPARED_SETTINGS}
            write_output_file(lease, AUTO_CONFIG_NAME, format_config(self.settings, choice).encode())

    def _get_queries(self) -> ExampleStore:
        assert self.queries is not None, "only `build_index` works without queries"
        return self.queries


def _add_executor(summary: Summary) -> Summary:
    """Return `summary` with the executor of its last stage. A run whose settings name none predates the local one."""
    return summary | {"executor": summary["settings"].get("executor", RAY)}
