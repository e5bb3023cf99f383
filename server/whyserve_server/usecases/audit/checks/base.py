"""The interface of a check, and the contexts that all checks of a job receive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whyserve.v1 import audit_pb2, compare_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_server.usecases.audit.subjects.base import AuditSubject


@dataclass(frozen=True)
class AuditContext[S: AuditSubject[Any]]:
    subject: S
    rules: RuleAudit | None
    """None if no rules could be extracted."""
    predicted: np.ndarray
    """[rows]: the deployed model's classes."""
    confidence: np.ndarray
    """[rows]: scores that increase with the probability of `predicted`."""
    findings: audit_pb2.Audit = field(default_factory=audit_pb2.Audit)
    """The audit so far, with the findings of the earlier checks."""


@dataclass(frozen=True)
class ComparisonContext[S: AuditSubject[Any]]:
    """Each field has the first version's entry, then the second's."""

    subjects: Sequence[S]
    audits: Sequence[audit_pb2.Audit]
    """Copies of the stored audits. A check may add what only a comparison can find."""
    rows: Sequence[np.ndarray]
    """Each subject's ascending indices of the rows that both have. They align."""


@dataclass(frozen=True)
class Check:
    """Runs on each subject of `subject_type`. Its findings are a partial message, merged into the result."""

    subject_type: type
    audit: Callable[[AuditContext[Any]], audit_pb2.Audit]
    compare: Callable[[ComparisonContext[Any]], compare_pb2.Comparison] | None = None
