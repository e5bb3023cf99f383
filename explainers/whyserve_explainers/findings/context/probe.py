"""A linear probe that predicts a binary target from context features."""

from dataclasses import dataclass

import numpy as np

_FOLD_COUNT = 10
_SHRINKAGE = 0.1  # Of the covariance towards its diagonal. There may be fewer rows than features.
_MIN_DEVIATION = 1e-3  # Relative to the largest, so that a constant feature gets no weight.


@dataclass(frozen=True)
class Probe:
    weights: np.ndarray
    bias: float

    def compute_log_odds(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias


def fit_probe(
    features: np.ndarray, targets: np.ndarray, random: np.random.Generator
) -> tuple[Probe, np.ndarray]:
    """Fit a linear discriminant with equal priors.

    Args:
        features: [rows, features].
        targets: [rows] booleans, with at least two of each value.
        random: Assigns the folds.

    Returns:
        The probe of all rows, and each row's log-odds from a probe that was fitted without it.
    """
    order = random.permutation(len(targets))
    folds = np.empty(len(targets), int)
    folds[order[np.argsort(targets[order], kind="stable")]] = np.arange(len(targets)) % _FOLD_COUNT
    log_odds = np.empty(len(targets))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        probe = _fit_discriminant(features[~is_held_out], targets[~is_held_out])
        log_odds[is_held_out] = probe.compute_log_odds(features[is_held_out])
    return _fit_discriminant(features, targets), log_odds


def _fit_discriminant(features: np.ndarray, targets: np.ndarray) -> Probe:
    groups = [features[mask].astype(np.float64) for mask in (targets, ~targets)]
    positive_mean, negative_mean = (group.mean(axis=0) for group in groups)
    covariance = np.mean([np.atleast_2d(np.cov(group, rowvar=False, ddof=0)) for group in groups], axis=0)
    variances = covariance.diagonal() + (_MIN_DEVIATION * features.std(axis=0).max()) ** 2 + 1e-12
    covariance = (1 - _SHRINKAGE) * covariance + _SHRINKAGE * np.diag(variances)
    weights = np.linalg.solve(covariance, positive_mean - negative_mean)
    return Probe(weights, float(-weights @ (positive_mean + negative_mean) / 2))
