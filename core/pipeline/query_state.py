"""The state of one query as it passes through the pipeline."""

from dataclasses import dataclass, field

from shotcaller.candidates import Candidates
from shotcaller.data.example import Example, build_prompt_parts
from shotcaller.orders.permutations import Permutation
from shotcaller.prompts.task import Demonstrations
from shotcaller.prompts.tokenizer import TokenIds

MODEL_FAILED = "the model ran out of memory or overflowed on this query"


@dataclass
class QueryState:
    """A query, its candidates, and the permutations of them that can still become its prompt."""

    query: Example
    error: str | None = None
    candidates: Candidates = field(default_factory=dict)
    examples: dict[int, Example] = field(default_factory=dict)  # the candidates, by pool index
    dropped_indices: list[int] = field(default_factory=list)  # of candidates that do not fit the context
    token_counts: dict[int, int] = field(default_factory=dict)  # of the candidates, once some must be dropped
    permutations: list[Permutation] = field(default_factory=lambda: [()])
    prompt_ids: list[TokenIds] = field(default_factory=list)  # one prompt for each permutation
    entropy: float | None = None
    searched_permutations: list[tuple[Permutation, float]] = field(default_factory=list)  # with their costs

    @property
    def kept_indices(self) -> list[int]:
        """The pool indices of the candidates that were not dropped, best first."""
        dropped = set(self.dropped_indices)
        return [index for index in self.candidates if index not in dropped]

    def get_prompt_parts(self, permutation: Permutation, instruction: str) -> tuple[Demonstrations, str, str]:
        """Return the demonstrations of `permutation`, the query's input, and the context that follows `instruction`."""
        return build_prompt_parts([self.examples[index] for index in permutation], self.query, instruction)
