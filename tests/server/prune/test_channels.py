"""Pruning any units must equal zeroing their consumers' weights, in every signature."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from whyserve_explainers.pruning.dependency_graph import is_kept
from whyserve_server.classifier.config import ModelConfig
from whyserve_server.classifier.signature_selection import select_signature
from whyserve_server.graph.channels.groups import analyze_channels
from whyserve_server.graph.channels.pruned_graph import build_pruned_model
from whyserve_server.graph.edits.nodes import count_parameters
from whyserve_server.graph.edits.writer import write_saved_model
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.training.student import open_student

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((5, 8, 8, 2), "f")
SPEC = tf.TensorSpec([None, 8, 8, 2], name="x")


def sample_weight(*shape):
    return RANDOM.normal(size=shape).astype("f") / 2


def open_model(directory):
    servable = Servable(directory)
    graph = InlinedGraph(servable, select_signature(servable.signatures, ModelConfig()))
    batches = [graph.build_feeds({"x": IMAGES[:rows]}) for rows in (2, 3)]
    graph.example = batches[0]
    return servable, analyze_channels(graph, graph.output, batches)


def predict_all_outputs(servable, channels, network, directory):
    write_saved_model(servable, build_pruned_model(channels, network), directory)
    written = Servable(directory)
    assert written.signatures == servable.signatures
    return [
        written.predict(key, alias, {"x": IMAGES})
        for key, entry in written.signatures.items()
        for alias in entry.outputs
    ]


def prune_randomly(directory):
    """Return the layer widths and the reasons for skipped layers. The pruned model goes to `pruned`."""
    servable, channels = open_model(directory / "1")
    original = channels.original
    keep_mask, zeroed = (
        original.keep_mask.copy(),
        {name: value.copy() for name, value in original.weights.items()},
    )
    for layer, width in enumerate(original.widths):
        keep_mask[RANDOM.choice(original.get_layer_units(layer), max(1, width // 3), replace=False)] = False
    for consumer in original.dependencies.consumers:
        value = zeroed[consumer.weight]
        features = value.reshape(int(np.prod(value.shape[: consumer.axis])), len(consumer.units), -1)
        features[:, ~is_kept(keep_mask, consumer.units)] = 0
    narrow = original.slice_weights(keep_mask)
    actual = predict_all_outputs(servable, channels, narrow, directory / "pruned")
    expected = predict_all_outputs(
        servable, channels, replace(original, weights=zeroed), directory / "zeroed"
    )
    for entry, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(entry, other, atol=1e-4, rtol=1e-4)
    assert np.ptp(actual[0], axis=0).max() > 1e-3 and narrow.parameter_count < original.parameter_count
    return original.widths.tolist(), [entry.reason for entry in channels.skipped_layers]


def build_convolutional(layers, x):
    x = layers.BatchNormalization()(layers.Conv2D(6, 3, padding="same", activation="swish")(x))
    wide = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(
        layers.Conv2D(9, 1, activation="relu")(x)
    )
    squeezed = layers.Dense(4, "tanh")(layers.GlobalAveragePooling2D()(wide))
    wide = layers.Multiply()([wide, layers.Reshape((1, 1, 18))(layers.Dense(18, "sigmoid")(squeezed))])
    x = layers.MaxPooling2D()(layers.Add()([x, layers.Conv2D(6, 1)(wide)]))
    x = layers.Concatenate()([x, layers.Conv2D(5, 2, dilation_rate=2)(layers.ZeroPadding2D()(x))])
    return layers.Dense(7, "gelu")(layers.Dropout(0.5)(layers.Flatten()(x)))


def build_one_dimensional(layers, x):
    x = layers.Reshape((8, 16))(x)
    pooled = [
        layers.GlobalMaxPooling1D()(layers.Conv1D(3 + size, size, activation="relu")(x)) for size in (2, 3)
    ]
    return layers.Concatenate()([*pooled, layers.GlobalAveragePooling1D()(x)])


def build_transformer(layers, x):
    x = layers.Dense(12)(layers.Reshape((8, 16))(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 3)(x, x))
    return layers.LayerNormalization()(x + layers.Dense(12)(layers.Dense(20, "gelu")(x)))[:, 0]


def build_recurrent(layers, x):
    x = layers.LSTM(4)(layers.Dense(5)(layers.Reshape((8, 16))(x)))
    return layers.Dense(6, "relu")(x)


@pytest.mark.parametrize("library", [keras, pytest.param(tf_keras, marks=pytest.mark.slow)], ids=["3", "2"])
@pytest.mark.parametrize(
    ("body", "widths", "expected_reasons"),
    [
        (build_convolutional, [6, 9, 4, 5, 7], []),
        (build_one_dimensional, [5, 6], []),
        (build_transformer, [4, 20], ["mixes its channels"]),
        pytest.param(build_recurrent, [6], ["cannot be retrained"], marks=pytest.mark.slow),
    ],
)
def test_keras_models(tmp_path, library, body, widths, expected_reasons):
    library.utils.set_random_seed(0)
    x = library.Input(SPEC.shape[1:], name="x")
    model = library.Model(x, library.layers.Dense(3)(body(library.layers, x)))
    model.set_weights(
        [
            value + RANDOM.uniform(0, 0.3) * RANDOM.random(value.shape) / value.ndim**2
            for value in model.get_weights()
        ]
    )
    model.export(tmp_path / "1", verbose=False) if library is keras else model.save(tmp_path / "1")
    actual_widths, reasons = prune_randomly(tmp_path)
    assert sorted(actual_widths) == sorted(widths)
    assert all(any(words in reason for reason in reasons) for words in expected_reasons)
    assert bool(reasons) == bool(expected_reasons)


def save_model(directory, functions, module=None):
    signatures = {
        key: tf.function(entry, autograph=False).get_concrete_function(SPEC)
        for key, entry in functions.items()
    }
    tf.saved_model.save(module or tf.Module(), directory / "1", signatures)


def test_fused_heads_held_in_constants_by_two_signatures_can_be_pruned_twice(tmp_path):
    fused, out, head = sample_weight(16, 36), sample_weight(12, 5), sample_weight(5, 3)

    def compute_scores(x):
        rows = tf.shape(x)[0]
        parts = tf.split(tf.reshape(x, [rows, 8, 16]) @ fused, 3, axis=2)
        q, k, v = (tf.transpose(tf.reshape(entry, [rows, -1, 6, 2]), [0, 2, 1, 3]) for entry in parts)
        mixed = tf.transpose(tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v, [0, 2, 1, 3])
        return tf.tanh(tf.reshape(mixed, [rows, -1, 12]) @ out)[..., 0, :] @ head

    save_model(
        tmp_path,
        {"serving_default": compute_scores, "probabilities": lambda x: tf.nn.softmax(compute_scores(x))},
    )
    assert prune_randomly(tmp_path) == ([6, 5], [])
    (tmp_path / "again").mkdir()
    (tmp_path / "pruned").rename(tmp_path / "again/1")
    assert prune_randomly(tmp_path / "again") == ([4, 4], [])


@pytest.mark.parametrize(
    ("unsupported_op", "words"),
    [
        (lambda x: tf.cumsum(x, -1), "Cumsum `"),
        (lambda x: tf.nn.l2_normalize(x, -1), "mixes its channels"),
        (lambda x: x[..., ::-1], "selects a subset"),
        (lambda x: tf.nn.conv2d(x, sample_weight(1, 1, 3, 6), 1, "SAME"), "in groups"),
    ],
)
def test_unsupported_ops_are_skipped_with_a_reason(tmp_path, unsupported_op, words):
    def compute_scores(x):
        x = unsupported_op(tf.nn.conv2d(x, sample_weight(1, 1, 2, 6), 1, "SAME"))
        return tf.reduce_mean(
            tf.nn.relu(tf.nn.conv2d(x, sample_weight(1, 1, 6, 7), 1, "SAME")), [1, 2]
        ) @ sample_weight(7, 3)

    save_model(tmp_path, {"serving_default": compute_scores})
    widths, reasons = prune_randomly(tmp_path)
    assert widths == [7] and words in reasons[0]


def test_another_output_keeps_all_that_it_uses_exactly_as_it_is(tmp_path):
    module = tf.Module()
    module.weights = first, second, third = [
        tf.Variable(sample_weight(*shape)) for shape in [(128, 5), (5, 6), (6, 3)]
    ]

    def compute_units(x):
        return tf.tanh(tf.reshape(x, [-1, 128]) @ first)

    save_model(
        tmp_path,
        {"serving_default": lambda x: tf.tanh(compute_units(x) @ second) @ third, "embed": compute_units},
        module,
    )
    widths, (reason,) = prune_randomly(tmp_path)
    assert widths == [6] and "signature `embed`" in reason
    before, after = (
        Servable(tmp_path / value).predict("embed", "output_0", {"x": IMAGES}) for value in ("1", "pruned")
    )
    assert np.array_equal(before, after)


def test_a_tf1_graph_with_cached_shapes(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, SPEC.shape, "x")
        kernel, dense = (
            v1.Variable(sample_weight(*shape), use_resource=False) for shape in [(3, 3, 2, 6), (216, 3)]
        )
        scores = tf.reshape(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "VALID")), [-1, 216]) @ dense
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "1"), {"x": x}, {"y": scores})
    assert prune_randomly(tmp_path) == ([6], [])
    assert count_parameters(open_model(tmp_path / "pruned")[1].region.copies.nodes) == (18 + 108) * 4


def test_a_table_whose_entries_are_in_the_checkpoint_keeps_them(tmp_path):
    module, first, second = tf.Module(), sample_weight(128, 6), sample_weight(6, 3)
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "lost")
    module.table.insert(tf.range(3, dtype=tf.int64), ["cat", "dog", "fox"])

    def compute_scores(x):
        return tf.tanh(tf.reshape(x, [-1, 128]) @ first) @ second

    save_model(
        tmp_path,
        {
            "serving_default": compute_scores,
            "name": lambda x: module.table.lookup(tf.argmax(compute_scores(x), 1)),
        },
        module,
    )
    servable, channels = open_model(tmp_path / "1")
    names = servable.predict("name", "output_0", {"x": IMAGES}).tolist()
    assert names in [
        entry.tolist()
        for entry in predict_all_outputs(servable, channels, channels.original, tmp_path / "pruned")
    ]
    eager = tf.saved_model.load(tmp_path / "pruned")
    assert eager.signatures["name"](x=IMAGES)["output_0"].numpy().tolist() == names != [b"lost"] * 5


def test_a_narrow_strided_shortcut_has_the_right_gradient(tmp_path):
    first, shortcut, head = sample_weight(1, 1, 2, 14), sample_weight(1, 1, 14, 32), sample_weight(32, 3)

    def compute_scores(x):
        return (
            tf.reduce_sum(tf.nn.conv2d(tf.nn.conv2d(x, first, 1, "SAME"), shortcut, 2, "SAME"), [1, 2]) @ head
        )

    save_model(tmp_path, {"serving_default": compute_scores})
    _, channels = open_model(tmp_path / "1")
    images = np.tile(IMAGES, (25, 1, 1, 1))
    with open_student(channels, channels.original) as student:
        variable = student.variables[channels.original.dependencies.consumers[0].weight]
        (gradient,) = student.make_function(tf.gradients(student.output, variable))(images)
    read = (images[:, ::2, ::2] @ first[0, 0]).sum((0, 1, 2))
    np.testing.assert_allclose(gradient[0, 0], np.outer(read, head.sum(1)), rtol=1e-3, atol=1e-2)
