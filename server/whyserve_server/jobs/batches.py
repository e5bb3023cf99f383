"""`map_batches`: how a job runs a model over stored rows. Its arguments and results are picklable."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from whyserve.v1 import dataset_pb2
from whyserve_explainers.batching import Rows
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.errors import Unavailable
from whyserve_server.modality.base import Modality, ReportProgress
from whyserve_server.modality.table import create_modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.loading import load_model
from whyserve_server.serving.tf_serving.backend import RemotePredictor
from whyserve_server.serving.tf_serving.client import TfServingClient
from whyserve_server.store.datasets import DatasetStore

_live_models: weakref.WeakValueDictionary[tuple[str, int, str, str], Classifier]
_live_models = weakref.WeakValueDictionary()  # So that a reference to a loaded model does not load it again.


@dataclass(frozen=True)
class ModelRef:
    """Identifies a model version and its preprocessing."""

    name: str
    version: int
    directory: str
    fingerprint: str
    image_settings: bytes = b""
    """A serialized `ImageSettings`."""
    is_served: bool = True
    """False for a model that the job wrote, which TF-Serving does not have."""

    @classmethod
    def from_model(
        cls, model: Classifier, image_settings: dataset_pb2.ImageSettings, *, is_served: bool = True
    ) -> ModelRef:
        if model.servable is None:
            raise model.create_no_local_files_error()
        key = model.name, model.version, str(model.servable.directory), model.fingerprint
        _live_models[key] = model
        return cls(*key, image_settings.SerializeToString(deterministic=True), is_served)

    def load_model(self) -> Classifier:
        key = self.name, self.version, self.directory, self.fingerprint
        return _live_models.get(key) or load_verified_model(*key)


@functools.lru_cache(maxsize=2)  # The two models of a comparison.
def load_verified_model(name: str, version: int, directory: str, fingerprint: str) -> Classifier:
    """Load the version in `directory`, or raise MODEL_CHANGED if it no longer has `fingerprint`."""
    model = load_model(name, version, Path(directory), warm=False) if Path(directory).is_dir() else None
    if model is None or model.fingerprint != fingerprint:
        raise Unavailable(
            "MODEL_CHANGED", f"The files of `{name}` version {version} have changed. Try again."
        )
    return model


@dataclass
class _Session:
    settings: Settings
    datasets: DatasetStore
    report_progress: ReportProgress
    cleanup: ExitStack
    modalities: dict[tuple[ModelRef, str], Modality] = field(default_factory=dict)
    rows: dict[tuple[str, str], Rows] = field(default_factory=dict)


_session: ContextVar[_Session] = ContextVar("batch_session")


@contextmanager
def open_batch_session(
    settings: Settings, datasets: DatasetStore, report_progress: ReportProgress
) -> Iterator[None]:
    """Enable `open_modality` and `map_batches` in this thread. Decoded rows are cached until the exit."""
    with ExitStack() as cleanup, _session.set(_Session(settings, datasets, report_progress, cleanup)):
        yield


def open_modality(model_ref: ModelRef, dataset_id: str) -> Modality:
    """Return the model's modality for the data set, with its rows decoded."""
    session = _session.get()
    if (model_ref, dataset_id) not in session.modalities:
        model, dataset = model_ref.load_model(), session.datasets.get_dataset(dataset_id)
        image_settings = dataset_pb2.ImageSettings.FromString(model_ref.image_settings)
        modality = create_modality(model, dataset, image_settings, session.settings)
        if (key := (dataset_id, modality.rows_key)) not in session.rows:
            session.rows[key] = modality.read_rows(session.report_progress)
        modality.rows = session.rows[key]
        if session.settings.tf_serving and model_ref.is_served:
            client = session.cleanup.enter_context(closing(TfServingClient(session.settings)))
            remote_predict = RemotePredictor(client, model, model.spec, None)
            modality.runner = replace(modality.runner, remote_predict=remote_predict)
        session.modalities[model_ref, dataset_id] = modality
    return session.modalities[model_ref, dataset_id]


def map_batches(
    model_ref: ModelRef, dataset_id: str, row_indices: np.ndarray, outputs: Outputs, *, stage: str = ""
) -> ModelOutputs:
    """Run a model over stored rows.

    Args:
        model_ref: The model and its preprocessing.
        dataset_id: The stored data set.
        row_indices: [rows], in any order. The result has the same order.
        outputs: What to compute.
        stage: If set, progress is reported under this name.
    """
    modality, report_progress = open_modality(model_ref, dataset_id), _session.get().report_progress
    on_progress = (lambda done: report_progress(stage, done, len(row_indices))) if stage else None
    return modality.runner.run(modality.rows, outputs, row_indices=row_indices, on_progress=on_progress)
