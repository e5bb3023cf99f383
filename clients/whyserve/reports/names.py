"""Sentences about the names that a vision-language model gave, for the terminal and the HTML reports."""

from collections.abc import Iterator

from whyserve.reports.wording import MANY_CLASSES, join_names
from whyserve.v1 import audit_pb2

_CHECK_NAMES = {
    "concepts": "naming of concepts",
    "error_slices": "naming of error slices",
    "contexts": "naming of contexts",
}


def describe_naming(audit: audit_pb2.Audit) -> Iterator[str]:
    """Yield where the names come from, and which checks ran or did not."""
    naming = audit.naming
    if audit.HasField("naming"):
        yield (
            f"Names are {naming.label_source}: {naming.model} compared {naming.images:,} images and crops "
            f"with {naming.terms:,} terms. Each name was confirmed on other images than those that chose it."
        )
        checks = [_CHECK_NAMES[check] for check in naming.checks if check in _CHECK_NAMES]
        if naming.searched_classes:
            classes = join_names(naming.searched_classes, MANY_CLASSES)
            checks.insert(0, f"a search for styles, settings and lighting in {classes}")
        yield f"Checks with names: {'; '.join(checks) or 'none'}."
        if not naming.searched_classes:
            yield "Context shortcuts were not searched for by name."
    elif "context" in audit.shortcut_kinds:
        yield (
            "No naming model was used, so findings have no names, and contexts were searched in pixel "
            "statistics only. `whyserve setup-names` adds one."
        )


def list_concept_names(audit: audit_pb2.Audit) -> list[str]:
    return [f"{feature.name}: {feature.description}" for feature in audit.features if feature.description]
