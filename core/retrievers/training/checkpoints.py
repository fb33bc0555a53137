"""Stores the state of a trained retriever beside the index, so that it is trained only once."""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress

import safetensors.torch
from torch import Tensor

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.embeddings.index import write_index_file
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.hashing import CHECKSUM_PLACEHOLDER, embed_checksum, hash_values, verify_checksum
from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE
from shotcaller.retrievers.registry import get_retriever_class
from shotcaller.retrievers.training.scorer import TrainingScorer
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

STATE_FORMAT = 1
# The selection inputs that training depends on. They are hashed, in this order, into the name of the stored file.
TRAINING_INPUTS = (
    "select",
    "train_budget",
    "seed",
    "shots",
    "dtype",
    "fp8",
    "chat",
    "thinking",
    "context",
    "max_new_tokens",
    "prompt format",
    "pool",
)

logger = logging.getLogger(__name__)

type StateDict = dict[str, Tensor]


class TrainedRetriever(ABC):
    """A retriever that is trained on the model's feedback. Its constructor calls `load_or_train`."""

    @staticmethod
    @abstractmethod
    def train(scorer: TrainingScorer) -> StateDict:
        """Train on the examples of `scorer`, within its budget. The keys of the result are stored."""


def load_or_train(config: ResolvedConfig, runtime: ModelRuntime, pool_index: PoolIndex) -> StateDict:
    """Return the state of the retriever of `config` on its device. Train it on `pool_index` unless it is stored."""
    path = get_state_path(config, pool_index)
    state = read_state(path)
    if state is None:
        retriever_class = get_retriever_class(config.settings.retriever_spec)
        trained_state = retriever_class.train(TrainingScorer(config, runtime, pool_index))
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in trained_state.items()}
        content = safetensors.torch.save(tensors, {"format": str(STATE_FORMAT), "checksum": CHECKSUM_PLACEHOLDER})
        write_index_file(path, embed_checksum(content))
        state = safetensors.torch.load(content)
    return {name: tensor.to(config.checkpoint.device) for name, tensor in state.items()}


def read_state(path: Location) -> StateDict | None:
    """Return the state that is stored at `path`, or None if there is none. A damaged file is deleted."""
    if not path.exists():
        return None
    content = path.read_bytes()
    if verify_checksum(content) is not False:
        with suppress(safetensors.SafetensorError):
            return safetensors.torch.load(content)
    logger.warning("%s is damaged: deleting it, and training the retriever again.", path)
    path.remove()
    return None


def get_state_path(config: ResolvedConfig, pool_index: PoolIndex) -> Location:
    """Return the location of the state of the retriever of `config`, trained on `pool_index`."""
    inputs = config.get_selection_inputs(pool_index.pool)
    key = [inputs[name] for name in TRAINING_INPUTS]
    key += [config.checkpoint.fingerprint, _get_encoder_key(config), pool_index.withheld_indices]
    if config.settings.date not in (None, DEFAULT_TEMPLATE_DATE):
        key.append(config.settings.date)
    return config.index_root / "learned" / f"{config.settings.select}-{STATE_FORMAT}-{hash_values(key)}.safetensors"


def _get_encoder_key(config: ResolvedConfig) -> str | None:
    spec = config.encoder_spec
    if spec is None or "sentences" not in config.embedding_types:
        return None
    return f"{spec.fingerprint}-{spec.version}" if spec.version else spec.fingerprint
