"""The engine equals an unoptimised forward pass on every supported architecture, and on pretrained models."""

import numpy as np
import pytest
from support import models
from support.data import make_token_tree
from support.equivalence import ReferenceOutputs, assert_engine_matches

from shotcaller.engine import attention

PADDED_ARCHITECTURES = {"gpt_neo", "mpt", "gpt_neox", "bloom", "opt", "gemma2"}


@pytest.mark.parametrize("architecture", models.CONFIGS)
@pytest.mark.parametrize(("seed", "max_cost", "block_tokens"), [(0, None, 64), (1, 90, 16), (2, 1, 16)])
def test_every_architecture_matches_the_reference(architecture, seed, max_cost, block_tokens, monkeypatch):
    monkeypatch.setitem(attention.BLOCK_TOKENS, "cpu", block_tokens)
    model = models.build_random_model(architecture, randomize_norms=True)

    engine = assert_engine_matches(ReferenceOutputs(model, make_token_tree(seed)), max_cost)

    assert engine.runner.supports_tree_attention == (architecture not in PADDED_ARCHITECTURES)


@pytest.mark.parametrize("name", [models.SMOL, models.GPT2])
def test_pretrained_models_match_the_reference(name):
    model, tokenizer = models.load_reference_model(name)
    # The tokens of "Hi.\n\n" are not a prefix of those of "Hi.\n\nNext", so prefixes must be found in ids, not in text.
    texts = ["Hi.", "Hi.\n\n", "Hi.\n\nNext one", "Hi..\n\nNext", "Input: a cat\nOutput:", "Input: a cat\nOutput: yes"]
    sequences = [np.array(tokenizer.encode(text), np.int32) for text in texts]
    sequences += make_token_tree(3, count=6, vocabulary_size=40_000)

    assert_engine_matches(ReferenceOutputs(model, sequences))
