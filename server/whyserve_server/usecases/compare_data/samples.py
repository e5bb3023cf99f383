"""Samples distinct rows of the two data sets, and runs the model on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whyserve_explainers.drift.sampling import get_sample_sizes, select_distinct_rows
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import Outputs
from whyserve_server.jobs.batches import ModelRef, map_batches, open_modality
from whyserve_server.modality.base import Modality, ReportProgress
from whyserve_server.usecases.data.labels import get_model_labels

_MAX_TESTED_ROWS, _MAX_LABELLED_ROWS = 2000, 4000
_MAX_ACTIVATIONS = 1 << 25  # Rows times units, per data set: 128 MB.


@dataclass(frozen=True)
class Sample[M: Modality]:
    """One data set's tested `rows`, in random order, and the model's outputs for them.

    `groups` [all rows] has the first row of each row's duplicates. `is_correct` belongs to `labelled_rows`,
    which need not be among `rows`. A row with no finite prediction has the class -1, and NaN outputs.
    """

    modality: M
    groups: np.ndarray
    rows: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    activations: np.ndarray
    labelled_rows: np.ndarray
    is_correct: np.ndarray


@dataclass(frozen=True)
class Pool[M: Modality]:
    """Both samples. Its arrays, and every pooled row index, have the reference rows first."""

    reference: Sample[M]
    current: Sample[M]

    @property
    def samples(self) -> tuple[Sample[M], Sample[M]]:
        return self.reference, self.current

    @cached_property
    def is_current(self) -> np.ndarray:
        return np.repeat([False, True], [len(sample.rows) for sample in self.samples])

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.concatenate([sample.predicted for sample in self.samples])

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.concatenate([sample.probabilities for sample in self.samples])

    @cached_property
    def activations(self) -> np.ndarray:
        return np.concatenate([sample.activations for sample in self.samples])

    def locate_row(self, index: int) -> tuple[M, int]:
        """Convert a pooled row index to a modality and a row of its data set."""
        if index < (offset := len(self.reference.rows)):
            return self.reference.modality, int(self.reference.rows[index])
        return self.current.modality, int(self.current.rows[index - offset])


def draw_samples(
    model_ref: ModelRef,
    dataset_ids: tuple[str, str],
    report_progress: ReportProgress,
    random: np.random.Generator,
) -> Pool[Modality]:
    """`dataset_ids` are those of the reference and the current data."""
    modalities = [open_modality(model_ref, dataset_id) for dataset_id in dataset_ids]
    model = modalities[0].model
    layer = model.get_layer() if model.layers else None
    # Without labels, so that a labelled and an unlabelled data set are grouped alike.
    groups = [modality.find_duplicates(None, report_progress)[0] for modality in modalities]
    orders = [random.permutation(len(modality.dataset)) for modality in modalities]
    distinct_rows = list(map(select_distinct_rows, orders, groups, strict=True))
    max_rows = min(_MAX_TESTED_ROWS, _MAX_ACTIVATIONS // (layer.unit_count if layer else 1))
    sizes = get_sample_sizes(list(map(len, distinct_rows)), list(map(len, orders)), max_rows)

    def run_sample(side: int, name: str) -> Sample[Modality]:
        dataset_id, rows, order = dataset_ids[side], distinct_rows[side][: sizes[side]], orders[side]
        requested, stage = Outputs(layer=layer.name if layer else ""), f"Running the model on the {name} data"
        outputs = map_batches(model_ref, dataset_id, rows, requested, stage=stage)
        if (labels := get_model_labels(modalities[side].dataset, model)) is None:
            labels = np.full(len(order), -1)
        # Duplicates with conflicting labels all count, as in an audit.
        keys = groups[side] * (labels.max() + 1) + labels
        labelled_rows = select_distinct_rows(order[labels[order] >= 0], keys)[:_MAX_LABELLED_ROWS]
        predicted = np.full(len(order), -1)
        predicted[rows] = _predict_classes(model, outputs.probabilities)
        if len(untested_rows := np.setdiff1d(labelled_rows, rows)):
            stage = f"Measuring accuracy on the {name} data"
            probabilities = map_batches(
                model_ref, dataset_id, untested_rows, Outputs(), stage=stage
            ).probabilities
            predicted[untested_rows] = _predict_classes(model, probabilities)
        return Sample(
            modalities[side],
            groups[side],
            rows,
            predicted[rows],
            outputs.probabilities,
            outputs.activations,
            labelled_rows,
            predicted[labelled_rows] == labels[labelled_rows],
        )

    return Pool(run_sample(0, "reference"), run_sample(1, "current"))


def _predict_classes(model: Classifier, probabilities: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(probabilities).any(axis=1), -1, model.scoring.predict_classes(probabilities))
