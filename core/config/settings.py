"""Combines the sections of settings, and validates them against each other."""

import datetime
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field

from shotcaller.config.components import PluginTable, register_components
from shotcaller.config.fields import OptionSpec, get_option_specs
from shotcaller.config.redaction import list_redacted_fields, redact_settings
from shotcaller.config.retriever_specs import RetrieverSpec, get_retriever_spec
from shotcaller.config.sections import (
    AUTO,
    MAX_SHOTS,
    ExecutionSettings,
    GenerationSettings,
    ModelSettings,
    PromptSettings,
    SelectionSettings,
    TaskSettings,
)
from shotcaller.errors import ConfigError, ShotcallerError, format_alternatives, format_option
from shotcaller.graders.registry import create_grader
from shotcaller.orders.criteria import BOUNDS
from shotcaller.orders.permutations import SEARCHES, count_permutations
from shotcaller.plugins import Plugin
from shotcaller.prompts.task import Task
from shotcaller.prompts.task_loader import load_task

__all__ = ["AUTO", "COMPARED_SETTINGS", "GRADS_SETTINGS", "MAX_PERMUTATIONS", "MAX_SHOTS", "SWEPT_SETTINGS", "Settings"]

MAX_PERMUTATIONS = 50_000  # admits the largest search in the paper, 4 of 16
DEFAULT_CANDIDATE_COUNT = 6
CREDENTIAL_VARIABLES = ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_CUSTOM_HEADERS")  # the client sends them
SERVER_SETTINGS = ("base_url", "extra_body", "concurrency", "retries", "timeout")
GENERATION_SETTINGS = ("thinking", "max_new_tokens", "temperature", "stop", "generator", *SERVER_SETTINGS, "engine")
GRADS_SETTINGS = ("layer", "pooling", "without")
SWEPT_SETTINGS = ("shots", "candidates", "workers")  # `shotcaller scale` takes a list for each
COMPARED_SETTINGS = ("select", "order", "criterion")  # `shotcaller compare` takes a list for each


# Pydantic lists the fields of the last base first.
class Settings(ExecutionSettings, GenerationSettings, PromptSettings, SelectionSettings, TaskSettings, ModelSettings):
    """All settings, under their flat public names.

    The constructor accepts a user's component for `select`, `encoder`, `generator` and `grader`. The field then holds
    the component's label, and `get_plugin` returns the component.
    """

    plugins: Any = Field(default_factory=dict, exclude=True, repr=False)  # a PluginTable
    base_url_file: str | None = Field(None, exclude=True, repr=False)  # the file that alone names `base_url`
    loaded_task: Any = Field(None, exclude=True, repr=False)  # a Task that `load_task` returns without reading files

    def __init__(self, **values: Any) -> None:
        _validate_extra_body(values.get("extra_body"))
        super().__init__(**register_components(values))

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return self.to_dict().items()

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Create settings from a user's `keywords`, in which None means the default.

        Unlike the constructor, this rejects a keyword that would have no effect.
        """
        values = register_components({name: value for name, value in keywords.items() if value is not None})
        _validate_exclusive_keywords(values)
        if values.get("select") == AUTO:
            values.setdefault("order", AUTO)
        if "base_url" in values:
            values.setdefault("engine", "openai")
        for name in SERVER_SETTINGS:
            if name in values and values.get("engine") != "openai":
                raise ConfigError(name, f"requires {format_option('engine', 'openai')}")
        settings = cls(**values)
        for name in GRADS_SETTINGS:
            if name in values and settings.select != AUTO and not settings.retriever_spec.reads_grads_settings:
                raise ConfigError(name, f"applies only to GradS, not to {format_option('select', settings.select)}")
        return settings

    def validate_options(self) -> None:
        """Raise `ShotcallerError` if two settings contradict each other."""
        if self.encoding is not None:
            _validate_encoding(self.encoding)
        if self.candidate_count < self.shots:
            raise ConfigError(
                "candidates", f"must be at least {format_option('shots')} ({self.shots}), got {self.candidates}"
            )
        if self.criterion != "entropy" and self.order not in SEARCHES:
            raise ShotcallerError(
                f"{format_option('criterion', self.criterion)} needs a search: "
                f"set {format_option('order')} to {format_alternatives(SEARCHES)}."
            )
        if self.order == AUTO and self.select != AUTO:
            raise ShotcallerError(f"{format_option('order', AUTO)} requires {format_option('select', AUTO)}.")
        if self.select == AUTO and (not self.shots or self.criterion in BOUNDS):
            raise ShotcallerError(
                f"{format_option('select', AUTO)} needs at least one shot, and a criterion that is not a bound."
            )
        if self.is_hosted:
            _validate_server(self)
        if self.date is not None and not _is_iso_date(self.date):
            raise ConfigError("date", f"must have the form YYYY-MM-DD, got {self.date!r}")
        if self.thinking and self.scores_orders and self.criterion != "cone":
            raise ShotcallerError(
                "A thinking model starts every reply with the same token, so first-token entropy cannot rank orders: "
                f"use {format_option('order', 'ranked')}, or omit {format_option('thinking')}."
            )

    def validate_search_size(self, pool_size: int) -> None:
        """Raise if the order search in a group of `pool_size` rows has more than `MAX_PERMUTATIONS` permutations."""
        permutation_count = self.count_permutations(pool_size)
        if permutation_count <= MAX_PERMUTATIONS:
            return
        counts = {order: self.count_permutations(pool_size, order) for order in SEARCHES}
        alternatives = [
            f"{format_option('order', order)} ({count:,})"
            for order, count in counts.items()
            if count <= MAX_PERMUTATIONS
        ]
        alternatives.append(f"fewer {format_option('candidates')}")
        size = f"{permutation_count:,}" if permutation_count < 10**30 else "over 10^30"
        raise ShotcallerError(
            f"{format_option('order', self.order)} for {self.shots} of {min(self.candidate_count, pool_size)} is "
            f"{size} orders a query, over the limit of {MAX_PERMUTATIONS:,}: use {format_alternatives(alternatives)}."
        )

    def validate_not_auto(self) -> None:
        """Raise if the method is still to be chosen."""
        if self.select == AUTO:
            raise ShotcallerError(
                f"This needs one method: run {format_option('select', AUTO)} first, "
                f"and pass its {format_option('config')} here."
            )

    def validate_not_bound(self) -> None:
        """Raise if the criterion needs the gold answers."""
        if self.criterion in BOUNDS:
            raise ShotcallerError(
                f"{format_option('criterion', self.criterion)} reads the gold answers, so it is a bound that only an "
                "evaluation such as `shotcaller run` can measure, not a way to select."
            )

    def validate_server_confirmed(self) -> None:
        """Raise if a request would send the user's credentials to a server that only a file names."""
        for variable in CREDENTIAL_VARIABLES:
            if self.base_url_file and os.environ.get(variable, "").strip():
                raise ShotcallerError(
                    f"Only {self.base_url_file} names the server that would receive {variable}: confirm it with "
                    f"{format_option('base_url', self.base_url)}, or unset {variable}."
                )

    def validate_not_redacted(self) -> None:
        """Raise if `extra_body` comes from a saved config, which has only a hash of each secret."""
        if fields := list_redacted_fields(self.extra_body):
            raise ShotcallerError(
                f"The field {fields[0]!r} was not saved, since it may be a secret: "
                f"pass {format_option('extra_body')} again."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the value of every setting as it may be stored or shown, without the secrets of `extra_body`."""
        return redact_settings(super().to_dict())

    def load_task(self) -> Task:
        """Load the task, with the `instruction` and grader settings applied. A grader's file is not executed."""
        if self.loaded_task is not None:
            return self.loaded_task
        task = load_task(self.task)
        if self.instruction is not None:
            task = replace(task, instruction=self.instruction)
        if self.grader is not None:
            task = replace(task, grader=create_grader(self.get_plugin("grader") or self.grader))
        return replace(task, grader=task.grader.with_timeout(self.grader_timeout))

    def get_plugin(self, option_name: str) -> Plugin | None:
        """Return the user's component that is the value of the setting `option_name`, if there is one."""
        plugins: PluginTable = self.plugins
        return plugins.get((option_name, getattr(self, option_name)))

    def get_stage_settings(self, stage: str) -> dict[str, Any]:
        """Return the settings that change the results of `stage` and of no earlier stage."""
        specs = get_option_specs(Settings)
        return {name: value for name, value in self.to_dict().items() if specs[name].stage == stage}

    def count_permutations(self, pool_size: int, order: str | None = None) -> int:
        """Return the maximum number of prompts for one query in a group of `pool_size` rows, under `order`."""
        candidate_count = min(self.candidate_count, pool_size)
        count = count_permutations(order or self.order, candidate_count, min(self.shots, candidate_count))
        return count + 1 if self.criterion == "vote" else count

    @property
    def retriever_spec(self) -> RetrieverSpec:
        """The spec of the retriever that `select` names."""
        return get_retriever_spec(self.select)

    @property
    def has_object_plugins(self) -> bool:
        """Whether a component was given as a Python object."""
        return any(plugin.is_object for plugin in self.plugins.values())

    @property
    def is_hosted(self) -> bool:
        """Whether an OpenAI-compatible server generates."""
        return self.engine == "openai"

    @property
    def generates_on_driver(self) -> bool:
        """Whether a server or a user's function generates, so that generation needs no device."""
        return self.is_hosted or self.get_plugin("generator") is not None

    @property
    def candidate_count(self) -> int:
        """The value of `candidates`, or its default."""
        return max(DEFAULT_CANDIDATE_COUNT, self.shots) if self.candidates is None else self.candidates

    @property
    def top_k(self) -> int:
        """The number of rows to retrieve for each query."""
        return self.candidate_count if self.searches_orders else self.shots

    @property
    def searches_orders(self) -> bool:
        """Whether several permutations are built for each query."""
        return self.order in SEARCHES and self.shots > 0

    @property
    def scores_orders(self) -> bool:
        """Whether the model chooses among the permutations."""
        return self.searches_orders and self.criterion not in BOUNDS

    @property
    def scores_prompts(self) -> bool:
        """Whether selection runs the model on whole prompts."""
        retriever_scores_prompts = self.retriever_spec.scores_prompts and self.shots > 0
        return self.scores_orders or self.labels or self.likelihood or retriever_scores_prompts

    @property
    def needs_index(self) -> bool:
        """Whether retrieval reads stored embeddings."""
        return self.shots > 0 and (self.select == AUTO or bool(self.retriever_spec.embedding_types))

    def _validate_value(self, spec: OptionSpec, value: Any) -> None:
        if not (spec.name == "select" and self.get_plugin("select")):
            super()._validate_value(spec, value)


def _validate_exclusive_keywords(values: dict[str, Any]) -> None:
    def build_error(name: str, other: str, reason: str = "") -> ShotcallerError:
        return ShotcallerError(f"{format_option(name)} {reason}cannot be combined with {other}.")

    if values.get("gpus_per_worker") and values.get("device") == "cpu":
        raise build_error("gpus_per_worker", format_option("device", "cpu"))
    for name in GENERATION_SETTINGS:
        if values.get("labels") and values.get(name):
            raise build_error("labels", format_option(name), "generates nothing, so it ")
    if values.get("thinking") and values.get("chat") is False:
        raise build_error("thinking", format_option("chat", False), "uses the chat template, so it ")
    generator = values.get("generator")
    if isinstance(generator, str) and ("generator", generator) in values["plugins"]:
        for name in ("engine", "temperature", *SERVER_SETTINGS):
            if values.get(name):
                raise build_error(name, f"your own generator, {format_option('generator', generator)}")


def _validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError, ValueError:
        raise ConfigError("encoding", f"must name a text encoding, such as cp1250, got {encoding!r}") from None


def _validate_server(settings: GenerationSettings) -> None:
    if not (settings.generator or settings.base_url):
        raise ShotcallerError(
            f"Name the server's model with {format_option('generator')}, "
            f"or the server of {format_option('model')} with {format_option('base_url')}."
        )
    # The URL is stored with the run, so it must not contain a key. For the same reason, it is not quoted here.
    if settings.base_url and not _is_url_without_credentials(settings.base_url):
        raise ConfigError("base_url", "takes a URL such as http://HOST:8000/v1; a key goes in OPENAI_API_KEY")


def _validate_extra_body(value: Any) -> None:
    """Raise unless `value` is None or the text of a JSON object. The error does not quote it: it may hold a secret."""
    try:
        body = json.loads(value or "{}") if isinstance(value, str | None) else None
    except ValueError, RecursionError:
        body = None
    if not isinstance(body, dict):
        raise ConfigError("extra_body", """takes a JSON object as a string, such as '{"top_p": 0.9}'""")


def _is_iso_date(text: str) -> bool:
    try:
        return datetime.date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _is_url_without_credentials(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_valid and "@" not in parts.netloc and not parts.query
