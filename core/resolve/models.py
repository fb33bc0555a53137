"""Resolves the names of the model, the generator and the sentence encoder, without loading their weights."""

import os
from collections.abc import Sequence
from dataclasses import replace

from shotcaller.config.components import validate_plugin
from shotcaller.config.resolved import EncoderSpec, GeneratorSpec
from shotcaller.config.sections import PromptSettings
from shotcaller.config.settings import Settings
from shotcaller.engine.checkpoint import DEFAULT_CONTEXT_LENGTH, Checkpoint
from shotcaller.engine.hardware import Hardware
from shotcaller.engine.revision import resolve_encoder_revision
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.prompts.task import Task
from shotcaller.runtime import ModelRuntime


def inspect_checkpoint(name: str, settings: Settings, hardware: Hardware, *, fp8: bool = False) -> Checkpoint:
    """Return the checkpoint `name`, with the number of GPUs that it needs on `hardware`."""
    checkpoint = Checkpoint.inspect(
        name, hardware.device, settings.dtype, fp8=fp8, trust_remote_code=settings.trust_remote_code
    )
    if settings.gpus_per_worker:
        return replace(checkpoint, gpu_count=settings.gpus_per_worker)
    if hardware.device == "cuda":
        return replace(checkpoint, gpu_count=hardware.count_required_gpus(checkpoint.weight_bytes))
    return checkpoint


def resolve_generator(
    settings: Settings, task: Task, checkpoint: Checkpoint, hardware: Hardware, runtime: ModelRuntime
) -> GeneratorSpec | None:
    """Return what answers the prompts under `settings`, or None if the selecting model `checkpoint` does."""
    name = settings.generator or settings.model
    is_selecting_model = name == settings.model
    plugin = settings.get_plugin("generator")
    if plugin:
        return GeneratorSpec(name=name, uses_chat=resolve_chat(settings, task, checkpoint, runtime), plugin=plugin)
    if settings.is_hosted:
        # Most hosted models accept only a chat, while a server of the selecting model should answer as it does here.
        uses_chat = not is_selecting_model or resolve_chat(settings, task, checkpoint, runtime)
        return GeneratorSpec(
            name=name,
            uses_chat=uses_chat if settings.chat is None else settings.chat,
            base_url=settings.base_url or os.environ.get("OPENAI_BASE_URL") or None,
            shares_tokenizer=is_selecting_model,
        )
    if is_selecting_model:
        return None
    generator = inspect_checkpoint(name, settings, hardware)
    uses_chat = resolve_chat(settings, task, generator, runtime)
    return GeneratorSpec(name=generator.name, uses_chat=uses_chat, checkpoint=generator)


def resolve_encoder(settings: Settings) -> EncoderSpec:
    """Return the sentence encoder that `settings` name."""
    plugin = settings.get_plugin("encoder")
    if plugin:
        validate_plugin(plugin)
        return EncoderSpec(name=plugin.name, fingerprint=plugin.fingerprint, plugin=plugin)
    revision = resolve_encoder_revision(settings.encoder)
    return EncoderSpec(name=revision.name, fingerprint=revision.fingerprint, revision=revision)


def resolve_chat(settings: PromptSettings, task: Task, checkpoint: Checkpoint, runtime: ModelRuntime) -> bool:
    """Return whether `checkpoint` receives its prompts through its chat template."""
    template = runtime.get_tokenizer(checkpoint).chat_template
    if settings.thinking and "think" not in template:
        raise ShotcallerError(
            f"{checkpoint.name} has no thinking mode in its chat template: omit {format_option('thinking')}."
        )
    if settings.chat and not template:
        raise ShotcallerError(f"{checkpoint.name} has no chat template: omit {format_option('chat')}.")
    if settings.chat is not None:
        return settings.chat
    return settings.thinking or (task.uses_chat and bool(template))


def resolve_context(settings: PromptSettings, checkpoints: Sequence[Checkpoint]) -> int:
    """Return the token budget of a prompt plus its output, which must fit each of `checkpoints`."""
    context = settings.context or min(checkpoint.context_length or DEFAULT_CONTEXT_LENGTH for checkpoint in checkpoints)
    for checkpoint in checkpoints:
        if checkpoint.context_length and context > checkpoint.context_length:
            raise ShotcallerError(
                f"{format_option('context', context)} is more than the {checkpoint.context_length} tokens "
                f"of {checkpoint.name}."
            )
    return context
