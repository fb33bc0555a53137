"""The interface of a generator, its sampling parameters and its results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from shotcaller.graders.finish_reasons import REFUSED, STOPPED
from shotcaller.graders.stops import DemonstrationMarker, find_output_end
from shotcaller.prompts.control_tokens import remove_word_joiners

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.pipeline.selection import Selection
    from shotcaller.runtime import ModelRuntime

UNAVAILABLE = "unavailable"  # the `finish` column of a row that failed for a transient reason; a rerun retries it


@dataclass(frozen=True)
class SamplingParams:
    """How to sample outputs and where they end. Requests with equal parameters and prompts share one output."""

    max_new_tokens: int
    stops: Sequence[str] = ()
    temperature: float = 0.0
    seed: int = 0
    answer_prefix_ids: Sequence[int] = ()  # the prompts end in these tokens, which belong to the output
    starts_in_reasoning: bool = False  # the prompts end inside a reasoning block
    demonstration_marker: DemonstrationMarker | None = None  # ends an output if `stops` is empty

    @classmethod
    def from_config(cls, config: ResolvedConfig, runtime: ModelRuntime) -> Self:
        """Return the parameters that `config` specifies. `runtime` provides the tokenizer."""
        settings = config.settings
        stops = list(config.stops)
        if stops == ["\n"]:
            # A newline does not stop a reply that starts with it, but the start of the next demonstration does.
            stops.extend(config.task.demonstration_stops)
        starts_in_reasoning = False
        if not settings.generates_on_driver:
            prompt_builder = runtime.get_generator_prompt_builder(config) or runtime.get_prompt_builder(config)
            starts_in_reasoning = prompt_builder.starts_in_reasoning
        return cls(
            max_new_tokens=config.max_new_tokens,
            stops=tuple(stops),
            temperature=settings.temperature,
            seed=settings.seed if settings.temperature else 0,  # greedy variants share outputs across seeds
            answer_prefix_ids=() if config.generator_spec else tuple(config.answer_prefix_ids),
            starts_in_reasoning=starts_in_reasoning,
            demonstration_marker=config.task.demonstration_marker,
        )

    def find_output_end(self, text: str) -> int | None:
        """Return the index at which the output in `text` ends, or None if it runs to the end."""
        return find_output_end(
            text, self.stops, self.demonstration_marker, starts_in_reasoning=self.starts_in_reasoning
        )


@dataclass(frozen=True)
class Completion:
    """The output for one request."""

    output: str
    finish_reason: str  # STOPPED, TRUNCATED or REFUSED
    output_token_count: int
    prompt_token_count: int | None = None  # as the generator counts them
    whole_output: str | None = None  # set if the reply continued past the stop string


@dataclass(frozen=True)
class Failure:
    """The reason why a request has no output."""

    reason: str
    is_retryable: bool = False


type Outcome = Completion | Failure


class Generator(Protocol):
    """Generates an output for each prompt. It does not grade."""

    def generate(self, requests: Sequence[Selection], params: SamplingParams) -> Iterator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `requests` as soon as it finishes, exactly once."""


def truncate_reply(
    text: str, params: SamplingParams, *, is_chat: bool, finish_reason: str = STOPPED, output_token_count: int = 0
) -> Completion:
    """Return the completion for `text`, a reply from another program, cut where `params` end the output.

    `is_chat` says that `text` is a chat message, whose leading whitespace is not part of the output.
    """
    text = text.encode(errors="replace").decode()  # a string can hold half of a surrogate pair, and Parquet cannot
    text = remove_word_joiners(text)  # the model may have copied them from its prompt
    end = params.find_output_end(text)
    output = text[:end].lstrip() if is_chat else text[:end]
    if end is None:
        return Completion(output, finish_reason, output_token_count)
    whole_output = text.lstrip() if text[end:].strip() else None
    finish_reason = REFUSED if finish_reason == REFUSED else STOPPED
    return Completion(output, finish_reason, output_token_count, whole_output=whole_output)
