"""Reliance maps: occlusion sensitivity (Zeiler and Fergus, 2014) of features and class margins."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from whyserve_explainers.batching import Progress
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.findings.occlusion import EMPTY_WINDOW, PatchOcclusion, Window, sample_indices
from whyserve_explainers.network.dense import forward
from whyserve_explainers.rules.sample import FeatureSample

_WINDOW_FRACTION = 1 / 4  # Of the image side: covers a whole mark, and leaves most of an object.
_WINDOWS_PER_SIDE = 10  # Adjacent windows then overlap by two thirds.


@dataclass(frozen=True)
class Reliance:
    """Each map is [height, width] with a peak of 1, or all 0."""

    features: dict[int, np.ndarray] = field(default_factory=dict)
    """By unit: how much occluding each position changes its activation."""
    classes: dict[int, np.ndarray] = field(default_factory=dict)
    """By class index: how much occluding each position lowers its logit margin."""


def measure_reliance(
    model: SplitModel,
    data: Data,
    sample: FeatureSample,
    units: list[int],
    random: np.random.Generator,
    progress: Progress,
) -> Reliance:
    """Compute occlusion maps for `units` and for each class in `sample`, which needs at least two."""
    height, width = data.inputs.shape[1:3]
    windows = _build_windows(height, width)
    present = np.unique(sample.classes)
    # Each edit costs a forward pass, so the number of edits scales with the sample size.
    per_class = int(np.clip(len(sample.rows) // len(windows) // len(present), 4, 16))
    sources = np.concatenate(
        [sample_indices(sample.classes == index, per_class, random) for index in present]
    )
    # Each source image is also a target once, paired with a source of another class.
    rounds = enumerate(sources.reshape(len(present), per_class).T)
    targets = np.array(
        [
            np.roll(round_sources, 1 + round_index % (len(present) - 1))
            for round_index, round_sources in rounds
        ]
    ).T.ravel()

    occlusion = PatchOcclusion(model, data, sample.rows[sources], sample.rows[targets])
    unedited = np.empty((len(targets), len(units)), np.float32)
    activation_changes = np.zeros((len(windows) + 1, len(units)), np.float32)
    margins = np.empty((len(windows) + 1, len(targets)))
    done = 0
    for pairs, index, activations in occlusion.iter_activations([EMPTY_WINDOW, *windows]):
        progress("Computing occlusion maps", done / margins.size)
        done += len(pairs)
        values, logits = activations[:, units], forward(model.head, activations)
        unedited[pairs[index == 0]] = values[index == 0]
        np.add.at(activation_changes, index, np.abs(values - unedited[pairs]))
        margins[index, pairs] = _compute_margins(logits, sample.classes[targets[pairs]])

    margin_drops = margins[0] - margins[1:]
    class_maps = {
        index: _build_heat_map(
            margin_drops[:, sample.classes[targets] == index].mean(axis=1), windows, height, width
        )
        for index in present.tolist()
    }
    feature_maps = {
        unit: _build_heat_map(activation_changes[1:, index], windows, height, width)
        for index, unit in enumerate(units)
    }
    return Reliance(feature_maps, class_maps)


def _build_windows(height: int, width: int) -> list[Window]:
    def compute_spans(side: int) -> list[tuple[int, int]]:
        size = max(round(side * _WINDOW_FRACTION), 1)
        starts = np.unique(np.linspace(0, side - size, _WINDOWS_PER_SIDE).round().astype(int)).tolist()
        return [(start, start + size) for start in starts]

    pairs = itertools.product(compute_spans(height), compute_spans(width))
    return [(top, left, bottom, right) for (top, bottom), (left, right) in pairs]


def _compute_margins(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the logit of each row's class minus the highest other logit."""
    is_class = classes[:, None] == np.arange(logits.shape[-1])
    return logits[is_class] - np.where(is_class, -np.inf, logits).max(axis=-1)


def _build_heat_map(effects: np.ndarray, windows: list[Window], height: int, width: int) -> np.ndarray:
    """Assign each pixel the mean effect of the windows that cover it."""
    sums, counts = np.zeros((2, height, width), np.float32)
    for effect, (top, left, bottom, right) in zip(effects.tolist(), windows, strict=True):
        sums[top:bottom, left:right] += effect
        counts[top:bottom, left:right] += 1
    means = np.maximum(sums / np.maximum(counts, 1), 0)
    return means / (means.max() or 1)
