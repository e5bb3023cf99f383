"""Searches for the smallest width of one dense layer that meets the accuracy constraint.

Each trial keeps the units that best predict the logits by least squares, and then fine-tunes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.network.selection import fit_reconstruction, select_units_greedily
from whyserve_explainers.pruning.accuracy_constraint import (
    MAX_LOSS,
    AccuracyConstraint,
    ConstraintResult,
    build_targets,
)
from whyserve_explainers.pruning.stages import (
    LayerToPrune,
    Progress,
    Retrain,
    RetrainingPlan,
    Stage,
    build_distillation_targets,
)

BATCH_SIZE = 128  # Up to this size, per-step overhead dominates for a narrow layer.
# (learning rate, steps). A wide layer needs small updates, and a narrow layer large ones.
SCHEDULES = ((0.006, 2000), (0.025, 5000))
MAX_DEFAULT_EPOCHS = 200  # More epochs would overfit a small data set.


class Trial(NamedTuple):
    units: int
    evaluation: ConstraintResult
    layers: Sequence[Dense]


@dataclass(frozen=True)
class SizeSearchResult:
    """`stages` excludes the original, and is empty if no width passed. `trials` is sorted by width."""

    stages: list[Stage]
    trials: list[Trial]


def search_min_units(
    original: LayerToPrune,
    retrain: Retrain,
    train_rows: np.ndarray,
    validation_rows: np.ndarray,
    *,
    max_loss: float = MAX_LOSS,
    epochs: int | None = None,
    seed: int = 0,
    progress: Progress = lambda stage, done, total: None,
) -> SizeSearchResult:
    """Double the width until a trial passes, then bisect.

    `train_rows` and `validation_rows` index `original.inputs`; the latter are used only for evaluation.
    `max_loss` is a fraction. `epochs` is 0 for no fine-tuning, or None for the steps of SCHEDULES.
    """
    progress("Ranking the units", 0, 0)
    layer, *head = original.layers
    activations = layer(original.sample_inputs(train_rows))
    ranking = select_units_greedily(
        activations, original.decision_rule.normalize_logits(forward(head, activations))
    )
    plans = _build_plans(original, train_rows, epochs, seed) if epochs != 0 else []

    def generate_candidates(kept_units: list[int]) -> Iterator[list[Stage]]:
        layers = [
            layer.select_units(kept_units),
            *fit_reconstruction(activations, kept_units).fold_into(head),
        ]
        selected = Stage("selected", layers, [UnitGroup(unit) for unit in kept_units])
        on_step = partial(progress, f"Trying {len(kept_units)} unit" + "s" * (len(kept_units) > 1))
        for plan in plans:
            yield [selected, Stage("retrained", retrain(layers, plan, on_step), selected.origins)]
        yield [selected]

    ranked: list[int] = []
    trials: list[Trial] = []
    best: list[Stage] = []
    failed, passed = 0, original.unit_count
    while passed - failed > 1:
        size = (failed + passed) // 2 if best else min(max(1, 2 * failed), passed - 1)
        ranked += islice(ranking, max(0, size - len(ranked)))
        trial, stages = _evaluate_candidates(
            generate_candidates(sorted(ranked[:size]) or [0]), original, validation_rows, max_loss
        )
        trials.append(trial)
        if trial.evaluation.passed:
            best, passed = stages, trial.units
        elif trial.units < size:  # The remaining units are linearly dependent on these.
            break
        else:
            failed = size
    return SizeSearchResult(best, sorted(trials, key=lambda trial: trial.units))


def _build_plans(
    original: LayerToPrune, rows: np.ndarray, epochs: int | None, seed: int
) -> list[RetrainingPlan]:
    targets = build_distillation_targets(original.decision_rule, original.logits, original.labels)
    max_steps = (epochs or MAX_DEFAULT_EPOCHS) * math.ceil(len(rows) / BATCH_SIZE)
    return [
        RetrainingPlan(
            original, rows, targets, BATCH_SIZE, max_steps if epochs else min(steps, max_steps), rate, seed
        )
        for rate, steps in SCHEDULES
    ]


def _evaluate_candidates(
    candidates: Iterator[list[Stage]], original: LayerToPrune, rows: np.ndarray, max_loss: float
) -> tuple[Trial, list[Stage]]:
    """Return the first candidate that passes on `rows`, or else the one with the lowest loss."""
    predict, evaluated = original.decision_rule.predict_from_logits, []
    decisions = predict(original.logits[rows])
    constraint = AccuracyConstraint(decisions, build_targets(decisions, original.labels[rows]), max_loss)
    for stages in candidates:
        evaluation = constraint.evaluate_decisions(predict(forward(stages[-1].layers, original.inputs[rows])))
        evaluated.append((Trial(len(stages[-1].origins), evaluation, stages[-1].layers), stages))
        if evaluation.passed:
            return evaluated[-1]
    return min(evaluated, key=lambda pair: pair[0].evaluation.loss)
