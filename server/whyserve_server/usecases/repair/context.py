"""The examples of one repair job: the planned rows, then their edited copies."""

import copy
from typing import Any

import numpy as np

from whyserve_explainers.batching import Rows, read_rows
from whyserve_explainers.repair.examples import Examples, Group
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.errors import InvalidInput
from whyserve_server.jobs.batches import ModelRef, map_batches
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.base import Modality
from whyserve_server.usecases.audit.subjects.base import AuditSubject
from whyserve_server.usecases.repair.shortcuts import RepairPlan

MIN_ROWS = 30


class ExampleRows:
    """`Rows` that are `source[rows]`, followed by `edited`."""

    def __init__(self, source: Rows, rows: np.ndarray, edited: np.ndarray) -> None:
        self._source, self._rows, self._edited = source, rows, edited
        self.shape = (len(rows) + len(edited), *source.shape[1:])

    def __getitem__(self, indices: np.ndarray | int, /) -> np.ndarray:
        if isinstance(indices, int):
            return self[np.array([indices])][0]
        is_stored = indices < len(self._rows)
        batch = np.empty((len(indices), *self.shape[1:]), self._edited.dtype)
        batch[is_stored] = read_rows(self._source, self._rows[indices[is_stored]])
        batch[~is_stored] = self._edited[indices[~is_stored] - len(self._rows)]
        return batch


class RepairContext:
    """`modality.rows`, `labels` and `holdout` have one entry per example."""

    def __init__(self, job: JobContext, subject: AuditSubject[Any], plan: RepairPlan) -> None:
        if len(plan.rows) < MIN_ROWS:
            raise InvalidInput(
                "TOO_FEW_IMAGES",
                f"A repair needs {MIN_ROWS} distinct labelled {subject.data.noun} without a trigger; "
                f"got {len(plan.rows)}.",
            )
        self.job, self.model, self._subject, self._plan = job, subject.modality.model, subject, plan
        edits = [edit for group in plan.edits.values() for edit in group]
        rows = np.concatenate([plan.rows, *(edit.rows for edit in edits)])
        edited = np.concatenate([subject.data.inputs[plan.rows[:0]], *(edit.inputs for edit in edits)])
        self._origins = np.searchsorted(plan.rows, rows)
        self.labels: np.ndarray = subject.data.filled_labels[rows]
        self.holdout: np.ndarray = subject.data.holdout[rows]
        self.modality: Modality = copy.copy(subject.modality)
        self.modality.rows = ExampleRows(subject.data.inputs, plan.rows, edited)

    def run_original(self, tensors: tuple[str, ...]) -> list[np.ndarray]:
        """Return the logits and then `tensors`, each with a row per example."""
        outputs, row_count = Outputs(probabilities=False, logits=True, tensors=tensors), len(self._plan.rows)
        model_ref, stage = ModelRef.from_model(self.model, self._subject.options.image), "Running the model"
        dataset_rows = self._subject.dataset_rows[self._plan.rows]
        parts: list[ModelOutputs] = [
            map_batches(model_ref, self.job.dataset.info.id, dataset_rows, outputs, stage=stage)
        ]
        if len(edited := np.arange(row_count, len(self.labels))):
            parts.append(
                self.modality.runner.run(
                    self.modality.rows,
                    outputs,
                    row_indices=edited,
                    on_progress=lambda done: self.job.report_progress(f"{stage} on edits", done, len(edited)),
                )
            )
        arrays = [np.concatenate(a) for a in zip(*((p.logits, *p.tensors) for p in parts), strict=True)]
        if (failed_count := int((~np.isfinite(np.hstack(arrays))).any(axis=1).sum())) > 0:
            raise InvalidInput(
                "NO_ANSWER",
                f"`{self.model.name}` has no finite output for {failed_count:,} of the examples.",
            )
        return arrays

    def build_examples(self, class_logits: np.ndarray) -> Examples:
        plan, indices = self._plan, np.arange(len(self.labels))
        is_unedited, start = indices < len(plan.rows), len(plan.rows)
        groups = [
            Group(name, kind, is_unedited & np.isin(plan.rows, rows)[self._origins])
            for name, (kind, rows) in plan.groups.items()
        ]
        for name, edits in plan.edits.items():
            end = start + sum(len(edit.rows) for edit in edits)
            groups.append(Group(name, "minority", (start <= indices) & (indices < end)))
            start = end
        if plan.edits:
            groups.append(Group(f"unedited {self.modality.noun}", "majority", is_unedited))
        groups += [
            Group(self.model.scoring.classes[index], "class", is_unedited & (self.labels == index))
            for index in np.unique(self.labels).tolist()
        ]
        return Examples(self.labels, self._origins, class_logits, groups)
