"""Client-side helpers for TF-Serving's API, and a model that is not a classifier."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import model_service_pb2_grpc, predict_pb2, prediction_service_pb2_grpc

EXPLANATIONS = "whyserve/explanations"
ECHOED = (
    *("float16", "float32", "float64", "complex64", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


def write_calculator(version_directory, offset):
    """By default it adds `offset`. It also has a signature named after each type, which echoes its input."""
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x, a, b = (v1.placeholder(tf.float32, shape) for shape in ([None, 1], None, None))
        strings = v1.placeholder(tf.string)
        parts = {
            "serving_default": ({"x": x}, {"y": x + tf.Variable(float(offset))}),
            "two": ({"a": a, "b": b}, {"a2": 2 * a, "b2": 2 * b}),
            "defaults": ({"a": a, "b": b}, {"sum": a + b}),
            "total": ({"a": a}, {"total": tf.reduce_sum(a)}),
            "sizes": ({"a": a}, {"same": tf.identity(a), "shape": tf.shape(a)}),
            "square": ({"a": a}, {"square": tf.matmul(a, a)}),
            "to_half": ({"a": a}, {"half": tf.cast(a, tf.float16)}),
            "bytes": ({"x": strings}, {"y_bytes": tf.identity(strings)}),
        }
        for name in ECHOED:
            placeholder = v1.placeholder(name)
            parts[name] = {"x": placeholder}, {"y": tf.identity(placeholder)}
        signatures = {name: v1.saved_model.predict_signature_def(*tensors) for name, tensors in parts.items()}
        signatures["defaults"].defaults["b"].CopyFrom(tf.make_tensor_proto(10.0))
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(version_directory))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


@contextmanager
def connect_stubs(address):
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield SimpleNamespace(
            channel=channel,
            **vars(prediction_service_pb2_grpc.PredictionServiceStub(channel)),
            **vars(model_service_pb2_grpc.ModelServiceStub(channel)),
        )


def build_request(name, inputs, outputs=(), *, version=None, **spec):
    """Inputs are arrays, lists or TensorProtos."""
    spec |= {"name": name} | ({} if version is None else {"version": {"value": version}})
    tensors = {alias: tf.make_tensor_proto(value) for alias, value in inputs.items()}
    return predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, output_filter=outputs)


def parse_explanations(reply):
    return [json.loads(explanation) for explanation in reply.outputs[EXPLANATIONS].string_val]


def get_error_reasons(explained):
    """Return each explanation's error reason, or None."""
    return [explanation.get("error", {}).get("reason") for explanation in explained]


def capture_rpc_error(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()


def encode_tiny_texts(*texts):
    from tests.support.tiny_model import LENGTH, TOKENS

    rows = [[TOKENS.index(word) if word in TOKENS else 1 for word in text.split()] for text in texts]
    return np.array([row + [0] * (LENGTH - len(row)) for row in rows], np.int32)
