import keras
import numpy as np
import pytest
import tensorflow as tf

from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense, forward
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.dense_head import read_dense_head
from whyserve_server.graph.edits.dense_ops import apply_activation
from whyserve_server.graph.edits.dense_swap import DenseSwap
from whyserve_server.graph.edits.writer import write_saved_model
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.model_files import copy_assets

pytestmark = pytest.mark.slow

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
IMAGES = RNG.random((6, 4, 4, 1), "f")
SPEC = tf.TensorSpec([None, 4, 4, 1], name="image")
WEIGHTS = [RNG.normal(size=shape).astype("f") for shape in [(16, 8), (8,), (8, 3), (3,)]]


def build_swap(model):
    return DenseSwap(model.graph, model.signature, model.layers[0].name, read_dense_head(model.graph)[-2:])


def prune_half(source, target, images=IMAGES):
    """Export the model with every second feature unit. Return it and its expected logits."""
    model = load_model("model", 1, source)
    swap = build_swap(model)
    layer, above, *rest = swap.layers
    kept_units = range(0, len(layer.bias), 2)
    layers = [layer.select_units(kept_units), Dense(above.weights[::2], above.bias, above.activation), *rest]
    write_saved_model(swap.servable, swap.build_edit(layers), target)
    copy_assets(model, target)
    pruned = load_model("model", 1, target)

    assert pruned.servable.signatures == model.servable.signatures
    assert [(pruned_layer.name, pruned_layer.unit_count) for pruned_layer in pruned.layers[:1]] == [
        (model.layers[0].name, len(kept_units))
    ]
    assert build_swap(pruned).original_parameter_count == swap.count_model_parameters(layers)
    assert swap.count_model_parameters(layers) < swap.original_parameter_count
    (entry,) = model.graph.inputs.values()
    return pruned, forward(layers, model.graph.run(swap.inputs, {entry: images}))


def test_a_keras_cnn_with_batch_norm_keeps_both_signatures_and_can_be_pruned_again(tmp_path):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4, 4, 1), name="image"),
            *(layers.Conv2D(3, 2, activation="relu"), layers.BatchNormalization(), layers.Flatten()),
            *(layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.LeakyReLU(0.1)),
            *(layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3, "softmax")),
        ]
    )
    model.set_weights(
        [
            RNG.uniform(0.2, 1, array.shape) * (1 if array.ndim == 1 else RNG.normal(size=array.shape))
            for array in model.get_weights()
        ]
    )
    model.export(tmp_path / "1", verbose=False)
    for source, target in ("12", "23"):
        pruned, logits = prune_half(tmp_path / source, tmp_path / target)
        eager = tf.saved_model.load(tmp_path / target)
        for name in ("serve", "serving_default"):
            np.testing.assert_allclose(
                pruned.servable.predict(name, "output_0", {"image": IMAGES}), tf.nn.softmax(logits), atol=1e-5
            )
            np.testing.assert_allclose(
                eager.signatures[name](image=IMAGES)["output_0"], tf.nn.softmax(logits), atol=1e-5
            )


class Network(tf.Module):
    def __init__(self):
        self.weights = [tf.Variable(array) for array in WEIGHTS]

    def compute_units(self, image):
        return tf.nn.relu(tf.reshape(image, [-1, 16]) @ self.weights[0] + self.weights[1])

    def compute_logits(self, image):
        return self.compute_units(image) @ self.weights[2] + self.weights[3]


def test_class_names_from_an_asset_and_a_signature_that_decodes_files_follow_the_new_layers(tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog\nfox\n")
    network = Network()
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "names.txt"), tf.int64, -1, tf.string, -2)
    network.names = tf.lookup.StaticHashTable(lines, "")

    def predict_outputs(image):
        logits = network.compute_logits(image)
        return {"scores": tf.nn.softmax(logits), "name": network.names.lookup(tf.argmax(logits, 1))}

    def predict_files(files):
        return predict_outputs(
            tf.map_fn(
                lambda file: tf.io.parse_tensor(file, tf.float32), files, fn_output_signature=tf.float32
            )
        )

    signatures = {
        "serving_default": tf.function(predict_outputs).get_concrete_function(SPEC),
        "files": tf.function(predict_files).get_concrete_function(tf.TensorSpec([None], tf.string)),
    }
    tf.saved_model.save(network, tmp_path / "1", signatures)
    (tmp_path / "names.txt").unlink()
    pruned, logits = prune_half(tmp_path / "1", tmp_path / "2")

    names = [[b"cat", b"dog", b"fox"][index] for index in logits.argmax(1)]
    files = np.array([tf.io.serialize_tensor(image).numpy() for image in IMAGES], object)
    assert pruned.servable.predict("files", "name", {"files": files}).tolist() == names
    np.testing.assert_allclose(
        pruned.servable.predict("files", "scores", {"files": files}), tf.nn.softmax(logits), atol=1e-5
    )
    eager = tf.saved_model.load(tmp_path / "2")
    assert eager.signatures["serving_default"](image=IMAGES)["name"].numpy().tolist() == names


def test_an_output_that_gives_the_units_themselves_is_refused_by_name(tmp_path):
    network = Network()
    signatures = {
        "serving_default": tf.function(network.compute_logits).get_concrete_function(SPEC),
        "embed": tf.function(lambda image: {"units": network.compute_units(image)}).get_concrete_function(
            SPEC
        ),
    }
    tf.saved_model.save(network, tmp_path / "1", signatures)
    with pytest.raises(UnusableModel, match="`units` of signature `embed`"):
        prune_half(tmp_path / "1", tmp_path / "2")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tf1_graph_with_a_dropout_feed(tmp_path, frozen):
    with tf.Graph().as_default(), v1.Session() as session:
        image, keep = v1.placeholder(tf.float32, SPEC.shape, "x"), v1.placeholder(tf.float32, [], "keep")
        w = [tf.constant(array) if frozen else v1.Variable(array, use_resource=False) for array in WEIGHTS]
        with tf.name_scope("hidden"):
            units = tf.tanh(tf.matmul(tf.reshape(image, [-1, 16]), w[0]) + w[1])
        scores = tf.sigmoid(tf.matmul(tf.nn.dropout(units, 1 - keep), w[2]) + w[3])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "1"), {"x": image, "keep": keep}, {"y": scores})
    (tmp_path / "whyserve.toml").write_text("[feeds]\nkeep = 1.0\n")
    pruned, logits = prune_half(tmp_path / "1", tmp_path / "elsewhere" / "1")
    np.testing.assert_allclose(pruned.predict({"x": IMAGES}), tf.sigmoid(logits), atol=1e-5)


@pytest.mark.parametrize("name", ["mnist_relu_mlp", "mnist_sigmoid_mlp", "fashion_cnn", "cifar_cnn"])
def test_published_models(shared, tmp_path, name):
    source = next((shared / "models" / name).glob("[0-9]*"))
    ((alias, spec),) = load_model(name, 1, source).signature.inputs.items()
    images = RNG.random((3, *spec.shape[1:]), "f")
    pruned, logits = prune_half(source, tmp_path / "1", images)
    np.testing.assert_allclose(
        pruned.scoring.to_probabilities(pruned.predict({alias: images})), tf.nn.softmax(logits), atol=1e-4
    )


def test_every_activation_is_written_as_it_is_computed():
    pre_activations = np.linspace(-7, 7, 29, dtype="f")
    for function in ActivationType:
        activation = Activation(function, 0.3)
        np.testing.assert_allclose(
            apply_activation(activation, tf.constant(pre_activations)),
            activation(pre_activations),
            rtol=1e-4,
            atol=1e-5,
        )
