"""Size limits of the engine, importable without PyTorch. Dictionaries are keyed by device type."""

# A batch with more tokens than this runs no faster per token.
TARGET_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
# The maximum number of tokens in one prefix cache.
MAX_CACHED_TOKENS = {"cpu": 16384, "cuda": 65536}
# The maximum number of distinct labels in one group of a pool.
MAX_LABELS = 1000
