"""Selects the audit subject for a model."""

from whyserve_server.classifier.model import Classifier
from whyserve_server.text.model import TextModel
from whyserve_server.usecases.audit.subjects.images import ImageSubject
from whyserve_server.usecases.audit.subjects.texts import TextSubject


def get_subject_type(model: Classifier) -> type[ImageSubject | TextSubject]:
    """`ImageSubject.complete_options` rejects a model that takes neither texts nor images."""
    return TextSubject if isinstance(model, TextModel) else ImageSubject
