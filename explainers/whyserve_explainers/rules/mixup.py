"""Mixup (Zhang et al., 2018) in feature space: interpolated rows, labelled by the head.

A model's training rows lie further from its decision boundaries than unseen rows. Fitting rules on mixup rows
too gains one to two points of hold-out fidelity.
"""

from collections.abc import Sequence

import numpy as np

from whyserve_explainers.network.decision import get_top_class
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.rules.sample import FeatureSample, compute_head_logits

_MIXUP_ROWS = 4000  # More rows gain nothing.
_MAX_MIXUP_WEIGHT = 0.4  # Of the second row. Midpoints lie off the data distribution.


def add_mixup_rows(
    sample: FeatureSample, head: Sequence[Dense], random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample's values [rows, units] and classes [rows], followed by the mixup rows."""
    first, second = random.integers(len(sample.rows), size=(2, _MIXUP_ROWS))
    weight = random.uniform(0, _MAX_MIXUP_WEIGHT, (_MIXUP_ROWS, 1)).astype(np.float32)
    values, pre_activations = (
        array[first] + weight * (array[second] - array[first])
        for array in (sample.values, sample.pre_activations)
    )
    classes = get_top_class(compute_head_logits(head, pre_activations))
    is_present = np.isin(classes, sample.classes)  # A class that no real row is predicted as needs no rule.
    return np.vstack([sample.values, values[is_present]]), np.append(sample.classes, classes[is_present])
