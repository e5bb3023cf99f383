"""Reads an ONNX file and its external data."""

from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from whyserve_server.errors import InvalidInput


def load_model(path: Path) -> onnx.ModelProto:
    """Return the model with its functions inlined and its weights in memory."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it has no graph outputs")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        # This refuses absolute locations, links, and locations outside the directory.
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidInput("INVALID_ONNX", f"{path.name} cannot be read as an ONNX model: {error}") from error
    return model
