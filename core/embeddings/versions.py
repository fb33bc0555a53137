"""Detects that a user's encoder has changed although its fingerprint has not.

A fingerprint cannot cover everything that user code depends on, such as a weights file or a hosted model. Stored
embeddings are therefore compared with fresh ones, and each distinct behavior gets its own version in the index key.
"""

from dataclasses import replace
from itertools import count

import numpy as np

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.embeddings.encoders import SENTENCE_EMBEDDING_TYPES, Encoder, EncoderSet
from shotcaller.embeddings.index import StoredEmbeddings
from shotcaller.runtime import ModelRuntime

MIN_COSINE = 0.999
TARGET_PROBE_COUNT = 8  # spread over the parts; there are more probes if there are more parts


def resolve_encoder_version(config: ResolvedConfig, runtime: ModelRuntime, pool: Pool) -> ResolvedConfig:
    """Return `config` with the lowest encoder version under which no stored embedding of `pool` is stale.

    Only a user's encoder has versions, and it receives only texts of `pool`.
    """
    spec = config.encoder_spec
    embedding_types = [name for name in config.embedding_types if name in SENTENCE_EMBEDDING_TYPES]
    if spec is None or spec.plugin is None or not embedding_types:
        return config

    encoders = EncoderSet(config, runtime)
    hashes = {name: encoders.get_encoder(name).hash_examples(pool) for name in embedding_types}

    def is_current(versioned_config: ResolvedConfig, embedding_type: str) -> bool:
        index = EncoderSet(versioned_config, runtime).get_encoder(embedding_type).index
        stored = index.find_embeddings(hashes[embedding_type], verifies_vectors=True)
        return _matches_stored(encoders.get_encoder(embedding_type), stored, pool)

    # The search ends, since a version that stores nothing is current.
    versioned_configs = (replace(config, encoder_spec=replace(spec, version=version)) for version in count())
    return next(
        versioned_config
        for versioned_config in versioned_configs
        if all(is_current(versioned_config, embedding_type) for embedding_type in embedding_types)
    )


def _matches_stored(encoder: Encoder, stored: StoredEmbeddings, pool: Pool) -> bool:
    """Return whether `encoder` reproduces a sample of the `stored` embeddings of `pool`.

    Every part is sampled. One encoder wrote all of a part, but two encoders that ran on disjoint pools can have written
    parts under the same version.
    """
    if not stored.parts:
        return True
    probes_per_part = max(1, TARGET_PROBE_COUNT // len(stored.parts))
    lookups = list(stored.group_by_part(np.arange(len(pool))))
    probe_indices = np.concatenate([lookup.positions[:probes_per_part] for lookup in lookups])
    with encoder.runtime.model_lock:
        fresh_vectors = encoder.encode_examples(pool.fetch_examples(probe_indices))[:, 0]
    if any(part.width != fresh_vectors.shape[1] for part in stored.parts):
        return False
    # For unit vectors this distance is 2 - 2 cos. Unlike the cosine, it is also defined for two zero vectors.
    squared_distances = np.square(fresh_vectors - stored.read_vectors(probe_indices)).sum(axis=1)
    return bool((squared_distances < 2 * (1 - MIN_COSINE)).all())
