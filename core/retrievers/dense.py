"""Adapts a `Retriever`, which scores the whole pool, to the top-k interface of the selection pipeline."""

import numbers
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import batched
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.plugins import Plugin
from shotcaller.retrievers.base import Retriever

MAX_SCORES_PER_BATCH = 2**22
MAX_EXACT_FLOAT_INTEGER = 2**53
MAX_REPORTED_SCORE = float(np.finfo(np.float32).max)  # result files store float32, and JSON has no infinity


class DenseScoreAdapter:
    """Fits `retriever` on `pool`, and selects the eligible examples with the highest scores.

    Exceptions of the retriever are attributed to `plugin`, if there is one.
    """

    def __init__(self, retriever: Retriever, pool: Pool, plugin: Plugin | None = None) -> None:
        self._pool = pool
        self._plugin = plugin
        self._state = _get_fit_state(retriever)
        self._description = format_option("select", plugin.label if plugin else type(retriever).__name__)
        with self._state.lock:
            self._fit()

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Return the `top_k` highest-scoring examples that `mask` allows for each of `queries`."""
        batch_size = max(1, MAX_SCORES_PER_BATCH // len(self._pool))
        results = []
        # The lock also covers reading the scores, since a retriever may reuse its output buffer.
        with self._state.lock:
            if self._state.fitted_pool is not self._pool:
                self._fit()
            for batch in batched(queries, batch_size, strict=False):
                for query, scores in zip(batch, self._compute_scores(batch), strict=True):
                    results.append(_select_candidates(scores, mask.get_eligible_indices(query), top_k))
        return results

    def _fit(self) -> None:
        self._state.fitted_pool = None  # a fit that raises leaves the retriever in an unknown state
        with self._translate_errors():
            self._state.retriever.fit(self._pool.to_public())
        self._state.fitted_pool = self._pool

    def _compute_scores(self, queries: Sequence[Example]) -> np.ndarray:
        """Return the validated [queries, examples] scores. They may be the retriever's own array: do not modify it."""
        public_queries = [query.to_public(is_query=True) for query in queries]
        with self._translate_errors():
            result = self._state.retriever.score(public_queries)
        try:
            scores = _convert_scores(result)
        except (TypeError, ValueError) as error:
            raise self._build_error(
                f"a value of type {type(result).__name__} that is not a matrix of numbers ({summarize_error(error)})"
            ) from None

        expected_shape = (len(queries), len(self._pool))
        if scores.shape != expected_shape:
            raise self._build_error(
                f"the shape {scores.shape}, but expected {expected_shape}: "
                "one row for each query, and one column for each example that fit() received"
            )
        is_nan = scores != scores  # unlike np.isnan, this also works on Python objects
        if is_nan.any():
            row, column = np.argwhere(is_nan)[0].tolist()
            raise self._build_error(
                f"NaN for query {queries[row].id!r} and example {self._pool[column].id!r}: "
                "return a number, or -inf to exclude an example"
            )
        return scores

    def _translate_errors(self) -> AbstractContextManager[Any]:
        return self._plugin.translate_errors() if self._plugin else nullcontext()

    def _build_error(self, problem: str) -> ShotcallerError:
        return ShotcallerError(f"The score method of {self._description} returned {problem}.")


@dataclass
class _FitState:
    """Records the pool on which a retriever was last fitted. All the adapters of one retriever object share it."""

    retriever: Retriever
    fitted_pool: Pool | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


# Keyed by the id of the retriever, which need not be hashable. A state keeps its retriever alive, so ids are unique.
_fit_states: WeakValueDictionary[int, _FitState] = WeakValueDictionary()
_fit_states_lock = threading.Lock()


def _get_fit_state(retriever: Retriever) -> _FitState:
    with _fit_states_lock:
        return _fit_states.setdefault(id(retriever), _FitState(retriever))


def _convert_scores(result: Any) -> np.ndarray:
    """Convert the `result` of `Retriever.score` to an array of real numbers, without changing their order."""
    if isinstance(result, (list, tuple)):
        rows = [_convert_library_array(row) for row in result]
        scores = np.asarray(rows)
        # NumPy converts a mixture of integers and floats to float64, which rounds large integers.
        if (
            scores.dtype.kind == "f"
            and (np.abs(scores[np.isfinite(scores)]) >= np.float64(MAX_EXACT_FLOAT_INTEGER)).any()
        ):
            scores = np.array(rows, dtype=object)
    else:
        scores = np.asarray(_convert_library_array(result))

    if scores.dtype.hasobject:
        for value in scores.flat:
            if not isinstance(value, numbers.Real):
                raise TypeError(f"it contains a value of type {type(value).__name__}")
    elif scores.dtype.kind not in "biuf":
        raise TypeError(f"its dtype is {scores.dtype}")
    return scores


def _convert_library_array(value: Any) -> Any:
    """Return `value` as a dense NumPy array if it is a SciPy sparse matrix or a PyTorch tensor, and otherwise as is."""
    if hasattr(value, "toarray"):
        return value.toarray()
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        is_narrow_float = tensor.is_floating_point() and tensor.element_size() < np.dtype(np.float32).itemsize
        return (tensor.float() if is_narrow_float else tensor).numpy()  # NumPy has no bfloat16
    return value


def _select_candidates(scores: np.ndarray, eligible_indices: np.ndarray, top_k: int) -> Candidates:
    """Return the `top_k` of the ascending `eligible_indices` by `scores`, which are compared in their own dtype."""
    pool_indices = eligible_indices[scores[eligible_indices] != -np.inf]
    if len(pool_indices) > top_k:
        eligible_scores = scores[pool_indices]
        threshold = np.partition(eligible_scores, -top_k)[-top_k]
        higher_indices = pool_indices[eligible_scores > threshold]
        tied_indices = pool_indices[eligible_scores == threshold]
        pool_indices = np.concatenate([higher_indices, tied_indices])[:top_k]
    items = list(zip(pool_indices.tolist(), scores[pool_indices].tolist(), strict=True))
    items.sort(key=lambda item: (-item[1], item[0]))
    return {index: float(max(-MAX_REPORTED_SCORE, min(score, MAX_REPORTED_SCORE))) for index, score in items}
