import numpy as np
import pytest
import torch
from support import models
from support.data import make_token_tree

from shotcaller.engine.engine import Engine
from shotcaller.engine.memory import MemoryBudget, MemoryProfile


@pytest.mark.parametrize("architecture", ["llama", "mpt"])
def test_an_out_of_memory_error_shrinks_the_batch(architecture):
    sequences = make_token_tree(6)
    oversized_sequence = np.full(300, 5, np.int32)
    engine = Engine(models.build_random_model(architecture))
    expected = engine.compute_entropy(sequences)

    def exhaust_memory(_module, inputs):
        if inputs[0].numel() > 150:
            torch.empty(2**60, dtype=torch.uint8)  # This raises the allocator's real error.

    engine.model.get_input_embeddings().register_forward_pre_hook(exhaust_memory)
    entropies = engine.compute_entropy([*sequences, oversized_sequence])

    torch.testing.assert_close(entropies[:-1], expected, rtol=0, atol=1e-4)
    assert entropies[-1].isnan()


def test_other_errors_are_not_treated_as_out_of_memory():
    with pytest.raises(IndexError):
        Engine(models.build_random_model("llama")).compute_entropy([np.array([1000], np.int32)])


def test_the_budget_is_proportional_to_free_memory(monkeypatch):
    model = models.build_random_model("llama")
    profile = MemoryProfile.from_model(model)

    def compute_max_cost(free_bytes):
        monkeypatch.setattr("shotcaller.engine.memory.get_free_bytes", lambda _device: free_bytes)
        return MemoryBudget(model, profile).max_cost

    assert compute_max_cost(2**22) == 4 * compute_max_cost(2**20)
    assert compute_max_cost(2**20) * profile.token_bytes < 2**20


def test_a_prefix_cache_uses_at_most_a_quarter_of_the_budget():
    engine = Engine(models.build_random_model("llama"))
    engine.memory_budget.max_cost = 400
    sequences = make_token_tree(0, count=60)

    prefix_cache = engine.build_prefix_cache(sequences)

    cached_bytes = sum(key.nbytes + value.nbytes for key, value in prefix_cache.layers.values())
    assert 0 < cached_bytes <= 100 * engine.memory_profile.token_bytes
    entropies = engine.compute_entropy(sequences, prefix_cache)
    torch.testing.assert_close(entropies, engine.compute_entropy(sequences), rtol=0, atol=1e-4)
