"""Prints audits and comparisons."""

from rich.text import Text

from whyserve.cli import phrases_view
from whyserve.reports import artifacts, contexts, names, phrases, summary, wording
from whyserve.reports.wording import format_percent
from whyserve.terminal import print_line, print_table
from whyserve.v1 import audit_pb2, compare_pb2

_UNITS_LEGEND = "Fn is the activation of unit n of the layer."
_CONCEPTS_LEGEND = "CLASS/n is the activation of a class's nth concept. --report shows examples of each."
_RULES_LEGEND = (
    "Fidelity is agreement between rules and model. Off-data, the features are sampled independently.",
    "Coverage is the fraction of rows that a rule decides. The total excludes OTHERWISE.",
    "A weak rule often fails off-data. A proved rule holds for all activations in the observed range.",
)


def print_audit(audit: audit_pb2.Audit, limit: int | None = None) -> None:
    """Print the findings of `audit`, and then at most `limit` rules."""
    print_line(
        f"{audit.model.name} version {audit.model.version}{' (from the cache)' * audit.cached}", "bold"
    )
    print_line(wording.describe_source(audit), "dim")
    print_line()
    for sentence in (*summary.describe_accuracy(audit), *summary.describe_reliance(audit)):
        print_line(sentence)
    for sentence in summary.list_findings(audit):
        print_line(sentence, "yellow")
    _print_shortcuts(audit)
    for artifact in audit.unused_cues:
        print_line(f"Note: {artifacts.describe_unused_artifact(audit, artifact)}", "yellow")
    print_line(
        phrases.describe_neutral_search(audit) if audit.HasField("text") else artifacts.describe_search(audit)
    )
    for sentence in wording.list_unchecked(audit):
        print_line(sentence, "yellow")
    for sentence in names.describe_naming(audit):
        print_line(sentence, "dim")
    _print_classes(audit)
    for line in names.list_concept_names(audit):
        print_line(f"Concept {line}")
    phrases_view.print_phrases(audit)
    if audit.rules:
        _print_rules(audit, limit)
    for note in (*audit.notes, *wording.describe_image_handling(audit.image_handling)):
        print_line(note, "dim")


def _print_classes(audit: audit_pb2.Audit) -> None:
    recalls, concepts = summary.get_recalls(audit), summary.group_concepts(audit)
    rows = [
        [
            entry.label,
            f"{entry.images + entry.holdout_images:,}",
            f"{recall.images:,}" if recall else "–",
            *(format_percent(recall, field) if recall else "–" for field in ("recall", "recall_bound")),
            " ".join(f"{concept.evidence_share:.0%}" for concept in concepts.get(entry.class_index, [])),
        ]
        for entry in summary.list_occurring_classes(audit)
        for recall in [recalls.get(entry.class_index)]
    ]
    headers = ["Class", "Predicted", "Labelled", "Recall", "95% lower bound"]
    print_table([*headers, "Concept attribution" * bool(concepts)], rows, right_aligned=range(1, 5))
    if recalls:
        print_line(f"Labelled and Recall are measured on {wording.describe_evaluated_rows(audit)}.", "dim")


def _print_rules(audit: audit_pb2.Audit, limit: int | None) -> None:
    print_line()
    print_line(wording.describe_rule_fitting(audit), "bold")
    print_line(wording.describe_fidelity(audit))
    if accuracy := wording.describe_rule_accuracy(audit):
        print_line(accuracy)
    if audit.quality.HasField("use"):
        print_line(summary.describe_ablation(audit.quality.use))
    for sentence in wording.list_rule_limitations(audit):
        print_line(sentence, "yellow")
    rows: list[list[str | Text]] = [
        [
            str(number),
            wording.format_condition(rule, audit.features),
            audit.classes[rule.class_index].label,
            *(format_percent(rule, field) for field in ("share", "holdout_fidelity", "off_data_fidelity")),
            Text(", ".join(wording.list_rule_tags(rule)), "yellow" if rule.weak else "green"),
        ]
        for number, rule in enumerate(audit.rules[:limit], start=1)
    ]
    headers = [
        "#",
        "Rule (first match wins)",
        "Class",
        "Coverage",
        "Hold-out\nfidelity",
        "Off-data\nfidelity",
        "",
    ]
    print_table([Text(header) for header in headers], rows, right_aligned=(0, 3, 4, 5))
    if hidden_count := len(audit.rules) - len(rows):
        print_line(f"and {hidden_count} more", "dim")
    has_concepts = audit.feature_kind == audit_pb2.FEATURE_KIND_CONCEPTS
    for line in (_CONCEPTS_LEGEND if has_concepts else _UNITS_LEGEND, *_RULES_LEGEND):
        print_line(line, "dim")
    if audit.HasField("text"):
        phrases_view.print_feature_names(audit)


def print_comparison(comparison: compare_pb2.Comparison) -> None:
    noun = wording.get_row_noun(comparison.after)
    before, after = comparison.before.model, comparison.after.model
    print_line(
        f"{before.name}: versions {before.version} and {after.version} agree on "
        f"{comparison.agreement:.1%} of {comparison.images:,} {noun}s",
        "bold",
    )
    print_line()
    for sentence in summary.list_comparison_findings(comparison):
        print_line(sentence)
    _print_shortcuts(comparison.after)
    for sentence in names.describe_naming(comparison.after):
        print_line(sentence, "dim")
    for sentence in wording.list_comparison_warnings(comparison):
        print_line(sentence, "yellow")
    rows = [
        [
            change.label,
            *map("{:,}".format, (change.images_before, change.images_after, change.lost, change.gained)),
            " → ".join(format_percent(change, f"holdout_accuracy_{side}") for side in ("before", "after")),
            "changed" * change.changed,
        ]
        for change in wording.list_occurring_changes(comparison)
    ]
    print_table(["Class", "Before", "After", "Lost", "Gained", "Recall", ""], rows, right_aligned=range(1, 6))
    print_line("Before and After count each version's predictions of the class.", "dim")
    if comparison.after.errors.images:
        print_line(f"Recall is measured on {wording.describe_evaluated_rows(comparison.after)}.", "dim")
    phrases_view.print_phrase_changes(comparison)


def _print_shortcuts(audit: audit_pb2.Audit) -> None:
    describe_shortcut = phrases.describe_shortcut if audit.HasField("text") else artifacts.describe_shortcut
    for shortcut in audit.shortcuts:
        print_line(f"Shortcut: {describe_shortcut(audit, shortcut)}", "bold red")
    for finding in audit.confounded:
        print_line(contexts.describe_confounding(audit, finding), "yellow")
