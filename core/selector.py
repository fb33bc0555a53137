"""`Selector`, the Python interface for selecting. It imports PyTorch only after its arguments have been validated."""

import copy
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from shotcaller.config.files import format_config, load_settings
from shotcaller.config.settings import COMPARED_SETTINGS, Settings
from shotcaller.hashing import hash_values
from shotcaller.imports import pause_garbage_collection
from shotcaller.pipeline.selection import Selection
from shotcaller.runtime import ModelRuntime

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.prompts.task import Task


class Selector:
    """Selects and orders demonstrations from `pool`, which is a path, a list of dicts or a table.

    The keywords are the command line's flags with underscores, such as `model`, `input`, `output`, `select`, `order`
    and `shots`. `config` is the path of a file of them. `select` also takes a `Retriever`, `encoder` a function from
    texts to vectors, and `task` a dict.
    """

    settings: Settings  # with every default resolved
    auto: dict[str, Any] | None  # the method that `select="auto"` chose, and the evidence
    rows: int  # the number of usable rows in the pool
    version: str  # changes with the pool, the model and the settings
    warnings: list[str]  # about the rows that were skipped

    def __init__(self, pool: Any, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._initialize(load_settings(settings, config))
        self._load_pool(pool, None)

    @classmethod
    def from_settings(cls, pool: Any, settings: Settings) -> Self:
        """Create a selector for `pool` from `settings` that were validated earlier, perhaps in another process."""
        selector = cls.__new__(cls)
        selector._initialize(settings)
        selector._load_pool(pool, None)
        return selector

    def select(
        self, queries: Any, *, shots: int | None = None, order: str | None = None, explain: bool = False
    ) -> list[Selection]:
        """Return one `Selection` for each of `queries`, which is a list of strings or dicts, or a table.

        `shots` and `order` apply to this call only. With `explain`, a selection lists the orders that were searched.
        """
        from shotcaller.config.sources import parse_queries

        examples = parse_queries(queries, self._query_mappings)
        settings = self.get_call_settings(shots, order)
        with self._runtime.model_lock:
            results = self._pipelines.get_pipeline(settings).select_examples(examples, explain=explain)
            return [selection for (selection,) in results]

    def get_call_settings(self, shots: int | None = None, order: str | None = None) -> Settings:
        """Return the settings of a call with `shots` and `order`, or raise the error that the call would raise."""
        return self._pipelines.get_settings(shots, order)

    def count_permutations(self, settings: Settings) -> int:
        """Return the maximum number of orders that one query searches under `settings`."""
        return settings.count_permutations(self._pipeline.pool.max_group_size)

    def warm_up(self) -> None:
        """Load what the first call would wait for, and select for one row of the pool."""
        _ = self._pipelines.answer_prefix_ids
        with self._runtime.model_lock:
            if self.settings.scores_prompts:
                self._runtime.get_engine(self._pipeline.config.checkpoint)
                _ = self._pipeline.prefix_cache
            ranked_pipeline = self._pipelines.get_pipeline(self.get_call_settings(order="ranked"))
            list(ranked_pipeline.select_examples(self._pipeline.pool[:1]))

    def with_pool(self, pool: Any, *, task: Task | None = None) -> Self:
        """Return a selector for `pool` with the same method and the same loaded model. Only new rows are encoded.

        The task's file is read again, unless `task` is the result of an earlier `Settings.load_task`.
        """
        selector = copy.copy(self)
        selector._requested_settings = self._requested_settings.replace(loaded_task=task)
        selector._load_pool(pool, self._pipeline.config)
        return selector

    def save_config(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, with the method that `auto` chose, to `path` as a file for `config` and `--config`."""
        choice = {name: getattr(self.settings, name) for name in COMPARED_SETTINGS}
        Path(path).write_text(format_config(self._requested_settings, choice), "utf-8")

    @property
    def query_keys(self) -> list[str]:
        """The keys that a query must have. If there is only one, a query may be a string."""
        return self._query_mappings[0].query_columns

    def _initialize(self, settings: Settings) -> None:
        settings.validate_not_bound()
        self._requested_settings = settings
        self._runtime = ModelRuntime()
        self.auto = None

    def _load_pool(self, source: Any, previous: ResolvedConfig | None) -> None:
        from shotcaller.config.sources import build_column_mappings, read_pool

        requested = self._requested_settings
        pool = read_pool(source, requested, keep_records=True)

        with pause_garbage_collection():
            from shotcaller.overrides import PipelineCache
            from shotcaller.pipeline.pipeline import SelectionPipeline
            from shotcaller.prepare import prepare_pool
            from shotcaller.resolve import resolve_config
            from shotcaller.retrievers.registry import create_retriever

            variants = previous.variants if previous else ()
            config, pool = resolve_config(requested, pool, self._runtime, variants=variants, previous=previous)

        if config.auto_variant:
            config.validate_evaluation()
        prepared = prepare_pool(config, self._runtime, pool)
        if config.encoder_spec and config.encoder_spec.plugin:
            config.encoder_spec.plugin.record_use()
        pool = prepared.pool_index.pool
        self.warnings = [pool.describe_skipped()] if pool.skipped_count else []
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=3)
        config = prepared.config.apply_variant(prepared.config.variants[0])
        retriever = create_retriever(config, self._runtime, prepared.pool_index) if config.settings.shots else None
        self._pipeline = SelectionPipeline(config, self._runtime, pool, retriever)
        self._pipelines = PipelineCache(self._pipeline, requested.candidates)
        self._query_mappings = build_column_mappings(requested, config.task, has_answers=False)
        self.settings = config.settings
        self.auto = prepared.auto_evidence or self.auto
        self.rows = len(pool)
        self.version = hash_values(config.get_selection_inputs(pool))[:12]
