"""The image paper's pruning method: merge duplicate units, merge complementary units, fine-tune."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from whyserve_explainers.network import merging
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.pruning.stages import (
    LayerToPrune,
    Progress,
    Retrain,
    RetrainingPlan,
    Stage,
    build_label_target,
)

BATCH_SIZE, CLARIFICATION, EPOCHS = 32, 0.5, 1  # From the paper.
LEARNING_RATE = 0.01  # With typical weights near 0.1, this is about Adam's default of 0.001.


def prune_by_similarity(
    original: LayerToPrune,
    retrain: Retrain,
    duplicate_threshold: float = merging.DUPLICATE_THRESHOLD,
    complement_threshold: float = merging.COMPLEMENT_THRESHOLD,
    *,
    rows: np.ndarray | None = None,
    epochs: int | None = None,
    seed: int = 0,
    progress: Progress = lambda stage, done, total: None,
) -> list[Stage]:
    """Return the stages after the original, or [] if no units meet the thresholds.

    `rows` indexes `original.inputs` (default: all). `epochs` is 0 for no fine-tuning.
    """
    progress("Merging units", 0, 0)
    rows, is_sigmoid = np.arange(len(original.inputs)) if rows is None else rows, original.is_sigmoid
    inputs, (layer, *head) = original.sample_inputs(rows), original.layers
    duplicates_merged = merging.merge_duplicates(
        layer(inputs), head, is_sigmoid=is_sigmoid, threshold=duplicate_threshold
    )
    # Least squares fitted the head to the kept units as they are, so only sigmoid units are averaged.
    layer = (
        _average_units(layer, duplicates_merged.groups)
        if is_sigmoid
        else layer.select_units(duplicates_merged.kept_units)
    )
    complements_merged = merging.merge_complements(
        layer(inputs), duplicates_merged.head, is_sigmoid=is_sigmoid, threshold=complement_threshold
    )
    origins = [_map_to_original_units(group, duplicates_merged.groups) for group in complements_merged.groups]
    if len(origins) == original.unit_count:
        return []
    merged = [layer.select_units(complements_merged.kept_units), *complements_merged.head]
    stages = [
        Stage("duplicates", [layer, *duplicates_merged.head], duplicates_merged.groups),
        Stage("complements", merged, origins),
    ]
    if epochs == 0:
        return stages
    steps = (epochs or EPOCHS) * math.ceil(len(rows) / BATCH_SIZE)
    targets = [build_label_target(original.decision_rule, original.logits, original.labels)]
    clarification = CLARIFICATION if is_sigmoid else 0
    plan = RetrainingPlan(original, rows, targets, BATCH_SIZE, steps, LEARNING_RATE, seed, clarification)
    return [*stages, Stage("retrained", retrain(merged, plan, partial(progress, "Retraining")), origins)]


def _average_units(layer: Dense, groups: Sequence[UnitGroup]) -> Dense:
    members = [[group.unit, *group.duplicates] for group in groups]
    weights = np.column_stack([layer.weights[:, units].mean(axis=1) for units in members])
    return Dense(weights, np.array([layer.bias[units].mean() for units in members]), layer.activation)


def _map_to_original_units(group: UnitGroup, earlier: Sequence[UnitGroup]) -> UnitGroup:
    """Translate a group of already merged units to the original layer's unit indices."""
    earlier_group = earlier[group.unit]
    complements = (
        unit for other in group.complements for unit in (earlier[other].unit, *earlier[other].duplicates)
    )
    return UnitGroup(earlier_group.unit, earlier_group.duplicates, tuple(sorted(complements)))
