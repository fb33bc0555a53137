"""Helpers for the tests of retrievers."""

import torch

from shotcaller.config.settings import Settings
from shotcaller.config.sources import load_pool


def build_grouped_pool(inputs, groups):
    """Return a pool with one example for each of `inputs`, in the corresponding one of `groups`."""
    records = [
        {"input": text, "output": f"answer {index}", "team": group}
        for index, (text, group) in enumerate(zip(inputs, groups, strict=True))
    ]
    return load_pool(records, Settings(group="team"), keep_records=True)


def compute_reference_jacobian(p, m, d, q, without=None):
    """Return Equation 2 of GradS as a matrix, optionally `without` one of its terms."""
    information_term = torch.outer(p @ d, m @ q)
    similarity_term = (d @ m @ q) * p
    if without == "similarity":
        return information_term
    if without == "information":
        return similarity_term
    return information_term + similarity_term


def get_retriever(selector):
    """Return the `TopKRetriever` of `selector`."""
    return selector._pipeline.retriever


def select_ids(selector, queries):
    """Return the ids of the demonstrations of each of `queries`, in prompt order."""
    return [selection.demo_ids for selection in selector.select(queries)]
