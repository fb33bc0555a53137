"""The `genicl` retriever: a LoRA adapter learns to generate a marker after demonstrations that the model prefers."""

from collections.abc import Sequence
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.engine import Engine
from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.pipeline.query_state import QueryState
from shotcaller.prompts.tokenizer import TokenIds
from shotcaller.retrievers.cone import ConeRetriever
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.knn import KnnRetriever
from shotcaller.retrievers.training.checkpoints import StateDict, TrainedRetriever, load_or_train
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer

MARKER = "".join(f"<task-{number}>" for number in range(10))
TRAINING_NEIGHBOR_COUNT = 300
SCORED_NEIGHBOR_COUNT = 32  # a random sample of the training neighbors
PREFERENCES_PER_SIDE = 2  # the best scored neighbors are desirable, and as many of the worst are undesirable
MAX_SEGMENT_TOKENS = 128  # of the end of a prompt, and of an answer
LORA_RANK = 32
LORA_ALPHA = 64
KTO_BETA = 0.1
LEARNING_RATE = 5e-4
WARMUP_FRACTION = 0.1
BATCH_SIZE = 32
MICRO_BATCH_SIZE = 8


class Preference(NamedTuple):
    """One training example of KTO (Kahneman-Tversky optimization)."""

    prompt_ids: TokenIds
    continuation_ids: TokenIds
    is_desirable: bool


class GenIclRetriever(TrainedRetriever, ConeRetriever):
    """Reranks the nearest neighbors of a query by the adapted model's likelihood of the marker after each."""

    def __init__(self, context: RetrieverContext) -> None:
        import peft

        super().__init__(context)
        state = load_or_train(context.config, context.runtime, context.pool_index)
        model = _load_lora_model(context.config.checkpoint)
        peft.set_peft_model_state_dict(model, state)
        self.engine = Engine(model.merge_and_unload().requires_grad_(False))
        self._marker_ids = _encode_marker(context)

    def compute_losses(self, states: Sequence[QueryState]) -> list[np.ndarray]:
        """Return, for each of `states`, the negative log-likelihood of the marker after each of its prompts."""
        # A query has a hundred prompts, so each is a batch of its own.
        return [self._compute_marker_losses(state.prompt_ids) for state in states]

    def _compute_marker_losses(self, prompts: Sequence[TokenIds]) -> np.ndarray:
        if not prompts:
            return np.zeros(0)
        truncated_prompts = [_truncate_prompt(self.context, prompt_ids) for prompt_ids in prompts]
        return -self.engine.compute_log_likelihood(truncated_prompts, [self._marker_ids] * len(prompts)).cpu().numpy()

    @staticmethod
    @torch.enable_grad()
    def train(scorer: TrainingScorer) -> StateDict:
        """Collect preferences with half of the budget of `scorer`, and train the adapter with the other half."""
        import peft

        preferences = collect_preferences(scorer)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(scorer.draw_seed())
            model = _load_lora_model(scorer.context.config.checkpoint)
        sample_count = scorer.budget // 2 if preferences else 0
        sample_order = np.resize(scorer.rng.permutation(len(preferences)), sample_count)
        batches = list(batched(sample_order, BATCH_SIZE, strict=False))
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable_parameters, LEARNING_RATE)
        for step, batch_indices in enumerate(batches):
            optimizer.param_groups[0]["lr"] = _compute_learning_rate(step, len(batches))
            optimizer.zero_grad()
            accumulate_kto_gradient(model, [preferences[index] for index in batch_indices])
            optimizer.step()
        return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def collect_preferences(scorer: TrainingScorer) -> list[Preference]:
    """Score random neighbors of random queries, within half of the budget of `scorer`, and return the preferences."""
    context = scorer.context
    query_count = max(1, scorer.budget // 2 // SCORED_NEIGHBOR_COUNT)
    query_indices = scorer.rng.permutation(len(scorer.examples))[:query_count].tolist()
    queries = [scorer.examples[index] for index in query_indices]
    with context.runtime.model_lock:
        neighbor_lists = KnnRetriever(context).find_nearest(queries, TRAINING_NEIGHBOR_COUNT, scorer.mask)

    preferences = []
    for query_index, neighbors in zip(query_indices, neighbor_lists, strict=True):
        neighbor_indices = scorer.rng.permutation(list(neighbors))[:SCORED_NEIGHBOR_COUNT].tolist()
        demonstration_preferences = _build_demonstration_preferences(scorer, query_index, neighbor_indices)
        if demonstration_preferences:
            preferences += demonstration_preferences
            preferences += _build_answer_preferences(scorer, query_index, neighbor_indices)
    return preferences


def _build_demonstration_preferences(
    scorer: TrainingScorer, query_index: int, neighbor_indices: list[int]
) -> list[Preference]:
    """Make the marker desirable after the most helpful neighbors, and undesirable after the least helpful."""
    prompts = [TrainingPrompt(query_index, [index]) for index in neighbor_indices]
    selections = scorer.build_selections(prompts, likelihood=True)
    scored_selections = [selection for selection in selections if selection.gold_likelihood is not None]
    if len(scored_selections) < 2 * PREFERENCES_PER_SIDE:
        return []
    scored_selections.sort(key=lambda selection: selection.gold_likelihood or 0)

    marker_ids = _encode_marker(scorer.context)
    sides = {True: scored_selections[-PREFERENCES_PER_SIDE:], False: scored_selections[:PREFERENCES_PER_SIDE]}
    return [
        Preference(_truncate_prompt(scorer.context, np.array(selection.token_ids, np.int32)), marker_ids, is_desirable)
        for is_desirable, side_selections in sides.items()
        for selection in side_selections
    ]


def _build_answer_preferences(
    scorer: TrainingScorer, query_index: int, neighbor_indices: list[int]
) -> list[Preference]:
    """After the marker and the query, make its answer desirable, and the first different answer undesirable."""
    context = scorer.context
    query = scorer.examples[query_index]
    (prompt_ids,) = context.runtime.get_prompt_builder(context.config).encode_prompts([([], query.input, MARKER)])
    neighbors = [scorer.examples[index] for index in neighbor_indices]
    incorrect_examples = [neighbor for neighbor in neighbors if neighbor.output != query.output]

    fitter = PromptFitter(context.config, context.runtime)
    preferences = []
    for example in [query, *incorrect_examples[:1]]:
        prefix_ids, answer_ids = fitter.split_answer(example, _truncate_prompt(context, prompt_ids))
        preferences.append(Preference(prefix_ids, answer_ids[:MAX_SEGMENT_TOKENS], is_desirable=example is query))
    return preferences


def _compute_learning_rate(step: int, step_count: int) -> float:
    """Return the rate at `step` of a linear warm-up and a linear decay over `step_count` steps."""
    progress = (step + 1) / (step_count + 1)
    return LEARNING_RATE * min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))


def accumulate_kto_gradient(model: Any, batch: list[Preference]) -> None:
    """Add the gradient of the KTO loss on `batch` to the parameters of `model`."""
    # The baseline is the mean reward of each prompt with the continuation of another.
    mismatched_batch = [
        preference._replace(continuation_ids=next_preference.continuation_ids)
        for preference, next_preference in pairwise([*batch, batch[0]])
    ]
    with torch.no_grad():
        rewards = [_compute_rewards(model, micro_batch) for micro_batch in _split_batch(mismatched_batch)]
        baseline = torch.cat(rewards).mean().clamp(min=0)
    for micro_batch in _split_batch(batch):
        signs = [1.0 if preference.is_desirable else -1.0 for preference in micro_batch]
        advantages = _compute_rewards(model, micro_batch) - baseline
        values = (KTO_BETA * torch.tensor(signs, device=baseline.device) * advantages).sigmoid()
        loss = (1 - values).sum() / len(batch)
        loss.backward()


def _split_batch(batch: list[Preference]) -> list[Sequence[Preference]]:
    """Split `batch` into micro-batches of similar lengths."""
    sorted_batch = sorted(batch, key=lambda preference: len(preference.prompt_ids) + len(preference.continuation_ids))
    return list(batched(sorted_batch, MICRO_BATCH_SIZE, strict=False))


def _compute_rewards(model: Any, preferences: Sequence[Preference]) -> Tensor:
    """Return how much the adapter of `model` raises the log-likelihood of each continuation."""
    with torch.no_grad(), model.disable_adapter():
        reference_likelihoods = _compute_log_likelihoods(model, preferences)
    return _compute_log_likelihoods(model, preferences) - reference_likelihoods


def _compute_log_likelihoods(model: Any, preferences: Sequence[Preference]) -> Tensor:
    sequences = [
        torch.from_numpy(np.concatenate([preference.prompt_ids, preference.continuation_ids])).long()
        for preference in preferences
    ]
    # The padding is on the right, where a causal model does not attend to it.
    token_ids = pad_sequence(sequences, batch_first=True).to(model.device)
    input_ids = token_ids[:, :-1]
    target_ids = token_ids[:, 1:]
    logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits
    log_likelihoods = []
    for row, preference in enumerate(preferences):
        start = len(preference.prompt_ids) - 1
        span = slice(start, start + len(preference.continuation_ids))
        log_probabilities = logits[row, span].float().log_softmax(-1)
        log_likelihoods.append(log_probabilities.gather(1, target_ids[row, span, None]).sum())
    return torch.stack(log_likelihoods)


def _load_lora_model(checkpoint: Checkpoint) -> Any:
    """Add a new adapter to a second copy of the model, since the engine's copy must not change."""
    import peft

    model = checkpoint.load_model()
    has_transposed_weights = model.config.model_type == "gpt2"
    lora_config = peft.LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", fan_in_fan_out=has_transposed_weights
    )
    return peft.get_peft_model(model, lora_config).eval()


def _encode_marker(context: RetrieverContext) -> TokenIds:
    tokenizer = context.runtime.get_tokenizer(context.config.checkpoint)
    return tokenizer.encode_escaped([tokenizer.escape_text(f" {MARKER}")], add_bos=False)[0]


def _truncate_prompt(context: RetrieverContext, prompt_ids: TokenIds) -> TokenIds:
    """Return the end of `prompt_ids`."""
    return prompt_ids[-min(MAX_SEGMENT_TOKENS, context.config.context // 2) :]
