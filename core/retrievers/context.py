"""The argument that every retriever's constructor takes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.embeddings.encoders import Encoder, EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.engine.memory import copy_to_device
from shotcaller.runtime import ModelRuntime


@dataclass(frozen=True)
class RetrieverContext:
    """The configuration, the models and the indexed pool from which a retriever is built."""

    config: ResolvedConfig
    runtime: ModelRuntime
    pool_index: PoolIndex
    encoders: EncoderSet

    @property
    def pool(self) -> Pool:
        """The examples to retrieve from."""
        return self.pool_index.pool

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        return torch.device(self.config.checkpoint.device)

    def load_encoder(self, embedding_type: str) -> Encoder:
        """Return the encoder of `embedding_type`, with its model loaded."""
        encoder = self.encoders.get_encoder(embedding_type)
        encoder.load_model()
        return encoder

    def load_embeddings(self, embedding_type: str, pool_indices: np.ndarray) -> Tensor:
        """Read the stored embeddings of `embedding_type` of the examples at `pool_indices` onto the device."""
        return copy_to_device(self.pool_index.embeddings[embedding_type].read_vectors(pool_indices), self.device)
