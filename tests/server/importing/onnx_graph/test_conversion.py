import ast
import inspect
import textwrap

import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("onnxruntime")

import onnx

from tests.support.onnx_models import (
    assert_matches_onnx_runtime,
    build_node_model,
    create_array,
    parse_model,
    run_onnx_runtime,
)
from whyserve_server.errors import ServiceError
from whyserve_server.importing.onnx_graph import ConvertedGraph, convert_onnx
from whyserve_server.importing.onnx_graph.rules import RULES

DENSE = "dense (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, kernel) }"


def convert_model(model, directory):
    (path := directory / "model.onnx").write_bytes(model.SerializeToString())
    return convert_onnx(path)


def get_error(model, directory, reason):
    with pytest.raises(ServiceError) as error:
        convert_model(model, directory)
    assert error.value.reason == reason
    return error.value.message


def list_op_types(graph):
    function = tf.function(graph, autograph=False).get_concrete_function(graph.input_specs)
    return [node.op for inner in function.graph.as_graph_def().library.function for node in inner.node_def]


def test_every_unsupported_feature_is_named_in_one_error(tmp_path):
    model = parse_model("""graph (float[N, 1, 4, 4] x, int64[1] axes) => (float[N] y, float[N] z) {
        a = com.example.Relu(x)
        b = Det(a)
        c = Relu <slope = 2.0> (b)
        d = Resize <coordinate_transformation_mode = "tf_crop_and_resize"> (c)
        y = LSTM <clip = 1.0> (d, d, d)
        z = ReduceSum(x, axes)
    }""")
    model.graph.input[1].type.tensor_type.shape.dim.pop()
    message = get_error(model, tmp_path, "UNSUPPORTED_ONNX")
    for expected in (
        "op Relu of domain com.example",
        "op Det (`b`)",
        "Relu with attribute `slope`",
        "coordinate_transformation_mode='tf_crop_and_resize'",
        "LSTM with attribute `clip`",
        "ReduceSum with a non-constant `axes`",
    ):
        assert expected in message


def test_rules_read_or_restrict_every_parameter():
    for rule in {rule for rule in RULES.values() if rule.__name__ != "<lambda>"}:
        tree = ast.parse(textwrap.dedent(inspect.getsource(rule)))
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name, parameter in inspect.signature(rule).parameters.items():
            assert name in names or "Literal" in str(parameter.annotation), (rule.__name__, name)


def test_unused_nodes_and_outputs_are_not_refused():
    model = parse_model("graph (float[N, 2, 2] x) => (float[N, 2, 2] y) { y, mask = Dropout(x) z = Det(x) }")
    assert_matches_onnx_runtime(model, x=create_array(3, 2, 2))


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ServiceError, match=r"model\.onnx cannot be read") as error:
        convert_onnx(path)
    assert error.value.reason == "INVALID_ONNX"


def test_input_shapes_replace_the_declared_ones(tmp_path):
    onnx.save(
        build_node_model("Relu", create_array(1, 3), dynamic_axes=(0, 1)), path := tmp_path / "model.onnx"
    )
    assert convert_onnx(path, {"x": [None, 3]}).input_specs["x"].shape.as_list() == [None, 3]


def test_an_invalid_node_is_named(tmp_path):
    assert "MatMul" in get_error(parse_model(DENSE, kernel=create_array(5, 2)), tmp_path, "INVALID_ONNX")


@pytest.mark.parametrize(
    "location", ["inside.bin", "../outside.bin", "{root}/outside.bin", "link.bin", "up/outside.bin"]
)
def test_external_data_is_read_only_from_the_model_directory(tmp_path, location):
    kernel, directory = create_array(4, 2), tmp_path / "model"
    directory.mkdir()
    for path in (directory / "inside.bin", tmp_path / "outside.bin"):
        path.write_bytes(kernel.tobytes())
    (directory / "link.bin").symlink_to(tmp_path / "outside.bin")
    (directory / "up").symlink_to(tmp_path)
    model = parse_model(DENSE, kernel=kernel)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location.format(root=tmp_path))
    if location == "inside.bin":
        np.testing.assert_array_equal(convert_model(model, directory).weights[0], kernel)
    else:
        get_error(model, directory, "INVALID_ONNX")


def test_a_fixed_batch_of_one_becomes_dynamic(tmp_path):
    model = parse_model(
        """graph (float[1, 3, 4] x) => (float[1, 16] y) {
            tokens = Concat <axis = 1> (class_token, x)
            time_major = Transpose <perm = [1, 0, 2]> (tokens)
            rows = Reshape(time_major, row_shape)
            projected = MatMul(rows, kernel)
            restored = Reshape(projected, time_major_shape)
            batch_major = Transpose <perm = [1, 0, 2]> (restored)
            y = Reshape(batch_major, flat_shape)
        }""",
        class_token=create_array(1, 1, 4),
        kernel=create_array(4, 4),
        row_shape=[4, 4],
        time_major_shape=[4, 1, 4],
        flat_shape=[1, -1],
    )
    graph, x = convert_model(model, tmp_path), create_array(5, 3, 4)
    assert graph.input_specs["x"].shape.as_list() == [None, 3, 4]
    expected = np.concatenate([run_onnx_runtime(model, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(graph({"x": x})["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "indices"),
    [
        ("flat = Reshape(x, flat_shape) y = Gather(flat, indices)", [[2, 0]]),
        ("y = GatherND(x, indices)", [[[0, 2], [0, 0]]]),
    ],
)
def test_a_fixed_batch_index_selects_each_example(tmp_path, nodes, indices):
    text = f"graph (float[1, 3] x) => (float[1, 2] y) {{ {nodes} }}"
    graph, x = convert_model(parse_model(text, flat_shape=[3], indices=indices), tmp_path), create_array(4, 3)
    np.testing.assert_array_equal(graph({"x": x})["y"], x[:, [2, 0]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(float[1, 4] x) => (float[1, 4] y) { m = ReduceMean(x) y = Sub(x, m) }", "depends on the rest"),
        ("(float[1, 4] x) => (float[4, 1] y) { y = Transpose(x) }", "has shape (4, 3)"),
        ("(float[8, 4] x) => (float[8, 4] y) { y = Relu(x) }", "`x` has shape (8, 4)"),
    ],
)
def test_other_fixed_batches_are_refused(tmp_path, text, expected):
    assert expected in get_error(parse_model(f"graph {text}"), tmp_path, "FIXED_BATCH_SIZE")


def test_a_residual_block_stays_channels_last():
    model = parse_model(
        """graph (float[N, 3, 6, 6] x) => (float[N, 2] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, kernel)
            b = BatchNormalization(a, vector, vector, vector, vector)
            c = Relu(b)
            d = Conv <group = 4> (c, depthwise)
            e = Add(c, d)
            f = Concat <axis = 1> (e, c)
            g = GlobalAveragePool(f)
            h = Flatten(g)
            y = Gemm <transB = 1> (h, dense, bias)
        }""",
        kernel=create_array(4, 3, 3, 3),
        vector=np.float32([1, 2, 3, 4]),
        depthwise=create_array(4, 1, 1, 1),
        dense=create_array(2, 8),
        bias=create_array(2),
    )
    graph = assert_matches_onnx_runtime(model, x=create_array(2, 3, 6, 6))
    assert list_op_types(graph).count("Transpose") == 1
    assert {(3, 3, 3, 4), (8, 2)} < {tuple(weight.shape) for weight in graph.weights}


def test_shape_arithmetic_and_conditionals_keep_static_sizes():
    model = parse_model(
        """graph (float[N, S, 6] x) => (float[N, S, 3, 2] y) {
            shape = Shape(x)
            leading, width = Split(shape, split)
            half = Div(width, two)
            target = Concat <axis = 0> (leading, half, two)
            is_even = Equal(half, three)
            y = If(is_even) <
                then_branch = even () => (float[N, S, 3, 2] heads) { heads = Reshape(x, target) },
                else_branch = odd () => (float[N, S, 6] same) { same = Identity(x) }>
        }""",
        split=[2, 1],
        two=[2],
        three=[3],
    )
    graph = assert_matches_onnx_runtime(model, x=create_array(2, 5, 6))
    function = tf.function(graph, autograph=False).get_concrete_function(graph.input_specs)
    assert function.structured_outputs["y"].shape.as_list() == [None, None, 3, 2]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Softmax", {"axis": 1}),
        ("Squeeze", {"axes": [2]}),
        ("Clip", {"min": -0.5}),
        ("Pad", {"pads": [0, 1, 0, 2, 0, 0, 1, 0], "value": 2.0}),
        ("Slice", {"starts": [1], "ends": [9], "axes": [1]}),
        ("ReduceMean", {"axes": [1, 3], "keepdims": 0}),
    ],
)
def test_the_forms_of_older_opsets(op_type, attributes):
    x = create_array(2, 3, 1, 4)
    assert_matches_onnx_runtime(build_node_model(op_type, x, opset=9, **attributes), x=x)


def test_batch_statistics_are_supported_only_on_weights(tmp_path):
    text = """graph (float[N, 2, 3] x) => (float[N, 2, 3] y) {
        standardized, mean, variance = BatchNormalization <training_mode = 1> (%s, gain, bias, zeros, ones)
        y = Mul(x, standardized)
    }"""
    weights = {"kernel": create_array(1, 2, 3), "gain": np.float32([1, 2]), "bias": np.float32([3, 4])}
    weights |= {"zeros": np.zeros(2, np.float32), "ones": np.ones(2, np.float32)}
    assert_matches_onnx_runtime(parse_model(text % "kernel", **weights), x=create_array(4, 2, 3))
    assert "training_mode=1" in get_error(parse_model(text % "x", **weights), tmp_path, "UNSUPPORTED_ONNX")


def test_an_embedding_index_out_of_range_fails():
    text = "graph (int64[N] x) => (float[N, 2] y) { y = Gather(table, x) }"
    graph = assert_matches_onnx_runtime(parse_model(text, table=create_array(3, 2)), x=np.array([-3, 2]))
    for index in (3, -4):
        with pytest.raises(tf.errors.InvalidArgumentError):
            graph({"x": np.array([index])})


def test_a_quotient_of_positions_is_rounded_exactly():
    text = """graph (int64[N] x) => (float[N] y) {
        positions = Cast <to = 1> (x) distances = Abs(positions)
        quotients = Div(distances, size) y = Floor(quotients)
    }"""
    # In float32, 41 * (1 / 41) is below 1.
    assert_matches_onnx_runtime(parse_model(text, size=np.float32(41)), x=np.arange(0, 4100, 41))


def test_float16_sums_do_not_overflow():
    x = np.full((1, 4096), 100, np.float16)
    assert ConvertedGraph(build_node_model("ReduceMean", x))({"x": x})["y_0"].numpy().item() == 100
