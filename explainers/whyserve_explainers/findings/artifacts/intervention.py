"""Tests whether the model uses an artifact, by inserting it in negatives and removing it from positives."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from whyserve_explainers.findings.artifacts.proposal import ClassVsRest, Proposal
from whyserve_explainers.findings.artifacts.significance import (
    EditEffect,
    estimate_attenuation,
    has_excess_change,
    has_excess_flips,
)
from whyserve_explainers.network.decision import get_top_class

LogitsFunction = Callable[[np.ndarray], np.ndarray]

_TRIAL_FRACTION, _MIN_TRIAL_IMAGES = 0.6, 24
"""Images per intervention, relative to the sample. That is 40 photos, for a flip rate within 13 points."""
_MIN_FLIP_RATE = 0.12
"""For either intervention. Any edit flips a few predictions near the decision boundary."""
_MIN_MARGIN_CHANGE = 0.08
"""For both interventions."""
_MIN_DECISION_MARGIN = 0.02
"""Relative to the margin gap. A prediction nearer to the decision boundary is marginal: any edit flips it."""


@dataclass(frozen=True)
class InterventionResult:
    """The effect of both interventions. Per-image arrays are sorted by decreasing effect."""

    insertion_flip_rate: float
    """Fraction of the negatives that flip to the class when the artifact is inserted."""
    removal_flip_rate: float
    """Fraction of the positives predicted as the class that flip when the artifact is removed."""
    margin_gain: float
    margin_loss: float
    """Mean logit margin changes, relative to the margin gap between positives and negatives."""
    target_indices: np.ndarray
    inserted: np.ndarray
    artifact_indices: np.ndarray
    removed: np.ndarray
    insertion_classes: np.ndarray
    removal_classes: np.ndarray
    """Both are [images, 2]: the predicted class before and after the edit."""
    is_used: bool = False
    """Whether the effect is large, and significantly exceeds that of the control edits."""

    @property
    def margin_fraction(self) -> float:
        return float(np.clip((self.margin_gain + self.margin_loss) / 2, 0, 1))

    @property
    def has_large_effect(self) -> bool:
        has_effect = (
            max(self.insertion_flip_rate, self.removal_flip_rate) >= _MIN_FLIP_RATE
            or self.margin_fraction >= 2 * _MIN_MARGIN_CHANGE
        )
        return has_effect and min(self.margin_gain, self.margin_loss) >= _MIN_MARGIN_CHANGE


class InterventionRunner:
    def __init__(self, compute_logits: LogitsFunction, samples: ClassVsRest, class_index: int) -> None:
        self._compute_logits, self._samples, self._class = compute_logits, samples, class_index
        self._negative_logits, self._positive_logits = (
            _LogitCache(compute_logits, samples.negatives),
            _LogitCache(compute_logits, samples.positives),
        )

    def run_interventions(self, proposal: Proposal) -> InterventionResult:
        # Images are shuffled, so a prefix is a random sample, and it mostly hits the logit caches.
        count = max(int(_TRIAL_FRACTION * len(self._samples.positives)), _MIN_TRIAL_IMAGES)
        target_indices, artifact_indices = (
            proposal.clean_indices[:count],
            np.sort(proposal.artifact_indices)[:count],
        )
        targets = self._samples.negatives[target_indices]
        inserted = np.clip(proposal.insert_artifact(targets), 0, 1)
        removed = np.clip(proposal.remove_artifact(artifact_indices), 0, 1)
        insertion_logits = np.stack([self._negative_logits(target_indices), self._compute_logits(inserted)])
        removal_logits = np.stack([self._positive_logits(artifact_indices), self._compute_logits(removed)])

        # The margin is over the target images' classes, which excludes classes that share the artifact.
        other_classes = self._samples.negative_classes[target_indices]

        def compute_negative_margins(logits: np.ndarray) -> np.ndarray:
            return logits[..., self._class] - logits[..., np.arange(len(target_indices)), other_classes]

        def compute_positive_margins(logits: np.ndarray) -> np.ndarray:
            return logits[..., self._class] - logits[..., other_classes].mean(axis=-1)

        insertion_margins = compute_negative_margins(insertion_logits)
        removal_margins = compute_positive_margins(removal_logits)
        gap = max(float(removal_margins[0].mean() - insertion_margins[0].mean()), 1e-6)
        gains, losses = insertion_margins[1] - insertion_margins[0], removal_margins[0] - removal_margins[1]

        insertion_classes, removal_classes = (
            np.transpose([get_top_class(logits) for logits in logit_pair])
            for logit_pair in (insertion_logits, removal_logits)
        )
        insertion_flip_rate, insertion_order = _compute_flip_rate(insertion_classes != self._class, gains)
        removal_flip_rate, removal_order = _compute_flip_rate(removal_classes == self._class, losses)
        result = InterventionResult(
            insertion_flip_rate=insertion_flip_rate,
            removal_flip_rate=removal_flip_rate,
            margin_gain=float(gains.mean()) / gap,
            margin_loss=float(losses.mean()) / gap,
            target_indices=target_indices[insertion_order],
            inserted=inserted[insertion_order],
            artifact_indices=artifact_indices[removal_order],
            removed=removed[removal_order],
            insertion_classes=insertion_classes[insertion_order],
            removal_classes=removal_classes[removal_order],
        )
        if not result.has_large_effect:
            return result

        # Each edit is the other's control. It has the same region and strength, but other content.
        insertion_control_logits, removal_control_logits = (
            self._compute_logits(np.clip(images, 0, 1))
            for images in (
                proposal.apply_removal(targets),
                proposal.insert_artifact(self._samples.positives[artifact_indices]),
            )
        )
        insertion, insertion_control = (
            self._measure_effect(insertion_logits[0], logits, compute_negative_margins, gap, direction=1)
            for logits in (insertion_logits[1], insertion_control_logits)
        )
        removal, removal_control = (
            self._measure_effect(removal_logits[0], logits, compute_positive_margins, gap, direction=-1)
            for logits in (removal_logits[1], removal_control_logits)
        )
        attenuation = estimate_attenuation(*insertion_margins) / gap
        is_used = (
            has_excess_change(insertion.margin_changes, insertion_control.margin_changes, attenuation)
            and has_excess_change(removal.margin_changes, removal_control.margin_changes)
            and has_excess_flips((insertion, insertion_control), (removal, removal_control))
            # Most models respond to colour, so a tint counts only if the class's predictions depend on it.
            and (proposal.kind != "tint" or has_excess_flips((removal, removal_control)))
        )
        return replace(result, is_used=is_used)

    def _measure_effect(
        self,
        logits: np.ndarray,
        edited_logits: np.ndarray,
        compute_margins: Callable[[np.ndarray], np.ndarray],
        gap: float,
        direction: int,
    ) -> EditEffect:
        """Compare logits before and after an edit. `direction` is 1 toward the class, and -1 away from it."""
        before, after = (
            direction * (values[:, self._class] - np.delete(values, self._class, axis=1).max(axis=1)) / gap
            for values in (logits, edited_logits)
        )
        return EditEffect(
            margin_changes=direction * (compute_margins(edited_logits) - compute_margins(logits)) / gap,
            is_flipped=(before <= -_MIN_DECISION_MARGIN) & (after > 0),
        )


class _LogitCache:
    """Memoizes the logits of unedited images."""

    def __init__(self, compute_logits: LogitsFunction, images: np.ndarray) -> None:
        self._compute_logits, self._images = compute_logits, images
        self._cache: dict[int, np.ndarray] = {}

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        if missing := [index for index in indices.tolist() if index not in self._cache]:
            self._cache.update(zip(missing, self._compute_logits(self._images[missing]), strict=True))
        return np.array([self._cache[index] for index in indices.tolist()])


def _compute_flip_rate(is_unflipped: np.ndarray, margin_changes: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the net flip rate and a display order. `is_unflipped` is [images, 2]: before and after."""
    before, after = is_unflipped.T
    flip_rate = max(int(before.sum()) - int(after.sum()), 0) / max(
        int(before.sum()), len(is_unflipped) // 2, 1
    )
    return flip_rate, np.lexsort((-margin_changes, ~(before & ~after)))
