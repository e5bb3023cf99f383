"""Refits the last dense layer by weighted, regularized multinomial logistic regression.

DFR is deep feature reweighting (Kirichenko et al., 2023), and AFR is automatic feature reweighting (Qiu et
al., 2023). Both get optional terms here: a group-dependent margin, and counterfactual logit pairing.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from whyserve_explainers.network.dense import Dense
from whyserve_explainers.repair.examples import Examples

_MAX_COMPONENTS, _MAX_BASIS_EXAMPLES = 512, 1500
_MAX_CELL_SIZE = 1000  # Examples per label, for the majority and the minority each. More change little.
_MAX_ITERATIONS, _LOSS_TOLERANCE = 60, 1e-5
_REFERENCE_IMBALANCE = 2 / 3  # At nine majority examples for each of the minority.
_TYPICAL_CURVATURE = 0.1  # Of the cross-entropy in a logit. It only preconditions the optimizer.


@dataclass(frozen=True)
class Candidate:
    """The hyperparameters of one refit."""

    l2: float
    """The penalty on the distance from the anchor, for features with a mean squared norm of 1."""
    keeps_original: bool = False
    """Whether the anchor is the original head, or that head with the affected classes' columns averaged."""
    margin: float = 0.0
    """How much larger the minority's logit margin must be in training, if it is a tenth of its class."""
    gamma: float = 0.0
    """If positive, weights are exp(-gamma * the original's probability of the label), and ignore groups."""
    pairing: float = 0.0
    """The penalty on the squared logit difference between an edited example and its origin."""

    @property
    def name(self) -> str:
        values = {"l2": self.l2, "margin": self.margin, "gamma": self.gamma, "pairing": self.pairing}
        parts = [f"{name} {value:g}" for name, value in values.items() if value]
        parts += ["from the original"] * self.keeps_original
        return f"{'AFR' if self.gamma else 'DFR'} ({', '.join(parts)})"


class HeadFitter:
    """Fits the columns `classes` of `original`, which maps `features` [examples, units] to class logits."""

    def __init__(
        self, examples: Examples, features: np.ndarray, original: Dense, classes: np.ndarray
    ) -> None:
        self.examples, self.features = examples, features
        self._original, self._classes = original, classes
        self._mean = features.mean(axis=0)
        sample = features[:: -(-len(features) // _MAX_BASIS_EXAMPLES)] - self._mean
        _, singular_values, components = np.linalg.svd(sample, full_matrices=False)
        squared_norm = np.square(singular_values).sum() / len(sample) or 1
        self._basis = components[:_MAX_COMPONENTS].T / np.sqrt(squared_norm)
        # The last column is the intercept.
        self._inputs = np.c_[(features - self._mean) @ self._basis, np.ones(len(features))].astype(np.float32)
        self._variances = np.square(self._inputs).mean(axis=0)
        reset_classes = examples.context_classes if len(examples.context_classes) > 1 else classes
        weights, bias = original.weights.copy(), original.bias.copy()
        weights[:, reset_classes] = weights[:, reset_classes].mean(axis=1, keepdims=True)
        bias[reset_classes] = bias[reset_classes].mean()
        self._anchors = {True: original, False: Dense(weights, bias)}
        self._anchor_logits = {key: anchor(features) for key, anchor in self._anchors.items()}
        self._label_probabilities = softmax(examples.logits, axis=1)[
            np.arange(len(features)), examples.labels
        ]

    def fit_head(self, candidate: Candidate, mask: np.ndarray) -> Dense:
        """Fit on the examples in `mask`, which must include the origin of each edit in it."""
        examples, classes, anchor = self.examples, self._classes, self._anchors[candidate.keeps_original]
        indices, weights, margins = self._weigh_examples(candidate, mask)
        inputs, labels, positions = self._inputs[indices], examples.labels[indices], np.arange(len(indices))
        anchor_logits = self._anchor_logits[candidate.keeps_original]
        offsets = anchor_logits[indices].astype(np.float32)
        offsets[positions, labels] -= margins

        edited = indices[examples.is_edited[indices]] if candidate.pairing else indices[:0]
        differences = self._inputs[edited] - self._inputs[examples.origins[edited]]
        anchor_differences = anchor_logits[edited] - anchor_logits[examples.origins[edited]]
        pairing = candidate.pairing / max(len(edited), 1)
        l2 = np.r_[np.full(self._basis.shape[1], candidate.l2), 0][:, None]
        curvatures = _TYPICAL_CURVATURE * self._variances + pairing * np.square(differences).sum(axis=0)
        scales = 1 / np.sqrt(curvatures[:, None] + l2)

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            update = (parameters.reshape(len(scales), -1) * scales).astype(np.float32)
            logits = offsets.copy()
            logits[:, classes] += inputs @ update
            logits -= logits.max(axis=1, keepdims=True)
            residuals = np.exp(logits)
            totals = residuals.sum(axis=1)
            loss = weights @ (np.log(totals) - logits[positions, labels]) + (l2 * update**2).sum() / 2
            residuals /= totals[:, None]
            residuals[positions, labels] -= 1
            gradient = inputs.T @ (residuals[:, classes] * weights[:, None]).astype(np.float32) + l2 * update
            if len(edited):
                changes = anchor_differences.astype(np.float32)
                changes[:, classes] += differences @ update
                changes -= changes.mean(axis=1, keepdims=True)
                loss += pairing * np.square(changes).sum(dtype=np.float64) / 2
                gradient += pairing * (differences.T @ changes[:, classes])
            return float(loss), (gradient * scales).ravel()

        solution = minimize(
            compute_loss,
            np.zeros(len(scales) * len(classes)),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_ITERATIONS, "ftol": _LOSS_TOLERANCE},
        )
        update = solution.x.reshape(len(scales), -1) * scales
        kernel, bias, kernel_update = anchor.weights.copy(), anchor.bias.copy(), self._basis @ update[:-1]
        kernel[:, classes] += kernel_update
        bias[classes] += update[-1] - self._mean @ kernel_update
        return Dense(kernel, bias)

    def _weigh_examples(
        self, candidate: Candidate, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices to fit on, their weights, which sum to 1, and their margins.

        Classes keep their frequencies, except that those of a context shortcut, or all if there is no
        shortcut, become equally frequent.
        """
        examples, class_count = self.examples, len(self._original.bias)
        cells = 2 * examples.labels + examples.is_minority
        cell_indices = [np.flatnonzero(mask & (cells == cell)) for cell in np.unique(cells[mask])]
        indices = np.concatenate([cell[:: -(-len(cell) // _MAX_CELL_SIZE)] for cell in cell_indices])
        labels, cells = examples.labels[indices], cells[indices]
        sizes = np.bincount(cells, minlength=2 * class_count)
        if candidate.gamma:
            sampling_rates = (
                sizes[cells] / np.bincount(2 * examples.labels[mask] + examples.is_minority[mask])[cells]
            )
            weights = np.exp(-candidate.gamma * self._label_probabilities[indices]) / sampling_rates
        else:
            weights = 1 / sizes[cells]
        priors = np.bincount(examples.labels[mask & ~examples.is_edited], minlength=class_count).astype(float)
        if len(balanced := examples.context_classes if examples.is_minority.any() else self._classes):
            priors[balanced] = priors[balanced].mean()
        weights *= priors[labels] / np.bincount(labels, weights)[labels]
        # A group's generalization gap shrinks with the square root of its size.
        majority_sizes, minority_sizes = sizes[2 * labels], sizes[2 * labels + 1]
        imbalances = (1 - np.sqrt(minority_sizes / majority_sizes.clip(min=1))).clip(min=0) * (
            minority_sizes > 0
        )
        margins = candidate.margin * (examples.is_minority[indices] - 0.5) * imbalances / _REFERENCE_IMBALANCE
        return indices, weights / weights.sum(), margins
