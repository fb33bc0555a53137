from types import SimpleNamespace

import pytest
import torch

from shotcaller.retrievers.topick import TopickRetriever


@pytest.mark.parametrize("known_topic", [0, 1])
def test_topick_first_covers_the_required_topic_that_the_model_knows_less(known_topic):
    # Example i is about topic i alone, and the query is about the first two topics.
    vectors = torch.eye(8)
    retriever = object.__new__(TopickRetriever)
    retriever.predictor = lambda embeddings: 2 * embeddings - 1 + torch.arange(8) / 100
    retriever.vector_search = SimpleNamespace(get_vectors=vectors.__getitem__)
    retriever._knowledge_weights = torch.where(torch.arange(8) == known_topic, 1, 0.1)
    candidates = retriever._cover_topics(vectors[0] + vectors[1], list(range(8)), 2)
    assert next(iter(candidates)) == 1 - known_topic
