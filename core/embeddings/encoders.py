"""The encoders that turn examples and queries into each type of embedding."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.embeddings.index import HASH_DTYPE, EmbeddingIndex
from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.hashing import hash_texts
from shotcaller.runtime import ModelRuntime

UNENCODABLE = "the model ran out of memory or overflowed on it"
SENTENCE_EMBEDDING_TYPES = ("sentences", "answers")  # those of the sentence encoder


class Encoder(ABC):
    """Computes one type of embedding. Its model is loaded on first use.

    The keys of `index_key` are stored: renaming one would encode every pool again.
    """

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, index_key: dict[str, Any]) -> None:
        self.config = config
        self.runtime = runtime
        self.index = EmbeddingIndex(config.index_root, index_key)
        self._query_cache: dict[str, Tensor] = {}

    @abstractmethod
    def load_model(self) -> None:
        """Load the model now instead of on first use."""

    @abstractmethod
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the embeddings of `texts`, as [texts, width]."""

    @abstractmethod
    def get_query_text(self, query: Example) -> str:
        """Return the text that is encoded for `query`."""

    def get_example_texts(self, example: Example) -> list[str]:
        """Return the texts whose embeddings are stored for the pool example `example`."""
        return [self.get_query_text(example)]

    def hash_examples(self, examples: Iterable[Example]) -> np.ndarray:
        """Return the content hashes under which the index stores `examples`."""
        return np.fromiter((hash_texts(*self.get_example_texts(example)) for example in examples), HASH_DTYPE)

    def encode_examples(self, examples: Sequence[Example]) -> np.ndarray:
        """Return the embeddings of `examples`, as [examples, texts, width]. A row is not finite if the model failed."""
        texts = [text for example in examples for text in self.get_example_texts(example)]
        return self.encode_texts(texts).unflatten(0, (len(examples), -1)).cpu().numpy()

    def encode_queries(self, queries: Sequence[Example]) -> Tensor:
        """Return the embeddings of `queries`, from the cache if it contains all of them."""
        texts = [self.get_query_text(query) for query in queries]
        if all(text in self._query_cache for text in texts):
            return torch.stack([self._query_cache[text] for text in texts])
        return self.encode_texts(texts)

    def cache_queries(self, queries: Sequence[Example]) -> None:
        """Replace the cache with the embeddings of `queries`, so that several retrievers can share them."""
        texts = [self.get_query_text(query) for query in queries]
        self._query_cache = dict(zip(texts, self.encode_texts(texts), strict=True))


class ModelEncoder(Encoder):
    """Encodes a text as the hidden states of the language model that `hidden_state_spec` describes."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, hidden_state_spec: HiddenStateSpec) -> None:
        checkpoint = config.checkpoint
        index_key = {"model": checkpoint.name, "weights": checkpoint.fingerprint, "dtype": checkpoint.dtype}
        if checkpoint.uses_fp8:
            index_key["products"] = "fp8"
        super().__init__(config, runtime, index_key | hidden_state_spec.to_dict())
        self.hidden_state_spec = hidden_state_spec

    def load_model(self) -> None:
        """Load the language model."""
        self.runtime.get_engine(self.config.checkpoint)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the pooled hidden states of `texts`."""
        tokenizer = self.runtime.get_tokenizer(self.config.checkpoint)
        # A task's `match` text can be longer than the input, and only the input was validated against the context.
        sequences = [token_ids[: self.config.context] for token_ids in tokenizer.encode_texts(texts)]
        return self.runtime.get_engine(self.config.checkpoint).encode(sequences, self.hidden_state_spec)

    def get_query_text(self, query: Example) -> str:
        """Return `query` in the format of the task."""
        return self.config.task.format_query(query.retrieval_text)


class GradsEncoder(ModelEncoder):
    """Computes the embeddings of `grads` or, if `is_literal` is true, those of `grads-literal`."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, *, is_literal: bool) -> None:
        location = "output" if is_literal else "attention"
        default_pooling = "last" if is_literal else "mean"
        layer = config.settings.layer % config.checkpoint.layer_count
        super().__init__(config, runtime, HiddenStateSpec(location, layer, config.settings.pooling or default_pooling))
        self.is_literal = is_literal

    def get_example_texts(self, example: Example) -> list[str]:
        """Return `example` as a demonstration and, for the mean that queries are centered on, as a query."""
        demonstration = self.config.task.format_demonstration(example.retrieval_text, example.answer)
        if self.is_literal:
            return [demonstration]
        # The query is a prefix of the demonstration, so one forward pass computes both.
        return [demonstration, self.get_query_text(example)]


class SentenceEncoder(Encoder):
    """Encodes inputs or, if `encodes_answers` is true, answers with the sentence encoder."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, *, encodes_answers: bool) -> None:
        spec = config.encoder_spec
        assert spec is not None
        index_key: dict[str, Any] = {"sentences": spec.name, "weights": spec.fingerprint}
        if spec.version:
            index_key["version"] = spec.version
        super().__init__(config, runtime, index_key)
        self.encodes_answers = encodes_answers

    def load_model(self) -> None:
        """Load the sentence encoder."""
        self.runtime.get_sentence_encoder(self.config)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the unit-length embeddings of `texts`."""
        return self.runtime.get_sentence_encoder(self.config)(texts)

    def get_query_text(self, query: Example) -> str:
        """Return the answer or the retrieval text of `query`."""
        return query.answer if self.encodes_answers else query.retrieval_text


class EncoderSet:
    """Holds one encoder for each embedding type, so that retrievers share its cache of query embeddings."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime) -> None:
        self._config = config
        self._runtime = runtime
        self._encoders: dict[str, Encoder] = {}

    def get_encoder(self, embedding_type: str) -> Encoder:
        """Return the encoder of `embedding_type`, without loading its model."""
        if embedding_type not in self._encoders:
            self._encoders[embedding_type] = self._create_encoder(embedding_type)
        return self._encoders[embedding_type]

    def _create_encoder(self, embedding_type: str) -> Encoder:
        if embedding_type in SENTENCE_EMBEDDING_TYPES:
            return SentenceEncoder(self._config, self._runtime, encodes_answers=embedding_type == "answers")
        if embedding_type in ("grads", "grads-literal"):
            return GradsEncoder(self._config, self._runtime, is_literal=embedding_type == "grads-literal")
        if embedding_type == "states":
            # The middle layer predicts answers as well as the last one, for half of the computation.
            layer = (self._config.checkpoint.layer_count - 1) // 2
            return ModelEncoder(self._config, self._runtime, HiddenStateSpec("output", layer, "mean and last"))
        raise ValueError(f"Unknown embedding_type {embedding_type!r}.")
