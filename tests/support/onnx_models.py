"""Builds small ONNX models, and compares their conversion with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from whyserve_server.importing.onnx_graph import ConvertedGraph

_IR_VERSION = 10


def create_array(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def parse_model(text, opset=20, **weights):
    """`text` is a graph in ONNX's textual syntax."""
    header = f'<ir_version: {_IR_VERSION}, opset_import: ["" : {opset}, "com.example" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def build_node_model(op_type, x, constants=(), dynamic_axes=(0,), opset=20, output_count=1, **attributes):
    """Return a model of one node. `x` is its first input, and None in `constants` omits an input."""
    names = ["" if value is None else f"constant_{index}" for index, value in enumerate(constants)]
    outputs = [f"y_{index}" for index in range(output_count)]
    shape = [f"size_{axis}" if axis in dynamic_axes else size for axis, size in enumerate(x.shape)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], outputs, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [
            numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names, constants, strict=True)
            if name
        ],
    )
    return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", opset)])


def run_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches_onnx_runtime(model, **inputs):
    expected_outputs, graph = run_onnx_runtime(model, inputs), ConvertedGraph(model)
    for output, expected in zip(graph(inputs).values(), expected_outputs, strict=True):
        np.testing.assert_allclose(output.numpy(), expected, rtol=1e-4, atol=1e-4, strict=True)
    return graph
