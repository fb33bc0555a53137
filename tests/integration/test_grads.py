"""Compares the GradS retrievers with Equation 2, computed as a matrix for every pair."""

from functools import cache

import pytest
import torch
from support import data, models
from support.retrieval import compute_reference_jacobian, get_retriever
from torch.nn.functional import normalize

from shotcaller import Selector
from shotcaller.embeddings import top_k

GRADS_RETRIEVERS = ["grads", "grads-literal"]


class ReferenceGrads:
    """GradS in float64, from unbatched forward passes and a loop over the attention heads."""

    def __init__(self, model_path):
        self.model, self.tokenizer = models.load_reference_model(model_path)
        self.model.double()
        self.compute_hidden_states = cache(self._compute_hidden_states)

    def compute_scores(self, records, query, select, layer=-1, pooling=None, without=None):
        is_literal = select == "grads-literal"
        layer %= self.model.config.num_hidden_layers
        pooling = pooling or ("last" if is_literal else "mean")

        def encode_texts(texts):
            return torch.stack([self._encode_text(text, layer, pooling, is_literal) for text in texts])

        demonstrations = encode_texts(f"Input: {record['input']}\nOutput: {record['output']}" for record in records)
        (q,) = encode_texts([f"Input: {query}\nOutput:"])
        if not is_literal:
            inputs = encode_texts(f"Input: {record['input']}\nOutput:" for record in records)
            demonstrations = normalize(demonstrations - demonstrations.mean(0))
            q = normalize(q - inputs.mean(0), dim=0)
        p, m = self._merge_heads(layer)
        norms = torch.stack([compute_reference_jacobian(p, m, d, q, without).norm() for d in demonstrations])
        is_signed = not is_literal and without != "similarity"
        return norms * (demonstrations @ m @ q).sign() if is_signed else norms

    def _compute_hidden_states(self, text):
        return self.model(torch.tensor([self.tokenizer.encode(text)]), output_hidden_states=True).hidden_states

    def _encode_text(self, text, layer, pooling, is_literal):
        hidden_states = self.compute_hidden_states(text)
        if is_literal:
            states = hidden_states[layer + 1][0]
        else:
            states = self.model.model.layers[layer].input_layernorm(hidden_states[layer][0])
        return states[-1] if pooling == "last" else states[1:].mean(0)

    def _merge_heads(self, layer):
        config = self.model.config
        attention = self.model.model.layers[layer].self_attn
        query_heads = attention.q_proj.weight.split(config.head_dim)
        key_heads = attention.k_proj.weight.split(config.head_dim)
        value_heads = attention.v_proj.weight.split(config.head_dim)
        output_heads = attention.o_proj.weight.split(config.head_dim, dim=1)
        heads_per_kv_head = config.num_attention_heads // config.num_key_value_heads
        heads = range(config.num_attention_heads)
        p = sum(output_heads[head] @ value_heads[head // heads_per_kv_head] for head in heads)
        m = sum(key_heads[head // heads_per_kv_head].T @ query_heads[head] for head in heads)
        return p, m


@pytest.fixture(scope="module")
def load_reference():
    """A cached constructor of `ReferenceGrads`."""
    return cache(ReferenceGrads)


def assert_selects_top_3(selection, scores):
    expected_indices = scores.argsort(descending=True)[:3].flip(0)
    assert selection.demo_ids == expected_indices.tolist()
    assert selection.scores == pytest.approx(scores[expected_indices].tolist(), rel=1e-3)


@pytest.mark.parametrize("select", GRADS_RETRIEVERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layer": 0},
        {"layer": 1, "pooling": "last"},
        {"pooling": "mean"},
        {"without": "similarity"},
        {"without": "information"},
    ],
    ids=str,
)
def test_selections_equal_equation_2(tiny_model_path, load_reference, select, options, monkeypatch):
    monkeypatch.setitem(top_k.SCORES_PER_CHUNK, "cpu", 14)
    monkeypatch.setattr(top_k, "BLOCK_SIZE", 2)
    records = data.make_records(25)
    queries = data.make_inputs(2)
    selections = Selector(records, model=tiny_model_path, select=select, **options).select(queries)
    reference = load_reference(tiny_model_path)
    for query, selection in zip(queries, selections, strict=True):
        assert_selects_top_3(selection, reference.compute_scores(records, query, select, **options))


@pytest.mark.parametrize("select", GRADS_RETRIEVERS)
def test_selections_of_a_pretrained_model_equal_equation_2(load_reference, select):
    records = data.make_records(8)
    (query,) = data.make_inputs(1)
    (selection,) = Selector(records, model=models.SMOL, select=select).select([query])
    assert_selects_top_3(selection, load_reference(models.SMOL).compute_scores(records, query, select))


def test_the_copies_of_a_query_do_not_affect_the_means(tiny_model_path, load_reference):
    records = data.make_records(12)
    query, other_query = data.make_inputs(2)
    copies = data.convert_pairs(*[(query, f"label {number}") for number in range(9)])
    selection, _ = Selector(records + copies, model=tiny_model_path).select([query, other_query])
    assert_selects_top_3(selection, load_reference(tiny_model_path).compute_scores(records, query, "grads"))


@pytest.mark.parametrize("select", GRADS_RETRIEVERS)
@pytest.mark.parametrize("rows_per_shard", [1, 7, 50])
def test_a_sharded_search_equals_an_unsharded_one(tiny_model_path, select, rows_per_shard):
    records = [record | {"team": "abc"[index % 7 % 3]} for index, record in enumerate(data.make_records(90))]
    queries = [{"input": text, "team": "ab"[index % 2]} for index, text in enumerate(data.make_inputs(20))]
    queries += records[:5]
    options = {"model": tiny_model_path, "select": select, "group": "team", "shots": 5}
    sharded_selector = Selector(records, **options, index_memory=rows_per_shard * 4 * 66 / 2**30)
    assert len(get_retriever(sharded_selector)._search._sharded_search._shard_ranges) == -(-90 // rows_per_shard)
    expected_selections = Selector(records, **options).select(queries)
    for actual, expected in zip(sharded_selector.select(queries), expected_selections, strict=True):
        assert actual.demo_ids == expected.demo_ids
        assert actual.scores == pytest.approx(expected.scores, rel=1e-5)
