"""Image models made of NumPy arrays, for testing the rule maths without TensorFlow."""

from functools import cache

import numpy as np
from sklearn.datasets import load_digits, load_sample_images
from sklearn.linear_model import LogisticRegression

from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense, forward


def create_split_model(backbone, head):
    def compute_features(images):
        pixels = images.reshape(len(images), -1)
        return forward(backbone, pixels / np.float32(255) if images.dtype == np.uint8 else pixels)

    def compute_features_and_classes(images):
        activations = compute_features(images)
        return activations, forward(head, activations).argmax(axis=1)

    return SplitModel(
        head,
        backbone[-1].activation if backbone else Activation(),
        compute_features,
        compute_features_and_classes,
    )


def create_data(images, labels):
    return Data(images, labels, np.arange(len(images)) % 5 == 4)


@cache
def load_digit_data():
    """scikit-learn's digits, enlarged to 16 by 16, inside an empty border."""
    dataset = load_digits()
    images = np.pad(
        (dataset.images * 15).astype(np.uint8).repeat(2, 1).repeat(2, 2), [(0, 0), (2, 2), (2, 2)]
    )
    return create_data(images[..., None], dataset.target)


def generate_photo_crops(count):
    """32 by 32 colour images, cut from scikit-learn's two sample photos."""
    generator, photos = np.random.default_rng(0), load_sample_images().images
    corners = generator.integers(0, [2, 427 - 96, 640 - 96], (count, 3))
    return np.stack([photos[photo][top : top + 96 : 3, left : left + 96 : 3] for photo, top, left in corners])


def add_class_patch(data, label):
    """The class's images get a white square at rows 0 to 2 and columns 17 to 19."""
    images = data.inputs.copy()
    images[data.labels == label, :3, 17:] = 255
    return create_data(images, data.labels)


def fit_model(data, *, function=ActivationType.RELU):
    """Each hidden unit is a linear classifier for a random half of the classes, or for one class."""
    generator = np.random.default_rng(0)
    pixels = data.inputs.reshape(len(data.inputs), -1) / np.float32(255)
    classes = np.arange(data.labels.max() + 1)
    groups = [[index] for index in classes]
    groups += [generator.permutation(classes)[: len(classes) // 2] for _ in range(2 * len(classes))]
    targets = np.array([np.isin(data.labels, group) for group in groups]).T * 8.0 - 4
    shifted = pixels - pixels.mean(axis=0)
    weights = np.linalg.solve(shifted.T @ shifted + np.eye(pixels.shape[1]), shifted.T @ targets)
    bias = targets.mean(axis=0) - pixels.mean(axis=0) @ weights
    hidden = Dense(weights.astype(np.float32), bias.astype(np.float32), Activation(function))
    output = LogisticRegression(max_iter=300).fit(hidden(pixels), data.labels)
    return create_split_model(
        [hidden], [Dense(output.coef_.T.astype(np.float32), output.intercept_.astype(np.float32))]
    )
