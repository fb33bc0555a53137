"""The interface that a user's retriever implements."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from shotcaller.data.example import Example


@runtime_checkable
class Retriever(Protocol):
    """Scores every pool example for a query. Pass an implementation as `select`; it need not inherit from this class.

    The caller excludes other groups and copies of the query, takes the highest scores, and breaks ties by the lower
    index.
    """

    def fit(self, examples: Sequence[Example]) -> object:
        """Index the pool `examples`, replacing any earlier pool. The return value is ignored."""

    def score(self, queries: Sequence[Example]) -> Any:
        """Return a [queries, examples] matrix of scores, in which a higher score is better.

        The matrix may be a list of lists, a NumPy array, a PyTorch tensor or a SciPy sparse matrix. An example that
        scores minus infinity is never selected. The `output` of each of `queries` is None.
        """
