from functools import cache

import pytest


@pytest.fixture(scope="session")
def load_cached_encoder():
    from shotcaller.engine.revision import load_sentence_transformer

    return cache(load_sentence_transformer)


@pytest.fixture(autouse=True)
def share_sentence_encoders(load_cached_encoder, monkeypatch):
    """Load each revision of a sentence encoder once, and not once for each of several hundred selectors."""
    monkeypatch.setattr("shotcaller.engine.sentence_encoders.load_sentence_transformer", load_cached_encoder)
