"""The driver of audits and comparisons, for all modalities. It runs in the job process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from whyserve.v1 import audit_pb2, compare_pb2
from whyserve_explainers.audits.audit import audit_rules
from whyserve_explainers.audits.compare import compare_versions
from whyserve_explainers.audits.notes import generate_notes
from whyserve_explainers.features.inputs import AuditError
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput
from whyserve_server.jobs.context import JobContext
from whyserve_server.usecases.audit.checks.base import AuditContext, ComparisonContext
from whyserve_server.usecases.audit.checks.table import CHECKS
from whyserve_server.usecases.audit.exclusive_classes import ClassView
from whyserve_server.usecases.audit.messages import (
    build_audit_message,
    build_comparison_message,
    merge_findings,
    read_options,
    read_version,
)
from whyserve_server.usecases.audit.specs import build_audit_spec, get_target_output
from whyserve_server.usecases.audit.subjects.base import AuditSubject
from whyserve_server.usecases.audit.subjects.table import get_subject_type
from whyserve_server.usecases.data.label_check import LabelValidator


@contextmanager
def _translate_audit_errors() -> Iterator[None]:
    try:
        yield
    except AuditError as error:
        raise InvalidInput(error.reason, str(error)) from error


@_translate_audit_errors()
def run_audit(job: JobContext) -> audit_pb2.Audit:
    return _audit_subject(_open_subject(job, job.models[0], job.parse_options(audit_pb2.AuditOptions), "")[0])


@_translate_audit_errors()
def ensure_audit(
    job: JobContext, model: Classifier, options: audit_pb2.AuditOptions, prefix: str = ""
) -> tuple[AuditSubject[Any], audit_pb2.Audit]:
    """Read the audit, or run and store it, under the same id as the equivalent ExplainGlobal call."""
    subject, audit_id = _open_subject(job, model, options, prefix)
    if stored := job.results.read_result(job.dataset.info.id, audit_id):
        return subject, audit_pb2.Audit.FromString(stored.message)
    job.store_result(audit_id, audit := _audit_subject(subject))
    return subject, audit


@_translate_audit_errors()
def run_comparison(job: JobContext) -> compare_pb2.Comparison:
    options = job.parse_options(audit_pb2.AuditOptions)
    opened = [ensure_audit(job, model, options, f"Version {model.version}: ") for model in job.models]
    subjects, audits = zip(*opened, strict=True)
    before, after = subjects
    # Both subjects order their rows alike, so the indices align.
    common_rows = np.intersect1d(before.dataset_rows, after.dataset_rows)
    rows = [np.flatnonzero(np.isin(subject.dataset_rows, common_rows)) for subject in subjects]
    if not len(common_rows):
        raise InvalidInput("NO_ANSWER", "No row has a finite prediction from both versions.")
    context, findings = ComparisonContext(subjects, audits, rows), compare_pb2.Comparison()
    for check in CHECKS:
        if check.compare and isinstance(after, check.subject_type):
            findings.MergeFrom(check.compare(context))
    first, second = map(read_version, subjects, audits, rows, strict=True)
    result = compare_versions(first, second, after.report_progress)
    findings.MergeFrom(build_comparison_message(result, audits[0], audits[1], after))
    return findings


def _open_subject(
    job: JobContext, model: Classifier, requested: audit_pb2.AuditOptions, prefix: str
) -> tuple[AuditSubject[Any], str]:
    """Return the subject, and the job id of its audit."""
    spec = build_audit_spec(model, job.dataset, requested, job.settings)
    options = cast(audit_pb2.AuditOptions, spec.options)
    view = ClassView(model.scoring, get_target_output(model, options))
    return get_subject_type(model)(job, model, options, view, prefix), spec.id


def _audit_subject(subject: AuditSubject[Any]) -> audit_pb2.Audit:
    validator = LabelValidator(subject.modality, subject.data.labels, subject.options.trust_labels)
    context, notes = _build_context(subject, validator)
    subject.report_progress("Rendering examples", 0)
    audit = build_audit_message(subject, context.rules, context.predicted)
    for check in CHECKS:
        if isinstance(subject, check.subject_type):
            merge_findings(audit, check.audit(replace(context, findings=audit)))
    audit.shortcuts_checked &= not audit.confounded
    audit.notes.extend([*notes, *subject.notes])
    validator.add_findings(audit)
    return audit


def _build_context(
    subject: AuditSubject[Any], validator: LabelValidator
) -> tuple[AuditContext[Any], list[str]]:
    """Validate the labels and extract the rules. Also returns the notes on the rules."""
    model, data, predictions = subject.split_model, subject.data, subject.predictions
    arguments = model, data, read_options(subject.options), subject.report_progress
    if predictions is None:
        rules = audit_rules(*arguments, validator)
    else:
        test_mask = data.holdout & data.has_test_split
        for is_test_split in (False, True):
            rows = np.flatnonzero(data.exclude_duplicates(test_mask == is_test_split))
            validator(rows, predictions.classes[rows], is_test_split)
        fallback = AuditContext(subject, None, predictions.classes, predictions.log_odds.max(axis=1))
        if not subject.layer:
            cause = (
                "has no hidden layer below a dense head"
                if subject.modality.model.graph
                else "has no local files"
            )
            note = f"No rules were extracted: the model {cause}."
            return fallback, [subject.modality.model.add_import_advice(note)]
        try:
            rules = audit_rules(*arguments)
        except AuditError as error:
            if error.reason != "SINGLE_CLASS":
                raise
            return fallback, [f"No rules were extracted: the model predicts one class for all {data.noun}."]
    context = AuditContext(subject, rules, rules.evaluation.predicted, rules.evaluation.confidence)
    return context, list(generate_notes(model, data, rules))
