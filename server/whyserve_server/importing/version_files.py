"""Writes the files of an imported version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from whyserve_server.classifier.config import FILE_NAME


def save_graph(graph: Any, version_directory: Path) -> None:
    """Save a `ConvertedGraph` as a SavedModel, whose `serving_default` has its input and output names."""
    specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in graph.input_specs.items()}
    signature = tf.function(lambda inputs: graph(inputs), autograph=False).get_concrete_function(specs)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(graph, str(version_directory), signature, options)


def write_extra_file(version_directory: Path, name: str, content: str) -> None:
    """Write `assets.extra/name`. whyserve reads tokenizer and processor files there, beside the config."""
    path = version_directory / "assets.extra" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content, "utf-8")


def write_config(version_directory: Path, config: Mapping[str, Any]) -> None:
    """Write the version's whyserve.toml. A value that is a dict becomes a section, and None is omitted."""
    lines = _format_keys(config)
    for name, section in config.items():
        if isinstance(section, dict) and section:
            lines += ["", f"[{name}]", *_format_keys(section)]
    write_extra_file(version_directory, FILE_NAME, "\n".join(lines) + "\n")


def _format_keys(section: Mapping[str, Any]) -> list[str]:
    return [
        f"{key if key.isascii() and key.isidentifier() else _format_value(key)} = {_format_value(value)}"
        for key, value in section.items()
        if not isinstance(value, dict | None)
    ]


def _format_value(value: Any) -> str:
    """JSON scalars and lists are valid TOML, except that TOML requires DEL to be escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
