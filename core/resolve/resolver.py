"""Builds the `ResolvedConfig` of a job or a `Selector`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shotcaller.config.components import validate_plugin
from shotcaller.config.resolved import GeneratorSpec, ResolvedConfig
from shotcaller.config.retriever_specs import get_retriever_spec
from shotcaller.config.settings import AUTO, Settings
from shotcaller.config.variants import MethodVariant
from shotcaller.data.pool import Pool
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.hardware import Hardware
from shotcaller.engine.labels import LabelSet
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.imports import require_module
from shotcaller.orders.criteria import LABEL_CRITERIA
from shotcaller.orders.permutations import SEARCHES
from shotcaller.prompts.builder import PromptBuilder
from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE, Task
from shotcaller.prompts.tokenizer import Tokenizer
from shotcaller.resolve.answers import AnswerStatistics
from shotcaller.resolve.models import (
    inspect_checkpoint,
    resolve_chat,
    resolve_context,
    resolve_encoder,
    resolve_generator,
)
from shotcaller.resolve.outputs import resolve_output_limits
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

TOKENIZATION_BATCH_SIZE = 256
MIN_AUTO_POOL_SIZE = 20


def resolve_config(
    settings: Settings,
    pool: Pool,
    runtime: ModelRuntime,
    *,
    hardware: Hardware | None = None,
    variants: Sequence[MethodVariant] = (),
    seed_count: int | None = None,
    previous: ResolvedConfig | None = None,
    stored_defaults: Mapping[str, Any] | None = None,
) -> tuple[ResolvedConfig, Pool]:
    """Return the configuration for `settings`, and `pool` without the rows that no prompt can show.

    `hardware` is that of the workers, by default this machine's. `variants` and `seed_count` make the job a
    comparison. The model revisions of a `previous` configuration are kept, even if their files have changed.
    `stored_defaults` are those of a run that is being resumed.
    """
    hardware = hardware or Hardware.detect(settings.device)
    variants = list(variants or [MethodVariant.from_settings(settings)])
    checkpoint = (
        previous.checkpoint if previous else inspect_checkpoint(settings.model, settings, hardware, fp8=settings.fp8)
    )
    task = settings.load_task()
    generator_spec = resolve_generator(settings, task, checkpoint, hardware, runtime)
    prompt_builder = _create_prompt_builder(settings, task, checkpoint, generator_spec, runtime)
    generator_checkpoint = (generator_spec and generator_spec.checkpoint) or checkpoint
    context = resolve_context(settings, [checkpoint, generator_checkpoint])
    chat_tokenizers = _list_chat_tokenizers(prompt_builder, generator_spec, runtime)

    pool = _exclude_overlong_examples(pool, prompt_builder, context)
    if generator_spec and generator_spec.shares_tokenizer:
        errors = (
            generator_spec.check_text(prompt_builder.tokenizer, *example.query_parts, example.answer)
            for example in pool
        )
        pool = pool.exclude_examples({index: error for index, error in enumerate(errors) if error})
    answers = AnswerStatistics(pool)
    if answers.label_examples:
        task = replace(task, grader=task.grader.with_labels(answers.label_examples))

    labels = LabelSet(pool, prompt_builder) if _needs_labels(settings, variants, answers) else None
    limits = resolve_output_limits(
        settings,
        answers,
        prompt_builder,
        context=context,
        labels=labels,
        generator_spec=generator_spec,
        stored_defaults=stored_defaults or {},
    )
    searches_orders = _chooses_order(settings, variants) or any(variant.order in SEARCHES for variant in variants)
    if seed_count and answers.classes:
        variants.append(MethodVariant.create_regression_baseline(settings.seed))
    config = ResolvedConfig(
        settings=settings.replace(
            model=checkpoint.name,
            device=checkpoint.device,
            dtype=checkpoint.dtype,
            chat=prompt_builder.uses_chat,
            date=prompt_builder.date if any(tokenizer.writes_date for tokenizer in chat_tokenizers) else None,
            context=context,
            max_new_tokens=limits.max_new_tokens,
            candidates=settings.candidate_count,
            stop=limits.stops,
            index=str(Location.parse(settings.index or get_default_index_root())),
        ),
        checkpoint=checkpoint,
        task=task,
        hardware=hardware,
        reserved_output_tokens=limits.reserved_tokens,
        answer_prefix_ids=answers.find_answer_prefix_ids(prompt_builder) if settings.shots and searches_orders else [],
        labels=labels,
        classes=answers.classes,
        variants=variants,
        seed_count=seed_count,
        generator_spec=generator_spec,
        merges_system_message=task.has_system_message
        and any(tokenizer.ignores_system_message for tokenizer in chat_tokenizers),
        derived_settings=limits.derived_settings,
        notices=limits.notices + _describe_list_answers(answers, task),
    )
    _validate_context(config, prompt_builder)
    _validate_variants(config, pool)
    if "sentences" in config.embedding_types:
        config = replace(config, encoder_spec=(previous and previous.encoder_spec) or resolve_encoder(settings))
    return config, pool


def get_default_index_root() -> Path:
    """Return the directory of the index in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shotcaller" / "index"


def _create_prompt_builder(
    settings: Settings, task: Task, checkpoint: Checkpoint, generator_spec: GeneratorSpec | None, runtime: ModelRuntime
) -> PromptBuilder:
    tokenizer = runtime.get_tokenizer(checkpoint)
    if generator_spec:  # orders are searched in the format that the generator receives
        uses_chat = generator_spec.uses_chat and bool(tokenizer.chat_template)
    else:
        uses_chat = resolve_chat(settings, task, checkpoint, runtime)
    return PromptBuilder(task, tokenizer, uses_chat, settings.thinking, settings.date or DEFAULT_TEMPLATE_DATE)


def _list_chat_tokenizers(
    prompt_builder: PromptBuilder, generator_spec: GeneratorSpec | None, runtime: ModelRuntime
) -> list[Tokenizer]:
    """Return the tokenizers whose chat templates render the prompts."""
    tokenizers = [prompt_builder.tokenizer] if prompt_builder.uses_chat else []
    if generator_spec and generator_spec.checkpoint and generator_spec.uses_chat:
        tokenizers.append(runtime.get_tokenizer(generator_spec.checkpoint))
    return tokenizers


def _chooses_order(settings: Settings, variants: Sequence[MethodVariant]) -> bool:
    """Return whether `auto` compares an order search with the ranked order."""
    return not settings.thinking and any(variant.order == AUTO for variant in variants)


def _needs_labels(settings: Settings, variants: Sequence[MethodVariant], answers: AnswerStatistics) -> bool:
    if settings.labels or any(variant.criterion in LABEL_CRITERIA for variant in variants):
        return True
    scores_pool_rows = _chooses_order(settings, variants) or any(variant.is_trained for variant in variants)
    return scores_pool_rows and bool(answers.classes)


def _exclude_overlong_examples(pool: Pool, prompt_builder: PromptBuilder, context: int) -> Pool:
    task = prompt_builder.task
    # A token has at least one byte, so short rows need no tokenizing.
    format_bytes = len(task.format_demonstration("", "").encode()) + 2
    long_indices = np.flatnonzero(pool.get_byte_sizes() + format_bytes > context)
    errors = {}
    for start in range(0, len(long_indices), TOKENIZATION_BATCH_SIZE):
        indices = long_indices[start : start + TOKENIZATION_BATCH_SIZE].tolist()
        texts = [task.format_demonstration(*example.demonstration) for example in pool.fetch_examples(indices)]
        for index, token_ids in zip(indices, prompt_builder.tokenizer.encode_texts(texts), strict=True):
            if len(token_ids) > context:
                errors[index] = f"its {len(token_ids)} tokens are more than the context of {context}"
    return pool.exclude_examples(errors)


def _describe_list_answers(answers: AnswerStatistics, task: Task) -> tuple[str, ...]:
    if not (answers.list_count and task.grader.accepts_alternatives):
        return ()
    return (
        f"{answers.list_count:,} of the pool's answers are lists: any item is correct, and a demonstration shows "
        f"the first. If the whole list is the answer, use {format_option('grader', 'json')}.",
    )


def _validate_context(config: ResolvedConfig, prompt_builder: PromptBuilder) -> None:
    (empty_prompt,) = prompt_builder.encode_prompts([([], "")])
    fixed_tokens = len(empty_prompt) + len(config.answer_prefix_ids)
    if fixed_tokens + config.reserved_output_tokens < config.context:
        return
    remedy = f"omit {format_option('labels')}" if config.settings.labels else f"lower {format_option('max_new_tokens')}"
    raise ShotcallerError(
        f"A context of {config.context} tokens has no room for a query beside {config.max_new_tokens} new tokens and "
        f"{fixed_tokens} of instruction and format: {remedy}."
    )


def _validate_variants(config: ResolvedConfig, pool: Pool) -> None:
    for variant in config.variants:
        settings = variant.apply_to(config.settings)
        settings.validate_search_size(pool.max_group_size)
        plugin = settings.get_plugin("select")
        if plugin and settings.shots:
            validate_plugin(plugin)
    for variant in config.trained_variants:
        required_module = get_retriever_spec(variant.select).required_module
        if required_module:
            require_module(*required_module)
    if config.auto_variant and len(pool) < MIN_AUTO_POOL_SIZE:
        raise ShotcallerError(
            f"{format_option('select', AUTO)} needs {MIN_AUTO_POOL_SIZE} rows, and {pool.name} has {len(pool)}."
        )
    if any(spec.reads_grads_settings for spec in config.retriever_specs):
        _validate_grads_layer(config.settings.layer, config.checkpoint)


def _validate_grads_layer(layer: int, checkpoint: Checkpoint) -> None:
    if not -checkpoint.layer_count <= layer < checkpoint.layer_count:
        raise ShotcallerError(
            f"{format_option('layer', layer)} is outside the model's layers, 0 to {checkpoint.layer_count - 1}."
        )
    if not checkpoint.supports_tree_attention:
        from shotcaller.engine.layers import merge_attention_heads

        merge_attention_heads(checkpoint.build_meta_model(), layer)  # raises for an attention that GradS cannot read
