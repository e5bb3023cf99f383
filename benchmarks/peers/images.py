"""Grad-CAM by Xplique and tf-keras-vis, and Xplique's CRAFT, on the SavedModel of `flowers` that is named.

They need a Keras model, so the ResNet-18 is built again here with the SavedModel's weights.
"""

import os
import sys
import warnings

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tf_keras_vis.gradcam import Gradcam
from tf_keras_vis.utils.scores import CategoricalScore
from xplique.attributions import GradCAM
from xplique.concepts import CraftTf

from benchmarks.peers import serve_calls

SIDE, CLASSES = 224, 5


def build_resnet_18(directory: str) -> keras.Model:
    """Return a model that outputs logits, as both libraries recommend."""

    def convolve(inputs, name: str, filters: int, size: int, stride: int = 1):
        is_padded_first = stride > 1 and size > 1
        inputs = layers.ZeroPadding2D(size // 2)(inputs) if is_padded_first else inputs
        padding = "same" if stride == 1 else "valid"
        pre_activations = layers.Conv2D(filters, size, stride, padding, use_bias=False, name=f"{name}_conv")(
            inputs
        )
        return layers.BatchNormalization(epsilon=1e-5, name=f"{name}_bn")(pre_activations)

    image = keras.Input((SIDE, SIDE, 3))
    mean, deviation = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    features = layers.ReLU()(
        convolve(layers.Normalization(mean=mean, variance=deviation**2)(image), "conv1", 64, 7, 2)
    )
    features = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(features))
    for stack, block in np.ndindex(4, 2):
        name, filters, stride = f"stack{stack}_block{block}", 64 << stack, 2 if stack and not block else 1
        inner = layers.ReLU()(convolve(features, f"{name}_1", filters, 3, stride))
        residual = convolve(features, f"{name}_0", filters, 1, stride) if stride > 1 else features
        features = layers.ReLU(name=name)(layers.Add()([residual, convolve(inner, f"{name}_2", filters, 3)]))
    model = keras.Model(image, layers.Dense(CLASSES, name="dense")(layers.GlobalAveragePooling2D()(features)))
    saved = tf.saved_model.load(directory)
    values = {variable.name: variable.numpy() for variable in saved.variables}
    for weight in model.weights:
        weight.assign(values[f"{weight.path}:0"])
    noise = tf.random.uniform((2, SIDE, SIDE, 3), 0, 255, seed=0)
    np.testing.assert_allclose(tf.nn.softmax(model(noise)), saved.serve(noise), atol=1e-4)
    return model


MODEL, LAST_LAYER = build_resnet_18(sys.argv[1]), "stack3_block1"
XPLIQUE, KERAS_VIS = GradCAM(MODEL, conv_layer=LAST_LAYER), Gradcam(MODEL, clone=False)
BACKBONE = keras.Model(MODEL.input, MODEL.get_layer(LAST_LAYER).output)
HEAD = keras.Model(BACKBONE.output, MODEL.output)
loaded_batch: list[tf.Tensor] = []


@tf.function
def _decode_file(file: tf.Tensor) -> tf.Tensor:
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(file), 3), (SIDE, SIDE))


def read(files: list[str]) -> None:
    """Load the batch that the other calls use."""
    loaded_batch[:] = [tf.stack([_decode_file(tf.constant(file)) for file in files])]


def xplique(classes: list[int]) -> None:
    XPLIQUE.explain(loaded_batch[0], np.eye(CLASSES, dtype=np.float32)[classes])


def keras_vis(classes: list[int]) -> None:
    choices = {"seek_penultimate_conv_layer": False, "expand_cam": False, "normalize_cam": False}
    KERAS_VIS(CategoricalScore(classes), loaded_batch[0], penultimate_layer=LAST_LAYER, **choices)


def craft(class_index: int, concepts: int) -> None:
    """Fit CRAFT without concept importances. Crops of 80 pixels give 9 per photo; the default gives 16."""
    with warnings.catch_warnings(action="ignore"):
        CraftTf(BACKBONE, HEAD, concepts, batch_size=16, patch_size=80).fit(loaded_batch[0], class_index)


serve_calls(read, xplique, keras_vis, craft)
