"""Sentences about audits and comparisons, for the terminal and the HTML reports."""

import math
from collections.abc import Iterable, Iterator

from google.protobuf.message import Message

from whyserve.findings import CONTEXT_KIND
from whyserve.v1 import audit_pb2, compare_pb2, dataset_pb2

LOW_FIDELITY = 0.85  # Below this, rules and model disagree on more than one row in seven.
MANY_CLASSES = 30  # Longer lists of class names are truncated.
_LOW_ABLATION_FLIP_RATE = 0.5  # Below this, most predictions do not depend on the rules' features.
_MAX_DEFAULT_RULE_FRACTION = 0.2  # The default rule explains nothing.
_MIN_ACCURACY_GAP = 0.05  # Most models score a few points higher on their training data.
_SMALL_HOLDOUT = 100  # With fewer rows, a rate is uncertain by about 10 points.

NamedFeatures = Iterable[audit_pb2.Feature | audit_pb2.FeatureValue]


def format_percent(message: Message, field: str) -> str:
    """Format `field` of `message` as a percentage, or as a dash if it is optional and unset."""
    is_absent = message.DESCRIPTOR.fields_by_name[field].has_presence and not message.HasField(field)
    return "–" if is_absent else f"{getattr(message, field):.1%}"


def get_row_noun(audit: audit_pb2.Audit) -> str:
    return "text" if audit.HasField("text") else "image"


def describe_evaluated_rows(audit: audit_pb2.Audit) -> str:
    """Name the rows on which the model's accuracy, recall and confusions were measured."""
    errors, rows = audit.errors, f"{get_row_noun(audit)}{'s' * (audit.errors.images != 1)}"
    if errors.on_all_rows:
        return f"all {errors.images:,} {'distinct ' * bool(errors.duplicates)}labelled {rows}"
    count = f"{errors.images:,} " * bool(errors.images)
    return f"the {count}{'test' if audit.dataset.holdout_count else 'held-out'} {rows}"


def describe_accuracy_gap(audit: audit_pb2.Audit) -> str:
    """Return "" unless test accuracy is below training accuracy by a large, significant margin."""
    quality, errors = audit.quality, audit.errors
    if not (audit.dataset.holdout_count and errors.images and quality.HasField("model_accuracy")):
        return ""
    train, test = quality.model_accuracy, quality.model_holdout_accuracy
    variance = train * (1 - train) / quality.fitted_images + test * (1 - test) / errors.images
    if train - test < max(_MIN_ACCURACY_GAP, 2 * math.sqrt(variance)) and not errors.fails_test_split:
        return ""
    return (
        f"Accuracy is {train:.1%} on the training split and {test:.1%} on the test split, "
        f"a gap of {100 * (train - test):.1f} points."
    )


def describe_duplicates(audit: audit_pb2.Audit) -> str:
    errors = audit.errors
    if not errors.duplicates:
        return ""
    accuracy = 1 - (errors.wrong + errors.wrong_duplicates) / (errors.images + errors.duplicates)
    return (
        f"Duplicate or near-duplicate {get_row_noun(audit)}s not counted: {errors.duplicates:,}. "
        f"With them, accuracy is {accuracy:.1%}."
    )


def get_method_name(method: int) -> str:
    name = audit_pb2.RuleMethod.Name(method).removeprefix("RULE_METHOD_")
    return "the robust method" if name == "ROBUST" else name


def get_feature_name(unit: int, features: NamedFeatures) -> str:
    return next((feature.name for feature in features if feature.unit == unit), "") or f"F{unit}"


def format_premise(premise: audit_pb2.Premise, features: NamedFeatures = ()) -> str:
    digits = 6 if 0.999 < premise.threshold < 1 else 3  # 3 digits would round a sigmoid's threshold to 1.
    name = get_feature_name(premise.unit, features)
    return f"{name}{'>' if premise.on else '≤'}{premise.threshold:.{digits}g}"


def format_condition(rule: audit_pb2.Rule, features: NamedFeatures = ()) -> str:
    if rule.is_default:
        return "OTHERWISE"
    premises = [format_premise(premise, features) for premise in rule.premises]
    if rule.at_least == len(premises):
        return f"IF {' AND '.join(premises)}"
    return f"IF AT LEAST {rule.at_least} OF ({', '.join(premises)})"


def list_rule_tags(rule: audit_pb2.Rule) -> list[str]:
    return ["proved"] * rule.proved + ["weak"] * rule.weak


def describe_source(audit: audit_pb2.Audit) -> str:
    dataset = audit.dataset
    test_split = f", {dataset.holdout_count:,} of them in the test split" * bool(dataset.holdout_count)
    return (
        f"Data set {dataset.name or dataset.id}: {dataset.image_count:,} {get_row_noun(audit)}s{test_split}"
    )


def describe_rule_fitting(audit: audit_pb2.Audit) -> str:
    quality, layer = audit.quality, audit.layer
    concepts = "concepts of " * (audit.feature_kind == audit_pb2.FEATURE_KIND_CONCEPTS)
    return (
        f"{quality.rule_count} rules approximate the model, with {quality.mean_premises:.1f} premises on "
        f"average. They were fitted by {get_method_name(audit.method)} on {concepts}layer “{layer.name}” "
        f"({layer.units:,} {layer.activation} units), from {quality.fitted_images:,} {get_row_noun(audit)}s, "
        f"with {quality.holdout_images:,} held out."
    )


def describe_fidelity(audit: audit_pb2.Audit) -> str:
    quality = audit.quality
    bound = f" (95% lower bound {quality.holdout_fidelity_bound:.1%})" * bool(quality.holdout_fidelity_bound)
    return (
        f"Rule fidelity: hold-out {format_percent(quality, 'holdout_fidelity')}{bound}, in-sample "
        f"{quality.fidelity:.1%}, off-data {format_percent(quality, 'off_data_fidelity')}. "
        f"Coverage: {quality.coverage:.1%}."
    )


def describe_rule_accuracy(audit: audit_pb2.Audit) -> str:
    """Compare the rules' accuracy with the model's, on each split where both were measured."""
    quality, parts = audit.quality, []
    for split, rule_field, model_field in (
        ("on the hold-out", "holdout_accuracy", "model_holdout_accuracy"),
        ("in-sample", "accuracy", "model_accuracy"),
    ):
        if quality.HasField(rule_field):
            is_comparable = quality.HasField(model_field) and not audit.errors.on_all_rows
            model = f" (the model has {format_percent(quality, model_field)})" * is_comparable
            parts.append(f"{format_percent(quality, rule_field)} {split}{model}")
    return f"The rules' accuracy against the labels is {' and '.join(parts)}." if parts else ""


def describe_image_handling(handling: dataset_pb2.ImageHandling) -> list[str]:
    """Return a sentence for each preprocessing step that changed an image, with its `[image]` key."""
    settings = handling.settings
    # The methods "nearest" and "area" ignore `antialias`.
    shrunk_count = 0 if settings.resize in ("nearest", "area") else handling.shrunk
    alpha = "ignored" if settings.transparency == "drop" else f"shown on {settings.transparency}"
    orientation = "applied" if settings.exif_turn else "ignored"
    steps = [
        (handling.resized, f"Resized ({settings.resize})", "resize"),
        (shrunk_count, f"Shrunk {'with' if settings.antialias else 'without'} antialiasing", "antialias"),
        (handling.cropped, "Cropped to the centre", "center_crop"),
        (handling.transparent, f"Transparency {alpha}", "transparency"),
        (handling.blank, "Left blank by that", "transparency"),
        (handling.exif_oriented, f"EXIF orientation {orientation}", "exif_turn"),
        (handling.deep, f"16-bit values read as {settings.bit_depth}-bit data", "bit_depth"),
    ]
    noun = "image" if handling.files == 1 else "images"
    return [
        f"{step}: {count:,} of {handling.files:,} {noun} (`{key}`)." for count, step, key in steps if count
    ]


def list_unchecked(audit: audit_pb2.Audit) -> Iterator[str]:
    """Yield what the audit could not measure. With over `MANY_CLASSES`, unpredicted classes are omitted."""
    noun, classes = get_row_noun(audit), audit.classes
    labels = {entry.label for entry in classes if entry.images or len(classes) <= MANY_CLASSES}
    if duplicate_count := audit.quality.holdout_copies:
        yield f"Excluded from the hold-out as duplicates of other {noun}s: {duplicate_count:,}."
    if names := [name for name in audit.classes_not_held_out if name in labels]:
        missing = join_names(names, MANY_CLASSES)
        yield f"Hold-out fidelity was not measured for {missing}: the hold-out has none."
    names = [name for name in audit.classes_not_searched if name in labels]
    if names and any(entry.searched_images for entry in classes):
        yield f"Too few {noun}s to search for shortcuts in {join_names(names, MANY_CLASSES)}."
    if audit.classes_without_context_search and CONTEXT_KIND not in audit.shortcut_kinds:
        yield "Context shortcuts were not searched for: that needs 16 labelled images in each of two classes."
    elif names := [name for name in audit.classes_without_context_search if name in labels]:
        yield f"Too few labelled images to search for context shortcuts in {join_names(names, MANY_CLASSES)}."


def list_rule_limitations(audit: audit_pb2.Audit) -> Iterator[str]:
    """Yield a sentence for each way in which the rules do not represent the model."""
    noun, quality, classes = get_row_noun(audit), audit.quality, audit.classes
    if quality.holdout_images < _SMALL_HOLDOUT:
        metrics = "metrics" if audit.dataset.holdout_count else "rule metrics"
        yield f"The hold-out has only {quality.holdout_images} of the {noun}s, so the {metrics} are noisy."
    if quality.HasField("holdout_fidelity") and quality.holdout_fidelity < LOW_FIDELITY:
        yield f"Rules and model disagree on {1 - quality.holdout_fidelity:.0%} of the held-out {noun}s."
    if low_fidelities := [
        f"{entry.label} ({entry.holdout_fidelity:.0%})"
        for entry in classes
        if entry.HasField("holdout_fidelity") and entry.holdout_fidelity < LOW_FIDELITY
    ]:
        yield f"Hold-out fidelity is low for {join_names(low_fidelities)}."
    if labels := [entry.label for entry in classes if entry.images and not entry.rule_count]:
        yield f"No rule predicts {join_names(labels)}, although the model does."
    if labels := [entry.label for entry in classes if not entry.images and not entry.holdout_images]:
        names = join_names(labels) if len(classes) <= MANY_CLASSES else f"{len(labels):,} of its classes"
        yield f"The model never predicts {names} on this data, so the rules cannot either."
    if quality.HasField("use") and quality.use.changed_without < _LOW_ABLATION_FLIP_RATE:
        yield "Most predictions do not depend on the features in the rules."
    if quality.HasField("use") and not quality.HasField("off_data_fidelity"):
        advice = " Try --features concepts." * (audit.feature_kind != audit_pb2.FEATURE_KIND_CONCEPTS)
        yield (
            f"The model hardly uses the features in the rules, so the rules describe only these {noun}s, "
            f"and off-data fidelity is not reported.{advice}"
        )
    elif numbers := [str(number) for number, rule in enumerate(audit.rules, start=1) if rule.weak]:
        coverage = sum(rule.share for rule in audit.rules if rule.weak)
        yield (
            f"Low or unmeasured off-data fidelity: rule{'s' * (len(numbers) > 1)} {join_names(numbers)}, "
            f"covering {coverage:.1%} of the {noun}s. Such a rule may not generalize beyond this data set."
        )
    if quality.default_share > _MAX_DEFAULT_RULE_FRACTION:
        yield f"The default rule, which has no premises, covers {quality.default_share:.0%} of the {noun}s."
    if (uncovered := 1 - quality.coverage - quality.default_share) > 0.01:
        yield f"No rule covers {uncovered:.0%} of the {noun}s. They count as disagreements."


def list_occurring_changes(comparison: compare_pb2.Comparison) -> list[compare_pb2.ClassChange]:
    """Return the classes that either version predicts, or that label a row."""
    return [
        change
        for change in comparison.classes
        if change.images_before or change.images_after or change.HasField("accuracy_before")
    ]


def list_comparison_findings(comparison: compare_pb2.Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    for change in comparison.classes:
        if change.new_shortcut:
            yield f"Version {after.model.version} has a new shortcut for class {change.label}."
        if change.dropped_shortcut:
            yield f"Version {after.model.version} no longer has the shortcut for class {change.label}."
    if before.quality.HasField("model_holdout_accuracy"):
        accuracies = (format_percent(audit.quality, "model_holdout_accuracy") for audit in (before, after))
        rows = " and ".join(dict.fromkeys(map(describe_evaluated_rows, (before, after))))
        yield f"Accuracy went from {' to '.join(accuracies)}, on {rows}."
    for audit in before, after:
        if gap := describe_accuracy_gap(audit):
            yield f"Version {audit.model.version}: {gap}"
    changed = [change.label for change in comparison.classes if change.changed]
    yield f"Changed classes: {join_names(changed)}." if changed else "No class changed markedly."
    if after.HasField("text"):
        return
    yield (
        f"Features: {len(comparison.matched_features)} matched, {len(comparison.vanished_features)} removed, "
        f"{len(comparison.appeared_features)} added."
    )
    for audit, units, heading in (
        (after, comparison.appeared_features, "Added"),
        (before, comparison.vanished_features, "Removed"),
    ):
        if concepts := [feature for feature in audit.features if feature.unit in units and feature.weights]:
            names = (f"{concept.name} ({concept.evidence_share:.0%})" for concept in concepts)
            yield f"{heading} concepts, with their fraction of the class's attribution: {join_names(names)}."
    changed_count = sum(not match.same_premises for match in comparison.matched_rules)
    yield (
        f"Rules: {len(comparison.matched_rules) - changed_count} unchanged, {changed_count} with different "
        f"premises, {len(comparison.vanished_rules)} removed, {len(comparison.appeared_rules)} added."
    )


def list_comparison_warnings(comparison: compare_pb2.Comparison) -> Iterator[str]:
    """Yield both audits' caveats and notes. A sentence that applies to both is yielded once."""
    audits = comparison.before, comparison.after
    warnings = [
        [
            *filter(None, [describe_duplicates(audit)]),
            *list_unchecked(audit),
            *audit.notes,
            *describe_image_handling(audit.image_handling),
        ]
        for audit in audits
    ]
    yield from (sentence for sentence in warnings[0] if sentence in warnings[1])
    for audit, sentences, others in zip(audits, warnings, warnings[::-1], strict=True):
        yield from (f"Version {audit.model.version}: {text}" for text in sentences if text not in others)


def join_names(items: Iterable[str], limit: int | None = 12) -> str:
    """Join `items` as "a, b and c". Those after the first `limit` become "N more"."""
    names = list(items)
    if limit and len(names) > limit:
        names[limit:] = [f"{len(names) - limit} more"]
    separator = "; " if any(", " in name for name in names) else ", "  # ImageNet's labels contain commas.
    return " and ".join(filter(None, [separator.join(names[:-1]), names[-1]]))
