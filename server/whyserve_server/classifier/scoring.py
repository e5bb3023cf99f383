"""Converts a model's raw output to class probabilities and decisions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from whyserve.v1 import model_pb2
from whyserve_explainers.network.decision import Decision, DecisionRule, get_top_class
from whyserve_server.classifier.config import IncompleteConfigError
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.precision import FLOAT16, FLOAT32, Precision

OutputActivation = Literal["softmax", "sigmoid", "logits"]
TaskKind = Literal["softmax", "binary", "multi_label"]

_ROUNDING_TOLERANCE = 2 * FLOAT16.value_roundoff  # One step above a probability of 1.


class ClassDecision(NamedTuple):
    """`label_is_on` is None unless the model is multi-label."""

    class_index: int
    label: str
    label_is_on: bool | None
    decision: Decision

    def to_message(self, probabilities: Sequence[float] = ()) -> model_pb2.Prediction:
        return model_pb2.Prediction(
            class_index=self.class_index,
            label=self.label,
            label_is_on=self.label_is_on,
            probabilities=probabilities,
        )


@dataclass(frozen=True)
class Scoring:
    """`activation` is the output's form. `kind` selects the decision rule. `scale` divides the output."""

    classes: tuple[str, ...]
    kind: TaskKind
    activation: OutputActivation
    threshold: float
    scale: float = 1.0
    precision: Precision = FLOAT32

    @cached_property
    def decision_rule(self) -> DecisionRule:
        return DecisionRule(None if self.kind == "softmax" else self.threshold)

    @property
    def output_count(self) -> int:
        return 1 if self.kind == "binary" else len(self.classes)

    def to_probabilities(self, raw: np.ndarray) -> np.ndarray:
        """Convert raw outputs [rows, outputs] to [rows, classes]."""
        scores = np.asarray(raw, np.float32).reshape(-1, self.output_count)
        if not np.isfinite(scores).all():
            raise UnusableModel("MODEL_FAILED", "The model's output is not a finite number.")
        if self.scale != 1:
            scores = scores / np.float32(self.scale)
        if self.activation == "logits":
            scores = self.decision_rule.compute_probabilities(scores)
        elif not are_probabilities(scores):
            raise IncompleteConfigError("The model's scores do not lie between 0 and 1.", 'scores = "logits"')
        return np.concatenate([1 - scores, scores], axis=1) if self.kind == "binary" else scores

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert [..., classes] to class indices [...]. A multi-label model gives its top label."""
        if self.kind == "binary":
            return self.decision_rule.predict_from_probabilities(probabilities[..., 1]).astype(np.intp)
        return get_top_class(probabilities)

    def is_near_tie(self, probabilities: np.ndarray) -> bool:
        """Return whether rounding could change a decision of one row [classes]."""
        margin = self.precision.tie_margin
        if self.kind == "binary":
            return abs(probabilities.item(1) - self.threshold) <= margin
        values = probabilities.tolist()  # Faster than NumPy.
        values.sort()
        if self.kind == "multi_label" and any(abs(value - self.threshold) <= margin for value in values):
            return True
        # Relative, as the top two of many classes, or of labels that are all off, may both be small.
        return values[-1] - values[-2] <= 2 * margin * values[-1]

    def have_same_decisions(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Return whether two rows [classes] have the same class and, if multi-label, the same labels."""
        if self.kind == "multi_label" and ((first > self.threshold) != (second > self.threshold)).any():
            return False
        return bool(self.predict_classes(first) == self.predict_classes(second))

    def get_decision(self, probabilities: np.ndarray, label: int | None = None) -> ClassDecision:
        """Decide one row [classes]. For a multi-label model, `label` selects the output to threshold."""
        decision = self.decision_rule.make_decision(probabilities, 1 if self.kind == "binary" else label)
        index = int(decision.is_on) if self.kind == "binary" else decision.output
        return ClassDecision(
            index, self.classes[index], decision.is_on if self.kind == "multi_label" else None, decision
        )


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= -_ROUNDING_TOLERANCE and scores.max() <= 1 + _ROUNDING_TOLERANCE)
