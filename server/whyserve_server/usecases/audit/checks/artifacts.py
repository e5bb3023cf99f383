"""Image artifacts that act as shortcuts, and occlusion maps. The option `reliance` enables both."""

from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.options import RandomStreams
from whyserve_explainers.audits.searches import search_artifacts
from whyserve_explainers.findings.artifacts.search import KINDS, Artifact, EditedImage
from whyserve_explainers.findings.reliance import measure_reliance
from whyserve_server.image.thumbnails import build_pixel_map
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.messages import to_message
from whyserve_server.usecases.audit.subjects.images import ImageSubject


def check_artifacts(context: AuditContext[ImageSubject]) -> audit_pb2.Audit:
    subject, classes = context.subject, context.subject.view.classes
    if not subject.options.reliance:
        return audit_pb2.Audit(classes_not_searched=classes)
    search = search_artifacts(
        subject.split_model, subject.data, context.predicted, subject.options.seed, subject.report_progress
    )
    counts = [search.image_counts.get(index, 0) for index in range(len(classes))]
    return audit_pb2.Audit(
        shortcuts=[_build_shortcut(subject, artifact) for artifact in search.artifacts if artifact.is_used],
        unused_cues=[
            _build_shortcut(subject, artifact) for artifact in search.artifacts if not artifact.is_used
        ],
        shortcut_kinds=KINDS if any(counts) else (),
        shortcuts_checked=all(counts),
        classes_not_searched=[name for name, count in zip(classes, counts, strict=True) if not count],
        classes=[audit_pb2.ClassAudit(searched_images=count) for count in counts],
    )


def check_occlusion(context: AuditContext[ImageSubject]) -> audit_pb2.Audit:
    subject, rules = context.subject, context.rules
    # Concept crops show the same regions, and occluding photos would take longer than the rest of the audit.
    if not subject.options.reliance or not rules or rules.sample.has_concepts:
        return audit_pb2.Audit()
    units, random = rules.ruleset.units, RandomStreams.from_seed(subject.options.seed).occlusion
    maps = measure_reliance(
        subject.split_model, subject.data, rules.sample, units, random, subject.report_progress
    )
    return audit_pb2.Audit(
        features=[audit_pb2.Feature(reliance=build_pixel_map(maps.features[unit])) for unit in units],
        classes=[
            audit_pb2.ClassAudit(reliance=build_pixel_map(maps.classes.get(index)))
            for index in range(len(subject.view.classes))
        ],
    )


def _build_shortcut(subject: ImageSubject, artifact: Artifact) -> audit_pb2.Shortcut:
    def render_edit(edit: EditedImage) -> audit_pb2.EditedImage:
        (before,), (after,) = (
            subject.render_rows([edit.row]),
            subject.modality.render_pixels(edit.edited[None]),
        )
        return to_message(audit_pb2.EditedImage, edit, exclude=["row", "edited"], before=before, after=after)

    box = artifact.box or (0, 0, *subject.data.inputs.shape[1:3])
    return to_message(
        audit_pb2.Shortcut,
        artifact,
        exclude=["is_used", "box"],
        **dict(zip(("top", "left", "height", "width"), box, strict=True)),
        examples=subject.render_rows(artifact.examples),
        carried=map(render_edit, artifact.carried),
        removed=map(render_edit, artifact.removed),
    )
