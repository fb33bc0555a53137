"""The base class of the generators that run a model on this machine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.generators.base import Completion, Failure, Outcome, SamplingParams
from shotcaller.graders.finish_reasons import STOPPED, TRUNCATED
from shotcaller.hashing import derive_seed
from shotcaller.pipeline.query_state import MODEL_FAILED
from shotcaller.pipeline.selection import Selection
from shotcaller.prompts.builder import PromptBuilder

type GeneratedTokens = tuple[int, list[int]]
"""The index of a prompt, and the token ids that were generated for it."""


class LocalGenerator(ABC):
    """Generates with the weights of `checkpoint`. Subclasses differ only in how they produce tokens.

    If `checkpoint` is not the model that selected the prompts, `prompt_builder` tokenizes them for it.
    """

    def __init__(self, checkpoint: Checkpoint, prompt_builder: PromptBuilder | None = None) -> None:
        self.tokenizer = checkpoint.load_tokenizer()
        self.eos_token_ids = checkpoint.load_eos_token_ids(self.tokenizer)
        self._prompt_builder = prompt_builder

    def generate(self, requests: Sequence[Selection], params: SamplingParams) -> Iterator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `requests` as soon as it finishes."""
        prompts = self._tokenize_requests(requests)
        for index, outcome in self.generate_from_tokens(prompts, params):
            if isinstance(outcome, Completion):
                outcome = replace(outcome, prompt_token_count=len(prompts[index]))
            yield index, outcome

    def generate_from_tokens(
        self, prompts: Sequence[list[int]], params: SamplingParams
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `prompts`, which are token ids, as soon as it finishes.

        A prompt fails if its logits overflow, or if it does not fit in memory even in a batch of its own.
        """
        unfinished_indices = set(range(len(prompts)))
        for index, token_ids in self._generate_tokens(prompts, params):
            if index in unfinished_indices:  # a batch that runs out of memory is run again
                unfinished_indices.remove(index)
                yield index, self._build_completion(token_ids, params)
        for index in sorted(unfinished_indices):
            yield index, Failure(MODEL_FAILED)

    def complete_prompts(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Outcome]:
        """Return the outcomes of `prompts`, which are token ids, in the same order."""
        outcomes = dict(self.generate_from_tokens(prompts, params))
        return [outcomes[index] for index in range(len(prompts))]

    @abstractmethod
    def _generate_tokens(self, prompts: Sequence[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        """Yield each prompt's new tokens, at least up to its end-of-sequence token, stop string or length limit."""

    def _tokenize_requests(self, requests: Sequence[Selection]) -> list[list[int]]:
        if self._prompt_builder is None:
            return [request.token_ids for request in requests]
        rendered_prompts = [(request.prompt or "", request.messages) for request in requests]
        return [token_ids.tolist() for token_ids in self._prompt_builder.encode_rendered_prompts(rendered_prompts)]

    def _decode_output(self, token_ids: list[int], params: SamplingParams) -> str:
        return self.tokenizer.decode_tokens([*params.answer_prefix_ids, *token_ids])

    def _has_reached_stop(self, token_ids: list[int], params: SamplingParams) -> bool:
        return params.find_output_end(self._decode_output(token_ids, params)) is not None

    def _build_completion(self, token_ids: list[int], params: SamplingParams) -> Completion:
        eos_index = next((index for index, token_id in enumerate(token_ids) if token_id in self.eos_token_ids), None)
        output_ids = token_ids[:eos_index]
        text = self._decode_output(output_ids, params)
        end = params.find_output_end(text)
        is_truncated = eos_index is None and end is None
        return Completion(text[:end], TRUNCATED if is_truncated else STOPPED, len(output_ids))


def derive_prompt_seed(prompt: list[int], params: SamplingParams) -> int:
    """Return the sampling seed of `prompt`, which does not depend on the other prompts of its batch."""
    return derive_seed(params.seed, prompt)
