"""Equation 2 of the GradS paper in closed form.

For a demonstration d and a query q, let b = Mq and s = d·b. The Jacobian is J = (Pd)bᵀ + sP, and

    ‖J‖² = ‖Pd‖² ‖b‖² + s · d·c,  where c = 2 PᵀP b + ‖P‖² b

so scoring a pair takes two dot products and no matrix.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class QueryTerms:
    """The terms of the formula that depend only on the query, with one row for each query."""

    b: Tensor
    c: Tensor
    b_squared_norm: Tensor


class GradientFlow:
    """Computes ‖J‖ for the attention matrices `p` (P) and `m` (M).

    If `is_signed` is true, a score has the sign of s. `without` removes the "information" or "similarity" term of J.
    """

    def __init__(self, p: Tensor, m: Tensor, *, is_signed: bool, without: str | None = None) -> None:
        self.p = p
        self.m = m
        self.is_signed = is_signed
        self.without = without
        self.p_gram = p.T @ p
        self.p_norm = p.norm()

    def compute_information(self, demonstrations: Tensor) -> Tensor:
        """Return ‖Pd‖² for each row d of `demonstrations`."""
        return (demonstrations @ self.p.T).square().sum(-1)

    def compute_query_terms(self, queries: Tensor) -> QueryTerms:
        """Return b, c and ‖b‖² for each row q of `queries`."""
        b = queries @ self.m.T
        c = 2 * b @ self.p_gram + self.p_norm**2 * b
        return QueryTerms(b, c, b.square().sum(-1, keepdim=True))

    def score(self, query_terms: QueryTerms, s: Tensor, d_dot_c: Tensor, information: Tensor) -> Tensor:
        """Return ‖J‖ as [queries, demonstrations], given `s` and `d_dot_c` of that shape and `information`.

        `d_dot_c` is overwritten, so that the computation stays in the CPU cache.
        """
        if self.without == "information":  # J = sP
            return self.p_norm * (s if self.is_signed else s.abs())
        if self.without == "similarity":  # J = (Pd)bᵀ
            return (information * query_terms.b_squared_norm).clamp_(min=0).sqrt_()
        norm = d_dot_c.mul_(s).addcmul_(information, query_terms.b_squared_norm).clamp_(min=0).sqrt_()
        return norm.copysign_(s) if self.is_signed else norm
