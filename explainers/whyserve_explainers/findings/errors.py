"""Error analysis from predictions and labels. Fields are named and documented as in audit.proto."""

from dataclasses import dataclass, replace

import numpy as np

from whyserve_explainers.confidence import compute_lower_bound
from whyserve_explainers.features.inputs import Data
from whyserve_explainers.findings.error_slices import FailingGroup

_MAX_CONFUSIONS, _MAX_MISTAKES = 20, 8  # The number that a report shows.


@dataclass(frozen=True)
class Recall:
    class_index: int
    images: int
    recall: float
    recall_bound: float


@dataclass(frozen=True)
class Confusion:
    labelled: int
    predicted: int
    images: int
    share: float


@dataclass(frozen=True)
class Mistake:
    row: int
    labelled: int
    predicted: int


@dataclass(frozen=True)
class Errors:
    images: int
    wrong: int
    accuracy_bound: float
    recalls: tuple[Recall, ...]
    confusions: tuple[Confusion, ...]
    mistakes: tuple[Mistake, ...]
    groups: tuple[FailingGroup, ...] = ()
    on_all_rows: bool = False
    duplicates: int = 0
    wrong_duplicates: int = 0

    @property
    def accuracy(self) -> float:
        return (self.images - self.wrong) / self.images


def evaluate_model(data: Data, predicted: np.ndarray, confidence: np.ndarray) -> Errors | None:
    """Return the errors on the distinct rows of `data.evaluation_mask`, or None if none has a label.

    Each bound is capped at the value with duplicates included, so that errors on duplicates cannot pass a
    gate.

    Args:
        data: The labels, splits and duplicate mask.
        predicted: [rows] class indices.
        confidence: [rows], which orders the example mistakes.
    """
    if (labels := data.labels) is None:
        return None
    mask = data.evaluation_mask & (labels >= 0)
    errors = count_errors(np.flatnonzero(data.exclude_duplicates(mask)), labels, predicted, confidence)
    if errors is None:
        return None
    row_counts = np.bincount(labels[mask])
    correct_counts = np.bincount(labels[mask & (labels == predicted)], minlength=len(row_counts))
    pooled_recalls = (correct_counts / np.maximum(row_counts, 1)).tolist()
    row_count, correct_count = int(row_counts.sum()), int(correct_counts.sum())
    return replace(
        errors,
        accuracy_bound=min(errors.accuracy_bound, correct_count / row_count),
        recalls=tuple(
            replace(recall, recall_bound=min(recall.recall_bound, pooled_recalls[recall.class_index]))
            for recall in errors.recalls
        ),
        on_all_rows=not data.has_test_split,
        duplicates=row_count - errors.images,
        wrong_duplicates=row_count - correct_count - errors.wrong,
    )


def count_errors(
    rows: np.ndarray, labels: np.ndarray, predicted: np.ndarray, confidence: np.ndarray
) -> Errors | None:
    """Count errors on the labelled `rows`, or return None if there is none. The arrays cover all rows."""
    rows = rows[labels[rows] >= 0]
    if not len(rows):
        return None
    wrong_rows = rows[labels[rows] != predicted[rows]]
    counts = np.bincount(labels[rows])
    correct_counts = counts - np.bincount(labels[wrong_rows], minlength=len(counts))
    pairs, pair_counts = np.unique([labels[wrong_rows], predicted[wrong_rows]], axis=1, return_counts=True)
    frequent = np.argsort(-pair_counts, kind="stable")[:_MAX_CONFUSIONS]
    most_confident = wrong_rows[np.argsort(-confidence[wrong_rows], kind="stable")[:_MAX_MISTAKES]]
    return Errors(
        images=len(rows),
        wrong=len(wrong_rows),
        accuracy_bound=compute_lower_bound(len(rows) - len(wrong_rows), len(rows)),
        recalls=tuple(
            Recall(index, count, class_correct_count / count, compute_lower_bound(class_correct_count, count))
            for index, (count, class_correct_count) in enumerate(
                zip(counts.tolist(), correct_counts.tolist(), strict=True)
            )
            if count
        ),
        confusions=tuple(
            Confusion(label, prediction, count, count / int(counts[label]))
            for label, prediction, count in np.vstack([pairs, pair_counts]).T[frequent].tolist()
        ),
        mistakes=tuple(
            Mistake(row, int(labels[row]), int(predicted[row])) for row in most_confident.tolist()
        ),
    )
