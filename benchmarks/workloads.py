"""The token ids that every implementation gets: spans of one long text, with log-normal lengths."""

from dataclasses import dataclass

import numpy as np

from shotcaller.engine.batching import find_branches
from shotcaller.orders.permutations import SEARCHES

SHOTS = 4
CANDIDATE_COUNT = 6
LOG_LENGTH_DEVIATION = 0.35


@dataclass(frozen=True)
class Workload:
    """The `sequences` of one benchmark row."""

    sequences: list[np.ndarray]
    orders_per_query: int = 0  # It is 0 if the sequences are encoded instead of searched.
    cached_prefixes: tuple[np.ndarray, ...] = ()  # What `SelectionPipeline` would put in its prefix cache.

    @property
    def submitted_token_count(self) -> int:
        """The total length of the sequences."""
        return sum(map(len, self.sequences))

    @property
    def distinct_token_count(self) -> int:
        """The number of tokens in the prefix tree of the sequences."""
        branches = find_branches(self.sequences, range(len(self.sequences)))
        return sum(branch.computed_token_count for branch in branches)


class SpanSampler:
    """Draws spans of `token_ids`, reproducibly for each `seed`."""

    def __init__(self, token_ids: np.ndarray, seed: int) -> None:
        self._token_ids = token_ids.astype(np.int32)
        self._generator = np.random.default_rng(seed)

    def sample_spans(self, count: int, median_length: int, deviation: float = LOG_LENGTH_DEVIATION) -> list[np.ndarray]:
        """Return `count` spans. The logarithm of their length has the standard `deviation`."""
        lengths = self._generator.lognormal(np.log(median_length), deviation, count).round().astype(int).clip(min=3)
        spans = []
        for length in lengths:
            start = self._generator.integers(len(self._token_ids) - length)
            spans.append(self._token_ids[start : start + length])
        return spans

    def build_search_workload(
        self,
        order: str,
        query_count: int,
        *,
        pool_size: int | None = None,
        demonstration_length: int = 25,
        query_length: int = 20,
        instruction_length: int = 0,
    ) -> Workload:
        """Return the prompts that `order` scores. Without `pool_size`, no two queries share a candidate."""
        demonstrations = self.sample_spans(pool_size or CANDIDATE_COUNT * query_count, demonstration_length)
        instruction = self.sample_spans(1, instruction_length, 0) if instruction_length else []
        sequences = []
        prefixes = []
        for query_index, query in enumerate(self.sample_spans(query_count, query_length)):
            if pool_size:
                candidates = self._generator.choice(pool_size, CANDIDATE_COUNT, replace=False).tolist()
            else:
                candidates = range(query_index * CANDIDATE_COUNT, (query_index + 1) * CANDIDATE_COUNT)
            prefixes = [
                np.concatenate(instruction + [demonstrations[index] for index in permutation])
                for permutation in SEARCHES[order](candidates, SHOTS, 0)
            ]
            sequences.extend(np.concatenate([prefix, query]) for prefix in prefixes)
        cached_prefixes = prefixes if pool_size == CANDIDATE_COUNT else instruction
        return Workload(sequences, len(prefixes), tuple(cached_prefixes))


def build_workloads(token_ids: np.ndarray, device: str, seed: int) -> dict[str, Workload]:
    """Return each row's workload, sized so that the slowest implementation takes seconds to minutes on `device`."""
    sampler = SpanSampler(token_ids, seed)
    uses_gpu = device == "cuda"
    return {
        "encode": Workload(sampler.sample_spans(1200 if uses_gpu else 80, 150)),
        "first": sampler.build_search_workload("first", 200 if uses_gpu else 16),
        "first-instruction": sampler.build_search_workload(
            "first", 1000 if uses_gpu else 16, pool_size=1000, instruction_length=100
        ),
        "first-last": sampler.build_search_workload("first-last", 64 if uses_gpu else 5),
        "exhaustive": sampler.build_search_workload("exhaustive", 8 if uses_gpu else 1),
        "one-six": sampler.build_search_workload(
            "first", 64, pool_size=CANDIDATE_COUNT, demonstration_length=150, query_length=55
        ),
    }
