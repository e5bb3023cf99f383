"""A tiny text CNN whose predictions identify the version that made them."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

TOKENS = ["<pad>", "<unk>", "a", "good", "bad", "film", "not", "very", "dull", "plot", "and", "fun"]
LENGTH = 16
CONFIG = """\
classes = ["no", "yes", "maybe"]
[text]
vocabulary = "vocab.txt"
split = "whitespace"
unknown = "<unk>"
padding = "post"
truncating = "post"
"""


@functools.cache
def _generate_weights(seed):
    generator = np.random.default_rng(seed)
    shapes = [(len(TOKENS), 8), (2, 8, 10), (10,), (10, 3), (3,)]
    return [generator.normal(0, 0.4, shape).astype(np.float32) for shape in shapes]


def compute_probabilities(seed, text, tokens=TOKENS):
    """Return the class probabilities of the model with that seed, computed without TensorFlow."""
    embedding, kernel, bias, dense, dense_bias = _generate_weights(seed)
    ids = [tokens.index(word) if word in tokens else 1 for word in text.split()][:LENGTH]
    vectors = embedding[ids + [0] * (LENGTH - len(ids))]
    windows = vectors[:-1] @ kernel[0] + vectors[1:] @ kernel[1] + bias
    scores = np.exp(np.maximum(windows, 0).max(axis=0) @ dense + dense_bias)
    return scores / scores.sum()


def is_prediction_of(seed, text, response, tokens=TOKENS):
    return np.allclose(
        response.prediction.probabilities, compute_probabilities(seed, text, tokens), atol=1e-4
    )


def write_version(version_directory, seed, alias="ids", unused_row_count=0):
    """`unused_row_count` extra embedding rows give the model a real one's size."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        kernel, bias, dense, dense_bias = map(tf.Variable, _generate_weights(seed)[1:])
        embedding = tf.Variable(
            tf.pad(_generate_weights(seed)[0], [[0, unused_row_count], [0, 0]], constant_values=0.1)
        )
        ids = tf.compat.v1.placeholder(tf.int32, [None, LENGTH])
        windows = tf.nn.bias_add(tf.nn.conv1d(tf.gather(embedding, ids), kernel, 1, "VALID"), bias)
        scores = tf.nn.softmax(tf.nn.bias_add(tf.reduce_max(tf.nn.relu(windows), axis=1) @ dense, dense_bias))
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(
            session, str(version_directory), {alias: ids}, {"scores": scores}
        )


def publish_image_model(model_directory):
    """A network with one hidden layer, for the output of `generate_images`."""
    import tensorflow as tf

    generator = np.random.default_rng(0)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        layer = pixels = tf.compat.v1.placeholder(tf.float32, [None, 28, 28])
        layer = tf.reshape(layer, [-1, 784])
        for shape, activation in (((784, 32), tf.nn.relu), ((32, 4), tf.nn.softmax)):
            weights = generator.normal(0, 0.2, shape).astype(np.float32)
            layer = activation(
                tf.nn.bias_add(layer @ tf.Variable(weights - weights.mean(0)), tf.zeros(shape[1]))
            )
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(
            session, str(model_directory / "1"), {"x": pixels}, {"scores": layer}
        )
    (model_directory / "whyserve.toml").write_text("[image]\npixels = [0, 1]\n")


def generate_images(count, seed=0):
    """Each has 16 squares of random grey."""
    squares = np.random.default_rng(seed).integers(0, 256, (count, 4, 4), np.uint8)
    return squares.repeat(7, axis=1).repeat(7, axis=2)


def write_config(model_directory):
    model_directory.mkdir(parents=True, exist_ok=True)
    (model_directory / "vocab.txt").write_text("\n".join(TOKENS) + "\n")
    (model_directory / "whyserve.toml").write_text(CONFIG)


def publish_version(model_directory, version, seed=None, **options):
    """Add a version atomically. `seed` defaults to `version`."""
    if not model_directory.exists():
        write_config(model_directory)
    staging_directory = Path(tempfile.mkdtemp(prefix="draft-", dir=model_directory))
    write_version(staging_directory / "model", version if seed is None else seed, **options)
    (staging_directory / "model").rename(model_directory / str(version))
    shutil.rmtree(staging_directory)
