"""Tiny Transformers in the forms that people export, trained briefly on words of known sentiment."""

import json

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

GOOD, BAD = ["good", "great", "fun"], ["bad", "awful", "dull"]
FILLERS = ["the", "a", "film", "plot", "was", "is", "and", "very"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##s", "##ly", ",", "!", "'", *GOOD, *BAD, *FILLERS]
LENGTH = 24


def build_wordpiece_tokenizer():
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _train_encoder(keras):
    """Ids, mask and segment ids of any length to two logits. No layer has a name that says what it is."""
    layers = keras.layers
    words, segment_embedding = layers.Embedding(len(PIECES), 16, name="a"), layers.Embedding(2, 16, name="b")
    positions = layers.Embedding(LENGTH, 16, name="c")
    attention, norms = layers.MultiHeadAttention(2, 8, name="d"), [layers.LayerNormalization() for _ in "ab"]
    wide, narrow, head = layers.Dense(32, activation="gelu"), layers.Dense(16), layers.Dense(2)

    def compute_logits(ids, mask, segments):
        states = words(ids) + segment_embedding(segments) + positions(tf.range(tf.shape(ids)[1]))
        mixed = attention(states, states, attention_mask=tf.cast(mask, tf.bool)[:, None, :])
        states = norms[0](states + mixed)
        return head(norms[1](states + narrow(wide(states)))[:, 0])

    random = np.random.default_rng(0)
    ids = random.integers(1, len(PIECES), (512, 14))
    ids[:, 0], mask = 2, np.arange(14) < random.integers(2, 15, (512, 1))
    sentiments = np.array([(piece in GOOD) - (piece in BAD) for piece in PIECES], np.float32)
    logit_margin, segments = (sentiments[ids] * mask).sum(axis=1), random.integers(2, size=ids.shape)
    compute_logits(ids, mask, segments)
    trained_layers = [words, segment_embedding, positions, attention, *norms, wide, narrow, head]
    weights = [
        getattr(weight, "_value", weight) for layer in trained_layers for weight in layer.trainable_weights
    ]
    optimizer = tf.compat.v1.train.AdamOptimizer(0.02)

    @tf.function(autograph=False)
    def train_step():
        with tf.GradientTape() as tape:
            out = compute_logits(tf.constant(ids), tf.constant(mask), tf.constant(segments))
            loss = tf.reduce_mean((out[:, 1] - out[:, 0] - 2 * logit_margin) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for _ in range(150):
        train_step()
    module = tf.Module()
    module.weights = weights
    return module, compute_logits


def _save_model(module, serve, specs, model_directory, config=None):
    tf.saved_model.save(
        module, str(model_directory / "1"), tf.function(serve, autograph=False).get_concrete_function(*specs)
    )
    if config is not None:
        (model_directory / "whyserve.toml").write_text(config)


def export_all(root):
    import keras
    import tensorflow_text
    import tf_keras

    sequences = [tf.TensorSpec([None, None], tf.int32, name) for name in ("x", "y", "z")]
    for name, library in ("keras2", tf_keras), ("keras3", keras):
        keras.utils.set_random_seed(0)
        module, logits = _train_encoder(library)
        _save_model(
            module, lambda *inputs, logits=logits: {"logits": logits(*inputs)}, sequences, root / name
        )
        build_wordpiece_tokenizer().save(str(root / name / "tokenizer.json"))
        settings = {"id2label": {"0": "NO", "1": "YES"}, "max_position_embeddings": LENGTH}
        (root / name / "config.json").write_text(json.dumps(settings))

    def score_two_towers(first, first_mask, second, second_mask):
        scores = logits(first, first_mask, 0 * first) + 2 * logits(second, second_mask, 0 * second)
        return {"p": tf.nn.softmax(scores)}

    roles = '[inputs]\na = "ids"\nb = "mask"\nc = "pair_ids"\nd = "pair_mask"\n'
    specs = [tf.TensorSpec([None, None], tf.int32, name) for name in "abcd"]
    _save_model(module, score_two_towers, specs, root / "towers", f"{roles}[text]\nlength = {LENGTH}")
    build_wordpiece_tokenizer().save(str(root / "towers" / "tokenizer.json"))

    module.tokenizer = tensorflow_text.FastBertTokenizer(PIECES, lower_case_nfd_strip_accents=True)

    def score_strings(*texts):
        token_ids = [module.tokenizer.tokenize(text) for text in texts]
        token_ids = tensorflow_text.RoundRobinTrimmer(LENGTH - 1 - len(token_ids)).trim(token_ids)
        ids, segments = tensorflow_text.combine_segments(token_ids, 2, 3)
        ids, mask = tensorflow_text.pad_model_inputs(ids, LENGTH)
        return {"logits": logits(ids, mask, tensorflow_text.pad_model_inputs(segments, LENGTH)[0])}

    strings = [tf.TensorSpec([None], tf.string, name) for name in ("one", "other")]
    _save_model(module, score_strings, strings[:1], root / "strings")
    _save_model(
        module, score_strings, strings, root / "string_pair", '[inputs]\none = "text"\nother = "pair"'
    )
