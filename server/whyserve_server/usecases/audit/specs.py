"""Validates audit and comparison requests, so that an invalid one fails before a job starts."""

from collections.abc import Sequence

from whyserve.v1 import audit_pb2
from whyserve_explainers.rules.ruleset import MAX_RULES
from whyserve_server.classifier.class_lookup import resolve_class_index
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.audit.naming_options import complete_naming_options
from whyserve_server.usecases.audit.subjects.table import get_subject_type

_AUDIT_TARGET = "whyserve_server.usecases.audit.job:run_audit"
_COMPARE_TARGET = "whyserve_server.usecases.audit.job:run_comparison"


def build_audit_spec(
    model: Classifier, dataset: StoredDataset, options: audit_pb2.AuditOptions, settings: Settings
) -> JobSpec:
    options = _normalize_options(options)
    get_subject_type(model).complete_options(options, model, dataset, settings)
    complete_naming_options(options, model, settings)
    get_target_output(model, options)
    return JobSpec("audit", _AUDIT_TARGET, [model], dataset.info.id, options, bool(settings.tf_serving))


def build_compare_spec(
    models: Sequence[Classifier], dataset: StoredDataset, options: audit_pb2.AuditOptions, settings: Settings
) -> JobSpec:
    for model in models:
        build_audit_spec(model, dataset, options, settings)
    before, after = (model.scoring for model in models)
    if (before.classes, before.kind) != (after.classes, after.kind):
        raise InvalidInput(
            "DIFFERENT_CLASSES",
            f"The two versions must have the same classes in the same order, and the same output kind; got "
            f"{list(before.classes[:30])} ({before.kind}) and {list(after.classes[:30])} ({after.kind}).",
        )
    options = _normalize_options(options)
    complete_naming_options(options, models[1], settings)
    return JobSpec("compare", _COMPARE_TARGET, models, dataset.info.id, options, bool(settings.tf_serving))


def get_target_output(model: Classifier, options: audit_pb2.AuditOptions) -> int | None:
    """Return the index of the audited output of a multi-label model, or None for any other model."""
    classes = model.scoring.classes
    if model.scoring.kind != "multi_label":
        if options.target_label:
            raise InvalidInput(
                "BAD_OPTION", f"`target_label` requires a multi-label model, and `{model.name}` is not one."
            )
        return None
    if not options.target_label:
        raise InvalidInput(
            "BAD_OPTION",
            f"`{model.name}` is multi-label: one label is audited at a time. Set `target_label` to one of: "
            f"{', '.join(classes[:30])}.",
        )
    return resolve_class_index(options.target_label, classes, reason="BAD_OPTION")


def _normalize_options(requested: audit_pb2.AuditOptions) -> audit_pb2.AuditOptions:
    """Return a validated, canonical copy, so that equivalent requests have the same job id."""
    for name, enum in (("method", audit_pb2.RuleMethod), ("features", audit_pb2.FeatureKind)):
        if (value := getattr(requested, name)) not in enum.values():
            raise InvalidInput(
                "BAD_OPTION", f"`{name}` must be one of {', '.join(enum.keys())}; got {value}."
            )
    if requested.HasField("max_rules") and not 2 <= requested.max_rules <= MAX_RULES:
        raise InvalidInput(
            "BAD_OPTION", f"`max_rules` must be from 2 to {MAX_RULES:,}; got {requested.max_rules}."
        )
    options = audit_pb2.AuditOptions()
    options.CopyFrom(requested)
    options.DiscardUnknownFields()
    options.image.SetInParent()
    options.method = requested.method or audit_pb2.RULE_METHOD_ROBUST
    return options
