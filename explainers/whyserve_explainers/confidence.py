"""Confidence bounds for proportions measured on a sample."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv

CONFIDENCE = 0.95
_QUADRATURE_POINTS = 1000  # The integrand is monotonic, so the confidence level is off by at most 0.0005.


def compute_lower_bound(successes: float, count: float, confidence: float = CONFIDENCE) -> float:
    """One-sided Clopper-Pearson lower bound on `successes / count`. Valid for any count; 0 if no success."""
    return float(betaincinv(successes, count - successes + 1, 1 - confidence)) if successes > 0 else 0.0


def compute_upper_bound(successes: float, count: float, confidence: float = CONFIDENCE) -> float:
    """One-sided Clopper-Pearson upper bound on `successes / count`."""
    return 1 - compute_lower_bound(count - successes, count, confidence)


def compute_max_accuracy_loss(was_correct: np.ndarray, is_correct: np.ndarray) -> float:
    """One-sided upper confidence bound on the accuracy loss between two models on the same examples.

    The paired form of Clopper-Pearson: a quantile of P(lost) - P(gained) under the Dirichlet distribution
    of the observed counts plus one lost example. Unlike a normal approximation, it keeps its coverage at
    small counts and when no prediction changes.
    """
    lost_count, gained_count = int(np.sum(was_correct & ~is_correct)), int(np.sum(~was_correct & is_correct))
    if gained_count == 0:
        return compute_upper_bound(lost_count, len(was_correct))
    # loss = change_rate * (2 * lost_fraction - 1), and the two factors are independent Beta variables.
    changed_count = lost_count + gained_count
    unchanged_count = len(was_correct) - changed_count
    levels = (np.arange(_QUADRATURE_POINTS) + 0.5) / _QUADRATURE_POINTS
    change_rates = betaincinv(changed_count + 1, unchanged_count, levels) if unchanged_count else np.ones(1)

    def compute_cdf(loss: float) -> float:
        lost_fractions = np.clip((1 + loss / change_rates) / 2, 0, 1)
        return float(betainc(lost_count + 1, gained_count, lost_fractions).mean())

    return float(brentq(lambda loss: compute_cdf(loss) - CONFIDENCE, -1, 1))
