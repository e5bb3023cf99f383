"""What the audit driver needs from a model version on a data set, whatever its modality."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import cast

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.features.inputs import SplitModel
from whyserve_explainers.findings.errors import Mistake
from whyserve_explainers.findings.texts.insertion import Predictions
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import Outputs
from whyserve_server.jobs.batches import ModelRef, open_modality
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.base import Modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.audit.exclusive_classes import ClassView
from whyserve_server.usecases.data.holdout import split_dataset
from whyserve_server.usecases.data.labels import get_model_labels


class AuditSubject[M: Modality](ABC):
    """Row indices refer to `data`, and `dataset_rows` maps them to the stored data set."""

    predictions: Predictions | None = None
    """Set if all rows were run in advance. The audit can then continue without rules."""

    def __init__(
        self,
        job: JobContext,
        model: Classifier,
        options: audit_pb2.AuditOptions,
        view: ClassView,
        prefix: str,
    ) -> None:
        """`options` must be complete. `prefix` precedes the name of each progress stage."""
        self.options, self.view, self.settings = options, view, job.settings
        self._job, self._prefix = job, prefix
        self._model_ref = ModelRef.from_model(model, options.image)
        self.layer = model.get_layer(options.layer) if options.layer else None
        labels = get_model_labels(job.dataset, model)
        self.modality = cast(M, open_modality(self._model_ref, job.dataset.info.id))
        self.data = split_dataset(self.modality, labels, job.report_progress)
        self.dataset_rows = np.arange(len(job.dataset))
        self.notes: list[str] = []
        self.split_model = self._load_model()

    @staticmethod
    @abstractmethod
    def complete_options(
        options: audit_pb2.AuditOptions, model: Classifier, dataset: StoredDataset, settings: Settings
    ) -> None:
        """Validate a request from the manifest alone, and fill in the modality's defaults in place."""

    @abstractmethod
    def _load_model(self) -> SplitModel:
        """Bind the model to `data`, after narrowing that and `dataset_rows` if necessary."""

    @abstractmethod
    def render_mistake(self, mistake: Mistake) -> audit_pb2.Mistake:
        """Return the input, the confidence and the attributions of a misclassified row."""

    @abstractmethod
    def render_rules(self, rules: RuleAudit) -> audit_pb2.Audit:
        """Return the examples, maps and phrases of features and rules, as findings to merge."""

    def render_rows(self, rows: Iterable[int]) -> list[audit_pb2.Picture]:
        return self.modality.render_rows(self.dataset_rows[list(rows)].tolist())

    def report_progress(self, stage: str, fraction: float) -> None:
        self._job.report_progress(self._prefix + stage, round(fraction * 100), 100)

    def _compute_activations(self, inputs: np.ndarray) -> np.ndarray:
        outputs = Outputs(probabilities=False, layer=self.options.layer)
        return self.modality.runner.run(inputs, outputs).activations
