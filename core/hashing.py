"""Content hashes. They are part of the stored formats, so their values must never change."""

import hashlib
import json
import zlib

CHECKSUM_PREFIX = "shotcaller-crc32:"
CHECKSUM_DIGIT_COUNT = 8
CHECKSUM_PLACEHOLDER = CHECKSUM_PREFIX + "0" * CHECKSUM_DIGIT_COUNT


def hash_values(*values: object) -> str:
    """Return a 128-bit hexadecimal hash of the JSON-compatible `values`."""
    encoded = json.dumps(values, sort_keys=True).encode()
    return hashlib.blake2b(encoded, digest_size=16).hexdigest()


def derive_seed(*values: object) -> int:
    """Return a seed that depends only on `values`, so that random draws are independent of batches and workers."""
    return int(hash_values(*values)[:15], 16)


def hash_texts(*texts: str) -> bytes:
    """Return a 16-byte hash of `texts` that is cheap enough to compute for every row of a pool."""
    # The byte 0xFF never occurs in UTF-8, so it separates the texts unambiguously.
    return hashlib.blake2b(b"\xff".join(map(str.encode, texts)), digest_size=16).digest()


def embed_checksum(content: bytes) -> bytes:
    """Return `content`, whose metadata holds `CHECKSUM_PLACEHOLDER`, with its CRC-32 in place of the zeros."""
    head, _, tail = content.rpartition(CHECKSUM_PLACEHOLDER.encode())
    return b"%b%b%08x%b" % (head, CHECKSUM_PREFIX.encode(), zlib.crc32(tail, zlib.crc32(head)), tail)


def verify_checksum(content: bytes) -> bool | None:
    """Return whether `content` matches the checksum that `embed_checksum` gave it, or None if it has none."""
    head, prefix, remainder = content.rpartition(CHECKSUM_PREFIX.encode())
    if not prefix:
        return None
    stored_digits = remainder[:CHECKSUM_DIGIT_COUNT]
    return stored_digits == b"%08x" % zlib.crc32(remainder[CHECKSUM_DIGIT_COUNT:], zlib.crc32(head))
