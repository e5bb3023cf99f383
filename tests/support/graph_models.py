"""Tiny SavedModels of any shape, built from a function."""

import numpy as np
import tensorflow as tf

from tests.support import tiny_model

IDS = {"ids": (tf.int32, [None, tiny_model.LENGTH])}
TEXT_CONFIG = tiny_model.CONFIG.partition("\n")[2]


def create_weights(*shape, seed=0, std=0.6):
    return tf.Variable(np.random.default_rng(seed).normal(0, std, shape).astype(np.float32))


def embed_ids(ids, seed=0, rows=12, size=8):
    return tf.gather(create_weights(rows, size, seed=seed), ids)


def compute_logits(vectors, classes=3):
    """From word vectors [N, length, size]."""
    return tf.reduce_mean(vectors, 1) @ create_weights(vectors.shape[-1], classes, seed=1, std=3)


def embed_strings(texts, size=8):
    """Padded to the longest text of the batch."""
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(tiny_model.TOKENS, np.arange(len(tiny_model.TOKENS))), 1
    )
    words = tf.strings.split(texts)
    return embed_ids(words.with_flat_values(table.lookup(words.flat_values)).to_tensor(), size=size)


def write_model(model_directory, serve, inputs=IDS, config=TEXT_CONFIG):
    """`serve` maps placeholders, by name, to one output or a dict of them. Returns the version directory."""
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        placeholders = {alias: v1.placeholder(*spec) for alias, spec in inputs.items()}
        outputs = serve(**placeholders)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session,
            str(model_directory / "1"),
            placeholders,
            outputs if isinstance(outputs, dict) else {"out": outputs},
            legacy_init_op=v1.tables_initializer(),
        )
    tiny_model.write_config(model_directory)
    (model_directory / "whyserve.toml").write_text(config)
    return model_directory / "1"
