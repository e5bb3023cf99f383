"""Writes a Keras model as a version that TF-Serving and whyserve can both load."""

import json
from collections.abc import Sequence
from pathlib import Path

import keras

from whyserve.model_directory import add_version
from whyserve_server.classifier.config import FILE_NAME


def export_version(
    model: keras.Model, model_directory: Path, classes: Sequence[str], extra_config: str = ""
) -> Path:
    """Add a version to `model_directory`, with `extra_config` in its whyserve.toml. Return its path."""
    # A JSON list of strings is valid TOML, except that TOML requires DEL to be escaped.
    names = json.dumps(list(classes), ensure_ascii=False).replace("\x7f", "\\u007f")

    def write_version(version_directory: Path) -> None:
        model.export(str(version_directory), verbose=False)
        (version_directory / "assets.extra").mkdir()
        (version_directory / "assets.extra" / FILE_NAME).write_text(
            f"classes = {names}\n{extra_config}", "utf-8"
        )

    return add_version(model_directory, write_version)
