"""The `answer-aware` retriever: predicts the answer of a query, and finds near examples with such an answer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.embeddings.search import InnerProductSearch
from shotcaller.iteration import group_indices_by_key
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.ridge import KernelRidgeRegression

CHUNK_ROWS = 2048
MAX_LANDMARKS = 2048
MAX_CACHED_REGRESSIONS = 8


class AnswerAwareRetriever:
    """Scores an example by the similarity of its input to the query, plus that of its answer to the predicted answer.

    Each group has its own regression, since one input can have different answers in two groups.
    """

    def __init__(self, context: RetrieverContext) -> None:
        self._context = context
        self._classes = context.config.classes
        self._sentence_encoder = context.load_encoder("sentences")
        self._state_encoder = context.load_encoder("states")
        self._sentence_width = context.pool_index.embeddings["sentences"].width
        self._means = {
            embedding_type: torch.from_numpy(context.pool_index.compute_means(embedding_type)[0]).to(context.device)
            for embedding_type in context.pool_index.sums
        }
        class_ids = {label: class_id for class_id, label in enumerate(self._classes)}
        labeled_examples = context.pool if class_ids else ()
        self._class_ids = np.fromiter((class_ids[example.answer.strip()] for example in labeled_examples), np.int64)

        vector_width = self._load_search_vectors(np.arange(1)).shape[1]
        self._vector_search = InnerProductSearch(
            context.pool, self._load_search_vectors, vector_width, context.config.index_memory_bytes
        )
        self._get_regression = lru_cache(MAX_CACHED_REGRESSIONS)(self._fit_group)
        self._get_regression_without = lru_cache(MAX_CACHED_REGRESSIONS)(self._fit_group_without)

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates | None]:
        """Return the `top_k` highest-scoring examples that `mask` allows for each of `queries`."""
        sentences, predictions = self._predict_answers(queries, mask)
        # An uncertain prediction is spread over several answers, so near examples of each answer enter the prompt.
        query_vectors = torch.cat([sentences, normalize(predictions).float()], dim=1)
        results = self._vector_search.search(query_vectors.nan_to_num(), mask.get_filters(queries), top_k)
        finite_flags = query_vectors.isfinite().all(1).tolist()
        return [candidates if is_finite else None for candidates, is_finite in zip(results, finite_flags, strict=True)]

    def predict_labels(self, queries: Sequence[Example], mask: CandidateMask) -> list[str | None]:
        """Return the label that the regression predicts for each of `queries`, or None where the model failed."""
        _, predictions = self._predict_answers(queries, mask)
        return [self._classes[int(row.argmax())] if row.isfinite().all() else None for row in predictions.cpu()]

    def _predict_answers(self, queries: Sequence[Example], mask: CandidateMask) -> tuple[Tensor, Tensor]:
        """Return the sentence embeddings of `queries` and their predicted answer vectors."""
        sentences = self._sentence_encoder.encode_queries(queries).to(self._context.device)
        states = self._state_encoder.encode_queries(queries).to(self._context.device)
        features = self._build_features(sentences, states)
        predictions: dict[int, Tensor] = {}
        for group, batch_indices in group_indices_by_key(query.group for query in queries).items():
            group_predictions = self._get_regression(group).predict(features[batch_indices])
            predictions.update(zip(batch_indices, group_predictions, strict=True))
        for index, query in enumerate(queries):
            # The copies of a query contain its answer, so they must not influence the prediction.
            if mask.count_copies(query):
                predictions[index] = self._predict_without_copies(query, features[[index]], mask)[0]
        return sentences, torch.stack([predictions[index] for index in range(len(queries))])

    def _predict_without_copies(self, query: Example, features: Tensor, mask: CandidateMask) -> Tensor:
        if not mask.count_eligible(query):
            return 0 * self._get_regression(query.group).predict(features)
        copy_indices = mask.get_excluded_group_indices(query)
        return self._get_regression_without(query.group, copy_indices.astype(np.int32).tobytes()).predict(features)

    def _fit_group_without(self, group: str | None, packed_indices: bytes) -> KernelRidgeRegression:
        """Fit `group` without the examples at `packed_indices`, an int32 array as bytes, which a cache can hash."""
        excluded_indices = np.frombuffer(packed_indices, np.int32)
        if len(excluded_indices) > CHUNK_ROWS:
            return self._fit_regression(np.setdiff1d(self._context.pool.get_group_indices(group), excluded_indices))
        return self._get_regression(group).exclude_rows(*self._load_training_data(excluded_indices))

    def _fit_group(self, group: str | None) -> KernelRidgeRegression:
        return self._fit_regression(self._context.pool.get_group_indices(group))

    def _fit_regression(self, pool_indices: np.ndarray) -> KernelRidgeRegression:
        landmark_count = min(MAX_LANDMARKS, len(pool_indices))
        landmark_indices = np.sort(np.random.default_rng(0).choice(pool_indices, landmark_count, replace=False))
        chunks = (
            self._load_training_data(pool_indices[start : start + CHUNK_ROWS])
            for start in range(0, len(pool_indices), CHUNK_ROWS)
        )
        return KernelRidgeRegression(self._compute_kernel, self._load_features(landmark_indices), chunks)

    def _load_training_data(self, pool_indices: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._load_features(pool_indices), self._load_answer_vectors(pool_indices).double()

    def _load_features(self, pool_indices: np.ndarray) -> Tensor:
        sentences = self._context.load_embeddings("sentences", pool_indices)
        states = self._context.load_embeddings("states", pool_indices)
        return self._build_features(sentences, states)

    def _build_features(self, sentences: Tensor, states: Tensor) -> Tensor:
        """Concatenate the sentence embedding, the mean state and the last state, each centered and of unit length."""
        mean_states, last_states = (states - self._means["states"]).chunk(2, dim=1)
        blocks = [sentences - self._means["sentences"], mean_states, last_states]
        return torch.cat([normalize(block) for block in blocks], dim=1)

    def _compute_kernel(self, first: Tensor, second: Tensor) -> Tensor:
        """Average the RBF kernels of the sentences and of the states, and add a constant for the intercept."""
        width = self._sentence_width
        sentence_kernel = (first[:, :width] @ second[:, :width].T).sub_(1).mul_(2).exp_()
        state_kernel = (first[:, width:] @ second[:, width:].T).div_(2).sub_(1).exp_()
        return sentence_kernel.add_(state_kernel).div_(2).add_(1)

    def _load_answer_vectors(self, pool_indices: np.ndarray) -> Tensor:
        """Return one-hot vectors for class labels, or centered unit-length embeddings for free-text answers."""
        if self._classes:
            class_ids = torch.from_numpy(self._class_ids[pool_indices]).to(self._context.device)
            return one_hot(class_ids, len(self._classes)).float()
        return normalize(self._context.load_embeddings("answers", pool_indices) - self._means["answers"].float())

    def _load_search_vectors(self, pool_indices: np.ndarray) -> Tensor:
        sentences = self._context.load_embeddings("sentences", pool_indices)
        return torch.cat([sentences, self._load_answer_vectors(pool_indices)], dim=1)
