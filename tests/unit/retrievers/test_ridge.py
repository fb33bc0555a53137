import numpy as np
import pytest
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from shotcaller.retrievers.ridge import RIDGE_PENALTY, KernelRidgeRegression

GAMMA = 0.2


def compute_rbf_kernel(first, second):
    return (-GAMMA * torch.cdist(first, second) ** 2).exp()


@pytest.mark.parametrize("landmark_count", [15, 50])
def test_the_streamed_regression_equals_scikit_learn_with_and_without_some_rows(landmark_count):
    inputs, targets = torch.randn(50, 8, dtype=torch.float64, generator=torch.manual_seed(0)).split(5, dim=1)
    inputs[9] = inputs[8]
    landmarks = inputs[:landmark_count]
    chunks = zip(inputs.split(7), targets.split(7), strict=True)
    regression = KernelRidgeRegression(compute_rbf_kernel, landmarks, chunks)

    features = Nystroem(gamma=GAMMA, n_components=landmark_count).fit(landmarks).transform(inputs)
    predictions_by_start = {
        0: regression.predict(inputs),
        4: regression.exclude_rows(inputs[:4], targets[:4]).predict(inputs),
    }
    for start, predictions in predictions_by_start.items():
        reference = Ridge(RIDGE_PENALTY, fit_intercept=False).fit(features[start:], targets[start:])
        assert np.allclose(predictions, reference.predict(features), atol=1e-4)
