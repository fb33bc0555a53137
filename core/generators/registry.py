"""Creates the generator that a configuration names. Each backend is imported only if it is used."""

from typing import TYPE_CHECKING

from shotcaller.generators.base import Generator

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.data.pool import Pool
    from shotcaller.engine.checkpoint import Checkpoint
    from shotcaller.engine.engine import Engine
    from shotcaller.generators.local import LocalGenerator
    from shotcaller.prompts.builder import PromptBuilder
    from shotcaller.runtime import ModelRuntime


def create_generator(config: ResolvedConfig, runtime: ModelRuntime, pool: Pool) -> Generator:
    """Return the user's generator, the server or the local model that `config` names.

    A local model shares the scoring engine of `runtime` where it can. A user's generator receives rows of `pool`.
    """
    if config.generator_spec and config.generator_spec.plugin:
        from shotcaller.generators.custom import CustomGenerator

        return CustomGenerator(config, runtime, pool)
    if config.settings.is_hosted:
        from shotcaller.generators.openai import OpenAIGenerator

        return OpenAIGenerator(config)
    engine = runtime.get_engine(config.checkpoint) if config.shares_engine else None
    return load_local_generator(config.generator_checkpoint, engine, runtime.get_generator_prompt_builder(config))


def load_local_generator(
    checkpoint: Checkpoint, engine: Engine | None = None, prompt_builder: PromptBuilder | None = None
) -> LocalGenerator:
    """Return the native generator if it supports `checkpoint`, and otherwise the one of transformers.

    `engine` already holds the weights of `checkpoint`. `prompt_builder` tokenizes prompts that another model selected.
    """
    if not checkpoint.supports_prefix_cache:
        from shotcaller.generators.transformers import TransformersGenerator

        return TransformersGenerator(checkpoint, checkpoint.load_model(), prompt_builder)

    from shotcaller.engine.engine import Engine
    from shotcaller.generators.native import NativeGenerator

    return NativeGenerator(checkpoint, engine or Engine(checkpoint.load_model()), prompt_builder)
