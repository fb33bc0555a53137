"""Pipelines for calls that override a selector's `shots` or `order`. They share its model and its retriever."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, lru_cache

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.errors import ShotcallerError
from shotcaller.orders.permutations import SEARCHES
from shotcaller.pipeline.pipeline import SelectionPipeline
from shotcaller.resolve.answers import AnswerStatistics

SETTINGS_CACHE_SIZE = 256


class PipelineCache:
    """Derives pipelines from `default_pipeline`.

    `candidates` is the setting as the user gave it, since its default depends on the shots.
    """

    def __init__(self, default_pipeline: SelectionPipeline, candidates: int | None) -> None:
        self.default_pipeline = default_pipeline
        self._candidates = candidates
        self._last_pipeline: SelectionPipeline | None = None  # only one, since each can hold a KV cache on the device
        self._get_cached_settings = lru_cache(SETTINGS_CACHE_SIZE, typed=True)(self._build_settings)

    def get_settings(self, shots: int | None, order: str | None) -> Settings:
        """Return the validated settings of a call with `shots` and `order`, where None keeps the default."""
        if isinstance(shots, Hashable) and isinstance(order, Hashable):
            return self._get_cached_settings(shots, order)
        return self._build_settings(shots, order)  # raises for the type

    def get_pipeline(self, settings: Settings) -> SelectionPipeline:
        """Return the pipeline for `settings`, which come from `get_settings`."""
        default = self.default_pipeline
        if settings == default.settings:
            return default
        if self._last_pipeline is None or self._last_pipeline.settings != settings:
            answer_prefix_ids = self.answer_prefix_ids if settings.searches_orders else []
            config = replace(default.config, settings=settings, answer_prefix_ids=answer_prefix_ids)
            self._last_pipeline = SelectionPipeline(config, default.runtime, default.pool, default.retriever)
        return self._last_pipeline

    @cached_property
    def answer_prefix_ids(self) -> list[int]:
        """The tokens that start every answer. A configuration without an order search has not computed them."""
        default = self.default_pipeline
        if default.config.answer_prefix_ids:
            return default.config.answer_prefix_ids
        return AnswerStatistics(default.pool).find_answer_prefix_ids(default.fitter.prompt_builder)

    def _build_settings(self, shots: int | None, order: str | None) -> Settings:
        defaults = self.default_pipeline.settings
        pool = self.default_pipeline.pool
        order = defaults.order if order is None else order
        settings = defaults.replace(
            shots=defaults.shots if shots is None else shots,
            order=order,
            criterion=defaults.criterion if order in tuple(SEARCHES) else "entropy",
            candidates=self._candidates,
        )
        if settings.shots and not defaults.shots:
            raise ShotcallerError(f"A selector that was created with 0 shots has no index, got shots={settings.shots}.")
        if settings.shots > defaults.shots:
            read_pool(pool, settings)
        settings.validate_search_size(pool.max_group_size)
        return settings.replace(candidates=settings.candidate_count)
