"""The only module that uses private TensorFlow APIs. Check it first when upgrading TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModelProto
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.loader_impl import SavedModelLoader, parse_saved_model

__all__ = [
    "AssetFileDef",
    "DataType",
    "SavedModelProto",
    "function_def_to_graph_def",
    "get_gradient_function",
    "parse_saved_model",
]


def is_op_registered(op_type: str) -> bool:
    return op_def_registry.get(op_type) is not None


def get_function_def(graph: tf.Graph, name: str) -> Any:
    # Outside a graph, this would register the name for the process, and clash with other models.
    with graph.as_default():
        return graph._get_function(name).cached_definition


def compact_loader(loader: SavedModelLoader) -> None:
    """Reparse the loader's proto, as the loaded graph would otherwise pin the memory of deleted fields."""
    loader._saved_model = SavedModelProto.FromString(loader.saved_model.SerializeToString())


def make_callable(
    session: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str] = ()
) -> Callable[..., list[np.ndarray]]:
    """Return a function from the values of the tensors named in `feeds` to those in `fetches`.

    The public `Session.make_callable` checks shapes, which TF-Serving does not. It also resolves the feeds
    at every call, which doubles the step time of a small network.
    """
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches, target=targets))


def run_session(
    session: Any, fetches: Sequence[str], feeds: Mapping[str, np.ndarray], options: Any, metadata: Any
) -> list[np.ndarray]:
    """Like `Session.run` with RunOptions and an optional RunMetadata, but without its shape checks."""

    def get_output(name: str) -> Any:
        return session.graph.as_graph_element(name)._as_tf_output()

    options_buffer = pywrap_tf_session.TF_NewBufferFromString(options.SerializeToString())
    metadata_buffer = pywrap_tf_session.TF_NewBuffer()
    try:
        inputs = {get_output(name): value for name, value in feeds.items()}
        outputs = session._call_tf_sessionrun(
            options_buffer, inputs, list(map(get_output, fetches)), [], metadata_buffer
        )
        if metadata is not None:
            metadata.ParseFromString(pywrap_tf_session.TF_GetBuffer(metadata_buffer))
        return outputs
    finally:
        pywrap_tf_session.TF_DeleteBuffer(options_buffer)
        pywrap_tf_session.TF_DeleteBuffer(metadata_buffer)


def create_eager_variable(value: np.ndarray, name: str) -> tf.Variable:
    """Create a variable while a function is traced. `tf.Variable` would make it trace a second time."""
    with tf.init_scope(), tf.name_scope(""):
        return ResourceVariable(value, name=name)
