"""Tokenizes the prompts of a query, and drops demonstrations until all of them fit the context."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, islice

from shotcaller.candidates import CandidateMask
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.orders.permutations import Permutation, build_permutations
from shotcaller.pipeline.query_state import QueryState
from shotcaller.prompts.tokenizer import TokenIds
from shotcaller.runtime import ModelRuntime

MAX_JOIN_TOKENS = 4  # more than a demonstration can gain from the text next to it


class PromptFitter:
    """Builds prompts within `config.prompt_budget`, so that an order search scores only prompts that can be used."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime) -> None:
        self.config = config
        self.prompt_builder = runtime.get_prompt_builder(config)
        self._generator_prompt_builder = runtime.get_generator_prompt_builder(config)

    def validate_queries(self, queries: Sequence[Example], mask: CandidateMask) -> list[QueryState]:
        """Return the initial state of each of `queries`, with an error if no prompt can be built for it."""
        states = [QueryState(query, query.error) for query in queries]
        prompts, lengths = self.tokenize_prompts([(state, ()) for state in states])
        for state, prompt_ids, length in zip(states, prompts, lengths, strict=True):
            state.prompt_ids = [prompt_ids]
            state.error = state.error or self._find_query_error(state.query, length, mask)
        return states

    def tokenize_prompts(self, prompts: Sequence[tuple[QueryState, Permutation]]) -> tuple[list[TokenIds], list[int]]:
        """Return the tokens of `prompts`, and their lengths for the selecting or the generating model, if longer."""
        instruction = self.config.task.instruction
        parts = [state.get_prompt_parts(permutation, instruction) for state, permutation in prompts]
        token_ids = self.prompt_builder.encode_prompts(parts)
        lengths = [len(prompt_ids) for prompt_ids in token_ids]
        if self._generator_prompt_builder:
            generator_ids = self._generator_prompt_builder.encode_prompts(parts)
            lengths = [max(length, len(ids)) for length, ids in zip(lengths, generator_ids, strict=True)]
        return token_ids, lengths

    def fit_to_context(self, states: list[QueryState]) -> list[QueryState]:
        """Set the permutations and the prompts of `states`, dropping candidates until they fit, and return `states`."""
        pending = [state for state in states if state.candidates]
        while pending:
            for state in pending:
                state.permutations = self._build_permutations(state.kept_indices)
            prompts = [(state, permutation) for state in pending for permutation in state.permutations]
            token_ids, lengths = self.tokenize_prompts(prompts)
            remaining_ids = iter(token_ids)
            remaining_lengths = iter(lengths)
            overlong = []
            for state in pending:
                count = len(state.permutations)
                state.prompt_ids = list(islice(remaining_ids, count))
                excess_tokens = max(islice(remaining_lengths, count)) - self.config.prompt_budget
                if excess_tokens > 0:
                    state.dropped_indices += self._choose_dropped_indices(state, excess_tokens)
                    overlong.append(state)
            pending = overlong
        return states

    def split_answer(self, query: Example, prompt_ids: TokenIds) -> tuple[TokenIds, TokenIds]:
        """Return the part of `prompt_ids` that precedes the answer of `query`, and as much of that answer as fits."""
        # The answer is encoded alone, or its last token would depend on the other answers.
        merged_token_count, (answer_ids,) = self.prompt_builder.encode_continuations([query.answer])
        prefix_ids = prompt_ids[: len(prompt_ids) - merged_token_count]
        return prefix_ids, answer_ids[: self.config.context - len(prefix_ids)]

    def _find_query_error(self, query: Example, length: int, mask: CandidateMask) -> str | None:
        config = self.config
        if config.generator_spec:
            error = config.generator_spec.check_text(self.prompt_builder.tokenizer, *query.query_parts)
            if error:
                return error
        if not mask.has_candidates(query):
            return f"the pool has no rows in the group {query.group!r}"
        if length > config.prompt_budget:
            return (
                f"the query takes {length} tokens, and a context of {config.context} leaves "
                f"{config.prompt_budget} beside the output"
            )
        return None

    def _build_permutations(self, indices: list[int]) -> list[Permutation]:
        if not indices:
            return [()]
        settings = self.config.settings
        shots = min(settings.shots, len(indices))
        return build_permutations(settings.order, settings.criterion, indices, shots, settings.seed)

    def _choose_dropped_indices(self, state: QueryState, excess_tokens: int) -> list[int]:
        """Return the lowest-ranked candidates.

        Candidates that do not fit even alone are returned first, or every lower-ranked one would be dropped too.
        """
        worst_first = state.kept_indices[::-1]
        if not state.token_counts:
            _, (base_length, *lengths) = self.tokenize_prompts(
                [(state, ()), *((state, (index,)) for index in worst_first)]
            )
            length_by_index = dict(zip(worst_first, lengths, strict=True))
            state.token_counts = {index: length - base_length for index, length in length_by_index.items()}
            oversized = [index for index, length in length_by_index.items() if length > self.config.prompt_budget]
            if oversized:
                return oversized
        if len(worst_first) > self.config.settings.shots:
            return worst_first[:1]
        # Every prompt shows all candidates. Dropping one at a time could take hundreds of rounds, so the candidates
        # that make up half of the excess are dropped together.
        join_tokens = MAX_JOIN_TOKENS + len(self.config.task.separator)
        freed_tokens = list(accumulate(state.token_counts[index] + join_tokens for index in worst_first))
        return worst_first[: max(1, bisect_left(freed_tokens, excess_tokens / 2))]
