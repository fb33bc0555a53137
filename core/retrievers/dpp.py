"""The `dpp` retriever: greedy MAP inference of a determinantal point process over the nearest neighbors."""

import numpy as np

from shotcaller.retrievers.diversity import DiverseSubsetRetriever

NEIGHBOR_COUNT = 100
TEMPERATURE = 0.2
MIN_RELATIVE_GAIN = 1e-6  # the gain of a duplicate of a selected example is only float32 rounding error


class DppRetriever(DiverseSubsetRetriever):
    """Selects the neighbors whose relevance-weighted similarity matrix has the largest determinant."""

    def count_neighbors(self, top_k: int) -> int:
        """Return a fixed number, or `top_k` if that is larger."""
        return max(NEIGHBOR_COUNT, top_k)

    def select_subset(self, relevance: np.ndarray, similarity: np.ndarray, size: int) -> dict[int, float]:
        """Select `size` neighbors by a pivoted Cholesky factorization, and return them in order of `relevance`."""
        weights = np.exp((relevance - relevance.max()) / TEMPERATURE)
        residual_kernel = weights[:, None] * similarity * weights
        selected: list[int] = []
        while len(selected) < size:
            # A diagonal entry is the factor by which adding that neighbor would multiply the determinant.
            gains = residual_kernel.diagonal().clip(min=MIN_RELATIVE_GAIN * weights**2)
            gains[selected] = -np.inf
            pivot = int(gains.argmax())
            selected.append(pivot)
            residual_kernel -= np.outer(residual_kernel[pivot], residual_kernel[pivot]) / gains[pivot]
        return {position: float(relevance[position]) for position in sorted(selected)}
