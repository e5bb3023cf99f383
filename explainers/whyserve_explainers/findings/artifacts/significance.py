"""Tests whether an artifact's effect exceeds chance, a control edit and mere loss of information."""

from dataclasses import dataclass

import numpy as np
from scipy import special

_SIGNIFICANCE_LEVEL = 0.05
_MIN_EXCESS_CHANGE = 0.04  # Relative to the margin gap between positives and negatives.


@dataclass(frozen=True)
class EditEffect:
    """Per-image results of one edit. Changes are positive in the direction that a shortcut predicts."""

    margin_changes: np.ndarray
    """Relative to the margin gap between positives and negatives."""
    is_flipped: np.ndarray
    """Whether a prediction that was not marginal flips in that direction."""


def has_excess_flips(*pairs: tuple[EditEffect, EditEffect]) -> bool:
    """Run a one-sided exact McNemar test on the pooled (artifact edit, control edit) `pairs`."""
    differences = np.concatenate(
        [edit.is_flipped.astype(int) - control.is_flipped for edit, control in pairs]
    )
    discordant_count, control_count = np.count_nonzero(differences), np.count_nonzero(differences < 0)
    return bool(special.bdtr(control_count, discordant_count, 0.5) <= _SIGNIFICANCE_LEVEL)


def has_excess_change(margin_changes: np.ndarray, *baselines: np.ndarray) -> bool:
    """Run a one-sided paired t-test of `margin_changes` against the largest of `baselines`, or against 0."""
    excess = margin_changes - max(np.zeros_like(margin_changes), *baselines, key=np.mean)
    if len(excess) < 2 or excess.mean() < _MIN_EXCESS_CHANGE:
        return False
    standard_error = excess.std(ddof=1) / np.sqrt(len(excess))
    return bool(excess.mean() > special.stdtrit(len(excess) - 1, 1 - _SIGNIFICANCE_LEVEL) * standard_error)


def estimate_attenuation(margins: np.ndarray, edited_margins: np.ndarray) -> np.ndarray:
    """Return the margin changes that loss of information alone explains.

    An edit that hides the object scales margins toward 0, which narrows their spread. A shortcut shifts them.
    """
    spread, edited_spread = margins.std(), edited_margins.std()
    return margins * (edited_spread / spread - 1 if edited_spread < spread else 0)
