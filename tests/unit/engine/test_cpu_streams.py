import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import models

from shotcaller.engine.engine import Engine
from shotcaller.engine.limits import TARGET_BATCH_TOKENS


@pytest.fixture
def use_two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize("max_tokens", [10**6, 150])
def test_streams_match_the_reference_and_recover_from_out_of_memory(use_two_threads, monkeypatch, max_tokens):
    monkeypatch.setitem(TARGET_BATCH_TOKENS, "cpu", 500)
    sequences = list(np.random.default_rng(0).integers(0, 100, (80, 25), dtype=np.int32))
    model = models.build_random_model("llama")
    expected = [models.compute_reference_entropy(model, token_ids) for token_ids in sequences[::8]]
    engine = Engine(model)
    thread_settings = set()

    def record_thread(_module, inputs):
        thread_name = "main" if threading.current_thread() is threading.main_thread() else "stream"
        thread_settings.add((thread_name, torch.get_num_threads()))
        if inputs[0].numel() > max_tokens:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(record_thread)
    entropies = engine.compute_entropy(sequences)

    assert entropies.isfinite().all()
    assert entropies[::8].tolist() == pytest.approx(expected, abs=1e-4)
    assert ("stream", 1) in thread_settings
    assert thread_settings <= {("stream", 1), ("main", 2)}
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(torch.get_num_threads).result() == 2
