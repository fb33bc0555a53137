"""A running top-k over chunks of the pool, which never materializes the whole matrix of scores."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shotcaller.candidates import Candidates
from shotcaller.iteration import group_indices_by_key

SCORES_PER_CHUNK = {"cpu": 2**19, "cuda": 2**27}  # on a CPU, few enough to stay in the cache
BLOCK_SIZE = 32  # adjacent scores, which are sorted only if their maximum is in the top k
MAX_FLAT_EXCLUSIONS = 64  # a longer array of exclusions is located once for all the queries that share it
POSITION_MASK = 2**32 - 1

type ScoreFunction = Callable[[slice], Tensor]
"""Maps a slice of the searched examples to a [queries, examples] matrix, which the caller may overwrite."""


def find_top_candidates(
    compute_scores: ScoreFunction,
    pool_indices: np.ndarray,
    excluded_indices: Sequence[np.ndarray],
    top_k: int,
    device: str | torch.device = "cpu",
) -> list[Candidates]:
    """Return the result of `find_top_positions`, which takes the same arguments, as the candidates of each query."""
    positions, scores = find_top_positions(compute_scores, pool_indices, excluded_indices, top_k, device)
    return build_candidates(pool_indices, positions, scores)


def find_top_positions(
    compute_scores: ScoreFunction,
    pool_indices: np.ndarray,
    excluded_indices: Sequence[np.ndarray],
    top_k: int,
    device: str | torch.device,
) -> tuple[Tensor, Tensor]:
    """Return, for each query, the positions in the ascending `pool_indices` of its `top_k` best, and their scores.

    `excluded_indices` has an array of pool indices for each query. If too few examples remain, the last scores are
    minus infinity. A tie goes to the lower position. `compute_scores` returns tensors on `device`.
    """
    query_count = len(excluded_indices)
    example_count = len(pool_indices)
    exclusions = _Exclusions(pool_indices, excluded_indices)
    chunk_size = BLOCK_SIZE * max(1, SCORES_PER_CHUNK[torch.device(device).type] // query_count // BLOCK_SIZE)

    top_scores = torch.full((query_count, min(top_k, example_count)), -torch.inf, device=device)
    top_positions = torch.zeros_like(top_scores, dtype=torch.int64)
    for start in range(0, example_count, chunk_size):
        stop = min(start + chunk_size, example_count)
        scores = compute_scores(slice(start, stop))
        exclusions.mask_scores(scores, start, stop)
        _merge_chunk(top_positions, top_scores, scores, start)
    return top_positions.clamp_(max=example_count - 1), top_scores


def select_top_k(positions: Tensor, scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the `top_k` best `positions` and `scores` of each row. A tie goes to the lower position."""
    # Packing a score and its position into one integer makes every key distinct, so topk has no ties to break.
    score_bits = (scores.float() + 0.0).view(torch.int32)  # adding 0.0 turns -0.0 into 0.0
    keys = (_flip_negative_bits(score_bits).long() << 32) | (POSITION_MASK - positions)
    top_keys = keys.topk(min(top_k, scores.shape[1])).values
    top_positions = POSITION_MASK - (top_keys & POSITION_MASK)
    top_scores = _flip_negative_bits((top_keys >> 32).int()).view(torch.float32)
    return top_positions, top_scores


def build_candidates(pool_indices: np.ndarray, positions: Tensor, scores: Tensor) -> list[Candidates]:
    """Convert each row of `positions` in `pool_indices` to candidates, without those that score minus infinity."""
    top_indices = pool_indices[positions.cpu().numpy()].tolist()
    return [
        {index: score for index, score in zip(row_indices, row_scores, strict=True) if score > -np.inf}
        for row_indices, row_scores in zip(top_indices, scores.tolist(), strict=True)
    ]


class _Exclusions:
    """The positions in the ascending `pool_indices` of each query's `excluded_indices`."""

    def __init__(self, pool_indices: np.ndarray, excluded_indices: Sequence[np.ndarray]) -> None:
        short_arrays = [indices if len(indices) <= MAX_FLAT_EXCLUSIONS else indices[:0] for indices in excluded_indices]
        query_numbers = np.repeat(np.arange(len(short_arrays)), [len(indices) for indices in short_arrays])
        positions, is_present = _find_positions(pool_indices, np.concatenate(short_arrays))
        self._query_numbers = query_numbers[is_present]
        self._positions = positions[is_present]

        self._shared_exclusions: list[tuple[np.ndarray, np.ndarray]] = []  # query numbers, and their positions
        for sharing_queries in group_indices_by_key(map(id, excluded_indices)).values():
            indices = excluded_indices[sharing_queries[0]]
            if len(indices) > MAX_FLAT_EXCLUSIONS:
                positions, is_present = _find_positions(pool_indices, indices)
                self._shared_exclusions.append((np.array(sharing_queries), np.sort(positions[is_present])))

    def mask_scores(self, scores: Tensor, start: int, stop: int) -> None:
        """Set the excluded entries of `scores`, which covers the positions `start` to `stop`, to minus infinity."""
        is_in_chunk = (start <= self._positions) & (self._positions < stop)
        if is_in_chunk.any():
            scores[self._query_numbers[is_in_chunk], self._positions[is_in_chunk] - start] = -torch.inf
        for query_numbers, positions in self._shared_exclusions:
            first, last = positions.searchsorted([start, stop])
            if first < last:
                scores[query_numbers[:, None], positions[first:last] - start] = -torch.inf


def _find_positions(pool_indices: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of each of `indices` in the ascending `pool_indices`, and whether it occurs there."""
    positions = pool_indices.searchsorted(indices)
    return positions, pool_indices.take(positions, mode="clip") == indices


def _merge_chunk(top_positions: Tensor, top_scores: Tensor, chunk_scores: Tensor, chunk_start: int) -> None:
    """Update `top_positions` and `top_scores` in place with `chunk_scores`, whose first position is `chunk_start`."""
    padding = -chunk_scores.shape[1] % BLOCK_SIZE
    if padding:
        chunk_scores = pad(chunk_scores, (0, padding), value=-torch.inf)
    blocks = chunk_scores.unflatten(1, (-1, BLOCK_SIZE))
    block_maxima = blocks.amax(dim=2)

    # After the first few chunks, few queries find a better example in the next one.
    improved_queries = (block_maxima.amax(dim=1) > top_scores[:, -1]).nonzero()[:, 0]
    if not len(improved_queries):
        return

    top_k = top_scores.shape[1]
    device = top_scores.device
    top_blocks, _ = select_top_k(torch.arange(blocks.shape[1], device=device), block_maxima[improved_queries], top_k)
    new_positions = chunk_start + top_blocks[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)
    new_scores = blocks[improved_queries[:, None], top_blocks]
    positions = torch.cat([top_positions[improved_queries], new_positions.flatten(1)], dim=1)
    scores = torch.cat([top_scores[improved_queries], new_scores.flatten(1)], dim=1)
    top_positions[improved_queries], top_scores[improved_queries] = select_top_k(positions, scores, top_k)


def _flip_negative_bits(bits: Tensor) -> Tensor:
    """Make the int32 `bits` of floats sort in the order of the floats. The function is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
