"""Property tests: nodes with generated attributes give ONNX Runtime's outputs."""

import math
import random

import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("onnxruntime")

from tests.support.onnx_models import assert_matches_onnx_runtime, build_node_model, create_array

pytestmark = pytest.mark.slow


def repeat_seeded(count):
    """Run a test with `count` seeds. Unlike Hypothesis's, its cases do not depend on the modules loaded."""
    return pytest.mark.parametrize(
        "generator", [random.Random(seed) for seed in range(count)], ids=range(count)
    )


def draw_integers(generator, low, high, count):
    return [generator.randint(low, high) for _ in range(count)]


def check_node(generator, op_type, x, constants=(), **attributes):
    dynamic_axes = generator.choice([(0,), range(x.ndim)])
    return assert_matches_onnx_runtime(
        build_node_model(op_type, x, constants, dynamic_axes, **attributes), x=x
    )


def draw_window(generator):
    """Return the spatial sizes of an input, and the attributes of a window that fits in it."""
    count = generator.choice([2, 1, 2, 3])
    kernel_shape, strides = draw_integers(generator, 1, 3, count), draw_integers(generator, 1, 3, count)
    attributes = {"kernel_shape": kernel_shape, "strides": strides}
    if auto_pad := generator.choice([None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"]):
        # With larger strides, ONNX Runtime crops where the specification gives a negative padding.
        attributes |= {"auto_pad": auto_pad, "strides": np.minimum(strides, kernel_shape).tolist()}
    else:
        attributes["pads"] = [generator.randint(0, size - 1) for size in kernel_shape * 2]
        attributes["dilations"] = draw_integers(generator, 1, generator.randint(1, 2), count)
    return draw_integers(generator, 5, 9, count), attributes


def assert_has_gradient(graph, x):
    tensor = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(tensor)
        output = graph({"x": tensor})["y_0"]
    for gradient in tape.gradient(output, [tensor, *graph.weights]):
        assert np.isfinite(tf.convert_to_tensor(gradient)).all()


@repeat_seeded(25)
def test_convolution(generator):
    sizes, attributes = draw_window(generator)
    group, input_width, output_width = draw_integers(generator, 1, 2, 3)
    kernel = create_array(group * output_width, input_width, *attributes["kernel_shape"], seed=1)
    bias = create_array(len(kernel), seed=2) if generator.randint(0, 1) else None
    x = create_array(2, group * input_width, *sizes)
    assert_has_gradient(check_node(generator, "Conv", x, [kernel, bias], group=group, **attributes), x)


@repeat_seeded(10)
def test_transposed_convolution(generator):
    sizes, attributes = draw_window(generator)
    attributes.pop("auto_pad", None)
    group = generator.randint(1, 2)
    kernel = create_array(group * 2, 3, *attributes["kernel_shape"], seed=1)
    attributes["output_padding"] = [generator.randint(0, stride - 1) for stride in attributes["strides"]]
    check_node(
        generator, "ConvTranspose", create_array(2, group * 2, *sizes), [kernel], group=group, **attributes
    )


@repeat_seeded(25)
def test_pooling(generator):
    op_type = generator.choice(["MaxPool", "AveragePool"])
    sizes, attributes = draw_window(generator)
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = generator.randint(0, 1)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = generator.randint(0, 1)
    x = create_array(2, 3, *sizes) - 2
    assert_has_gradient(check_node(generator, op_type, x, **attributes), x)


@repeat_seeded(25)
def test_slice(generator):
    x = create_array(*draw_integers(generator, 1, 5, 3))
    axes = [axis - generator.choice([0, 3]) for axis in generator.sample(range(3), generator.randint(1, 3))]
    bounds = [*range(-7, 8), 2**63 - 1, -(2**63), -(2**63) + 1]
    starts, ends = ([generator.choice(bounds) for _ in axes] for _ in range(2))
    steps = [generator.choice([1, -1, 2, -2, 3]) for _ in axes]
    # ONNX Runtime reads the largest end with a negative step as "to the start". The specification does not.
    ends = [min(end, 7) if step < 0 else end for step, end in zip(steps, ends, strict=True)]
    check_node(generator, "Slice", x, [starts, ends, axes, steps])


@repeat_seeded(25)
def test_reshape(generator):
    x = create_array(*draw_integers(generator, 1, 4, 4))
    factors, boundary = generator.sample(x.shape, 4), generator.randint(0, 4)
    shape = [*factors[:boundary], math.prod(factors[boundary:])]
    for axis, size in enumerate(shape[:4]):
        shape[axis] = 0 if size == x.shape[axis] and generator.randint(0, 1) else size
    if generator.randint(0, 1):
        shape[generator.randint(0, boundary)] = -1
    check_node(generator, "Reshape", x, [shape])


@repeat_seeded(25)
def test_pad(generator):
    mode = generator.choice(["constant", "reflect", "edge", "wrap"])
    pads = draw_integers(generator, -1 if mode == "constant" else 0, 2, 6)
    check_node(generator, "Pad", create_array(3, 4, 5), [pads, np.float32(1.5)], mode=mode)


@repeat_seeded(50)
def test_resize(generator):
    mode = generator.choice(["nearest", "linear", "cubic"])
    coordinate_modes = ["half_pixel", "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinate_mode = generator.choice(coordinate_modes + ["half_pixel_symmetric"] * (mode != "nearest"))
    x = create_array(2, 3, *draw_integers(generator, 2, 9, 2))
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinate_mode}
    if generator.randint(0, 1):
        constants = [None, None, [2, 3, *draw_integers(generator, 1, 14, 2)]]
    else:
        factors = [generator.choice([0.5, 0.6, 1.5, 2, 2.7, 3]) for _ in range(2)]
        constants = [None, np.float32([1, 1, *factors])]
    if mode == "nearest":
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        attributes["nearest_mode"] = generator.choice(roundings)
    if mode == "cubic":
        attributes["cubic_coeff_a"] = generator.choice([-0.75, -0.5])
        attributes["exclude_outside"] = generator.randint(0, 1)
    if mode != "nearest" and coordinate_mode == "half_pixel" and generator.randint(0, 1):
        assert_matches_onnx_runtime(
            build_node_model("Resize", x, constants, (), antialias=1, **attributes), x=x
        )
    else:
        check_node(generator, "Resize", x, constants, **attributes)


@pytest.mark.parametrize(
    ("op_type", "gate_count", "direction", "lengths", "attributes"),
    [
        ("LSTM", 4, "bidirectional", [5, 2, 0], {}),
        ("GRU", 3, "reverse", None, {"linear_before_reset": 1}),
        ("GRU", 3, "forward", [1, 5, 3], {}),
        ("RNN", 1, "bidirectional", None, {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_layers(op_type, gate_count, direction, lengths, attributes):
    count, x = 1 + (direction == "bidirectional"), create_array(5, 3, 2)
    shapes = (count, gate_count * 4, 2), (count, gate_count * 4, 4), (count, gate_count * 8)
    weights = [create_array(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    constants = [*weights, lengths and np.int32(lengths), create_array(count, 3, 4)]
    output_count = 2 + (op_type == "LSTM")
    model = build_node_model(
        op_type, x, constants, output_count=output_count, hidden_size=4, direction=direction, **attributes
    )
    assert_has_gradient(assert_matches_onnx_runtime(model, x=x), x)
