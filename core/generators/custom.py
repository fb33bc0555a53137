"""Generation with a user's function, which takes a list of selections and returns a string for each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shotcaller.data.example import ExampleId
from shotcaller.data.pool import Pool
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.generators.base import Failure, Outcome, SamplingParams, truncate_reply
from shotcaller.pipeline.selection import Selection

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.runtime import ModelRuntime

DEFAULT_BATCH_SIZE = 64


class CustomGenerator:
    """Calls the user's generator that `config` names, in batches. `pool` provides each selection's demonstrations.

    The generator is a function, a callable object, or an object or class with a `generate` method.
    """

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, pool: Pool) -> None:
        spec = config.generator_spec
        assert spec is not None and spec.plugin is not None
        self._plugin = spec.plugin
        self._is_chat = spec.uses_chat
        self._batch_size = config.settings.batch_size or DEFAULT_BATCH_SIZE
        self._tokenizer = runtime.get_tokenizer(config.checkpoint)
        self._pool = pool
        self._function = self._load_function()

    def generate(self, requests: Sequence[Selection], params: SamplingParams) -> Iterator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `requests`, after each call of the user's generator.

        An output of None fails its own request. An exception or an invalid return value raises `ShotcallerError`.
        """
        for start in range(0, len(requests), self._batch_size):
            batch = [self._attach_demonstrations(request) for request in requests[start : start + self._batch_size]]
            replies = self._call_function(batch)
            yield from enumerate(self._build_outcomes(replies, params), start)

    @property
    def _option(self) -> str:
        return format_option("generator", self._plugin.label)

    @cached_property
    def _pool_indices_by_id(self) -> dict[ExampleId, int]:
        return {example.id: pool_index for pool_index, example in enumerate(self._pool)}

    def _load_function(self) -> Callable[[list[Selection]], Any]:
        component = self._plugin.load_instance()
        function = getattr(component, "generate", component)
        if not callable(function):
            raise ShotcallerError(
                f"{self._option} must be a function or have a `generate` method, got {type(component).__name__}."
            )
        return function

    def _attach_demonstrations(self, request: Selection) -> Selection:
        """Return `request` with the `demonstrations` and `records` of its `demo_ids`, which are not stored."""
        pool_indices = [self._pool_indices_by_id[example_id] for example_id in request.demo_ids]
        examples = self._pool.fetch_examples(pool_indices)
        records = [example.record for example in examples]
        return replace(
            request,
            demonstrations=[{"input": example.input, "output": example.answer} for example in examples],
            records=[record for record in records if record is not None],
        )

    def _call_function(self, batch: list[Selection]) -> list[str | None]:
        """Return the user's reply for each selection of `batch`, after checking their count and types."""
        with self._plugin.translate_errors():
            result = self._function(batch.copy())  # a copy, so that the function cannot change the expected count
            if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
                raise ShotcallerError(f"{self._option} must return a list of strings, got {type(result).__name__}.")
            replies = list(result)
        if len(replies) != len(batch):
            raise ShotcallerError(
                f"{self._option} must return one string for each selection, got {len(replies):,} for {len(batch):,}."
            )
        for index, reply in enumerate(replies):
            if reply is not None and not isinstance(reply, str):
                raise ShotcallerError(
                    f"{self._option} must return strings or None, got {type(reply).__name__} at index {index}."
                )
        return replies

    def _build_outcomes(self, replies: list[str | None], params: SamplingParams) -> list[Outcome]:
        # The tokenizer rejects half of a surrogate pair.
        texts = [(reply or "").encode(errors="replace").decode() for reply in replies]
        outcomes: list[Outcome] = []
        for reply, token_ids in zip(replies, self._tokenizer.encode_texts(texts), strict=True):
            if reply is None:
                outcomes.append(Failure("the generator returned None", is_retryable=True))
            else:
                outcomes.append(truncate_reply(reply, params, is_chat=self._is_chat, output_token_count=len(token_ids)))
        return outcomes
