"""Converts scores to predicted classes. All methods and metrics use these rules."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

_TIE_TOLERANCE = 3e-7  # A few float32 rounding errors of a probability.


class Decision(NamedTuple):
    """A prediction, as a condition that other scores can be tested against.

    Without a `threshold`, class `output` has the highest probability. With one, its probability is above the
    threshold if `is_on`, and otherwise is not.
    """

    output: int
    threshold: float | None = None
    is_on: bool = True

    def compute_margin(self, probabilities: np.ndarray) -> np.ndarray:
        """Map [rows, classes] to margins [rows]: positive where the decision holds, NaN for a NaN row.

        A tie does not hold, or the first class would win without evidence.
        """
        class_probabilities = probabilities[:, self.output].astype(np.float64)
        if self.threshold is None:
            return (
                class_probabilities
                - np.delete(probabilities, self.output, axis=1).max(axis=1)
                - _TIE_TOLERANCE
            )
        return (class_probabilities - self.threshold) * (1 if self.is_on else -1) - _TIE_TOLERANCE

    def get_sign(self, target: int) -> int:
        """Return 1 if evidence for `target` supports this decision, or -1 if `target` is predicted off."""
        return -1 if target == self.output and not self.is_on else 1


@dataclass(frozen=True)
class DecisionRule:
    """A softmax over the outputs or, with a `threshold`, one sigmoid for each. Arrays are [..., outputs]."""

    threshold: float | None = None

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits, axis=-1) if self.threshold is None else expit(logits)

    def predict_from_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a boolean array of the same shape: the argmax, or each output above the threshold."""
        if self.threshold is None:
            return np.arange(probabilities.shape[-1]) == get_top_class(probabilities)[..., None]
        return probabilities > self.threshold

    def predict_from_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.predict_from_probabilities(logits if self.threshold is None else expit(logits))

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        """Return a class index for each row. A single sigmoid has the classes 0 and 1."""
        return (
            get_top_class(logits)
            if logits.shape[-1] > 1
            else self.predict_from_logits(logits)[..., 0].astype(np.intp)
        )

    def make_decision(self, probabilities: np.ndarray, output: int | None = None) -> Decision:
        """Return one row's decision. With several sigmoids it concerns `output`, or else the highest."""
        if self.threshold is None:
            return Decision(int(get_top_class(probabilities)))
        output = int(get_top_class(probabilities)) if output is None else output
        return Decision(output, self.threshold, bool(self.predict_from_probabilities(probabilities[output])))

    def normalize_logits(self, logits: np.ndarray) -> np.ndarray:
        """Centre softmax logits, which are shift-invariant. Sigmoid logits are returned unchanged."""
        return logits - logits.mean(axis=-1, keepdims=True) if self.threshold is None else logits


def get_top_class(scores: np.ndarray) -> np.ndarray:
    """Return the argmax over the last axis. The first index wins a tie, as in TensorFlow."""
    return scores.argmax(axis=-1)


def to_one_hot(labels: np.ndarray, outputs: int) -> np.ndarray:
    """Convert class indices [rows] to the boolean [rows, outputs] of `DecisionRule.predict_from_logits`."""
    return labels[:, None] == (np.arange(outputs) if outputs > 1 else 1)


def are_rows_equal(decisions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for two [rows, outputs] arrays, whether each row is equal on every output."""
    return (decisions == others).all(axis=1)
