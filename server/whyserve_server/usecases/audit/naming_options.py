"""Validates the naming options of an audit, and resolves them to the installed naming model."""

from collections.abc import Iterable
from pathlib import Path

from whyserve.v1 import audit_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.image.model import ImageModel
from whyserve_server.image.naming.manifest import Manifest, find_latest_version, read_manifest
from whyserve_server.runtime.settings import Settings

_MAX_TERMS, _MAX_TERM_LENGTH = 1000, 100  # Embedding a term costs a third of what an image does.


def complete_naming_options(options: audit_pb2.AuditOptions, model: Classifier, settings: Settings) -> None:
    """Set `names` and `naming_model` in place, and normalize the terms, so that they identify the result."""
    for field in ("vocabulary", "contexts"):
        terms = getattr(options, field)
        terms[:] = _normalize_terms(field, terms)
    is_configured = bool(options.vocabulary or options.contexts or options.naming_model)
    is_image_model = isinstance(model, ImageModel)
    if (is_configured or options.names) and not is_image_model:
        raise InvalidInput("BAD_OPTION", f"Names require an image model, and `{model.name}` is not one.")
    if not options.HasField("names"):
        options.names = is_configured or (is_image_model and bool(find_latest_version(settings.naming_model)))
    if options.names:
        options.naming_model = resolve_naming_model(settings, options.naming_model)[1].fingerprint
    elif is_configured:
        raise InvalidInput(
            "BAD_OPTION", "`vocabulary`, `contexts` and `naming_model` require `names`; got false."
        )


def resolve_naming_model(settings: Settings, fingerprint: str = "") -> tuple[Path, Manifest]:
    """Return the installed version and its manifest. A non-empty `fingerprint` must be its own."""
    if not (directory := find_latest_version(settings.naming_model)):
        raise UnusableModel(
            "NO_NAMING_MODEL",
            "The server has no naming model. Run `whyserve setup-names` there, or set WHYSERVE_NAMING_MODEL "
            "to a directory that it wrote.",
        )
    manifest = read_manifest(directory)
    if fingerprint not in ("", manifest.fingerprint):
        raise UnusableModel(
            "NO_NAMING_MODEL",
            f"The naming model is {manifest.fingerprint}, not the expected {fingerprint[:64]!r}.",
        )
    return directory, manifest


def _normalize_terms(field: str, terms: Iterable[str]) -> list[str]:
    normalized = sorted({" ".join(term.split()) for term in terms} - {""})
    if len(normalized) > _MAX_TERMS:
        raise InvalidInput(
            "BAD_OPTION", f"`{field}` takes at most {_MAX_TERMS:,} terms; got {len(normalized):,}."
        )
    if (length := max(map(len, normalized), default=0)) > _MAX_TERM_LENGTH:
        raise InvalidInput(
            "BAD_OPTION",
            f"A term of `{field}` must have at most {_MAX_TERM_LENGTH} characters; got {length:,}.",
        )
    return normalized
