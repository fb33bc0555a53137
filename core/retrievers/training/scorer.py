"""Measures, for a retriever in training, how well the model answers pool examples after given demonstrations."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.hashing import derive_seed
from shotcaller.pipeline.pipeline import SelectionPipeline
from shotcaller.pipeline.selection import Selection
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.runtime import ModelRuntime

MAX_TRAINING_EXAMPLES = 8192  # a larger pool is randomly sampled
PROMPT_BATCH_SIZE = 128  # the model lock is released between batches


class TrainingPrompt(NamedTuple):
    """A prompt whose query and demonstrations are indices into `TrainingScorer.examples`."""

    query_index: int
    demonstration_indices: Sequence[int]  # in prompt order


class TrainingScorer:
    """Holds the training sample of `pool_index`, without its withheld examples, and scores prompts built from it.

    `context` and `mask` have the sample as their pool. `original_indices` maps it back to the whole pool. All random
    draws of a training run come from `rng`, so their order determines the result.
    """

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, pool_index: PoolIndex) -> None:
        settings = config.settings
        self.budget = settings.train_budget
        self.shots = settings.shots
        self.rng = np.random.default_rng(derive_seed(settings.seed, settings.select))

        keep_mask = self.rng.permutation(len(pool_index.pool)) < MAX_TRAINING_EXAMPLES
        keep_mask[list(pool_index.withheld_indices)] = False
        if not keep_mask.any():
            keep_mask[:] = True
        self.original_indices = np.flatnonzero(keep_mask)

        config = replace(config, answer_prefix_ids=[], generator_spec=None)
        self.context = RetrieverContext(config, runtime, pool_index.subset(keep_mask), EncoderSet(config, runtime))
        self.mask = CandidateMask(self.context.pool)
        self.examples = list(self.context.pool)

    def draw_seed(self) -> int:
        """Draw a seed for another library's random number generator."""
        return int(self.rng.integers(2**31))

    def load_sentence_embeddings(self) -> Tensor:
        """Return the sentence embeddings of all `examples`."""
        return self.context.load_embeddings("sentences", np.arange(len(self.examples)))

    def build_selections(
        self, prompts: Sequence[TrainingPrompt], *, likelihood: bool = False, labels: bool = False
    ) -> list[Selection]:
        """Run `prompts` through the selection pipeline, with the settings `likelihood` and `labels`."""
        config = self.context.config.replace_settings(
            shots=max((len(prompt.demonstration_indices) for prompt in prompts), default=0),
            order="ranked",
            criterion="entropy",
            candidates=None,
            distinct=False,
            likelihood=likelihood,
            labels=labels,
        )
        runtime = self.context.runtime
        pipeline = SelectionPipeline(config, runtime, self.context.pool, _FixedRetriever(prompts))
        queries = [self.examples[prompt.query_index]._replace(id=number) for number, prompt in enumerate(prompts)]
        selections: list[Selection] = []
        for batch in batched(queries, PROMPT_BATCH_SIZE, strict=False):
            with runtime.model_lock:
                selections.extend(selection for (selection,) in pipeline.select_examples(batch))
        return selections

    def compute_likelihoods(self, prompts: Sequence[TrainingPrompt]) -> np.ndarray:
        """Return the mean log-probability of the query's answer after each of `prompts`, or -inf where it failed."""
        likelihoods = [selection.gold_likelihood for selection in self.build_selections(prompts, likelihood=True)]
        return np.array([-np.inf if likelihood is None else likelihood for likelihood in likelihoods])

    def score_prompts(self, prompts: Sequence[TrainingPrompt]) -> np.ndarray:
        """Return a score from 0 to 1 for each of `prompts`.

        With class labels, it is whether the most likely label is correct. With free text, it is the geometric mean of
        the probabilities of the answer's tokens.
        """
        if not self.context.config.classes:
            return np.exp(self.compute_likelihoods(prompts))
        predictions = [(selection.label or "").strip() for selection in self.build_selections(prompts, labels=True)]
        answers = [self.examples[prompt.query_index].answer.strip() for prompt in prompts]
        return np.array([label == answer for label, answer in zip(predictions, answers, strict=True)], float)


class _FixedRetriever:
    """Returns the demonstrations of `prompts`. The id of a query is the number of its prompt."""

    def __init__(self, prompts: Sequence[TrainingPrompt]) -> None:
        self._prompts = prompts

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        # The `ranked` order puts the best candidate last.
        rankings = [self._prompts[int(query.id)].demonstration_indices[::-1] for query in queries]
        return [dict.fromkeys(map(int, ranking), 0.0) for ranking in rankings]
