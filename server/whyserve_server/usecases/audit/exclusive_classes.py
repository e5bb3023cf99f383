"""Presents any classifier as one with mutually exclusive classes, which rules require."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from whyserve_explainers.network.dense import Dense
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.scoring import Scoring


@dataclass(frozen=True)
class ClassView:
    """`output` selects one label of a multi-label model, which becomes a binary classifier."""

    scoring: Scoring
    output: int | None

    @property
    def classes(self) -> tuple[str, ...]:
        classes = self.scoring.classes
        return classes if self.output is None else (f"not {classes[self.output]}", classes[self.output])

    def select_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        if self.output is None:
            return probabilities
        return np.stack([1 - probabilities[:, self.output], probabilities[:, self.output]], axis=1)

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        if self.output is None:
            return self.scoring.predict_classes(probabilities)
        return self.scoring.decision_rule.predict_from_probabilities(probabilities[:, self.output]).astype(
            np.intp
        )

    def build_head(self, layer: FeatureLayer) -> list[Dense]:
        if self.scoring.kind == "softmax":
            return layer.head
        return build_two_class_head(layer.head, output=self.output or 0, threshold=self.scoring.threshold)


def build_two_class_head(head: Sequence[Dense], *, output: int = 0, threshold: float = 0.5) -> list[Dense]:
    """Convert a sigmoid head to two logits, whose argmax is 1 where `output` exceeds `threshold`."""
    halves = np.array([-0.5, 0.5], np.float32)
    last = head[-1]
    margin = np.float32(last.bias[output] - logit(threshold))
    return [*head[:-1], Dense(last.weights[:, [output]] * halves, margin * halves)]
