"""Loads a .keras file that uses only the layers of Keras and keras-hub."""

import importlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from whyserve_server.errors import UnusableModel

_HUB_PACKAGES = {"keras_hub", "keras_nlp"}
# Keras's own layers whose config holds a pickle, code or the path of another model.
_WRAPPER_LAYERS = {"TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TFSMLayer"}
# These only affect training, so a custom class is replaced instead of refused.
_TRAINING_ONLY_OBJECTS = {
    "initializer": keras.initializers.Zeros,
    "regularizer": keras.regularizers.L2,
    "constraint": keras.constraints.Constraint,
}


def load_keras_file(path: Path) -> keras.Model:
    """Raise UNSUPPORTED_SOURCE, naming each object that needs the file's code or the user's."""
    config = _read_model_config(path)
    objects = list(_iterate_objects(config))
    if any(_get_package(node) in _HUB_PACKAGES for _, node in objects):
        try:
            importlib.import_module("keras_hub")  # Registers its classes.
        except ImportError as error:
            raise UnusableModel(
                "MISSING_EXTRA",
                f"{path} has keras-hub layers. Install the keras-hub and Keras versions that saved it, and "
                f"tensorflow-text for a text model. With Keras {keras.__version__}: {error}",
            ) from error
    replacements, unsupported_objects = {}, []
    for key, node in objects:
        default_class = _TRAINING_ONLY_OBJECTS.get(key.rpartition("_")[2])
        if default_class and _is_custom_class(node):
            replacements[node.get("registered_name") or node["class_name"]] = _create_replacement(
                default_class
            )
        elif description := _describe_unsupported_object(node):
            unsupported_objects.append(description)
    if unsupported_objects:
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"{path} has {', '.join(dict.fromkeys(unsupported_objects))}. An import runs no code of a model "
            "and unpickles nothing. Use built-in layers, or export it yourself: load it with "
            'KERAS_BACKEND=tensorflow and call model.export("ROOT/NAME/1"). For a PyTorch module, import an '
            "ONNX export instead.",
        )
    try:
        # An absolute path, since Keras reads a name such as hf://... as a URL.
        model = keras.saving.load_model(path.absolute(), replacements, compile=False, safe_mode=True)
    except Exception as error:  # Each layer raises its own.
        raise UnusableModel(
            "UNSUPPORTED_SOURCE", f"Keras {keras.__version__} cannot load {path}: {describe_error(error)}"
        ) from error
    if not (isinstance(model, keras.Model) and getattr(model, "inputs", None)):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE", f"{path} declares no input shape. Start the model with keras.Input."
        )
    return model


def upcast_mixed_precision(model: keras.Model) -> bool:
    """Compute in float32 like the weights, as a CPU emulates 16 bits slowly. Return whether any changed."""
    layers = [layer for layer in list_layers(model) if layer.dtype_policy.name.startswith("mixed_")]
    for layer in layers:
        layer.dtype_policy = "float32"
    return bool(layers)


def list_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return `model` and its layers, depth first. `Model.layers` omits those inside a layer."""
    return list(model._flatten_layers())


def describe_error(error: BaseException) -> str:
    """Return the innermost cause, without the layer configs that Keras appends."""
    while inner := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = inner
    return " ".join(str(error).partition("Full object config")[0].split())[:500]


def _read_model_config(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            version = str(json.loads(archive.read("metadata.json"))["keras_version"])
            config = json.loads(archive.read("config.json"))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise UnusableModel(
            "UNSUPPORTED_SOURCE", f"{path} is not a model that Keras 3 saved with model.save(): {error}"
        ) from error
    if version.startswith("2."):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"{path} was saved by Keras {version[:20]}. Load it with that version, and call "
            'model.export("ROOT/NAME/1").',
        )
    return config


def _iterate_objects(node: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (its key in the parent, config) for each serialized object, except losses and optimizers."""
    if isinstance(node, list):
        for child in node:
            yield from _iterate_objects(child, key)
    elif isinstance(node, dict):
        if isinstance(node.get("class_name"), str):
            yield key, node
        for child_key, child in node.items():
            if child_key != "compile_config":
                yield from _iterate_objects(child, child_key)


def _get_package(node: dict[str, Any]) -> str:
    return str(node.get("module")).partition(".")[0]


def _is_custom_class(node: dict[str, Any]) -> bool:
    is_class = "module" in node and node["class_name"] not in ("function", "__typespec__")
    return is_class and _get_package(node) not in {"keras", *_HUB_PACKAGES}


def _describe_unsupported_object(node: dict[str, Any]) -> str:
    class_name, config = node["class_name"], node.get("config")
    name = f" `{config['name']}`" if isinstance(config, dict) and "name" in config else ""
    if class_name in _WRAPPER_LAYERS:
        return f"the {class_name}{name}"
    if _is_custom_class(node):
        return f"the custom class `{class_name}`"
    if class_name == "function":
        try:
            keras.saving.deserialize_keras_object(node, safe_mode=True)
        except TypeError, ValueError:
            return f"the custom function `{config}`"
    values = config.values() if isinstance(config, dict) else ()
    has_lambda = any(isinstance(value, dict) and value.get("class_name") == "__lambda__" for value in values)
    return f"a Python lambda in the {class_name} layer{name}" if has_lambda else ""


def _create_replacement(default_class: type) -> type:
    return type("Replacement", (default_class,), {"from_config": classmethod(lambda cls, config: cls())})
