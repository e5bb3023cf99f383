"""Sentences about image artifacts and shortcuts, for the terminal and the HTML reports."""

from whyserve.findings import CONTEXT_KIND
from whyserve.reports import contexts
from whyserve.reports.wording import MANY_CLASSES, join_names
from whyserve.v1 import audit_pb2

_KIND_NAMES = {
    "mark": "a mark",
    "frame": "a frame or bar",
    "background": "a background",
    "texture": "a texture",
    "tint": "a tint",
    "brightness": "a brightness shift",
}


def has_region(artifact: audit_pb2.Shortcut) -> bool:
    return artifact.kind in ("", "mark", "frame")


def describe_artifact(artifact: audit_pb2.Shortcut) -> str:
    """Return a noun phrase such as `a mark (rows 1 to 4, columns 1 to 4)`."""
    kind = _KIND_NAMES.get(artifact.kind, artifact.kind) or "a region"
    if artifact.moves:
        return f"{kind} at varying positions"
    if not has_region(artifact):
        return kind
    bottom, right = artifact.top + artifact.height - 1, artifact.left + artifact.width - 1
    return f"{kind} (rows {artifact.top} to {bottom}, columns {artifact.left} to {right})"


def _describe_prevalence(artifact: audit_pb2.Shortcut, label: str) -> str:
    split = {"train": "training ", "test": "test "}.get(artifact.split, "")
    return f"{artifact.data_share:.0%} of the {split}images of class {label}"


def describe_shortcut(audit: audit_pb2.Audit, shortcut: audit_pb2.Shortcut) -> str:
    if shortcut.HasField("context"):
        return contexts.describe_shortcut(audit, shortcut)
    label = audit.classes[shortcut.class_index].label
    prevalence = removal = ""
    if shortcut.data_share:  # Removal is measured on the images that have the artifact.
        prevalence = f", present in {_describe_prevalence(shortcut, label)}"
        removal = f" Removing it flips {shortcut.lost_share:.0%} of the {label} predictions that have it."
    return (
        f"The model predicts {label} from {describe_artifact(shortcut)}{prevalence}. "
        f"Inserting it flips {shortcut.flip_share:.0%} of other images to {label}.{removal} "
        f"It accounts for {shortcut.evidence_share:.0%} of the class's logit margin."
    )


def describe_unused_artifact(audit: audit_pb2.Audit, artifact: audit_pb2.Shortcut) -> str:
    return (
        f"{_describe_prevalence(artifact, audit.classes[artifact.class_index].label)} have "
        f"{describe_artifact(artifact)}. No reliance on it was detected, but a model trained on this data "
        "may learn it."
    )


def describe_search(audit: audit_pb2.Audit) -> str:
    """State the kinds and classes searched. An empty `shortcuts` says nothing beyond them."""
    searched = [class_audit for class_audit in audit.classes if class_audit.searched_images]
    if not searched:
        return "" if audit.shortcuts else "Shortcuts were not searched for."
    scope = "" if audit.shortcuts_checked else " in the searched classes"
    kinds = [kind for kind in audit.shortcut_kinds if kind != CONTEXT_KIND]
    counts = [class_audit.searched_images for class_audit in searched]
    count_range = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return (
        f"{'' if audit.shortcuts or audit.confounded else f'No shortcut detected{scope}. '}"
        f"Artifact kinds searched: {', '.join(kinds)}. "
        f"{'Contexts (settings and styles) were searched too. ' * (CONTEXT_KIND in audit.shortcut_kinds)}"
        f"Classes searched ({count_range} images each): "
        f"{join_names((class_audit.label for class_audit in searched), MANY_CLASSES)}."
    )
