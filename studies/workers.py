"""The workers that run a study's own functions, and store each result as JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.engine.engine import Engine
from shotcaller.engine.layers import merge_attention_heads
from shotcaller.execution.stage import Record, Worker
from shotcaller.pipeline.pipeline import SelectionPipeline
from shotcaller.prompts.task import Demonstrations
from shotcaller.prompts.tokenizer import TokenIds
from shotcaller.retrievers.gradient_flow import GradientFlow
from shotcaller.retrievers.registry import create_retriever
from shotcaller.runtime import ModelRuntime

RECORD_SCHEMA = pa.schema({"row": pa.int64(), "record": pa.string(), "error": pa.string()})


class ModelContext:
    """The model of `config` as an analysis uses it. Everything is loaded on first use, once for each worker."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime) -> None:
        self.config = config
        self.prompt_builder = runtime.get_prompt_builder(config)
        self.encoders = EncoderSet(config, runtime)
        self._runtime = runtime

    @property
    def engine(self) -> Engine:
        """The engine that runs the model."""
        return self._runtime.get_engine(self.config.checkpoint)

    @cached_property
    def eager_model(self) -> Any:
        """A copy of the model with eager attention, which returns its weights and supports both modes of autodiff."""
        model = self.config.checkpoint.load_model()
        model.set_attn_implementation("eager")
        return model

    @cached_property
    def attention_matrices(self) -> tuple[Tensor, Tensor]:
        """GradS's P and M at the layer that the settings name."""
        return merge_attention_heads(self.engine.model, self.config.settings.layer)

    @cached_property
    def layer_flows(self) -> list[GradientFlow]:
        """GradS's Equation 2 for each layer, on the CPU."""
        flows = []
        for layer in range(self.config.checkpoint.layer_count):
            p, m = merge_attention_heads(self.eager_model, layer)
            flows.append(GradientFlow(p.cpu(), m.cpu(), is_signed=False))
        return flows

    def embed_tokens(self, token_ids: TokenIds) -> Tensor:
        """Return the input embeddings of `token_ids` under `eager_model`, as [tokens, width]."""
        model = self.eager_model
        return model.get_input_embeddings()(torch.from_numpy(token_ids).long().to(model.device))


@dataclass(frozen=True)
class AnalyzedPrompt:
    """A query with its selected demonstrations. `index` counts the queries that the stage analyzes."""

    index: int
    query: Example
    demonstrations: Demonstrations

    @property
    def parts(self) -> tuple[Demonstrations, str, str]:
        """The prompt in the form that `PromptBuilder.encode_prompts` takes."""
        return (self.demonstrations, *self.query.query_parts)


type Analysis = Callable[[ModelContext, AnalyzedPrompt], Record]
type Trial = Callable[[int, str], Record]  # takes the trial's index and the device


class AnalysisWorker(Worker):
    """Selects demonstrations for the `queries` at `query_indices`, and applies `analyze` to each prompt."""

    schema = RECORD_SCHEMA

    def __init__(
        self,
        config: ResolvedConfig,
        pool_index: PoolIndex,
        queries: ExampleStore,
        query_indices: list[int],
        analyze: Analysis,
        runtime: ModelRuntime,
    ) -> None:
        self._queries = queries
        self._query_indices = query_indices
        self._analyze = analyze
        self._shots = config.settings.shots
        self._context = ModelContext(config, runtime)
        retriever = create_retriever(config, runtime, pool_index, self._context.encoders) if self._shots else None
        self._pipeline = SelectionPipeline(config, runtime, pool_index.pool, retriever)

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the analysis of each query at `indices`, or an error if it gets fewer shots than requested."""
        queries = self._queries.fetch_examples([self._query_indices[index] for index in indices])
        all_selections = list(self._pipeline.select_examples(queries))
        for index, query, (selection,) in zip(indices, queries, all_selections, strict=True):
            if len(selection.demo_ids) < self._shots:
                yield self.build_error_records([index], selection.error or "it has too few shots")
                continue
            demonstrations = [(example["input"], example["output"]) for example in selection.demonstrations]
            analysis = self._analyze(self._context, AnalyzedPrompt(index, query, demonstrations))
            yield [{"row": index, "record": json.dumps({"row": self._query_indices[index], **analysis})}]


class TrialWorker(Worker):
    """Calls `run_trial`, which needs no language model, on `device`."""

    schema = RECORD_SCHEMA

    def __init__(self, run_trial: Trial, device: str, _runtime: ModelRuntime) -> None:
        self._run_trial = run_trial
        self._device = device

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the result of each trial at `indices`."""
        for index in indices:
            yield [{"row": index, "record": json.dumps(self._run_trial(index, self._device))}]
