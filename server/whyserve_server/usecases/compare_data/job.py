"""The CompareData job. It runs in the job process."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from whyserve.v1 import drift_pb2
from whyserve_explainers.drift.attributes import Attribute, AttributeFamily, Property, threshold_property
from whyserve_explainers.drift.changes import Change, detect_drift
from whyserve_explainers.drift.embeddings import embed_activations, embed_properties
from whyserve_explainers.drift.evidence import summarize_evidence
from whyserve_explainers.drift.sampling import MIN_ROWS
from whyserve_server.jobs.batches import ModelRef
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.base import Modality
from whyserve_server.modality.image import ImageModality
from whyserve_server.modality.text import TextModality
from whyserve_server.usecases.compare_data.analyzer import Analyzer
from whyserve_server.usecases.compare_data.images import ImageAnalyzer
from whyserve_server.usecases.compare_data.samples import Pool, draw_samples
from whyserve_server.usecases.compare_data.summaries import build_timeline, summarize_sample
from whyserve_server.usecases.compare_data.texts import TextAnalyzer

_ANALYZERS: dict[type[Modality], type[Analyzer[Any]]] = {
    TextModality: TextAnalyzer,
    ImageModality: ImageAnalyzer,
}
_MIN_NOTED_GROUP_FRACTION, _MIN_NOTED_GROUP_SIZE = 0.05, 5


def compare_data(job: JobContext) -> drift_pb2.Drift:
    model, options, random = (
        job.models[0],
        job.parse_options(drift_pb2.DriftOptions),
        np.random.default_rng(0),
    )
    model_ref = ModelRef.from_model(model, options.image)
    pool = draw_samples(model_ref, (job.reference_id, job.dataset.info.id), job.report_progress, random)
    job.report_progress("Testing for drift")
    analyzer = _ANALYZERS[type(pool.current.modality)](job, pool, random)
    p_value, changes = detect_pool_drift(analyzer, options.significance)
    drift = drift_pb2.Drift(
        model=model.spec,
        drift_detected=p_value <= options.significance,
        has_enough_rows=min(len(sample.rows) for sample in pool.samples) >= MIN_ROWS,
        min_rows=MIN_ROWS,
        p_value=p_value,
        significance=options.significance,
        reference=summarize_sample(pool.reference),
        current=summarize_sample(pool.current),
    )
    descriptions = analyzer.describe_changes(changes)
    for index, change in enumerate(changes):
        drift.changes.add(
            name=change.attribute.name,
            kind=change.attribute.kind,
            reference_rate=change.reference_rate,
            current_rate=change.current_rate,
            p_value=change.p_value,
            examples=analyzer.render_examples(change.rows.tolist(), change.attribute.locate),
            description=descriptions.get(index, ""),
        )
    masks = np.array([change.attribute.mask for change in changes]).reshape(-1, len(pool.is_current))
    drift.timeline.extend(build_timeline(pool.reference, masks[:, ~pool.is_current], is_reference=True))
    drift.timeline.extend(build_timeline(pool.current, masks[:, pool.is_current], is_reference=False))
    _add_evidence(drift, analyzer)
    drift.notes.extend(_generate_notes(drift, pool))
    return drift


def detect_pool_drift(analyzer: Analyzer[Any], significance: float) -> tuple[float, list[Change]]:
    """Return the p-value and the changes."""
    pool, random = analyzer.pool, analyzer.random
    components = embed_activations(pool.activations if pool.activations.size else pool.probabilities, random)
    attributes = [
        *(attribute for measure in analyzer.properties for attribute in threshold_property(measure)),
        *analyzer.find_concepts(components),
        *_generate_prediction_attributes(pool),
    ]
    families = [AttributeFamily.from_attributes(attributes, len(pool.is_current)), *analyzer.build_families()]
    embeddings = [components, embed_properties(analyzer.properties)]
    return detect_drift(pool.is_current, families, embeddings, significance, random)


def _generate_prediction_attributes(pool: Pool[Any]) -> Iterator[Attribute]:
    classes, confidence = (
        pool.current.modality.model.scoring.classes,
        np.nan_to_num(pool.probabilities.max(axis=1)),
    )
    for index in np.unique(pool.predicted).tolist():
        name = f"predicted {classes[index]}" if index >= 0 else "no prediction"
        yield Attribute(name, "prediction", pool.predicted == index, name, confidence)
    yield from threshold_property(Property("confidence", confidence), "prediction")


def _add_evidence(drift: drift_pb2.Drift, analyzer: Analyzer[Any]) -> None:
    pool, decisions = analyzer.pool, analyzer.explain_decisions()
    drift.current.explained_count = sum(bool(pool.is_current[row]) for row, _, _ in decisions)
    drift.reference.explained_count = len(decisions) - drift.current.explained_count
    for evidence in summarize_evidence(decisions, pool.is_current):
        message = analyzer.render_evidence(evidence)
        message.label = pool.current.modality.model.scoring.classes[evidence.class_index]
        message.reference_fraction = evidence.reference_fraction
        message.current_fraction = evidence.current_fraction
        drift.evidence.append(message)


def _generate_notes(drift: drift_pb2.Drift, pool: Pool[Any]) -> Iterator[str]:
    modality = pool.current.modality
    if drift.drift_detected and not drift.changes:
        yield "The difference is diffuse: no single attribute is significant."
    if drift.reference.dataset.id == drift.current.dataset.id:
        yield "The reference and the current data are the same data set."
    for name, summary in ("reference", drift.reference), ("current", drift.current):
        row_count, group_size = summary.dataset.image_count, summary.largest_group_count
        if group_size >= max(_MIN_NOTED_GROUP_FRACTION * row_count, _MIN_NOTED_GROUP_SIZE):
            yield (
                f"{group_size:,} of the {row_count:,} {name} {modality.noun} are duplicates or "
                f"near-duplicates of {summary.most_repeated.name}. They count once."
            )
        if summary.HasField("accuracy") and summary.dataset.labelled_count < row_count:
            yield (
                f"{summary.dataset.labelled_count:,} of the {row_count:,} {name} {modality.noun} have "
                "labels. The accuracy holds for the others only if those are a random sample."
            )
    if modality.model.scoring.kind == "multi_label":
        yield "The model is multi-label: its top label is the prediction, and accuracy is not measured."
    if not drift.evidence:
        yield "Evidence is omitted: it needs an explainable model and, for images, two predicted classes."
