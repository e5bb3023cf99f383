"""A Keras model as a function of named tensors, with a dynamic batch axis."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.keras_graph.convolutions import use_plain_convolutions
from whyserve_server.importing.keras_graph.loading import describe_error, list_layers

_NON_PORTABLE_OP = re.compile(r"Xla\w+|\w*PyFunc\w*")


class KerasGraph:
    """Inputs and outputs have the names that `model.export()` gives them.

    A keras-hub task includes its preprocessor, so it takes strings, or pixels from 0 to 255.
    `resizing` is the layer that first changes an image of any size, or None.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._layers = model, list_layers(model)
        self._preprocessor = getattr(model, "preprocessor", None)
        self._image_converter = getattr(self._preprocessor, "image_converter", None)
        self._structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        self.input_specs = self._read_input_specs()
        self.has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in self._layers)
        self.resizing = self._find_resizing()

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        values = [inputs[alias] for alias in self.input_specs]
        if self._preprocessor is None:
            features = keras.tree.pack_sequence_as(self._structure, values)
        else:
            features = self._preprocessor(*values)
        # Unlike `model.export()`, this also disables augmentation layers.
        outputs = self._model(features, training=False)
        if isinstance(outputs, dict):
            return dict(outputs)
        return {f"output_{index}": output for index, output in enumerate(keras.tree.flatten(outputs))}

    def predict_eagerly(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self({alias: tf.constant(value) for alias, value in inputs.items()})
        return {alias: np.asarray(output) for alias, output in outputs.items()}

    def save(self, version_directory: Path) -> None:
        archive = keras.export.ExportArchive()
        for layer in filter(None, (self._model, self._preprocessor)):
            archive.track(layer)  # Finds the lookup tables.
        try:
            with use_plain_convolutions(self._layers):
                function = archive.add_endpoint("serving_default", self.__call__, [self.input_specs])
                _require_portable_ops(function.get_concrete_function().graph.as_graph_def())
                archive.write_out(str(version_directory), verbose=False)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise UnusableModel(
                "UNSUPPORTED_SOURCE", f"TensorFlow cannot trace the model: {describe_error(error)}"
            ) from error

    def get_image_keys(self) -> dict[str, Any]:
        """Return the `[image]` keys with which a file gets the model's own resize, and only that."""
        keys: dict[str, Any] = {"pixels": (0, 255)} if self._image_converter is not None else {}
        if resizing := self.resizing:
            methods = {"size": (resizing.height, resizing.width), "resize": resizing.interpolation}
            keys |= methods | {
                "antialias": resizing.antialias,
                "center_crop": int(resizing.crop_to_aspect_ratio),
            }
        return keys

    def _read_input_specs(self) -> dict[str, tf.TensorSpec]:
        if self._preprocessor is not None and self._image_converter is None and self._has_tokenizer():
            return {"text": tf.TensorSpec([None], tf.string, "text")}
        tensors = keras.tree.flatten(self._structure)
        is_dict = isinstance(self._structure, dict) and len(self._structure) == len(tensors)
        names = keras.tree.flatten({key: key for key in self._structure}) if is_dict else None
        aliases = [re.sub(r"\W", "_", name) for name in names or (tensor.name for tensor in tensors)]
        return {
            alias: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype, alias)
            for alias, tensor in zip(aliases, tensors, strict=True)
        }

    def _has_tokenizer(self) -> bool:
        return getattr(self._preprocessor, "tokenizer", None) is not None

    def _find_resizing(self) -> keras.layers.Resizing | None:
        spec, *other_specs = self.input_specs.values()
        if other_specs or spec.shape.rank != 4:
            return None
        if self._image_converter is not None:
            layer = self._image_converter.resizing
        elif spec.shape[1:].is_fully_defined():
            return None
        else:
            layer = next(filter(_may_change_geometry, self._layers), None)
        if not isinstance(layer, keras.layers.Resizing) or layer.height is None:
            return None
        if layer.pad_to_aspect_ratio:
            raise UnusableModel(
                "UNSUPPORTED_SOURCE",
                f"The layer `{layer.name}` has pad_to_aspect_ratio=True, and whyserve cannot pad files. "
                "Save the model with a fixed input size, and send images that are already padded.",
            )
        return layer


def _may_change_geometry(layer: keras.Layer) -> bool:
    """Random crops are the only augmentation that also acts at inference."""
    is_augmentation = type(layer).__name__.startswith("Rand") and not isinstance(
        layer, keras.layers.RandomCrop
    )
    pointwise = (keras.Model, keras.layers.InputLayer, keras.layers.Rescaling, keras.layers.Normalization)
    return not (is_augmentation or isinstance(layer, pointwise))


def _require_portable_ops(graph_def: Any) -> None:
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    for node in nodes:
        is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
        if is_compiled or _NON_PORTABLE_OP.fullmatch(node.op):
            raise UnusableModel(
                "UNSUPPORTED_SOURCE",
                f"`{node.name}` needs {'XLA' if is_compiled else node.op}, not ordinary TensorFlow ops.",
            )
