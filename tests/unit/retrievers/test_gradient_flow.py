import pytest
import torch
from support.retrieval import compute_reference_jacobian

from shotcaller.retrievers.gradient_flow import GradientFlow


@pytest.mark.parametrize("seed", range(5))
def test_equation_2_is_the_gradient_of_linear_self_attention(seed):
    torch.manual_seed(seed)
    p, m = torch.randn(2, 9, 9).double()
    d, q = torch.randn(2, 9).double()

    def predict_query(demonstration):
        embeddings = torch.stack([demonstration, q], dim=1)
        return (embeddings + p @ embeddings @ (embeddings.T @ m @ embeddings))[:, -1]

    jacobian = torch.autograd.functional.jacobian(predict_query, d)
    torch.testing.assert_close(compute_reference_jacobian(p, m, d, q), jacobian)

    flow = GradientFlow(p, m, is_signed=False)
    terms = flow.compute_query_terms(q[None])
    scores = flow.score(terms, terms.b @ d[:, None], terms.c @ d[:, None], flow.compute_information(d[None]))
    torch.testing.assert_close(scores[0, 0], jacobian.norm())
