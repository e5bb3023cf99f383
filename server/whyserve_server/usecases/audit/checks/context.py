"""Settings and styles that act as shortcuts, or that are confounded with a class. `reliance` enables it."""

from dataclasses import replace
from functools import partial

import numpy as np

from whyserve.findings import CONTEXT_KIND
from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.options import RandomStreams
from whyserve_explainers.findings.context import search
from whyserve_explainers.findings.context.counterexamples import ContextFinding, Group, split_by_context
from whyserve_explainers.findings.context.descriptors import compute_descriptors
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.subjects.images import ImageSubject

_EXAMPLE_COUNT = 6
_GROUP_NAMES = "usual", "counterexamples", "other_usual", "other_counterexamples"
_MIN_ARTIFACT_PREVALENCE = 0.75  # A rarer artifact cannot be the usual context of its class.


def check_context(context: AuditContext[ImageSubject]) -> audit_pb2.Audit:
    subject, data, known = context.subject, context.subject.data, context.findings
    if not subject.options.reliance or not search.can_describe_context(data.inputs.shape[1:]):
        return audit_pb2.Audit()
    random = RandomStreams.from_seed(subject.options.seed).context
    sample = search.draw_sample(data, context.predicted, context.confidence, random)
    searched = set(sample.labels.tolist())
    findings = audit_pb2.Audit(
        classes_without_context_search=[
            name for index, name in enumerate(subject.view.classes) if index not in searched
        ]
    )
    if searched:
        findings.shortcut_kinds.append(CONTEXT_KIND)
    else:
        # Without labels no error is visible, but predictions that follow a context must not pass as clean.
        predicted_data = replace(data, labels=context.predicted)
        sample = search.draw_sample(predicted_data, context.predicted, context.confidence, random)
        if not len(sample.rows):
            return findings
    describe_rows = partial(
        compute_descriptors,
        data.inputs,
        to_unit_range=subject.modality.preprocessor.to_unit_range,
        progress=subject.report_progress,
    )
    descriptors = describe_rows(sample.rows)

    # The descriptors also see a frame or a tint, which the artifact search has tested by intervention.
    explained = get_artifact_classes(known.shortcuts[:])
    for shortcut in search.find_context_shortcuts(sample, descriptors, random):
        pair = shortcut.finding.class_index, shortcut.finding.other_class_index
        if explained.isdisjoint(pair):
            scores = np.full(len(data.holdout), np.nan)
            scores[sample.rows] = shortcut.scores
            is_class, is_other = (data.filled_labels == index for index in pair)
            if len(rows := np.flatnonzero((is_class | is_other) & np.isnan(scores))):
                scores[rows] = shortcut.probe.compute_log_odds(describe_rows(rows).features)
            findings.shortcuts.extend(build_shortcuts(subject, shortcut.finding, scores))

    explained |= get_artifact_classes(known.unused_cues[:])
    explained |= {shortcut.class_index for shortcut in findings.shortcuts}
    findings.confounded.extend(
        _build_message(subject, finding, has_labels=bool(searched))
        for finding in search.find_confounded_classes(sample, descriptors, random)
        if explained.isdisjoint((finding.class_index, finding.other_class_index))
    )
    return findings


def build_shortcuts(
    subject: ImageSubject, finding: ContextFinding, scores: np.ndarray
) -> list[audit_pb2.Shortcut]:
    """Return a shortcut for each class of `finding`. `scores` [data rows] are log-odds, or NaN."""
    shortcuts, labels = [], subject.data.filled_labels
    for side, side_scores in ((finding, scores), (finding.swap_classes(), -scores)):
        shortcuts.append(shortcut := _build_message(subject, side))
        masks = split_by_context(side_scores, labels == side.class_index, labels == side.other_class_index)
        for name, mask in zip(_GROUP_NAMES, masks, strict=True):
            getattr(shortcut.context, name).rows.extend(subject.dataset_rows[mask].tolist())
    return shortcuts


def get_artifact_classes(artifacts: list[audit_pb2.Shortcut]) -> set[int | None]:
    return {artifact.class_index for artifact in artifacts if artifact.data_share >= _MIN_ARTIFACT_PREVALENCE}


def _build_message(
    subject: ImageSubject, finding: ContextFinding, *, has_labels: bool = True
) -> audit_pb2.Shortcut:
    def build_group(group: Group) -> audit_pb2.ContextGroup:
        examples = subject.render_rows(group.rows[:_EXAMPLE_COUNT]) if len(group.rows) else []
        accuracy = group.accuracy if has_labels else None
        return audit_pb2.ContextGroup(images=len(group.rows), accuracy=accuracy, examples=examples)

    evidence = audit_pb2.ContextEvidence(
        source=finding.source,
        other_class_index=finding.other_class_index,
        usual=build_group(finding.usual),
        counterexamples=build_group(finding.counterexamples),
        other_usual=build_group(finding.other_usual),
        other_counterexamples=build_group(finding.other_counterexamples),
    )
    flipped = finding.other_counterexamples.predicted == finding.class_index
    height, width = subject.data.inputs.shape[1:3]
    return audit_pb2.Shortcut(
        class_index=finding.class_index,
        kind=CONTEXT_KIND,
        split=finding.split,
        height=height,
        width=width,
        data_share=evidence.usual.images / max(evidence.usual.images + evidence.counterexamples.images, 1),
        flip_share=flipped.sum() / max(len(flipped), 1),
        examples=evidence.usual.examples,
        context=evidence,
    )
