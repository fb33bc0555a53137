"""The `mod` retriever (mixture of demonstrations): the expert of each cluster fills a share of the prompt."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from shotcaller.candidates import CandidateFilter, CandidateMask, Candidates, exclude_selected
from shotcaller.data.example import Example
from shotcaller.embeddings.search import InnerProductSearch
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.training.checkpoints import StateDict, TrainedRetriever, load_or_train
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer

MAX_EXPERTS = 15
MIN_EXAMPLES_PER_EXPERT = 10
RANKING_SIZE = 6  # the best candidate is the positive, and the others are hard negatives
TRAINING_ROUNDS = 4
STEPS_PER_ROUND = 40
TEMPERATURE = 0.1
LEARNING_RATE = 1e-3
CLUSTER_BONUS = 100.0  # exceeds any score, so an expert uses other clusters only when its own is exhausted
CENTROIDS_TENSOR = "centres"  # stored names
PROJECTIONS_TENSOR = "maps"


class ModRetriever(TrainedRetriever):
    """Divides the prompt among experts by the query's similarity to their clusters, and lets each select its share."""

    def __init__(self, context: RetrieverContext) -> None:
        state = load_or_train(context.config, context.runtime, context.pool_index)
        self.experts = ExpertMixture(context, state[CENTROIDS_TENSOR], state[PROJECTIONS_TENSOR])
        self._encoder = context.load_encoder("sentences")

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Select `top_k` examples that `mask` allows for each of `queries`."""
        query_vectors = self._encoder.encode_queries(queries)
        slot_experts = self.experts.allocate_slots(query_vectors, top_k)
        return self.experts.fill_slots(query_vectors, mask.get_filters(queries), slot_experts)

    @staticmethod
    @torch.enable_grad()
    def train(scorer: TrainingScorer) -> StateDict:
        """Cluster the examples of `scorer`, and train the experts contrastively on the model's rankings."""
        vectors = scorer.load_sentence_embeddings()
        centroids = _compute_centroids(vectors, scorer.draw_seed())
        projections = torch.eye(vectors.shape[1]).repeat(len(centroids), 1, 1).to(vectors).requires_grad_()
        optimizer = torch.optim.Adam([projections], LEARNING_RATE)
        query_indices = np.resize(scorer.rng.permutation(len(vectors)), scorer.budget // RANKING_SIZE)
        rankings: list[list[int]] = []
        for round_indices in np.array_split(query_indices, TRAINING_ROUNDS):
            if not len(round_indices):
                continue
            experts = ExpertMixture(scorer.context, centroids, projections.detach())
            rankings += _rank_candidates(scorer, experts, vectors, round_indices.tolist())
            if not rankings:
                continue
            ranking_tensor = torch.tensor(rankings, device=vectors.device)
            for _ in range(STEPS_PER_ROUND):
                optimizer.zero_grad()
                _compute_contrastive_loss(vectors, ranking_tensor, centroids, projections).backward()
                optimizer.step()
        return {CENTROIDS_TENSOR: centroids, PROJECTIONS_TENSOR: projections}


class ExpertMixture:
    """One expert for each of `centroids`. An expert is one of `projections`, a linear map of sentence embeddings."""

    def __init__(self, context: RetrieverContext, centroids: Tensor, projections: Tensor) -> None:
        self._context = context
        self.centroids = centroids
        self.projections = projections
        expert_count, width = centroids.shape
        self._vector_search = InnerProductSearch(
            context.pool, self._load_search_vectors, width + expert_count, context.config.index_memory_bytes
        )

    def allocate_slots(self, query_vectors: Tensor, slot_count: int) -> Tensor:
        """Return the expert of each of `slot_count` demonstrations, as [queries, slots].

        The slots are apportioned by the largest remainder method, in proportion to the cosines of `query_vectors`
        with the centroids.
        """
        cosines = (query_vectors @ normalize(self.centroids).T).clamp(min=1e-6)
        quotas = slot_count * cosines / cosines.sum(1, keepdim=True)
        # The j-th slot of an expert has the priority quota - j, which assigns the integer parts before the remainders.
        priorities = (quotas[:, :, None] - torch.arange(slot_count, device=quotas.device)).flatten(1)
        return priorities.argsort(dim=1, descending=True, stable=True)[:, :slot_count] // slot_count

    def search(
        self, query_vectors: Tensor, filters: Sequence[CandidateFilter], query_experts: Tensor, top_k: int
    ) -> list[Candidates]:
        """Return the `top_k` best examples that `filters` allow, according to each query's one of `query_experts`."""
        bonuses = CLUSTER_BONUS * one_hot(query_experts, len(self.centroids))
        results = self._vector_search.search(torch.cat([query_vectors, bonuses], dim=1), filters, top_k)
        return [{index: _remove_bonus(score) for index, score in candidates.items()} for candidates in results]

    def fill_slots(
        self, query_vectors: Tensor, filters: Sequence[CandidateFilter], slot_experts: Tensor
    ) -> list[Candidates]:
        """Let each expert in the [queries, slots] `slot_experts` select its best example that is not yet selected."""
        selected: list[Candidates] = [{} for _ in filters]
        for query_experts in slot_experts.T:
            additions = self.search(query_vectors, exclude_selected(filters, selected), query_experts, 1)
            for candidates, addition in zip(selected, additions, strict=True):
                candidates.update(addition)
        return selected

    def _load_search_vectors(self, pool_indices: np.ndarray) -> Tensor:
        """Return the projected embedding of each example, followed by its one-hot cluster."""
        vectors = self._context.load_embeddings("sentences", pool_indices)
        clusters = _assign_clusters(vectors, self.centroids)
        projected = _project_vectors(vectors, clusters, self.projections)
        return torch.cat([projected, one_hot(clusters, len(self.centroids))], dim=1)


def _remove_bonus(score: float) -> float:
    return score - CLUSTER_BONUS if score > CLUSTER_BONUS / 2 else score


def _compute_centroids(vectors: Tensor, seed: int) -> Tensor:
    from sklearn.cluster import KMeans

    distinct_count = len(vectors.unique(dim=0))
    expert_count = min(MAX_EXPERTS, max(1, distinct_count // MIN_EXAMPLES_PER_EXPERT))
    k_means = KMeans(expert_count, n_init=3, random_state=seed).fit(vectors.cpu().numpy())
    return torch.from_numpy(k_means.cluster_centers_).to(vectors)


def _assign_clusters(vectors: Tensor, centroids: Tensor) -> Tensor:
    return torch.cdist(vectors, centroids).argmin(1)


def _project_vectors(vectors: Tensor, clusters: Tensor, projections: Tensor) -> Tensor:
    """Apply to each of `vectors` the projection of its cluster, and scale the result to unit length."""
    projected = torch.zeros_like(vectors)
    for cluster, projection in enumerate(projections):
        is_member = clusters == cluster
        projected[is_member] = vectors[is_member] @ projection
    return normalize(projected)


def _rank_candidates(
    scorer: TrainingScorer, experts: ExpertMixture, vectors: Tensor, query_indices: list[int]
) -> list[list[int]]:
    """Return rows of a query index followed by one random expert's candidates, in order of the model's preference.

    Each candidate is scored in the last position of a prompt that the other experts have filled.
    """
    query_vectors = vectors[query_indices]
    filters = scorer.mask.get_filters([scorer.examples[index] for index in query_indices])
    slot_experts = experts.allocate_slots(query_vectors, scorer.shots)
    slot_order = torch.from_numpy(scorer.rng.random(slot_experts.shape).argsort(1))
    slot_experts = slot_experts.gather(1, slot_order.to(slot_experts.device))
    fixed_lists = experts.fill_slots(query_vectors, filters, slot_experts[:, 1:])
    remaining_filters = exclude_selected(filters, fixed_lists)
    candidate_lists = experts.search(query_vectors, remaining_filters, slot_experts[:, 0], RANKING_SIZE)

    unranked: list[tuple[int, list[int]]] = []
    prompts: list[TrainingPrompt] = []
    for query_index, fixed_indices, candidates in zip(query_indices, fixed_lists, candidate_lists, strict=True):
        if len(candidates) == RANKING_SIZE:
            unranked.append((query_index, list(candidates)))
            prompts.extend(TrainingPrompt(query_index, [*fixed_indices, index]) for index in candidates)

    likelihoods = scorer.compute_likelihoods(prompts).reshape(-1, RANKING_SIZE)
    orders = (-likelihoods).argsort(axis=1, kind="stable")
    return [
        [query_index, *(candidate_indices[position] for position in order)]
        for (query_index, candidate_indices), order in zip(unranked, orders, strict=True)
    ]


def _compute_contrastive_loss(vectors: Tensor, rankings: Tensor, centroids: Tensor, projections: Tensor) -> Tensor:
    """Return the InfoNCE loss of `rankings`, the rows of `_rank_candidates`, whose first candidate is the positive."""
    candidate_vectors = vectors[rankings[:, 1:].flatten()]
    projected = _project_vectors(candidate_vectors, _assign_clusters(candidate_vectors, centroids), projections)
    logits = (projected.unflatten(0, (len(rankings), -1)) * vectors[rankings[:, :1]]).sum(-1) / TEMPERATURE
    return cross_entropy(logits, torch.zeros_like(rankings[:, 0]))
