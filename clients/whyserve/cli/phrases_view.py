"""Prints the parts of audits and comparisons that only text models have."""

from whyserve.reports import phrases
from whyserve.terminal import print_line, print_table
from whyserve.v1 import audit_pb2, compare_pb2

_MAX_PHRASES, _MAX_ROWS = 5, 10  # The HTML report has all.
_FLIP_RATE_LEGEND = "Flip rate: the fraction of other classes' texts that flip when the phrase is inserted."


def print_phrases(audit: audit_pb2.Audit) -> None:
    labels = [class_audit.label for class_audit in audit.classes]
    rows = [
        [labels[index], ", ".join(f"“{p.text}” {p.flip_share:.0%}" for p in class_phrases[:_MAX_PHRASES])]
        for index, class_phrases in phrases.group_by_class(audit).items()
    ]
    print_table(["Class", "Top phrases and flip rates"], rows)
    if rows:
        print_line(_FLIP_RATE_LEGEND, "dim")
    rows = [
        [
            swap.word,
            swap.replacement,
            labels[swap.class_index],
            *phrases.format_swap_counts(swap),
            "shortcut" * swap.is_shortcut,
        ]
        for swap in audit.text.swaps[:_MAX_ROWS]
    ]
    print_table(["Neutral word", "Replacement", "Flips to", "In the data", "In neutral sentences", ""], rows)


def print_feature_names(audit: audit_pb2.Audit) -> None:
    units = {premise.unit for rule in audit.rules for premise in rule.premises}
    units |= {premise.unit for group in audit.errors.groups for premise in group.premises}
    features = (feature for feature in audit.features if feature.unit in units)
    rows = [[feature.name, phrases.format_quoted(feature.phrases)] for feature in features]
    print_table(["Feature", "Top activating phrases"], rows)


def print_phrase_changes(comparison: compare_pb2.Comparison) -> None:
    rows = [
        [
            change.text,
            comparison.after.classes[change.class_index].label,
            f"{change.flip_share_before:.0%}",
            f"{change.flip_share_after:.0%}",
            "new trigger" * change.is_new_trigger,
        ]
        for change in comparison.phrase_changes[:_MAX_ROWS]
    ]
    print_table(["Phrase", "Class", "Flip rate before", "After", ""], rows)
    if rows:
        print_line(_FLIP_RATE_LEGEND, "dim")
