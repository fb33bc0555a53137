"""Near-duplicates: texts that share most of their shingles, which are substrings of four characters.

MinHash with locality-sensitive hashing finds the candidate pairs, and the exact Jaccard similarity confirms them.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

MIN_JACCARD_SIMILARITY = 0.7  # about one word changed in ten
SHINGLE_LENGTH = 4
# These bands find 99% of the pairs whose similarity is just above the threshold.
BAND_COUNT = 16
BAND_SIZE = 4
MIN_SIGNATURE_AGREEMENT = 0.45  # the texts of signatures that agree less are not compared
MAX_BUCKET_CANDIDATES = 8  # for each text and band
HASH_MULTIPLIERS = np.random.default_rng(0).integers(2**32, size=BAND_COUNT * BAND_SIZE, dtype=np.uint32) | 1


def extract_shingles(text: str) -> set[str]:
    """Return the shingles of `text`, ignoring case, whitespace, Unicode form and closing punctuation."""
    text = _normalize_text(text)
    return {text[start : start + SHINGLE_LENGTH] for start in range(len(text) - SHINGLE_LENGTH + 1)}


def is_near_duplicate(shingles: set[str], other_shingles: set[str]) -> bool:
    """Return whether the Jaccard similarity of `shingles` and `other_shingles` reaches the threshold."""
    intersection_size = len(shingles & other_shingles)
    union_size = len(shingles) + len(other_shingles) - intersection_size
    return intersection_size >= MIN_JACCARD_SIMILARITY * union_size


class MinHashSignatures:
    """The MinHash signatures of `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        shingle_hashes, text_starts = _hash_shingles(texts)
        minima = [np.minimum.reduceat(shingle_hashes * multiplier, text_starts) for multiplier in HASH_MULTIPLIERS]
        self._signatures = np.stack(minima, axis=1)  # [texts, hash functions]
        bands = self._signatures.reshape(-1, BAND_COUNT, BAND_SIZE)
        self._band_hashes = (bands * HASH_MULTIPLIERS[:BAND_SIZE]).sum(axis=2).T  # [bands, texts]

    def mark_near_duplicates(self, others: Iterable[MinHashSignatures]) -> np.ndarray:
        """Return a mask of the texts that have a near-duplicate among the texts of `others`."""
        has_duplicate = np.zeros(len(self.texts), bool)
        for other in others:
            compared_pairs: set[tuple[int, int]] = set()
            for pairs in self._iter_candidate_pairs(other, has_duplicate):
                for index, other_index in pairs - compared_pairs:
                    compared_pairs.add((index, other_index))
                    shingles = extract_shingles(self.texts[index])
                    other_shingles = extract_shingles(other.texts[other_index])
                    has_duplicate[index] = is_near_duplicate(shingles, other_shingles)
        return has_duplicate

    def _iter_candidate_pairs(
        self, other: MinHashSignatures, has_duplicate: np.ndarray
    ) -> Iterator[set[tuple[int, int]]]:
        """Yield sets of (index here, index in `other`) whose signatures share a band and mostly agree.

        A set has at most one pair for each text. Texts are skipped as soon as the caller marks them in `has_duplicate`.
        """
        for band_hashes, other_band_hashes in zip(self._band_hashes, other._band_hashes, strict=True):
            other_order = other_band_hashes.argsort()
            indices = np.flatnonzero(~has_duplicate)
            bucket_starts = other_band_hashes[other_order].searchsorted(band_hashes[indices])
            for offset in range(MAX_BUCKET_CANDIDATES):
                other_indices = other_order.take(bucket_starts + offset, mode="wrap")
                is_candidate = (other_band_hashes[other_indices] == band_hashes[indices]) & ~has_duplicate[indices]
                indices = indices[is_candidate]
                other_indices = other_indices[is_candidate]
                bucket_starts = bucket_starts[is_candidate]
                agreement = (self._signatures[indices] == other._signatures[other_indices]).mean(axis=1)
                is_similar = agreement >= MIN_SIGNATURE_AGREEMENT
                yield set(zip(indices[is_similar].tolist(), other_indices[is_similar].tolist(), strict=True))


def _hash_shingles(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of the shingle at each character of the concatenated `texts`, and the offset of each text."""
    normalized_texts = [_normalize_text(text) for text in texts]
    padding = "\0" * SHINGLE_LENGTH
    code_points = np.frombuffer(("".join(normalized_texts) + padding).encode("utf-32-le"), np.uint32)
    hashes = np.zeros(len(code_points) - SHINGLE_LENGTH, np.uint32)
    for offset in range(SHINGLE_LENGTH):
        hashes = (hashes ^ code_points[offset : offset - SHINGLE_LENGTH]) * HASH_MULTIPLIERS[offset]
        hashes ^= hashes >> 15
    lengths = np.fromiter(map(len, normalized_texts), np.int64)
    ends = lengths.cumsum()
    starts = ends - lengths
    # The last shingles of a text extend into the next text. Repeating its first one leaves the minimum unchanged.
    for distance in range(1, SHINGLE_LENGTH):
        hashes[ends - distance] = hashes[starts]
    return hashes, starts


def _normalize_text(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return f" {' '.join(words).rstrip(' .?!')} ".ljust(SHINGLE_LENGTH)
