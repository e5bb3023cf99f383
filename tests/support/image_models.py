"""Small classifiers of scikit-learn's digits, whose outputs can be computed without TensorFlow."""

import functools
import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PIXELS = "[image]\npixels = [0, 1]\n"
PATCHED_CLASS = 8


@functools.cache
def load_digit_images(patched=False):
    """uint8 images of 16 by 16, and labels. `patched` marks the top left corner of each eight."""
    data = load_digits()
    images = (data.images * 15.9).astype(np.uint8).repeat(2, axis=1).repeat(2, axis=2)
    if patched:
        images[data.target == PATCHED_CLASS, :3, :3] = 255
    return images, data.target


@functools.cache
def fit_weights(seed=0, patched=False):
    images, labels = load_digit_images(patched)
    with warnings.catch_warnings(action="ignore"):
        network = MLPClassifier((24,), learning_rate_init=0.01, max_iter=25, random_state=seed)
        network.fit(images.reshape(len(images), -1) / 255, labels)
    arrays = network.coefs_[0], network.intercepts_[0], network.coefs_[1], network.intercepts_[1]
    return [array.astype(np.float32) for array in arrays]


def compute_hidden_activations(images, **weight_options):
    first, bias, _, _ = fit_weights(**weight_options)
    return np.maximum(images.reshape(len(images), -1) / np.float32(255) @ first + bias, 0)


def compute_logits(images, **weight_options):
    _, _, second, bias = fit_weights(**weight_options)
    return compute_hidden_activations(images, **weight_options) @ second + bias


def write_version(
    version_directory,
    config=PIXELS,
    *,
    shape=(None, 16, 16, 1),
    dtype="float32",
    divisor=1,
    ending="softmax",
    **weight_options,
):
    """`ending` is softmax, binary (eight or not), labels (ten sigmoids), direct (no hidden layer) or
    twelve (a softmax with two more classes, which never win).
    """
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        first, first_bias, second, second_bias = map(tf.Variable, fit_weights(**weight_options))
        image = tf.compat.v1.placeholder(dtype, shape)
        pixels = tf.reshape(tf.cast(image, tf.float32) / divisor, [-1, 256])
        with tf.name_scope("hidden"):
            activations = tf.nn.relu(tf.nn.bias_add(pixels @ first, first_bias))
        scores = {
            "softmax": lambda: tf.nn.softmax(tf.nn.bias_add(activations @ second, second_bias)),
            "binary": lambda: tf.sigmoid(tf.nn.bias_add(activations @ second[:, 8:9], second_bias[8:9])),
            "labels": lambda: tf.sigmoid(tf.nn.bias_add(activations @ second, second_bias)),
            "twelve": lambda: tf.nn.softmax(
                tf.nn.bias_add(
                    activations @ tf.Variable(np.pad(fit_weights(**weight_options)[2], [(0, 0), (0, 2)])),
                    tf.Variable(np.pad(fit_weights(**weight_options)[3], (0, 2), constant_values=-99)),
                )
            ),
            "direct": lambda: tf.nn.softmax(pixels @ first[:, :10]),
        }[ending]()
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(
            session, str(version_directory), {"image": image}, {"scores": scores}
        )
    (version_directory / "assets.extra").mkdir()
    (version_directory / "assets.extra/whyserve.toml").write_text(config)
    return version_directory


def apply_rules(audit, activations):
    """The class that the returned rules give each row, read straight from the message; -1 for none."""

    def find_first_match(row):
        for rule in audit.rules:
            satisfied_count = sum(
                (row[premise.unit] > premise.threshold) == premise.on for premise in rule.premises
            )
            if satisfied_count >= rule.at_least:
                return rule.class_index
        return -1

    return np.array([find_first_match(row) for row in activations])
