"""Runs the model on the bounded sample of training rows that rules are fitted to."""

import itertools
from collections.abc import Callable

import numpy as np

from whyserve_explainers.batching import Progress, iter_batches
from whyserve_explainers.features.concepts import (
    POSITIONS_PER_ROW,
    Concept,
    LocalActivations,
    compute_class_gradients,
    compute_concept_values,
    find_concepts,
    select_top_positions,
)
from whyserve_explainers.features.inputs import Data, SplitModel, require_finite
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import forward
from whyserve_explainers.network.selection import select_units_greedily
from whyserve_explainers.rules.sample import FeatureSample

MAX_SAMPLE_ROWS = 24_000  # Bounds the rule search's time, and fits its kernels' counters.
# Merging is quadratic in the units, so a wider layer gets greedy feature selection first.
MAX_UNITS, NARROWED_UNITS = 512, 256
_NARROWING_VALUES, _NARROWING_ROWS = 1 << 26, 8192  # Selection holds the whole layer: 256 MB of float32.
_CONCEPT_VALUES = 1 << 25  # 128 MB for the whole layer, and at most as much for its feature maps.


def sample_units(
    model: SplitModel, data: Data, random: np.random.Generator, progress: Progress
) -> FeatureSample:
    """Sample the activations of up to MAX_UNITS units on random training rows."""
    rows = random.permutation(np.flatnonzero(~data.holdout))[:MAX_SAMPLE_ROWS]
    units = _select_units(model, data, rows, progress)
    first = model.head[0]
    values = np.empty((len(rows), len(units)), np.float32)
    pre_activations = np.empty((len(rows), len(first.bias)), np.float32)
    classes = np.empty(len(rows), np.int32)
    low, high = np.full(model.unit_count, np.inf), np.full(model.unit_count, -np.inf)
    done_count = 0
    for indices in iter_batches(np.argsort(rows), model.get_row_size(data)):
        progress("Running the model", done_count / len(rows))
        activations, classes[indices] = model.run_forward(rows[indices])
        values[indices] = activations[:, units]
        pre_activations[indices] = activations @ first.weights + first.bias
        low, high = np.minimum(low, activations.min(axis=0)), np.maximum(high, activations.max(axis=0))
        done_count += len(indices)
    return FeatureSample(rows, units, values, pre_activations, classes, low, high)


def sample_concepts(
    model: SplitModel,
    data: Data,
    random: np.random.Generator,
    progress: Progress,
    validate: Callable[[np.ndarray, np.ndarray], None],
) -> tuple[FeatureSample, tuple[Concept, ...]]:
    """Find concepts and sample their values. `validate` gets the row indices and classes before NMF."""
    max_rows = _CONCEPT_VALUES // model.unit_count
    row_count = min(MAX_SAMPLE_ROWS, max(max_rows, 2 * MAX_UNITS))
    rows = random.permutation(np.flatnonzero(~data.holdout))[:row_count]
    units, classes = np.empty((len(rows), model.unit_count), np.float32), np.empty(len(rows), np.int32)
    map_row_count = 0
    if model.forward_with_feature_maps:
        map_row_count = min(len(rows), max(max_rows // POSITIONS_PER_ROW, MAX_UNITS))
    local_batches, done_count = [], 0
    for part in (np.arange(map_row_count), np.arange(map_row_count, len(rows))):
        for indices in iter_batches(part[np.argsort(rows[part])], model.get_row_size(data)):
            progress("Running the model", done_count / len(rows))
            if model.forward_with_feature_maps and done_count < map_row_count:
                units[indices], classes[indices], maps = model.forward_with_feature_maps(rows[indices])
                gradients = compute_class_gradients(
                    model.head, require_finite(units[indices]), classes[indices]
                )
                local_batches.append(select_top_positions(maps, gradients))
            else:
                units[indices], classes[indices] = model.run_forward(rows[indices])
            done_count += len(indices)
    validate(rows, classes)
    progress("Finding concepts", 0)
    local = None
    if local_batches:
        inverse_order = np.argsort(np.argsort(rows[:map_row_count]))
        fields = zip(*((batch.values, batch.positions) for batch in local_batches), strict=True)
        local = LocalActivations(*(np.concatenate(field)[inverse_order] for field in fields))
    concepts = find_concepts(model.head, rows, units, classes, local)
    values = compute_concept_values(units, np.array([concept.weights for concept in concepts]))
    pre_activations = units @ model.head[0].weights + model.head[0].bias
    extremes = units.min(axis=0), units.max(axis=0)
    return FeatureSample(
        rows, np.arange(len(concepts)), values, pre_activations, classes, *extremes, True
    ), concepts


def _select_units(model: SplitModel, data: Data, rows: np.ndarray, progress: Progress) -> np.ndarray:
    if model.unit_count <= MAX_UNITS:
        return np.arange(model.unit_count)
    rows = np.sort(rows[: max(_NARROWING_VALUES // model.unit_count, 2 * MAX_UNITS)][:_NARROWING_ROWS])
    activations = np.empty((len(rows), model.unit_count), np.float32)
    for indices in iter_batches(np.arange(len(rows)), model.get_row_size(data)):
        progress("Selecting units", indices[0] / len(rows))
        activations[indices] = model.run_forward(rows[indices])[0]
    # Rules need units that identify one class, so the predictions weigh as much as the logits.
    logits = DecisionRule().normalize_logits(forward(model.head, activations))
    decisions = DecisionRule().predict_from_logits(logits)
    targets = np.hstack([logits / (logits.std() or 1), decisions / (decisions.std() or 1)])
    # With few rows, more units would overfit.
    useful = itertools.islice(
        select_units_greedily(activations, targets), min(NARROWED_UNITS, len(rows) // 2)
    )
    return np.sort(list(useful) or [0])
