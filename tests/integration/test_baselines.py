"""Compares each untrained retriever and each criterion with a slow reference implementation."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from support import data, models
from support.retrieval import select_ids

from shotcaller import Selector
from shotcaller.config.settings import Settings
from shotcaller.orders.permutations import build_permutations
from shotcaller.retrievers.ridge import RIDGE_PENALTY

POOL = data.make_records(40)
QUERIES = data.make_inputs(3)
SEVEN_ROWS_GIB = 7 * 4 * 384 / 2**30  # of float32 sentence embeddings


@pytest.fixture(scope="module")
def embed_texts():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(Settings().encoder)
    return lambda texts: model.encode(texts, normalize_embeddings=True).astype(float)


@pytest.fixture(scope="module")
def reference_model(tiny_model_path):
    return models.load_reference_model(tiny_model_path)


@pytest.fixture
def rank_examples(tiny_model_path):
    """A function that returns the ids that a selector with the given options selects for each query, best first."""

    def select_best_first(pool=POOL, queries=QUERIES, **options):
        return [ids[::-1] for ids in select_ids(Selector(pool, model=tiny_model_path, **options), queries)]

    return select_best_first


def select_greedily(candidates, compute_gain):
    selected = []
    for _ in range(3):
        remaining = [index for index in candidates if index not in selected]
        selected.append(max(remaining, key=partial(compute_gain, selected)))
    return selected


def select_reference_neighbors(select, query_cosines, pairwise_cosines):
    nearest = np.argsort(-query_cosines).tolist()
    if select == "knn":
        return nearest[:3]
    if select == "dpp":
        weights = np.exp((query_cosines - query_cosines.max()) / 2 / 0.2)
        kernel = np.outer(weights, weights) * (1 + pairwise_cosines) / 2

        def compute_determinant(selected, index):
            subset = [*selected, index]
            return np.linalg.det(kernel[np.ix_(subset, subset)])

        return sorted(select_greedily(nearest, compute_determinant), key=nearest.index)

    def compute_marginal_relevance(selected, index):
        return query_cosines[index] - max(pairwise_cosines[index, selected], default=0)

    return select_greedily(nearest[:9] if select == "dicl" else nearest, compute_marginal_relevance)


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_query_likelihood(reference_model, pool_indices, query, label=""):
    """Return the log-likelihood of `query` and `label` after the examples at `pool_indices`, and their token count."""
    model, tokenizer = reference_model
    demonstrations = "".join("Input: {input}\nOutput: {output}\n\n".format(**POOL[index]) for index in pool_indices)
    prefix_ids = tokenizer.encode(f"{demonstrations}Input:")
    continuation_ids = tokenizer.encode(f"{demonstrations}Input: {query}\nOutput:{label}")[len(prefix_ids) :]
    return models.compute_reference_log_likelihood(model, prefix_ids, continuation_ids), len(continuation_ids)


def compute_reference_costs(reference_model, criterion, query, candidates, permutations):
    compute_likelihood = partial(compute_query_likelihood, reference_model)
    if criterion == "cone":
        return torch.tensor([-compute_likelihood(permutation, query)[0] for permutation in permutations])
    labeled_indices = candidates if criterion == "vote" else range(len(POOL))
    labels = sorted({POOL[index]["output"] for index in labeled_indices})
    results = [[compute_likelihood(order, query, f" {label}\n") for label in labels] for order in permutations]
    likelihoods, token_counts = torch.tensor(results).unbind(2)
    if criterion == "mdl":
        return torch.distributions.Categorical(logits=(likelihoods / token_counts).double()).entropy()
    probabilities = likelihoods.softmax(1)
    return -probabilities[:, probabilities.sum(0).argmax()]


def compute_reference_kernel(reference_model, texts, sentences):
    """Return the answer-aware kernel among `texts`, whose first 40 are the pool."""
    model, tokenizer = reference_model
    inputs = [tokenizer(f"Input: {text}\nOutput:", return_tensors="pt") for text in texts]
    states = [model(**tokens, output_hidden_states=True).hidden_states[2][0].numpy() for tokens in inputs]

    def compute_centered_cosines(vectors):
        centered = normalize_rows(vectors - vectors[:40].mean(0))
        return centered @ centered.T

    sentence_cosines = compute_centered_cosines(sentences)
    mean_cosines = compute_centered_cosines(np.stack([token_states[1:].mean(0) for token_states in states]))
    last_cosines = compute_centered_cosines(np.stack([token_states[-1] for token_states in states]))
    return (np.exp(2 * (sentence_cosines - 1)) + np.exp((mean_cosines + last_cosines) / 2 - 1)) / 2 + 1


@pytest.mark.parametrize("index_memory", [None, SEVEN_ROWS_GIB], ids=["resident", "sharded"])
@pytest.mark.parametrize("select", ["knn", "mmr", "dicl", "dpp"])
def test_the_sentence_embedding_retrievers_equal_their_references(rank_examples, embed_texts, select, index_memory):
    vectors = embed_texts([record["input"] for record in POOL])
    expected = [
        select_reference_neighbors(select, query_cosines, vectors @ vectors.T)
        for query_cosines in embed_texts(QUERIES) @ vectors.T
    ]
    assert rank_examples(select=select, index_memory=index_memory) == expected


def test_cone_selects_the_neighbors_that_maximize_the_likelihood_of_the_query(rank_examples, reference_model):
    expected = []
    for query, neighbors in zip(QUERIES, rank_examples(select="knn", shots=30), strict=True):
        losses = {index: -compute_query_likelihood(reference_model, [index], query)[0] for index in neighbors}
        expected.append(sorted(neighbors, key=losses.get)[:3])
    assert rank_examples(select="cone") == expected


@pytest.mark.parametrize(("order", "criterion"), [("first", "cone"), ("sampled", "mdl"), ("first", "vote")])
def test_the_criteria_equal_their_references(rank_examples, reference_model, order, criterion):
    expected = []
    for query, candidates in zip(QUERIES, rank_examples(select="bm25", shots=6), strict=True):
        permutations = build_permutations(order, criterion, candidates, 3, 0)
        costs = compute_reference_costs(reference_model, criterion, query, candidates, permutations)
        expected.append(list(permutations[costs.argmin()])[::-1])
    assert rank_examples(select="bm25", order=order, criterion=criterion) == expected


def test_vote_keeps_the_ranking_of_candidates_with_one_label(rank_examples):
    pool = data.make_records(9, labels=["red"])
    assert rank_examples(pool, select="bm25", order="first", criterion="vote") == rank_examples(pool, select="bm25")


@pytest.mark.parametrize("is_free_text", [False, True])
def test_answer_aware_fits_without_the_copies_of_a_query(tiny_model_path, reference_model, embed_texts, is_free_text):
    pool = POOL
    if is_free_text:
        pool = data.convert_pairs(*zip(data.make_inputs(40, 0), data.make_inputs(40, 1), strict=True))
    queries = [*QUERIES, pool[5]["input"]]
    texts = [record["input"] for record in pool] + queries
    answers = [record["output"] for record in pool]
    sentences = embed_texts(texts)
    kernel = compute_reference_kernel(reference_model, texts, sentences)
    if is_free_text:
        targets = normalize_rows(embed_texts(answers) - embed_texts(answers).mean(0))
    else:
        targets = np.equal.outer(answers, sorted(set(answers))).astype(float)

    selector = Selector(pool, model=tiny_model_path, select="answer-aware", index_memory=SEVEN_ROWS_GIB)

    for query_index, selection in enumerate(selector.select(queries), 40):
        eligible = [index for index in range(40) if texts[index] != texts[query_index]]
        regression = KernelRidge(RIDGE_PENALTY, kernel="precomputed")
        regression.fit(kernel[eligible][:, eligible], targets[eligible])
        (prediction,) = regression.predict(kernel[[query_index]][:, eligible])
        scores = sentences[:40] @ sentences[query_index] + targets @ normalize_rows(prediction)
        assert selection.demo_ids == sorted(eligible, key=scores.__getitem__)[-3:]
        assert selection.scores == pytest.approx(scores[selection.demo_ids], abs=1e-3)


def test_answer_aware_fits_one_regression_for_each_group(rank_examples):
    pool = [
        {"input": f"{word} number {number}", "output": "yes" if word == team else "no", "team": team}
        for team, word, number in itertools.product(["tiger", "piano"], ["tiger", "piano"], range(4))
    ]
    queries = [{"input": "a tiger", "team": team} for team in ("tiger", "piano")]
    rankings = rank_examples(pool, queries, select="answer-aware", group="team")
    assert [{pool[index]["output"] for index in ranking} for ranking in rankings] == [{"yes"}, {"no"}]


@pytest.mark.parametrize("select", ["bm25", "knn"])
def test_distinct_excludes_near_duplicates_from_a_prompt(rank_examples, select):
    query = "When will the new bank card that I ordered arrive"
    paraphrase = "My new bank card has not come in the post yet"
    pool = data.convert_pairs(*[(f"{text} {number}", "a") for text in (query, paraphrase) for number in range(30)])
    pool += data.make_records(2)
    (default_ranking,) = rank_examples(pool, [query], select=select)
    assert max(default_ranking) < 30
    (distinct_ranking,) = rank_examples(pool, [query], select=select, distinct=True)
    assert distinct_ranking[0] in range(30, 60)
    assert set(distinct_ranking[1:]) == {60, 61}
