"""Accuracy, recall, confusions, the most confident mistakes, and error slices."""

from typing import Any

from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.searches import search_error_slices
from whyserve_explainers.findings.errors import evaluate_model
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.messages import to_message
from whyserve_server.usecases.audit.subjects.base import AuditSubject


def check_errors(context: AuditContext[AuditSubject[Any]]) -> audit_pb2.Audit:
    subject = context.subject
    subject.report_progress("Analyzing errors", 0)
    if not (errors := evaluate_model(subject.data, context.predicted, context.confidence)):
        return audit_pb2.Audit()
    message = to_message(
        audit_pb2.Errors,
        errors,
        recalls=[to_message(audit_pb2.Recall, recall) for recall in errors.recalls],
        confusions=[to_message(audit_pb2.Confusion, confusion) for confusion in errors.confusions],
        mistakes=[to_message(audit_pb2.Mistake, mistake, exclude=["row"]) for mistake in errors.mistakes],
        groups=[
            to_message(
                audit_pb2.FailingGroup,
                group,
                premises=[to_message(audit_pb2.Premise, premise) for premise in group.premises],
                examples=subject.render_rows(group.examples),
            )
            for group in (search_error_slices(subject.data, context.rules) if context.rules else ())
        ],
    )
    for mistake_message, mistake in zip(message.mistakes, errors.mistakes, strict=True):
        mistake_message.MergeFrom(subject.render_mistake(mistake))
    return audit_pb2.Audit(errors=message, quality=audit_pb2.Quality(model_holdout_accuracy=errors.accuracy))
