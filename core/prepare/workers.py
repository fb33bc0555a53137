"""The workers of the encode, learn and race stages."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.variants import MethodVariant
from shotcaller.data.pool import Pool
from shotcaller.embeddings.encoders import UNENCODABLE, EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.execution.stage import Record, Worker
from shotcaller.runtime import ModelRuntime


class EncodeWorker(Worker):
    """Adds the embeddings of the rows of `pool` at `pool_indices` to the index.

    The stage's own table only counts tokens and failures.
    """

    schema = pa.schema({"row": pa.int64(), "tokens": pa.int64(), "error": pa.string()})

    def __init__(
        self, config: ResolvedConfig, pool: Pool, embedding_type: str, pool_indices: np.ndarray, runtime: ModelRuntime
    ) -> None:
        self._pool = pool
        self._pool_indices = pool_indices
        self._runtime = runtime
        self._encoder = EncoderSet(config, runtime).get_encoder(embedding_type)
        self._encoder.load_model()

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the hash and the vectors of each row at `indices` in `pool_indices`."""
        initial_token_count = self._runtime.computed_tokens
        examples = self._pool.fetch_examples(self._pool_indices[list(indices)])
        hashes = self._encoder.hash_examples(examples)
        embeddings = self._encoder.encode_examples(examples)
        records: list[Record] = []
        for index, text_hash, vectors in zip(indices, hashes, embeddings, strict=True):
            error = None if np.isfinite(vectors).all() else UNENCODABLE
            records.append({"row": index, "hash": text_hash, "vectors": vectors, "error": error})
        records[0]["tokens"] = self._runtime.computed_tokens - initial_token_count
        yield records

    def build_table(self, records: list[Record]) -> pa.Table:
        """Write the vectors of `records` to the index, and return their table."""
        encoded = [record for record in records if not record["error"]]
        if encoded:
            hashes = np.array([record["hash"] for record in encoded], "S16")
            self._encoder.index.add_embeddings(hashes, np.stack([record["vectors"] for record in encoded]))
        return super().build_table(records)


class TrainWorker(Worker):
    """Trains the retriever of one of `variants` for each row. The trained state is stored next to the index."""

    schema = pa.schema({"row": pa.int64(), "error": pa.string()})

    def __init__(
        self, config: ResolvedConfig, pool_index: PoolIndex, variants: list[MethodVariant], runtime: ModelRuntime
    ) -> None:
        self._configs = [config.apply_variant(variant) for variant in variants]
        self._pool_index = pool_index
        self._runtime = runtime

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Train the variants at `indices`."""
        from shotcaller.retrievers.training.checkpoints import load_or_train

        for index in indices:
            load_or_train(self._configs[index], self._runtime, self._pool_index)
            yield [{"row": index}]


class AutoWorker(Worker):
    """Chooses the method of `select="auto"`. Each round depends on the previous one, so the stage has one row."""

    schema = pa.schema({"row": pa.int64(), "evidence": pa.string(), "error": pa.string()})

    def __init__(self, config: ResolvedConfig, pool_index: PoolIndex, runtime: ModelRuntime) -> None:
        from shotcaller.evaluation.auto import SuccessiveElimination

        self._elimination = SuccessiveElimination(config, runtime, pool_index)

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the evidence for the chosen method as the row `indices[0]`."""
        yield [{"row": indices[0], "evidence": json.dumps(self._elimination.run_phases())}]
