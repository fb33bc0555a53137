"""Validates queries, retrieves candidates, fits them to the context and searches their orders.

`Selector`, the workers of a job and the endpoint all select through this class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from shotcaller.candidates import CandidateMask, TopKRetriever
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.engine.engine import Engine
from shotcaller.engine.prefix_cache import PrefixCache
from shotcaller.iteration import map_in_threads
from shotcaller.orders.permutations import ORDERS, Permutation
from shotcaller.pipeline.costs import PermutationScorer
from shotcaller.pipeline.distinct import DistinctRetriever
from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.pipeline.query_state import MODEL_FAILED, QueryState
from shotcaller.pipeline.selection import Selection
from shotcaller.prompts.tokenizer import TokenIds
from shotcaller.runtime import ModelRuntime

QUERY_BATCH_SIZE = 1024
PROMPT_BATCH_SIZE = 16_384
MIN_CACHED_PREFIX_TOKENS = 32


class SelectionPipeline:
    """Selects from `pool` with `retriever`, which may be None for zero shots, and the one method of `config`."""

    def __init__(
        self, config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, retriever: TopKRetriever | None
    ) -> None:
        self.config = config
        self.settings = config.settings
        self.runtime = runtime
        self.pool = pool
        self.retriever = retriever if self.settings.shots else None
        self.mask = CandidateMask(pool)
        self.fitter = PromptFitter(config, runtime)
        self.searched_prompt_count = 0  # the prompts that order searches have passed to the model
        self._scorer = PermutationScorer(config, runtime)

    def select_examples(self, queries: Sequence[Example], *, explain: bool = False) -> Iterator[list[Selection]]:
        """Yield a list with the selection of each of `queries`; under a bound, it has one for each permutation.

        With `explain`, a selection lists the orders that were searched.
        """
        # A thread tokenizes the prompts of one batch while the model works on another.
        for states in map_in_threads(self.fitter.fit_to_context, self._retrieve_batches(queries), 1):
            self._search_orders([state for state in states if not state.error], explain)
            selections = iter(self._build_selections([state for state in states if not state.error]))
            for state in states:
                yield [Selection(error=state.error)] if state.error else [next(selections) for _ in state.permutations]

    @cached_property
    def prefix_cache(self) -> PrefixCache | None:
        """The KV cache of what prompts start with for every query.

        That is the instruction and, if every row of the pool is a candidate, each searched permutation.
        """
        settings = self.settings
        pool_size = len(self.pool)
        prefixes = [[("", "")] if settings.shots else []]
        if settings.searches_orders and pool_size == self.pool.max_group_size <= settings.candidate_count:
            demonstrations = [example.demonstration for example in self.pool]
            permutations = ORDERS[settings.order](range(pool_size), min(settings.shots, pool_size), settings.seed)
            prefixes = [[demonstrations[index] for index in permutation] for permutation in permutations]
        prompts = self.fitter.prompt_builder.encode_prompts([(prefix, "") for prefix in prefixes])
        prefix_ids = [prompt_ids[: self.config.prompt_budget] for prompt_ids in prompts]
        if len(prefix_ids[0]) < MIN_CACHED_PREFIX_TOKENS:
            return None
        return self._engine.build_prefix_cache(prefix_ids)

    @property
    def _engine(self) -> Engine:
        return self.runtime.get_engine(self.config.checkpoint)

    def _retrieve_batches(self, queries: Sequence[Example]) -> Iterator[list[QueryState]]:
        batch_size = max(1, min(QUERY_BATCH_SIZE, PROMPT_BATCH_SIZE // self.config.count_permutations(self.pool)))
        for start in range(0, len(queries), batch_size):
            states = self.fitter.validate_queries(queries[start : start + batch_size], self.mask)
            self._retrieve_candidates([state for state in states if not state.error])
            yield states

    def _retrieve_candidates(self, states: list[QueryState]) -> None:
        if self.retriever is None or not states:
            return
        retriever = DistinctRetriever(self.retriever, self.pool) if self.settings.distinct else self.retriever
        results = retriever.search([state.query for state in states], self.settings.top_k, self.mask)
        examples = iter(self.pool.fetch_examples([index for candidates in results for index in candidates or ()]))
        for state, candidates in zip(states, results, strict=True):
            if candidates is None:
                state.error = MODEL_FAILED
            else:
                state.candidates = candidates
                state.examples = {index: next(examples) for index in candidates}

    def _search_orders(self, states: list[QueryState], explain: bool) -> None:
        """Reduce each of `states` to its permutation with the lowest cost."""
        if not (self.settings.scores_orders and states):
            return
        self.searched_prompt_count += self._scorer.count_scored_prompts(states)
        for state, costs in zip(states, self._scorer.compute_costs(states, self.prefix_cache), strict=True):
            best = int(costs.argmin())
            if not np.isfinite(costs).all():
                state.error = MODEL_FAILED
            if self.settings.criterion == "entropy":
                state.entropy = float(costs[best])
            if explain:
                state.searched_permutations = list(zip(state.permutations, costs.tolist(), strict=True))
            state.permutations = [state.permutations[best]]
            state.prompt_ids = [state.prompt_ids[best]]

    def _build_selections(self, states: list[QueryState]) -> list[Selection]:
        selections = []
        queries = []
        prompts = []
        for state in states:
            for permutation, prompt_ids in zip(state.permutations, state.prompt_ids, strict=True):
                selections.append(self._build_selection(state, permutation, prompt_ids))
                queries.append(state.query)
                prompts.append(prompt_ids)
        if self.settings.likelihood:
            for index, likelihood in self._compute_gold_likelihoods(queries, prompts).items():
                selections[index] = replace(selections[index], gold_likelihood=likelihood)
        if not (self.settings.labels and self.config.labels):
            return selections
        groups = [query.group for query in queries]
        choices = self.config.labels.choose_labels(self._engine, prompts, groups, self.prefix_cache)
        for index, choice in enumerate(choices):
            if choice is None:
                selections[index] = Selection(error=MODEL_FAILED)
            else:
                label, probability = choice
                selections[index] = replace(selections[index], label=label, label_probability=probability)
        return selections

    def _compute_gold_likelihoods(self, queries: list[Example], prompts: list[TokenIds]) -> dict[int, float]:
        """Return the mean log probability of each query's answer, as far as it fits the context, by index."""
        indices = [index for index, query in enumerate(queries) if query.output]
        if not indices:
            return {}
        pairs = [self.fitter.split_answer(queries[index], prompts[index]) for index in indices]
        prefixes, answers = zip(*pairs, strict=True)
        totals = self._engine.compute_log_likelihood(prefixes, answers, self.prefix_cache).cpu().numpy()
        means = totals / [len(answer_ids) for answer_ids in answers]
        return {index: float(mean) for index, mean in zip(indices, means, strict=True) if np.isfinite(mean)}

    def _build_selection(self, state: QueryState, permutation: Permutation, prompt_ids: TokenIds) -> Selection:
        def get_ids(indices: Sequence[int]) -> list[int | str]:
            return [state.examples[index].id for index in indices]

        query = state.query
        demonstrations, query_text, context = state.get_prompt_parts(permutation, self.config.task.instruction)
        records = (state.examples[index].record for index in permutation)
        searched = sorted(state.searched_permutations, key=lambda pair: pair[1])
        generator_spec = self.config.generator_spec
        is_for_other_model = generator_spec is not None and not generator_spec.shares_tokenizer
        prompt, messages = self.fitter.prompt_builder.export_prompt(
            demonstrations, query_text, context, is_for_other_model=is_for_other_model
        )
        return Selection(
            demo_ids=get_ids(permutation),
            scores=[state.candidates[index] for index in permutation],
            entropy=state.entropy,
            prompt=prompt,
            messages=messages,
            token_ids=prompt_ids.tolist() + self.config.answer_prefix_ids,
            demonstrations=[{"input": input_text, "output": str(output)} for input_text, output in demonstrations],
            orders=[{"demo_ids": get_ids(indices), "cost": cost} for indices, cost in searched],
            dropped_ids=get_ids(state.dropped_indices),
            copies=self.mask.count_copies(query),
            records=[record for record in records if record is not None],
        )
