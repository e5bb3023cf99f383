"""The summary of an audit: the model's accuracy, its largest concept and the findings."""

from collections.abc import Iterator

from whyserve.reports import contexts, phrases, wording
from whyserve.reports.wording import MANY_CLASSES, format_percent, format_premise, get_row_noun, join_names
from whyserve.v1 import audit_pb2, compare_pb2

_LOW_RECALL_RATIO = 0.9  # A class is a finding if its recall is below this times the accuracy.
_MIN_CONFUSION_RATE, _MIN_CONFUSION_COUNT = 0.05, 3
_MAX_LISTED = 4


def list_occurring_classes(audit: audit_pb2.Audit) -> list[audit_pb2.ClassAudit]:
    """Return the predicted or labelled classes; by descending size if there are over `MANY_CLASSES`."""
    recalls = get_recalls(audit)
    classes = [
        class_audit
        for class_audit in audit.classes
        if class_audit.images or class_audit.holdout_images or class_audit.class_index in recalls
    ]
    if len(audit.classes) > MANY_CLASSES:
        classes.sort(key=lambda class_audit: -class_audit.images)
    return classes


def get_recalls(audit: audit_pb2.Audit) -> dict[int, audit_pb2.Recall]:
    return {recall.class_index: recall for recall in audit.errors.recalls}


def find_lowest_recall(audit: audit_pb2.Audit) -> audit_pb2.Recall | None:
    return min(audit.errors.recalls, key=lambda recall: recall.recall, default=None)


def group_concepts(audit: audit_pb2.Audit) -> dict[int, list[audit_pb2.Feature]]:
    """Return the concepts by class index, in the order of `list_occurring_classes`."""
    by_class: dict[int, list[audit_pb2.Feature]] = {}
    for feature in audit.features:
        if feature.HasField("class_index"):
            by_class.setdefault(feature.class_index, []).append(feature)
    indices = (class_audit.class_index for class_audit in list_occurring_classes(audit))
    return {index: by_class[index] for index in indices if index in by_class}


def describe_accuracy(audit: audit_pb2.Audit) -> Iterator[str]:
    noun, errors = get_row_noun(audit), audit.errors
    if not errors.images:
        if not audit.quality.HasField("model_holdout_accuracy"):
            split = "test " * bool(audit.dataset.holdout_count)
            yield f"Model accuracy was not measured. It needs labelled {split}{noun}s."
        return
    yield (
        f"Model accuracy is {format_percent(audit.quality, 'model_holdout_accuracy')} on "
        f"{wording.describe_evaluated_rows(audit)} ({errors.wrong:,} misclassified, 95% lower bound "
        f"{errors.accuracy_bound:.1%})."
    )
    if duplicates := wording.describe_duplicates(audit):
        yield duplicates
    if errors.wrong and len(errors.recalls) > 1 and (lowest := find_lowest_recall(audit)):
        yield f"Lowest recall: {_describe_recall(audit, lowest)}."
    if not audit.dataset.holdout_count:
        yield f"The data has no test split, so the model may have been trained on these {noun}s."


def describe_reliance(audit: audit_pb2.Audit) -> Iterator[str]:
    if by_class := group_concepts(audit):
        largest = max(audit.features, key=lambda feature: feature.evidence_share)
        yield (
            f"{len(audit.features)} concepts were extracted for {len(by_class)} classes. The most important "
            f"is {largest.name}, with {largest.evidence_share:.0%} of its class's attribution."
        )


def describe_ablation(use: audit_pb2.FeatureUse, predictions: str = "predictions") -> str:
    return (
        f"Ablating the features in these rules flips {use.changed_without:.0%} of {predictions}. "
        f"Ablating everything else flips {1 - use.kept_alone:.0%}."
    )


def list_findings(audit: audit_pb2.Audit) -> Iterator[str]:
    """Yield a sentence for each problem found in the model, shortcuts first."""
    errors, classes = audit.errors, audit.classes
    if labels := dict.fromkeys(classes[shortcut.class_index].label for shortcut in audit.shortcuts):
        yield f"Shortcut detected for class{'es' * (len(labels) > 1)} {join_names(labels)}."
    if confounded := contexts.list_confounded_labels(audit):
        names = join_names(confounded, MANY_CLASSES)
        yield f"Confounded with a context, so a shortcut is not ruled out: {names}."
    if gap := wording.describe_accuracy_gap(audit):
        yield gap
    min_recall = _LOW_RECALL_RATIO * audit.quality.model_holdout_accuracy
    if low_recalls := [recall for recall in errors.recalls if recall.recall < min_recall]:
        low_recalls.sort(key=lambda recall: recall.recall)
        yield f"Low recall: {join_names((_describe_recall(audit, r) for r in low_recalls), _MAX_LISTED)}."
    if confusions := [
        f"{confusion.share:.0%} of {classes[confusion.labelled].label} examples are predicted "
        f"{classes[confusion.predicted].label}"
        for confusion in errors.confusions
        if confusion.share >= _MIN_CONFUSION_RATE and confusion.images >= _MIN_CONFUSION_COUNT
    ]:
        yield from (f"{sentence}." for sentence in confusions[:_MAX_LISTED])
        if len(confusions) > _MAX_LISTED:
            yield f"Other confusions of {_MIN_CONFUSION_RATE:.0%} or more: {len(confusions) - _MAX_LISTED}."
    yield from (describe_error_slice(audit, group) for group in errors.groups)
    if audit.HasField("text"):
        yield from phrases.list_findings(audit)


def list_comparison_findings(comparison: compare_pb2.Comparison) -> Iterator[str]:
    yield from wording.list_comparison_findings(comparison)
    if comparison.after.HasField("text"):
        yield from phrases.list_comparison_findings(comparison)


def describe_error_slice(audit: audit_pb2.Audit, group: audit_pb2.FailingGroup) -> str:
    condition = " and ".join(format_premise(premise, audit.features) for premise in group.premises)
    if group.description:
        condition += f" (“{group.description}”)"
    return (
        f"Error slice {condition}: the error rate is {group.error_rate:.0%} (n={group.images:,} held out, "
        f"95% lower bound {group.error_rate_bound:.0%}), and {group.error_rate_elsewhere:.0%} elsewhere."
    )


def _describe_recall(audit: audit_pb2.Audit, recall: audit_pb2.Recall) -> str:
    return (
        f"{audit.classes[recall.class_index].label}, {recall.recall:.0%} (n={recall.images:,}, "
        f"95% lower bound {recall.recall_bound:.0%})"
    )
