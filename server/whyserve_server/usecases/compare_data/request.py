"""Validates a CompareData request, and builds its job specification."""

from whyserve.v1 import audit_pb2, drift_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.modality.table import create_modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.audit.naming_options import complete_naming_options
from whyserve_server.usecases.data.labels import get_model_labels

DEFAULT_SIGNIFICANCE = 0.01

_MIN_SIGNIFICANCE, _MAX_SIGNIFICANCE = 0.001, 0.2  # The number of permutations is inverse to it.
_TARGET = "whyserve_server.usecases.compare_data.job:compare_data"


def build_drift_spec(
    model: Classifier,
    reference: StoredDataset,
    current: StoredDataset,
    requested: drift_pb2.DriftOptions,
    settings: Settings,
) -> JobSpec:
    if model.servable is None:
        raise model.create_no_local_files_error()
    significance = requested.significance if requested.HasField("significance") else DEFAULT_SIGNIFICANCE
    if not _MIN_SIGNIFICANCE <= significance <= _MAX_SIGNIFICANCE:
        raise InvalidInput(
            "BAD_OPTION",
            f"`significance` must be from {_MIN_SIGNIFICANCE} to {_MAX_SIGNIFICANCE}; got {significance}.",
        )
    if reference.info.holds_texts != current.info.holds_texts:
        nouns = ["texts" if dataset.info.holds_texts else "images" for dataset in (reference, current)]
        raise InvalidInput(
            "BAD_DATA",
            f"Both data sets must be of one type; got {nouns[0]} as the reference, and {nouns[1]}.",
        )
    for dataset in reference, current:
        create_modality(model, dataset, requested.image, settings)
        get_model_labels(dataset, model)
    naming = audit_pb2.AuditOptions(
        names=requested.names if requested.HasField("names") else None, naming_model=requested.naming_model
    )
    complete_naming_options(naming, model, settings)
    options = drift_pb2.DriftOptions(
        significance=significance, image=requested.image, names=naming.names, naming_model=naming.naming_model
    )
    uses_tf_serving = bool(settings.tf_serving)
    return JobSpec("drift", _TARGET, [model], current.info.id, options, uses_tf_serving, reference.info.id)
