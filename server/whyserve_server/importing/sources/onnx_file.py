"""Imports an .onnx file. The reference is ONNX Runtime."""

import ast
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve.model_directory import hash_file
from whyserve_server.errors import UnusableModel
from whyserve_server.image.processor import read_image_processor
from whyserve_server.importing.sources.base import Conversion, ImportContext, Source
from whyserve_server.importing.sources.companion_files import CompanionFiles
from whyserve_server.importing.sources.tensor_reference import (
    TensorReference,
    Tensors,
    count_classes,
    generate_tensors,
)
from whyserve_server.importing.version_files import save_graph

_CLASSIFIER_ARCHITECTURE = re.compile(r".+For(Sequence|Image)Classification\w*")
_ENCODER_OUTPUT = re.compile(r"(last_)?hidden_states?(\W?\d+)?|pooler_output|(\w+_)?embed(s|dings?)")
_CLASS_NAME_KEYS = ("id2label", "names", "labels", "classes", "class_names")
# The values of the image metadata that the ONNX specification defines.
_PIXEL_RANGES = {"nominalrange_0_255": (0, 255), "normalized_0_1": (0, 1), "normalized_1_1": (-1, 1)}
_CHANNEL_ORDERS = {"rgb8": "rgb", "bgr8": "bgr"}
_PIXEL_DTYPES = {"tensor(float)": tf.float32, "tensor(float16)": tf.float16, "tensor(uint8)": tf.uint8}
_CHANNEL_COUNTS = (3, 1, 4)
_DEFAULT_IMAGE_SIZE = 224


class OnnxSource(Source):
    description = "an .onnx file"
    required_modules = ("onnx", "onnxruntime")

    def matches(self, source: str) -> bool:
        return source.lower().endswith(".onnx") and os.path.isfile(source)

    def convert(self, context: ImportContext) -> Conversion:
        from whyserve_server.importing.onnx_graph import convert_onnx

        path, companions = Path(context.options.source), CompanionFiles(context)
        context.report_progress("Reading the ONNX file")
        session = _open_session(path)
        _require_classification_head(session, companions)
        reference = TensorReference(partial(_run_session, session))
        context.report_progress("Converting to TensorFlow")
        graph = convert_onnx(path, _resolve_image_shape(session, reference, companions))
        batches = reference.create_batches(graph.input_specs, has_float_ids=False)
        context.report_progress("Writing the SavedModel")
        save_graph(graph, context.version_directory)
        metadata = {key.lower(): value for key, value in session.get_modelmeta().custom_metadata_map.items()}
        reference.notes += companions.write_config(
            {} if companions.transformers_files.preprocessor else _read_image_keys(metadata),
            count_classes(batches[0], companions.config.output),
            _read_class_names(metadata),
        )
        return Conversion(batches, reference.notes, {"sha256": hash_file(path)}, reference.predict_outputs)


def _open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Rejected probes are expected.
    # Some fusions approximate, and the reference is the graph as written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions have no common base class.
        raise UnusableModel(
            "UNSUPPORTED_SOURCE", f"ONNX Runtime cannot load {path}: {' '.join(str(error).split())[:500]}"
        ) from error


def _require_classification_head(session: Any, companions: CompanionFiles) -> None:
    """An embedding has the shape of logits, so only names tell them apart. A configured `output` wins."""
    architectures = companions.transformers_files.settings.get("architectures") or []
    names = [output.name for output in session.get_outputs()]
    if companions.config.output:
        return
    if all(map(_ENCODER_OUTPUT.fullmatch, names)):
        cause = f"It is an encoder without a classification head: its outputs are {names}."
    elif architectures and not any(map(_CLASSIFIER_ARCHITECTURE.fullmatch, map(str, architectures))):
        cause = f"Its config.json has the architecture {architectures[0]}, not a text or image classifier."
    else:
        return
    raise UnusableModel(
        "NOT_A_CLASSIFIER",
        f"{cause} Export a fine-tuned classifier. If an output does hold class scores, name it in a "
        'whyserve.toml beside the file:\noutput = "<that output>"',
    )


def _run_session(session: Any, inputs: Tensors) -> Tensors:
    """A graph with a fixed batch size of 1, which the conversion makes dynamic, runs row by row."""
    names = [output.name for output in session.get_outputs() if output.type.startswith("tensor")]
    if not all(spec.shape[:1] == [1] for spec in session.get_inputs()):
        return dict(zip(names, session.run(names, inputs), strict=True))
    row_outputs = [
        session.run(names, {alias: row[None] for alias, row in zip(inputs, rows, strict=True)})
        for rows in zip(*inputs.values(), strict=True)
    ]
    return dict(zip(names, map(np.concatenate, zip(*row_outputs, strict=True)), strict=True))


def _resolve_image_shape(
    session: Any, reference: TensorReference, companions: CompanionFiles
) -> dict[str, list[int | None]]:
    """Return the shape by alias of an image input with free axes. Optimum declares all four as free.

    The channel axis is found by trial, and a configured size is set if the graph accepts it.
    """
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _PIXEL_DTYPES:
        return {}
    alias, dtype = inputs[0].name, _PIXEL_DTYPES[inputs[0].type]
    declared = tf.TensorShape(
        [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
    )
    if declared[1:].is_fully_defined():
        return {}
    sizes = dict.fromkeys([_get_configured_size(companions), (None, None)])
    layouts = (False,) if declared[3] in _CHANNEL_COUNTS else (True, False)
    for size, channels, is_channels_first in product(sizes, _CHANNEL_COUNTS, layouts):
        shape = [None, channels, *size] if is_channels_first else [None, *size, channels]
        if declared.is_compatible_with(shape):
            spec = tf.TensorSpec(declared.merge_with(shape), dtype)
            if reference.try_predict(
                generate_tensors({alias: spec}, (1, 0, _DEFAULT_IMAGE_SIZE), 0, has_float_ids=False)
            ):
                return {alias: spec.shape.as_list()}
    return {}


def _get_configured_size(companions: CompanionFiles) -> tuple[int, int] | tuple[None, None]:
    processor = read_image_processor(companions.transformers_files)
    processor_size = processor.geometry.output_size if processor and processor.geometry else None
    side = companions.transformers_files.settings.get("image_size")
    return (
        companions.config.image.size
        or processor_size
        or ((side, side) if isinstance(side, int) else (None, None))
    )


def _read_image_keys(metadata: Mapping[str, str]) -> dict[str, Any]:
    keys = {
        "pixels": _PIXEL_RANGES.get(metadata.get("image.nominalpixelrange", "").lower()),
        "channels": _CHANNEL_ORDERS.get(metadata.get("image.bitmappixelformat", "").lower()),
    }
    return {"image": {key: value for key, value in keys.items() if value}} if any(keys.values()) else {}


def _read_class_names(metadata: Mapping[str, str]) -> list[str]:
    """Parse a list of names, or a map from index to name, written as JSON or as a Python literal."""
    for key in filter(metadata.__contains__, _CLASS_NAME_KEYS):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                names = parse(metadata[key])
                if isinstance(names, dict):
                    names_by_index = {int(index): name for index, name in names.items()}
                    names = [names_by_index[index] for index in range(len(names))]
                if isinstance(names, list | tuple):
                    return list(map(str, names))
    return []
