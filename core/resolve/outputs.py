"""Resolves the length limit and the stop strings of an output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shotcaller.config.resolved import DERIVED_SETTINGS, GeneratorSpec
from shotcaller.config.settings import Settings
from shotcaller.engine.labels import LabelSet
from shotcaller.errors import format_option
from shotcaller.prompts.builder import PromptBuilder
from shotcaller.resolve.answers import AnswerStatistics


@dataclass(frozen=True, kw_only=True)
class OutputLimits:
    """Where an output ends, and how much of the context is reserved for it."""

    max_new_tokens: int
    stops: list[str] | None
    reserved_tokens: int
    derived_settings: tuple[str, ...]
    notices: tuple[str, ...]


def resolve_output_limits(
    settings: Settings,
    answers: AnswerStatistics,
    prompt_builder: PromptBuilder,
    *,
    context: int,
    labels: LabelSet | None,
    generator_spec: GeneratorSpec | None,
    stored_defaults: Mapping[str, Any],
) -> OutputLimits:
    """Return the limits that `settings` give, or else `stored_defaults` of a resumed run, or else `answers`."""
    task = prompt_builder.task
    has_unknown_context = settings.generates_on_driver and bool(settings.generator) and not settings.context
    is_chat = generator_spec.uses_chat if generator_spec else prompt_builder.uses_chat
    is_unknown_model = settings.generates_on_driver and not (generator_spec and generator_spec.shares_tokenizer)
    known_context = None if has_unknown_context else context
    defaults: dict[str, Any] = {
        "max_new_tokens": answers.get_max_new_tokens(prompt_builder, known_context, is_chat=is_chat),
        "stop": task.get_default_stops(is_chat=is_chat, is_multiline=answers.is_multiline or is_unknown_model) or None,
    }

    task_values = {"max_new_tokens": task.max_new_tokens, "stop": task.stops}
    derived_settings = tuple(name for name in DERIVED_SETTINGS if not (getattr(settings, name) or task_values[name]))
    restored = {name: value for name, value in stored_defaults.items() if name in derived_settings}
    notices = tuple(
        f"This run keeps its stored {format_option(name)} {value!r}; "
        f"with another {format_option('out')}, the default is {defaults[name]!r}."
        for name, value in restored.items()
        if value != defaults[name] and not settings.labels
    )
    defaults |= restored

    max_new_tokens = labels.max_label_length if labels and settings.labels else settings.max_new_tokens
    max_new_tokens = max_new_tokens or defaults["max_new_tokens"]
    stops = [settings.stop] if isinstance(settings.stop, str) else settings.stop
    return OutputLimits(
        max_new_tokens=max_new_tokens,
        stops=stops or defaults["stop"],
        reserved_tokens=1 if has_unknown_context else max_new_tokens,
        derived_settings=derived_settings,
        notices=notices,
    )
