"""The files of a naming model. Reading its manifest loads no weights."""

from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from whyserve_server.errors import UnusableModel

MANIFEST_FILE, TOKENIZER_FILE, TERMS_FILE = "naming_model.json", "tokenizer.json", "terms.npz"
IMAGE_TOWER, TEXT_TOWER = "image", "text"
"""SavedModel directories. Each maps `inputs` to `embeddings`; an image is RGB from 0 to 1, channels last."""


class Manifest(BaseModel, frozen=True):
    source: str
    """The hub id, or the name of the checkpoint's directory."""
    fingerprint: str
    """A hash of the checkpoint's weights, configuration and tokenizer."""
    image_height: PositiveInt
    image_width: PositiveInt
    logit_scale: float
    """Converts a cosine similarity to a logit."""


def find_latest_version(model_directory: str) -> Path | None:
    """Return the highest numbered version in `model_directory`, or None if no naming model is set up."""
    versions = (path for path in Path(model_directory).expanduser().glob("*") if path.name.isdecimal())
    return max(versions, key=lambda path: int(path.name), default=None)


def read_manifest(version_directory: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((version_directory / MANIFEST_FILE).read_bytes())
    except (OSError, ValidationError) as error:
        raise create_unreadable_error(version_directory, error) from error


def create_unreadable_error(version_directory: Path, cause: Exception) -> UnusableModel:
    return UnusableModel(
        "BAD_NAMING_MODEL",
        f"Version {version_directory.name} of the naming model cannot be read ({type(cause).__name__}). Run "
        "`whyserve setup-names` again, or audit with --no-names.",
    )
