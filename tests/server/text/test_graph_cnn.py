"""Layers that the end-to-end tests omit. `lrp` is offered only if the extracted CNN matches the model."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

from tests.support import tiny_model
from whyserve_server.errors import UnusableModel
from whyserve_server.serving.loading import load_model

ACTIVATIONS = ["selu", "softplus", "softsign", "hard_sigmoid", "mish", "exponential"]


def export_and_load(directory, library, build_branches):
    """`build_branches` maps the embedded words to a list of pooled branches."""
    keras = importlib.import_module(library)
    keras.utils.set_random_seed(0)
    ids = keras.Input((tiny_model.LENGTH,), dtype="int32")
    words = keras.layers.Embedding(len(tiny_model.TOKENS), 4, embeddings_initializer="he_normal")(ids)
    pooled = build_branches(keras.layers, words)
    joined = keras.layers.Concatenate()(pooled) if len(pooled) > 1 else pooled[0]
    tiny_model.write_config(directory)
    keras.Model(ids, keras.layers.Dense(3, activation="softmax")(joined)).export(str(directory / "1"))
    return load_model("model", 1, directory / "1")


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_uncommon_layers_are_extracted(tmp_path, library):
    def build_branches(layers, words):
        maps = [layers.Conv1D(2, 2, activation=name)(words) for name in ACTIVATIONS]
        maps += [
            layers.LeakyReLU(0.1)(layers.Conv1D(2, 3, padding="causal")(words)),
            layers.ReLU(6.0)(layers.Conv1D(1, 4, padding="same", use_bias=False)(words)),
            layers.Conv1D(2, 1)(layers.BatchNormalization()(layers.SpatialDropout1D(0.2)(words))),
        ]
        pooled = [layers.GlobalMaxPooling1D()(feature_map) for feature_map in maps]
        return [*pooled[:-1], layers.Activation("sigmoid")(pooled[-1])]

    assert export_and_load(tmp_path, library, build_branches).get_default_method().name == "lrp"


@pytest.mark.parametrize(
    ("options", "pooling", "cause"),
    [
        ({"strides": 2}, "GlobalMaxPooling1D", "strided"),
        ({}, "GlobalAveragePooling1D", "not a global maximum"),
    ],
)
def test_other_architectures_fall_back_to_deletion_with_a_reason(tmp_path, options, pooling, cause):
    model = export_and_load(
        tmp_path,
        "keras",
        lambda layers, words: [getattr(layers, pooling)()(layers.Conv1D(2, 2, **options)(words))],
    )
    assert model.get_info().methods[0] == "deletion"
    assert cause in model.get_info().note


def test_live_dropout_is_refused(tmp_path):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        ids = tf.compat.v1.placeholder(tf.int32, [None, tiny_model.LENGTH])
        weights = np.random.default_rng(0).normal(size=(len(tiny_model.TOKENS), 3)).astype(np.float32)
        scores = tf.nn.softmax(tf.reduce_mean(tf.nn.dropout(tf.gather(weights, ids), 0.5), axis=1))
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "1"), {"ids": ids}, {"scores": scores})
    tiny_model.write_config(tmp_path)
    with pytest.raises(UnusableModel, match="dropout"):
        load_model("model", 1, tmp_path / "1")
