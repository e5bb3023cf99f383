"""Pixel statistics, clusters and concepts of two samples of images, and their names."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from whyserve.v1 import drift_pb2
from whyserve_explainers.batching import iter_batches
from whyserve_explainers.drift.attributes import Attribute, describe_rows, find_clusters
from whyserve_explainers.drift.changes import Change
from whyserve_explainers.drift.evidence import Decision, Evidence, attribute_to_concepts
from whyserve_explainers.drift.image_properties import join_measurements, measure_images
from whyserve_explainers.findings.context.search import can_describe_context
from whyserve_explainers.findings.names.selection import MIN_IMAGES, name_difference
from whyserve_explainers.findings.names.vocabulary import build_vocabulary
from whyserve_server.image.naming.model import load_naming_model
from whyserve_server.image.naming.namer import ImageNamer
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.image import ImageModality
from whyserve_server.usecases.audit.exclusive_classes import ClassView
from whyserve_server.usecases.audit.naming_options import resolve_naming_model
from whyserve_server.usecases.compare_data.analyzer import Analyzer
from whyserve_server.usecases.compare_data.samples import Pool

_NAMED_CHANGES, _NAMED_IMAGES = 3, 24  # Naming a change embeds up to twice that many images.
_MIN_CLASS_FRACTION = 0.6  # Of a cluster, for its name to mention the predicted class.
_DESCRIBED_FRACTION = 0.25  # Of the rows that a concept supports: those that depend on it most.


class ImageAnalyzer(Analyzer[ImageModality]):
    def __init__(self, job: JobContext, pool: Pool[ImageModality], random: np.random.Generator) -> None:
        super().__init__(job, pool, random)
        self._model, batches = pool.current.modality.model, []
        for sample in pool.samples:
            pixels, to_unit_range = sample.modality.rows, sample.modality.preprocessor.to_unit_range
            for rows in iter_batches(sample.rows, math.prod(pixels.shape[1:]), copies_per_row=2):
                batches.append(measure_images(to_unit_range(pixels[rows])))
        self.properties = join_measurements(batches)

    def find_concepts(self, components: np.ndarray) -> Iterable[Attribute]:
        return find_clusters(components, self._describe_cluster, self.random)

    def explain_decisions(self) -> list[Decision]:
        model, pool = self._model, self.pool
        if not model.layers or model.scoring.kind == "multi_label" or np.ptp(pool.predicted) == 0:
            return []
        self.job.report_progress("Explaining decisions")
        head = ClassView(model.scoring, None).build_head(model.get_layer())
        return list(attribute_to_concepts(head, pool.activations, pool.predicted, self.random))

    def render_evidence(self, evidence: Evidence) -> drift_pb2.DecisionEvidence:
        top_rows = evidence.rows[: math.ceil(_DESCRIBED_FRACTION * len(evidence.rows))]
        traits = describe_rows(np.isin(np.arange(len(self.pool.predicted)), top_rows), self.properties)
        name = evidence.name + f" ({', '.join(traits)})" * bool(traits)
        return drift_pb2.DecisionEvidence(name=name, examples=self.render_examples(evidence.rows))

    def describe_changes(self, changes: Sequence[Change]) -> dict[int, str]:
        options, is_current = self.job.parse_options(drift_pb2.DriftOptions), self.pool.is_current
        indices = [
            index
            for index, change in enumerate(changes)
            if change.attribute.kind != "prediction" and len(change.rows) >= MIN_IMAGES
        ][:_NAMED_CHANGES]
        if not (
            options.names and indices and can_describe_context(self.pool.current.modality.rows.shape[1:])
        ):
            return {}
        namer = ImageNamer(
            load_naming_model(*resolve_naming_model(self.job.settings, options.naming_model)),
            build_vocabulary(),
            lambda stage, fraction: self.job.report_progress(stage, round(100 * fraction), 100),
        )
        similarities: dict[int, np.ndarray] = {}

        def score_rows(indices: np.ndarray) -> np.ndarray:
            """Score the first of the pooled `indices`. Leading changes overlap, so most are embedded once."""
            selected = indices[:_NAMED_IMAGES].tolist()
            for index in set(selected) - similarities.keys():
                modality, row = self.pool.locate_row(index)
                to_unit_range = modality.preprocessor.to_unit_range
                (similarities[index],) = namer.score_images(modality.rows, np.array([row]), to_unit_range)
            return np.array([similarities[index] for index in selected])

        descriptions = {}
        for index in indices:
            change = changes[index]
            other_rows = np.flatnonzero(~change.attribute.mask & (is_current != is_current[change.rows[0]]))
            terms = name_difference(score_rows(np.sort(change.rows)), score_rows(other_rows), self.random)
            descriptions[index] = namer.vocabulary.format_name(terms)
        return descriptions

    def _describe_cluster(self, mask: np.ndarray) -> str:
        traits, counts = describe_rows(mask, self.properties), np.bincount(self.pool.predicted[mask])
        name = f"images with {' and '.join(traits)}" if traits else "similar images"
        if counts.max() < _MIN_CLASS_FRACTION * counts.sum():
            return name
        return f"{name}, mostly predicted {self._model.scoring.classes[counts.argmax()]}"
