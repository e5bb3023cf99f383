"""Converts between the explainers' results and the API's messages, whose fields have the same names."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from google.protobuf.message import Message

from whyserve.findings import find_unmatched_shortcuts, list_findings
from whyserve.v1 import audit_pb2, compare_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.audits.compare import AuditedVersion, ClassChange, Comparison
from whyserve_explainers.audits.options import Options, RuleMethod
from whyserve_explainers.features.statistics import Feature
from whyserve_explainers.findings.ablation import AblationResult
from whyserve_explainers.rules.quality import compute_masked_mean
from whyserve_explainers.rules.ruleset import Premise, Rule, Ruleset
from whyserve_server.usecases.audit.subjects.base import AuditSubject


def to_message[M: Message](
    message_type: type[M], result: Any, *, exclude: Iterable[str] = (), **converted: Any
) -> M:
    """Copy each field of the dataclass `result` to the proto field of the same name.

    `converted` sets proto fields explicitly, and `exclude` names the dataclass fields that are not copied.
    Any other field without a proto field raises TypeError, as a rename would otherwise send zeros.
    """
    names = {field.name for field in dataclasses.fields(result)} - {*exclude, *converted}
    if unmapped := sorted(names - set(message_type.DESCRIPTOR.fields_by_name)):
        raise TypeError(f"{message_type.__name__} has no fields {unmapped} of {type(result).__name__}.")
    copied = {name: getattr(result, name) for name in names}
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in copied.items()}
    return message_type(**plain, **converted)


def merge_findings(audit: audit_pb2.Audit, findings: audit_pb2.Audit) -> None:
    """Merge `findings` into `audit`, consuming it. Features, rules and classes are merged by index."""
    for field in ("features", "rules", "classes"):
        if entries := getattr(findings, field):
            for target, entry in zip(getattr(audit, field), entries, strict=True):
                target.MergeFrom(entry)
            findings.ClearField(field)
    audit.MergeFrom(findings)


def build_audit_message(
    subject: AuditSubject[Any], rules: RuleAudit | None, predicted: np.ndarray
) -> audit_pb2.Audit:
    """Return the audit without the findings of checks."""
    audit = _build_rules_message(subject, rules) if rules else _build_counts_message(subject, predicted)
    audit.model.CopyFrom(subject.modality.model.spec)
    audit.dataset.CopyFrom(subject.modality.dataset.info)
    audit.classes_not_held_out.extend(entry.label for entry in audit.classes if not entry.holdout_images)
    return audit


def _build_rules_message(subject: AuditSubject[Any], rules: RuleAudit) -> audit_pb2.Audit:
    def convert_ablation(ablation: AblationResult | None) -> audit_pb2.FeatureUse | None:
        return to_message(audit_pb2.FeatureUse, ablation) if ablation else None

    metrics, classes = rules.metrics, subject.view.classes
    audit = audit_pb2.Audit(
        method=subject.options.method,
        feature_kind=subject.options.features,
        layer=subject.layer.to_message() if subject.layer else None,
        merged_units=rules.merged_units,
        budget_reached=rules.budget_reached,
        features=_build_feature_messages(rules.features, classes),
        rules=[
            to_message(
                audit_pb2.Rule,
                report,
                exclude=["rule"],
                premises=[to_message(audit_pb2.Premise, premise) for premise in report.rule.premises],
                class_index=int(report.rule.class_index),
                at_least=int(report.rule.at_least),
                is_default=report.rule.is_default,
                examples=subject.render_rows(report.examples),
            )
            for report in metrics.rules
        ],
        quality=to_message(
            audit_pb2.Quality,
            metrics.quality,
            rule_count=len(metrics.rules),
            use=convert_ablation(metrics.ablation),
        ),
        classes=[
            to_message(
                audit_pb2.ClassAudit,
                report,
                label=label,
                use=convert_ablation(metrics.class_ablations.get(index)),
            )
            for index, (label, report) in enumerate(zip(classes, metrics.classes, strict=True))
        ],
    )
    merge_findings(audit, subject.render_rules(rules))
    return audit


def _build_counts_message(subject: AuditSubject[Any], predicted: np.ndarray) -> audit_pb2.Audit:
    """Return the fields of `quality` and `classes` that do not depend on rules."""
    data, classes, labels = subject.data, subject.view.classes, subject.data.filled_labels
    train, holdout = ~data.holdout, data.exclude_duplicates(data.holdout)
    counts = (np.bincount(predicted[mask], minlength=len(classes)).tolist() for mask in (train, holdout))
    return audit_pb2.Audit(
        quality=audit_pb2.Quality(
            fitted_images=int(train.sum()),
            holdout_images=int(holdout.sum()),
            holdout_copies=int(np.sum(data.holdout & ~holdout)),
            model_accuracy=compute_masked_mean(predicted == labels, train & (labels >= 0)),
        ),
        classes=[
            audit_pb2.ClassAudit(
                class_index=index, label=label, images=train_count, holdout_images=holdout_count
            )
            for index, (label, train_count, holdout_count) in enumerate(zip(classes, *counts, strict=True))
        ],
    )


def _build_feature_messages(
    features: Sequence[Feature], classes: Sequence[str]
) -> Iterator[audit_pb2.Feature]:
    """A concept is named by its class and its rank there. The subject renders examples and maps."""
    ranks: Counter[int] = Counter()
    for feature in features:
        exclude = ["concept", "correlation", "most_on", "most_off"]
        message = to_message(audit_pb2.Feature, feature, exclude=exclude, name=f"F{feature.unit}")
        if concept := feature.concept:
            ranks[index := concept.class_index] += 1
            short_name = classes[index].split(",")[0]  # ImageNet class names list synonyms after a comma.
            is_unique = sum(name.split(",")[0] == short_name for name in classes) == 1
            message.name = f"{short_name if is_unique else classes[index]}/{ranks[index]}"
            message.class_index, message.evidence_share = index, concept.evidence_share
            message.weights.extend(concept.weights.tolist())
        yield message


def build_comparison_message(
    result: Comparison, before: audit_pb2.Audit, after: audit_pb2.Audit, after_subject: AuditSubject[Any]
) -> compare_pb2.Comparison:
    pictures = after_subject.render_rows(example.row for example in result.examples)
    return to_message(
        compare_pb2.Comparison,
        result,
        before=before,
        after=after,
        classes=[_build_class_change(change, before, after) for change in result.classes],
        matched_features=[to_message(compare_pb2.FeatureMatch, match) for match in result.matched_features],
        matched_rules=[to_message(compare_pb2.RuleMatch, match) for match in result.matched_rules],
        examples=[
            to_message(compare_pb2.Disagreement, example, exclude=["row"], image=picture)
            for example, picture in zip(result.examples, pictures, strict=True)
        ],
    )


def _build_class_change(
    change: ClassChange, before: audit_pb2.Audit, after: audit_pb2.Audit
) -> compare_pb2.ClassChange:
    message = to_message(compare_pb2.ClassChange, change, label=before.classes[change.class_index].label)
    had_shortcut, has_new_shortcut = (
        any(shortcut.class_index == change.class_index for shortcut in shortcuts)
        for shortcuts in (before.shortcuts, find_unmatched_shortcuts(after, list_findings(before)))
    )
    if had_shortcut and has_new_shortcut:  # A class that had one shortcut may gain another.
        message.new_shortcut = message.changed = True
    return message


def read_options(options: audit_pb2.AuditOptions) -> Options:
    method = cast(RuleMethod, audit_pb2.RuleMethod.Name(options.method).removeprefix("RULE_METHOD_").lower())
    has_concepts = options.features == audit_pb2.FEATURE_KIND_CONCEPTS
    return Options(method, options.max_rules or None, options.seed, "concepts" if has_concepts else "units")


def read_version(subject: AuditSubject[Any], audit: audit_pb2.Audit, rows: np.ndarray) -> AuditedVersion:
    concepts = [feature for feature in audit.features if feature.weights]
    return AuditedVersion(
        subject.split_model,
        subject.data,
        rows,
        read_ruleset(audit),
        frozenset(shortcut.class_index for shortcut in audit.shortcuts),
        frozenset(entry.class_index for entry in audit.classes if entry.label in audit.classes_not_searched),
        np.array([concept.weights[:] for concept in concepts], np.float32) if concepts else None,
        tuple(concept.class_index for concept in concepts),
    )


def read_ruleset(audit: audit_pb2.Audit) -> Ruleset:
    def read_rule(rule: audit_pb2.Rule) -> Rule:
        premises = tuple(Premise(premise.unit, premise.on, premise.threshold) for premise in rule.premises)
        return Rule(premises, rule.at_least, rule.class_index)

    return Ruleset(tuple(map(read_rule, audit.rules)))
