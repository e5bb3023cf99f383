"""All checks, in the order in which they run."""

from whyserve_server.usecases.audit.checks.artifacts import check_artifacts, check_occlusion
from whyserve_server.usecases.audit.checks.base import Check
from whyserve_server.usecases.audit.checks.context import check_context
from whyserve_server.usecases.audit.checks.errors import check_errors
from whyserve_server.usecases.audit.checks.names import check_names
from whyserve_server.usecases.audit.checks.neutral_words import check_neutral_words
from whyserve_server.usecases.audit.checks.phrases import check_phrases, check_triggers
from whyserve_server.usecases.audit.checks.tokenization import check_tokenization
from whyserve_server.usecases.audit.subjects.base import AuditSubject
from whyserve_server.usecases.audit.subjects.images import ImageSubject
from whyserve_server.usecases.audit.subjects.texts import TextSubject

CHECKS = (
    Check(AuditSubject, check_errors),
    Check(ImageSubject, check_artifacts),
    Check(ImageSubject, check_context),
    Check(ImageSubject, check_names),
    Check(ImageSubject, check_occlusion),
    Check(TextSubject, check_phrases, compare=check_triggers),
    Check(TextSubject, check_tokenization),
    Check(TextSubject, check_neutral_words),
)
