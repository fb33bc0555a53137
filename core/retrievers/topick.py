"""The `topick` retriever: examples that cover the topics of the query, especially those that the model knows least."""

from collections.abc import Sequence

import bm25s
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.retrievers.bm25 import split_words
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.knn import KnnRetriever
from shotcaller.retrievers.training.checkpoints import StateDict, TrainedRetriever, load_or_train
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer

MAX_TOPICS = 1000
NEAREST_TOPIC_COUNT = 3
TARGET_NEIGHBOR_COUNT = 10
TRAINING_STEPS = 600
BATCH_SIZE = 64
LEARNING_RATE = 1e-3
# These three are the values in the authors' code.
NEIGHBOR_COUNT = 100
RANK_EXPONENT = -0.53
RELEVANCE_WEIGHT = 0.1


class TopicPredictor(nn.Module):
    """Predicts the topics of a sentence embedding, given the embeddings of the `topics`.

    `knowledge` is the model's zero-shot score on each topic. The attribute names are the stored tensor names.
    """

    def __init__(self, topics: Tensor) -> None:
        super().__init__()
        width = topics.shape[1]
        self.layers = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.topics = nn.Buffer(topics)
        self.knowledge = nn.Buffer(torch.zeros(len(topics)))

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the logit of each topic for each of `vectors`."""
        return self.layers(vectors) @ self.topics.T


class TopickRetriever(TrainedRetriever, KnnRetriever):
    """Greedily selects, from the nearest neighbors of a query, those that together cover its topics best."""

    def __init__(self, context: RetrieverContext) -> None:
        super().__init__(context)
        state = load_or_train(context.config, context.runtime, context.pool_index)
        self.predictor = TopicPredictor(state["topics"]).to(context.device).requires_grad_(False)
        self.predictor.load_state_dict(state)
        self._knowledge_weights = _compute_rank_weights(self.predictor.knowledge.clamp(0.1, 0.9)) + 0.01

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Select `top_k` examples that `mask` allows for each of `queries`."""
        query_vectors = self.encoder.encode_queries(queries)
        neighbor_lists = self.vector_search.search(query_vectors, mask.get_filters(queries), max(NEIGHBOR_COUNT, top_k))
        return [
            self._cover_topics(query_vector, list(neighbors), top_k) if neighbors else {}
            for query_vector, neighbors in zip(query_vectors, neighbor_lists, strict=True)
        ]

    def _cover_topics(self, query_vector: Tensor, pool_indices: list[int], top_k: int) -> Candidates:
        vectors = self.vector_search.get_vectors(pool_indices)
        required_topics = _compute_rank_weights(_zero_lowest_decile(self.predictor(query_vector).sigmoid()))
        relevance = RELEVANCE_WEIGHT * _standardize_values(vectors @ query_vector)
        selected: dict[int, float] = {}
        while len(selected) < min(top_k, len(pool_indices)):
            # Each row is the mean embedding of the selected examples and one more neighbor.
            mean_vectors = (vectors[list(selected)].sum(0) + vectors) / (len(selected) + 1)
            covered_topics = _zero_lowest_decile(self.predictor(mean_vectors).sigmoid())
            coverage = _compute_rank_weights(covered_topics / self._knowledge_weights) @ required_topics
            scores = _standardize_values(coverage) + relevance
            scores[list(selected)] = -torch.inf
            selected[int(scores.argmax())] = float(scores.max())
        return {pool_indices[position]: score for position, score in selected.items()}

    @staticmethod
    @torch.enable_grad()
    def train(scorer: TrainingScorer) -> StateDict:
        """Mine topics from the examples of `scorer`, train their predictor, and measure the model's knowledge."""
        texts = [example.retrieval_text for example in scorer.examples]
        vectors = scorer.load_sentence_embeddings()
        phrases, occurrences = _mine_phrases(texts)
        with scorer.context.runtime.model_lock:
            # The clone is an ordinary tensor, whereas autograd rejects the encoder's inference-mode result.
            topics = scorer.context.load_encoder("sentences").encode_texts(phrases).clone()
        targets = _compute_targets(texts, phrases, torch.from_numpy(occurrences).to(vectors.device), vectors, topics)
        predictor = _fit_predictor(scorer, topics, vectors, targets)

        query_indices = scorer.rng.permutation(len(texts))[: scorer.budget].tolist()
        zero_shot_scores = scorer.score_prompts([TrainingPrompt(index, ()) for index in query_indices])
        topic_weights = predictor(vectors[query_indices]).detach().sigmoid() + 1e-12
        predictor.knowledge.copy_(torch.from_numpy(zero_shot_scores).to(vectors) @ topic_weights / topic_weights.sum(0))
        return predictor.state_dict()


def _fit_predictor(scorer: TrainingScorer, topics: Tensor, vectors: Tensor, targets: Tensor) -> TopicPredictor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(scorer.draw_seed())
        predictor = TopicPredictor(topics).to(vectors.device)
    optimizer = torch.optim.Adam(predictor.parameters(), LEARNING_RATE)
    batches = scorer.rng.integers(len(vectors), size=(TRAINING_STEPS, min(BATCH_SIZE, len(vectors))))
    for batch_indices in batches.tolist():
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(predictor(vectors[batch_indices]), targets[batch_indices]).backward()
        optimizer.step()
    return predictor


def _mine_phrases(texts: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the most frequent unigrams and bigrams of `texts`, and a [texts, phrases] matrix of their occurrence."""
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(
        tokenizer=split_words, token_pattern=None, stop_words="english", ngram_range=(1, 2), max_features=MAX_TOPICS
    )
    counts = vectorizer.fit_transform([*texts, "topic"])[:-1]  # the extra text keeps the vocabulary from being empty
    return vectorizer.get_feature_names_out().tolist(), counts.astype(bool).toarray()


def _compute_targets(
    texts: list[str], phrases: list[str], occurrences: Tensor, vectors: Tensor, topics: Tensor
) -> Tensor:
    """Return how much more each text is about each topic than its neighbors are, as [texts, topics].

    The value is 0 unless the text contains the topic's phrase, or the topic is one of the nearest to it.
    """
    bm25_index = bm25s.BM25()
    bm25_index.index([split_words(text) for text in texts], show_progress=False)
    bm25_scores = np.stack([bm25_index.get_scores(split_words(phrase)) for phrase in phrases], axis=1)
    weights = torch.from_numpy(bm25_scores).to(vectors).exp()

    nearest_topics = (vectors @ topics.T).topk(min(NEAREST_TOPIC_COUNT, len(topics))).indices
    is_relevant = occurrences.scatter(1, nearest_topics, True)
    # The nearest text is the text itself.
    neighbors = (vectors @ vectors.T).topk(min(TARGET_NEIGHBOR_COUNT + 1, len(texts))).indices[:, 1:]
    neighbor_weights = sum(weights[neighbor_indices] for neighbor_indices in neighbors.T)
    targets = is_relevant * weights / (1 + neighbor_weights)
    return targets / targets.amax(1, keepdim=True)


def _compute_rank_weights(values: Tensor) -> Tensor:
    """Replace `values` by a power of their ranks along the last dimension, so that the largest becomes 1."""
    ranks = values.argsort(descending=True, stable=True).argsort() + 1.0
    return ranks**RANK_EXPONENT


def _zero_lowest_decile(values: Tensor) -> Tensor:
    return values.where(values > values.quantile(0.1, dim=-1, keepdim=True), 0)


def _standardize_values(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-9)
