"""Kernel ridge regression from streamed sums, whose memory does not grow with the number of rows."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor

RIDGE_PENALTY = 0.1  # for a kernel that is about 1 between a row and itself
JITTER = 1e-7  # keeps the kernel matrix positive definite if two landmarks are equal


class KernelRidgeRegression:
    """Fits `chunks` of float64 inputs and targets with the Nyström approximation of `kernel`.

    A prediction is linear in the kernel values between its input and `landmarks`. The regression is exact if every
    input is a landmark.
    """

    def __init__(
        self, kernel: Callable[[Tensor, Tensor], Tensor], landmarks: Tensor, chunks: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        self._kernel = kernel
        self._landmarks = landmarks
        landmark_kernel = kernel(landmarks, landmarks)
        landmark_kernel.diagonal().add_(JITTER)
        self._landmark_cholesky = torch.linalg.cholesky(landmark_kernel)

        gram = RIDGE_PENALTY * torch.eye(len(landmarks)).to(landmarks)
        feature_target_products = landmarks.new_zeros(())
        for inputs, targets in chunks:
            features = self._compute_features(inputs)
            gram.addmm_(features.T, features)
            feature_target_products = feature_target_products + features.T @ targets
        self._gram_cholesky = torch.linalg.cholesky(gram)
        self._set_weights(torch.cholesky_solve(feature_target_products, self._gram_cholesky))

    def predict(self, inputs: Tensor) -> Tensor:
        """Return the predicted targets of `inputs`."""
        return self._kernel(inputs, self._landmarks) @ self._landmark_weights

    def exclude_rows(self, excluded_inputs: Tensor, excluded_targets: Tensor) -> Self:
        """Return a copy that predicts as if the rows `excluded_inputs` and `excluded_targets` had not been fitted.

        The weights are downdated with the Woodbury identity. The copy cannot exclude further rows.
        """
        excluded_features = self._compute_features(excluded_inputs)
        influence = torch.cholesky_solve(excluded_features.T, self._gram_cholesky)
        capacitance = torch.eye(len(excluded_features)).to(excluded_features) - excluded_features @ influence
        residuals = excluded_targets - excluded_features @ self._weights
        regression = copy.copy(self)
        regression._set_weights(self._weights - influence @ torch.linalg.solve(capacitance, residuals))
        return regression

    def _set_weights(self, weights: Tensor) -> None:
        self._weights = weights
        self._landmark_weights = torch.linalg.solve_triangular(self._landmark_cholesky.T, weights, upper=True)

    def _compute_features(self, inputs: Tensor) -> Tensor:
        kernel_values = self._kernel(self._landmarks, inputs)
        return torch.linalg.solve_triangular(self._landmark_cholesky, kernel_values, upper=False).T
