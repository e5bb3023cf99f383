"""Stops a job whose labels do not match the model's predictions, and reports the likely cause."""

from dataclasses import dataclass, field

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_explainers.findings.label_mismatch import detect_label_mismatch, has_fair_agreement
from whyserve_server.classifier.runner import ModelRunner
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.modality.base import Modality

_PROBE_ROW_COUNT = 64  # Enough to distinguish a good match from chance.
_ACCURACY_TOLERANCE = (
    0.05  # Some models do as well on inverted pixels, and then the earlier range is preferred.
)
_MIN_PERMUTED_CLASSES = 4  # With fewer, a reversed spurious correlation looks like permuted labels.
_TEST_FAILURE_CAUSES = "overfitting, a shortcut, or a test split from another distribution"


def check_labels(
    modality: Modality,
    labels: np.ndarray | None,
    row_indices: np.ndarray,
    predicted: np.ndarray,
    *,
    is_holdout: bool,
    is_trusted: bool,
    default_cause: str = "",
) -> list[str]:
    """Raise LABELS_DO_NOT_FIT if accuracy is near chance, or return a note if that is tolerated or uncertain.

    Call it for each split separately, since the splits often come from different files.

    Args:
        modality: The opened data set.
        labels: A class index for every row of the data set, with -1 for a missing label.
        row_indices: [rows] to check.
        predicted: [rows], their predicted classes.
        is_holdout: Whether the rows are from the hold-out.
        is_trusted: Whether the request set `trust_labels`.
        default_cause: Replaces the search for a preprocessing error.
    """
    if labels is None:
        return []
    is_labelled, model = labels[row_indices] >= 0, modality.model
    row_indices, predicted = row_indices[is_labelled], predicted[is_labelled]
    labels = labels[row_indices]
    if (mismatch := detect_label_mismatch(labels, predicted, model.scoring.classes)) is None:
        return []
    finding = (
        f"`{model.name}` version {model.version} matches {mismatch.accuracy:.0%} of "
        f"{len(labels):,} labels{' in the hold-out' * is_holdout}, where chance gives {mismatch.chance:.0%}."
    )
    if not mismatch.is_significant:
        return [f"{finding} They are too few to tell if the labels are wrong."]
    if is_trusted:
        return [f"{finding} The labels were trusted, as requested."]
    cause = (
        f"Likely cause: {mismatch.cause}. Correct the labels, or `classes` in whyserve.toml."
        if mismatch.cause
        else default_cause or _find_cause(modality, row_indices, labels, predicted)
    )
    raise InvalidInput(
        "LABELS_DO_NOT_FIT",
        f"{finding} {cause} If the labels are correct and the model is that weak, pass --trust-labels "
        "(`trust_labels`).",
    )


@dataclass
class LabelValidator:
    """Called with the training rows, then with the test rows, as `check_labels` takes them.

    If the training labels match, the preprocessing and the class order are correct, so a mismatch on the test
    split is a finding of the audit and not an error.
    """

    modality: Modality
    labels: np.ndarray | None
    is_trusted: bool
    _notes: list[str] = field(default_factory=list)
    _matches_training_labels: bool = False
    _test_predictions: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, row_indices: np.ndarray, predicted: np.ndarray, is_test_split: bool) -> None:
        if self.labels is None:
            return
        is_labelled = self.labels[row_indices] >= 0
        if is_test_split and self._matches_training_labels and not self.is_trusted:
            self._test_predictions = row_indices[is_labelled], predicted[is_labelled]
            return
        self._notes += self._check(row_indices, predicted, is_test_split)
        self._matches_training_labels = bool(is_labelled.any()) and not self._notes

    def add_findings(self, audit: audit_pb2.Audit) -> None:
        """Add notes. Raises if the test labels permute the predictions and no shortcut explains that."""
        audit.notes[:] = [*self._notes, *self._check_test_split(audit), *audit.notes]

    def require_test_fit(self) -> list[str]:
        """Return the notes. Raises for any mismatch on the test split, for jobs that rely on its labels."""
        if self._test_predictions is None:
            return self._notes
        cause = (
            "The training labels fit, so the preprocessing is correct. Likely causes: wrong test labels, "
            f"{_TEST_FAILURE_CAUSES}."
        )
        return self._notes + self._check(*self._test_predictions, True, cause)

    def _check(
        self, row_indices: np.ndarray, predicted: np.ndarray, is_holdout: bool, cause: str = ""
    ) -> list[str]:
        return check_labels(
            self.modality,
            self.labels,
            row_indices,
            predicted,
            is_holdout=is_holdout,
            is_trusted=self.is_trusted,
            default_cause=cause,
        )

    def _check_test_split(self, audit: audit_pb2.Audit) -> list[str]:
        if self.labels is None or self._test_predictions is None:
            return []
        (row_indices, predicted), classes = self._test_predictions, self.modality.model.scoring.classes
        if not (mismatch := detect_label_mismatch(self.labels[row_indices], predicted, classes)):
            return []
        is_permuted = bool(mismatch.cause) and len(classes) >= _MIN_PERMUTED_CLASSES and not audit.shortcuts
        if is_permuted or not mismatch.is_significant:
            return self._check(row_indices, predicted, True)
        audit.errors.fails_test_split = True
        label_cause = f" Or the test labels are wrong: {mismatch.cause}." if mismatch.cause else ""
        return [
            f"The model fits the training labels, but matches {mismatch.accuracy:.0%} of the test labels, "
            f"where chance gives {mismatch.chance:.0%}. Likely causes: {_TEST_FAILURE_CAUSES}.{label_cause}"
        ]


def _find_cause(
    modality: Modality, row_indices: np.ndarray, labels: np.ndarray, predicted: np.ndarray
) -> str:
    """Try the modality's alternative preprocessing on a sample, and describe any that matches `labels`."""
    sample = np.sort(np.random.default_rng(0).permutation(len(row_indices))[:_PROBE_ROW_COUNT])
    scoring, accuracies = modality.model.scoring, {}
    for description, preprocessor in modality.generate_alternatives():
        try:
            result = ModelRunner(modality.model, preprocessor).run(modality.rows[row_indices[sample]])
        except UnusableModel:  # A range that the model was not trained on may overflow.
            continue
        classes = scoring.predict_classes(result.probabilities)
        if has_fair_agreement(labels[sample], classes, len(scoring.classes)):
            accuracies[description] = np.mean(classes == labels[sample])
    for description, accuracy in accuracies.items():
        if accuracy >= max(accuracies.values()) - _ACCURACY_TOLERANCE:
            return f"Likely cause: {description}, it matches {accuracy:.0%} of {len(sample)}."
    counts = np.bincount(predicted)
    return (
        f"It predicts `{scoring.classes[counts.argmax()]}` for {counts.max() / len(predicted):.0%} of the "
        f"{modality.noun}. Likely causes: {modality.label_mismatch_causes}."
    )
