"""Creates the retriever that a configuration names."""

from pkgutil import resolve_name
from typing import Any

from shotcaller.candidates import TopKRetriever
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.retriever_specs import RetrieverSpec
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.runtime import ModelRuntime


def get_retriever_class(spec: RetrieverSpec) -> Any:
    """Import and return the class that `spec` describes."""
    return resolve_name(f"shotcaller.retrievers.{spec.class_path}")


def create_retriever(
    config: ResolvedConfig, runtime: ModelRuntime, pool_index: PoolIndex, encoders: EncoderSet | None = None
) -> TopKRetriever:
    """Create the retriever of `config` for `pool_index`. Retrievers with the same `encoders` share a query cache."""
    context = RetrieverContext(config, runtime, pool_index, encoders or EncoderSet(config, runtime))
    return get_retriever_class(config.settings.retriever_spec)(context)
