"""Inputs, outputs and training targets of the single-layer pruning methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from whyserve_explainers.network.activations import ActivationType
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.pruning.accuracy_constraint import build_targets

Progress = Callable[[str, int, int], None]
"""Called with (stage name, completed count, total count)."""

# Bounds the cost of similarities and least squares on large data sets.
_MAX_STATISTICS_VALUES = 1 << 25
# The remaining weight goes to distillation (Hinton et al., 2015) at this temperature.
LABEL_WEIGHT, TEMPERATURE = 0.7, 2.0


@dataclass(frozen=True)
class LayerToPrune:
    """`layers` is the feature layer and its head. `inputs` is the backbone's output [examples, features].

    `labels` [examples] has class indices, or -1 if unlabelled. A single sigmoid has the classes 0 and 1.
    """

    layers: Sequence[Dense]
    decision_rule: DecisionRule
    inputs: np.ndarray
    labels: np.ndarray

    @property
    def unit_count(self) -> int:
        return len(self.layers[0].bias)

    @property
    def is_sigmoid(self) -> bool:
        return self.layers[0].activation.function == ActivationType.SIGMOID

    @cached_property
    def logits(self) -> np.ndarray:
        chunks = np.array_split(self.inputs, 1 + len(self.inputs) * self.unit_count // _MAX_STATISTICS_VALUES)
        return np.concatenate([forward(self.layers, chunk) for chunk in chunks])

    def sample_inputs(self, rows: np.ndarray) -> np.ndarray:
        """Return the inputs of `rows`, subsampled with a fixed stride to bound memory."""
        # A fit needs a few rows for each unit, however wide the layer.
        max_rows = max(
            _MAX_STATISTICS_VALUES // max(self.unit_count, self.inputs.shape[1]), 4 * self.unit_count
        )
        return self.inputs[rows[:: -(-len(rows) // max_rows)]]


@dataclass(frozen=True)
class Stage:
    """`origins` has one group for each unit of `layers[0]`, in the original layer's unit indices."""

    name: str
    layers: Sequence[Dense]
    origins: Sequence[UnitGroup] = ()


class LossTarget(NamedTuple):
    """A loss term: cross-entropy between `probabilities` [examples, outputs] and logits / `temperature`."""

    probabilities: np.ndarray
    weight: float = 1.0
    temperature: float = 1.0


def build_label_target(
    decision_rule: DecisionRule, logits: np.ndarray, labels: np.ndarray, weight: float = 1.0
) -> LossTarget:
    """Return the hard-label term. Where a label is -1, the probabilities of `logits` are used."""
    return LossTarget(build_targets(decision_rule.compute_probabilities(logits), labels), weight)


def build_distillation_targets(
    decision_rule: DecisionRule, logits: np.ndarray, labels: np.ndarray
) -> list[LossTarget]:
    """Return the hard-label and soft-target terms for teacher `logits` [examples, outputs]."""
    weight = (1 - LABEL_WEIGHT) * TEMPERATURE**2  # The temperature scales the gradient by 1 / T^2.
    softened = LossTarget(decision_rule.compute_probabilities(logits / TEMPERATURE), weight, TEMPERATURE)
    return [build_label_target(decision_rule, logits, labels, LABEL_WEIGHT), softened]


@dataclass(frozen=True)
class RetrainingPlan:
    """Trains on `rows` only, shuffled by `seed`. `clarification` penalizes the first layer's units.

    `learning_rate` is relative to each layer's RMS weight on standardized inputs, so it suits any scale.
    `example_weights` [examples] multiplies each example's cross-entropy.
    """

    original: LayerToPrune
    rows: np.ndarray
    targets: Sequence[LossTarget]
    batch_size: int
    steps: int
    learning_rate: float
    seed: int
    clarification: float = 0.0
    example_weights: np.ndarray | None = None


Retrain = Callable[[Sequence[Dense], RetrainingPlan, Callable[[int, int], None]], list[Dense]]
"""Fine-tunes layers deterministically. The callback receives (completed steps, total steps)."""
