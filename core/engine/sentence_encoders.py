"""Functions from texts to unit vectors: a pretrained sentence encoder, or a user's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shotcaller.engine.revision import ModelRevision, load_sentence_transformer
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.plugins import Plugin

MAX_CUSTOM_BATCH_SIZE = 256  # within the request limits of hosted embedding services


class PretrainedSentenceEncoder:
    """A sentence-transformers model on `device`."""

    def __init__(self, revision: ModelRevision, device: str, *, trust_remote_code: bool) -> None:
        self.model = load_sentence_transformer(revision, device, trust_remote_code=trust_remote_code)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return one unit vector for each of `texts`."""
        return self.model.encode(texts, normalize_embeddings=True, convert_to_tensor=True, show_progress_bar=False)


class CustomSentenceEncoder:
    """A user's function or object with an `encode` method, whose vectors are validated and moved to `device`."""

    def __init__(self, plugin: Plugin, device: str) -> None:
        component = plugin.load_instance()
        self._plugin = plugin
        self._encode = getattr(component, "encode", component)
        self._device = device
        self._dimension: int | None = None

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return one unit vector for each of `texts`."""
        batches = []
        for start in range(0, len(texts), MAX_CUSTOM_BATCH_SIZE):
            batch = list(texts[start : start + MAX_CUSTOM_BATCH_SIZE])
            with self._plugin.translate_errors():
                vectors = self._encode(batch.copy())
            batches.append(self._convert_vectors(vectors, batch))
        vectors = torch.nn.functional.normalize(torch.from_numpy(np.concatenate(batches)))
        return vectors.float().to(self._device)

    def _convert_vectors(self, vectors: Any, texts: list[str]) -> np.ndarray:
        option = format_option("encoder", self._plugin.label)
        if isinstance(vectors, Tensor):
            vectors = vectors.detach().cpu().double()
        elif hasattr(vectors, "toarray"):  # a SciPy sparse matrix
            vectors = vectors.toarray()
        try:
            matrix = np.asarray(vectors, dtype=np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ShotcallerError(f"{option} must return a matrix of numbers ({summarize_error(error)}).") from None
        if matrix.ndim != 2 or len(matrix) != len(texts) or not matrix.shape[1]:
            raise ShotcallerError(
                f"{option} must return one vector for each of its {len(texts)} texts, got the shape {matrix.shape}."
            )
        self._dimension = self._dimension or matrix.shape[1]
        if matrix.shape[1] != self._dimension:
            raise ShotcallerError(
                f"{option} must return vectors of one length, got {self._dimension} and then {matrix.shape[1]}."
            )
        is_finite = np.isfinite(matrix).all(axis=1)
        if not is_finite.all():
            raise ShotcallerError(f"{option} returned NaN or infinity for {texts[is_finite.argmin()]!r:.200}.")
        return matrix
