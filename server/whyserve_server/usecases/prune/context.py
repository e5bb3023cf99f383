"""The model, data set and options of one pruning job."""

import numpy as np

from whyserve.v1 import prune_pb2
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.jobs.batches import ModelRef, map_batches, open_modality
from whyserve_server.jobs.context import JobContext
from whyserve_server.usecases.data.holdout import split_dataset
from whyserve_server.usecases.data.label_check import LabelValidator
from whyserve_server.usecases.data.labels import get_model_labels

_CHECKED_ROWS = 64  # A different model differs on nearly every row.


class PruningContext:
    """`labels` has -1 for an unlabelled row. `data` marks the hold-out and the duplicates."""

    def __init__(self, job: JobContext) -> None:
        self.job, self.options, (self.model,) = job, job.parse_options(prune_pb2.PruneOptions), job.models
        labels = get_model_labels(job.dataset, self.model)
        self.labels = np.full(len(job.dataset), -1) if labels is None else labels
        self._model_ref = ModelRef.from_model(self.model, self.options.image)
        self.modality = open_modality(self._model_ref, job.dataset.info.id)
        self.data = split_dataset(self.modality, self.labels, job.report_progress)

    def run_model(self, rows: np.ndarray, outputs: Outputs, stage: str = "Running the model") -> ModelOutputs:
        return map_batches(self._model_ref, self.job.dataset.info.id, rows, outputs, stage=stage)

    def check_original(self, rows: np.ndarray, predicted: np.ndarray) -> list[str]:
        """Raise if TF-Serving serves a different model, or the labels do not fit. Otherwise return notes.

        Fine-tuning would learn wrong training labels, and wrong test labels would hide any loss.
        """
        if self.job.settings.tf_serving:
            self.run_model(rows[:_CHECKED_ROWS], Outputs(logits=True))
        validator = LabelValidator(self.modality, self.labels, self.options.trust_labels)
        for is_holdout in (False, True):
            mask = self.data.holdout[rows] == is_holdout
            validator(rows[mask], predicted[mask], is_holdout)
        return validator.require_test_fit()
