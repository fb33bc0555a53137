"""The models that one process has loaded."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from shotcaller.imports import pause_garbage_collection

if TYPE_CHECKING:
    from torch import Tensor

    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.engine.checkpoint import Checkpoint
    from shotcaller.engine.engine import Engine
    from shotcaller.prompts.builder import PromptBuilder
    from shotcaller.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class ModelRuntime:
    """Loads tokenizers, engines and sentence encoders on first use, and keeps them."""

    def __init__(self) -> None:
        self.model_lock = threading.RLock()  # the engine hooks into its model, so calls must not overlap
        self._tokenizers: dict[Checkpoint, Tokenizer] = {}
        self._engines: dict[Checkpoint, Engine] = {}
        self._sentence_encoders: dict[Hashable, Callable[[Sequence[str]], Tensor]] = {}
        self._released_token_count = 0

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ModelRuntime belongs to one process and cannot be pickled.")

    @property
    def computed_tokens(self) -> int:
        """The number of tokens that the engines have computed."""
        return self._released_token_count + sum(engine.computed_tokens for engine in self._engines.values())

    def get_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        """Return the tokenizer of `checkpoint`."""
        if checkpoint not in self._tokenizers:
            self._tokenizers[checkpoint] = checkpoint.load_tokenizer()
        return self._tokenizers[checkpoint]

    def get_prompt_builder(self, config: ResolvedConfig) -> PromptBuilder:
        """Return the prompt builder of the selecting model of `config`."""
        return self._create_prompt_builder(config, config.checkpoint, uses_chat=bool(config.settings.chat))

    def get_generator_prompt_builder(self, config: ResolvedConfig) -> PromptBuilder | None:
        """Return the prompt builder of the generator of `config`, if that is another checkpoint."""
        spec = config.generator_spec
        if spec is None or spec.checkpoint is None:
            return None
        return self._create_prompt_builder(config, spec.checkpoint, uses_chat=spec.uses_chat)

    def get_engine(self, checkpoint: Checkpoint) -> Engine:
        """Return the engine that runs `checkpoint`."""

        def load_engine() -> Engine:
            from shotcaller.engine.engine import Engine

            return Engine(checkpoint.load_model(), fp8=checkpoint.uses_fp8)

        return self._get_model(self._engines, checkpoint, checkpoint.name, load_engine)

    def get_sentence_encoder(self, config: ResolvedConfig) -> Callable[[Sequence[str]], Tensor]:
        """Return the function that maps texts to unit vectors on the device, with the encoder of `config`."""
        spec = config.encoder_spec
        assert spec, "the configuration has no retriever that uses a sentence encoder"
        checkpoint = config.checkpoint

        def load_encoder() -> Callable[[Sequence[str]], Tensor]:
            from shotcaller.engine.sentence_encoders import CustomSentenceEncoder, PretrainedSentenceEncoder

            if spec.plugin:
                return CustomSentenceEncoder(spec.plugin, checkpoint.device)
            assert spec.revision
            return PretrainedSentenceEncoder(
                spec.revision, checkpoint.device, trust_remote_code=checkpoint.trust_remote_code
            )

        key = (replace(spec, version=0), checkpoint.device)
        return self._get_model(self._sentence_encoders, key, spec.name, load_encoder)

    def release_models(self) -> None:
        """Drop the engines and sentence encoders, so that their memory is available to another model."""
        self._released_token_count = self.computed_tokens
        self._engines.clear()
        self._sentence_encoders.clear()

    def _create_prompt_builder(
        self, config: ResolvedConfig, checkpoint: Checkpoint, *, uses_chat: bool
    ) -> PromptBuilder:
        from shotcaller.prompts.builder import PromptBuilder
        from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE

        date = config.settings.date or DEFAULT_TEMPLATE_DATE
        return PromptBuilder(config.task, self.get_tokenizer(checkpoint), uses_chat, config.settings.thinking, date)

    def _get_model[Model](self, models: dict[Any, Model], key: Hashable, name: str, load: Callable[[], Model]) -> Model:
        if key not in models:
            with self.model_lock, pause_garbage_collection():
                if key not in models:
                    start_time = time.perf_counter()
                    models[key] = load()
                    logger.info("Loaded %s in %.1f s.", name, time.perf_counter() - start_time)
        return models[key]
