"""The accuracy constraint on a pruned model, and the validation split that tests it.

Decisions and targets are boolean arrays [examples, outputs].
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from whyserve_explainers.confidence import CONFIDENCE, compute_max_accuracy_loss
from whyserve_explainers.network.decision import are_rows_equal, to_one_hot

MAX_LOSS = 0.005  # About the variation between training runs with different seeds.
CLASS_LOSS_FACTOR = 4  # Confusable classes incur most of any loss.
# Retraining moves the boundary between confusable classes by several points of recall at equal accuracy.
MAX_TRADED_RECALL = 0.1
_MAX_STANDARD_ERROR = 0.01  # Allows 6 discordant pairs in 250 examples.
VALIDATION_FRACTION = 0.2  # Leaves most examples for training.
_MAX_VALIDATION_FRACTION = 0.5  # Applies when VALIDATION_FRACTION is too small to confirm the limit.
MAX_VALIDATION_ROWS = 10_000  # Gives a standard error of about 0.1 points.
_MIN_VALIDATION_ROWS, _MIN_ROWS_PER_CLASS = 200, 20  # With fewer, one example exceeds the default limit.


@dataclass(frozen=True)
class ConstraintResult:
    """`loss` is the drop in accuracy. `weak_class` is the class that fails the per-class test, or -1."""

    loss: float
    standard_error: float
    loss_bound: float
    weak_class: int
    too_uncertain: bool
    passed: bool


def build_targets(original: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one-hot `labels` [examples], with the row of `original` where the label is -1."""
    return np.where(labels[:, None] >= 0, to_one_hot(labels, original.shape[1]), original)


def expand_class_columns(decisions: np.ndarray) -> np.ndarray:
    """Return [examples, classes]. A single sigmoid output becomes the two columns (off, on)."""
    return np.hstack([~decisions, decisions]) if decisions.shape[1] == 1 else decisions


def bound_recall_losses(original: np.ndarray, targets: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """Lower confidence bounds on each class's recall loss that hold for all classes at once (Bonferroni)."""
    members = expand_class_columns(targets)
    return _bound_class_errors(members * _compute_error_changes(original, targets, decisions), members)


def find_weak_class(original: np.ndarray, targets: np.ndarray, decisions: np.ndarray, max_loss: float) -> int:
    """The index of the class with the largest significant recall loss that `max_loss` forbids, or -1.

    A class may lose `CLASS_LOSS_FACTOR * max_loss`. Recall that is traded for as many fewer false positives
    is a shifted decision boundary, and is allowed up to `MAX_TRADED_RECALL`.
    """
    members, error_changes = (
        expand_class_columns(targets),
        _compute_error_changes(original, targets, decisions),
    )
    class_limit = CLASS_LOSS_FACTOR * max_loss
    net_losses = np.minimum(
        bound_recall_losses(original, targets, decisions), _bound_class_errors(error_changes, members)
    )
    # Uncorrected: noise rarely reaches this threshold, and a correction would hide the loss of a rare class.
    recall_losses = _bound_class_errors(members * error_changes, members, is_simultaneous=False)
    is_weak = (net_losses > class_limit) | (recall_losses > max(class_limit, MAX_TRADED_RECALL))
    return int(np.where(is_weak, recall_losses, -np.inf).argmax()) if is_weak.any() else -1


def _compute_error_changes(original: np.ndarray, targets: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """[examples, classes]: 1 for a new false negative or false positive, -1 for a corrected one."""
    expected = expand_class_columns(targets)
    return (expand_class_columns(decisions) != expected).astype(np.int8) - (
        expand_class_columns(original) != expected
    )


def _bound_class_errors(
    error_changes: np.ndarray, members: np.ndarray, *, is_simultaneous: bool = True
) -> np.ndarray:
    """McNemar lower bounds on each class's added errors, as a fraction of the class's example count."""
    class_sizes = members.sum(0)
    test_count = max(int(np.count_nonzero(class_sizes)), 1) if is_simultaneous else 1
    margins = ndtri(1 - (1 - CONFIDENCE) / test_count) * np.sqrt(np.abs(error_changes).sum(0))
    return (error_changes.sum(0) - margins) / np.maximum(class_sizes, 1)


def count_required_examples(max_loss: float) -> float:
    """The minimum example count that confirms `max_loss` when no prediction changes. Infinite for 0."""
    if max_loss >= 1:
        return 1
    return float(np.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_loss))) if max_loss else math.inf


@dataclass(frozen=True)
class AccuracyConstraint:
    """`original` and `targets` are decisions on the validation split. `max_loss` is a fraction."""

    original: np.ndarray
    targets: np.ndarray
    max_loss: float = MAX_LOSS

    def evaluate_decisions(self, decisions: np.ndarray) -> ConstraintResult:
        was_correct, is_correct = (
            are_rows_equal(self.original, self.targets),
            are_rows_equal(decisions, self.targets),
        )
        paired_losses = was_correct.astype(int) - is_correct
        loss, error = float(paired_losses.mean()), float(paired_losses.std() / math.sqrt(len(paired_losses)))
        loss_bound = compute_max_accuracy_loss(was_correct, is_correct)
        weak_class = find_weak_class(self.original, self.targets, decisions, self.max_loss)
        # A split on which the original does badly by chance favours every size, the more so when many
        # predictions change.
        too_uncertain = error > max(self.max_loss, _MAX_STANDARD_ERROR)
        passed = loss_bound <= self.max_loss and weak_class < 0 and not too_uncertain
        return ConstraintResult(loss, error, loss_bound, weak_class, too_uncertain, passed)


def select_validation_rows(
    labels: np.ndarray, train_mask: np.ndarray, unseen_mask: np.ndarray, seed: int, required_count: float = 0
) -> np.ndarray:
    """Return a mask [rows] of the validation split: every second `unseen_mask` row of each class.

    Where those are too few, `train_mask` rows of that class are added. More are added to reach
    `required_count` in total, if at most half of the `train_mask` rows suffice.
    """
    validation_mask, rng = np.zeros(len(labels), bool), np.random.default_rng(seed)
    classes = np.unique(labels)
    stride = 2 * max(1, math.ceil(unseen_mask.sum() / 2 / MAX_VALIDATION_ROWS))
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / train_mask.sum())
    for label in classes:
        unseen_rows, train_rows = (
            np.flatnonzero(mask & (labels == label)) for mask in (unseen_mask, train_mask)
        )
        validation_mask[unseen_rows[1::stride]] = True
        target_count = math.ceil(fraction * len(train_rows))
        if unseen_mask.any():
            min_count = max(
                _MIN_ROWS_PER_CLASS, math.ceil(_MIN_VALIDATION_ROWS * len(train_rows) / train_mask.sum())
            )
            target_count = min(target_count, max(0, min_count - len(unseen_rows[1::stride])))
        validation_mask[rng.permutation(train_rows)[: min(target_count, len(train_rows) - 1)]] = True
    missing_count, available = required_count - validation_mask.sum(), train_mask & ~validation_mask
    if 0 < missing_count <= available.sum() - (1 - _MAX_VALIDATION_FRACTION) * train_mask.sum():
        # The start of this order keeps training examples of every class.
        candidates = sort_stratified(rng.permutation(np.flatnonzero(available)), labels)
        validation_mask[candidates[-int(missing_count) :]] = True
    return validation_mask


def sort_stratified(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Reorder `rows` so that a prefix contains every class, including rare ones."""
    ranks = np.empty(len(rows), int)
    for label in np.unique(labels[rows]):
        is_member = labels[rows] == label
        ranks[is_member] = np.arange(is_member.sum())
    return rows[np.argsort(np.minimum(ranks, _MIN_ROWS_PER_CLASS), kind="stable")]
