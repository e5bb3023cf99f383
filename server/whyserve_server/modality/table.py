"""Selects the modality of a model."""

from whyserve.v1 import dataset_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.image.model import require_image_model
from whyserve_server.modality.base import Modality
from whyserve_server.modality.image import ImageModality
from whyserve_server.modality.text import TextModality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.text.model import TextModel


def create_modality(
    model: Classifier, dataset: StoredDataset, image_settings: dataset_pb2.ImageSettings, settings: Settings
) -> Modality:
    """Return an unopened modality, or raise if `dataset` or `image_settings` do not match `model`."""
    if isinstance(model, TextModel):
        return TextModality(model, dataset, image_settings)
    return ImageModality(require_image_model(model), dataset, image_settings, settings)
