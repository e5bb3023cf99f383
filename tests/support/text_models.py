"""Tiny seeded text classifiers with known weights, exported in the forms that people deploy."""

import json
import re
import string
from dataclasses import dataclass, replace

import numpy as np

from tests.support.text_reference import BatchNorm, Branch, Layer, Network

WORDS = (  # noqa: SIM905
    "the a film plot was is not very good bad great awful so dont don't pad br b and but slow fun "
    "Éclair éclair Привет привет 👍🏽 İstanbul i̇stanbul"
).split()
TOKENS = ["<pad>", "<unk>", *WORDS]
LENGTH = 12
DIMENSIONS = 6
FILTERS = 5
OLD_TOKENIZER_WORD = re.compile("[^" + re.escape('!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n ') + "]+")


@dataclass(frozen=True)
class ModelVariant:
    """Variants that differ only in how they are exported get the same weights."""

    export: str = "keras3"  # Or "keras2", or "tf1".
    reads: str = "strings"  # Or "vocabulary", or "tokenizer".
    pads: str = "post"
    truncates: str = "post"
    nested: bool = False
    mask_zero: bool = False
    separate_inputs: bool = False
    conv2d: bool = False
    widths: tuple[int, ...] = (1, 2, 3)
    padding: str = "valid"
    activation: str = "relu"
    norms: tuple[str, ...] = ()  # Any of "before", "after" and "pooled".
    hidden: tuple[str, ...] = ("relu",)
    outputs: int = 3
    scores: str = "softmax"
    threshold: float = 0.5


VARIANTS = {
    "keras3": ModelVariant(),
    "keras2_nested_masked": ModelVariant(export="keras2", nested=True, mask_zero=True),
    "keras3_nested_masked_logits": ModelVariant(nested=True, mask_zero=True, scores="logits"),
    "tf1_conv2d": ModelVariant(export="tf1", reads="vocabulary", conv2d=True, scores="logits"),
    "one_sigmoid": ModelVariant(
        export="keras2", widths=(3,), padding="same", activation="tanh", hidden=(), outputs=1,
        scores="sigmoid", threshold=0.6,
    ),
    "multi_label": ModelVariant(
        reads="vocabulary", pads="pre", truncates="pre", widths=(2, 4), padding="same", activation="gelu",
        hidden=("gelu",), outputs=4, scores="sigmoid",
    ),
    "several_inputs": ModelVariant(
        export="keras2", reads="tokenizer", truncates="pre", separate_inputs=True, activation="elu",
        hidden=("tanh", "sigmoid", "relu"),
    ),
    "norm_before": ModelVariant(
        export="keras2", conv2d=True, widths=(2, 3), norms=("before",), hidden=("swish",),
    ),
    "norm_after": ModelVariant(widths=(1, 3), norms=("after",), outputs=2),
    "norm_pooled": ModelVariant(
        reads="tokenizer", pads="pre", conv2d=True, activation="swish", norms=("pooled",),
    ),
}  # fmt: skip
SAME_WEIGHTS = ["keras3", "keras2_nested_masked", "keras3_nested_masked_logits", "tf1_conv2d"]


def build_network(variant):
    random = np.random.default_rng(7)

    def draw_weights(*shape, std=1.0):
        return random.normal(0, std, shape).astype(np.float32).astype(np.float64)

    def draw_batch_norm(location, size):
        # Some scales are negative, which turns a filter's worst window into its best.
        if location in variant.norms:
            return BatchNorm(
                draw_weights(size) + 0.5,
                draw_weights(size) / 4,
                draw_weights(size) / 4,
                np.abs(draw_weights(size)) + 0.5,
            )
        return None

    branches, embedding = [], draw_weights(len(TOKENS), DIMENSIONS)
    for width in variant.widths:
        if variant.separate_inputs:
            embedding = draw_weights(len(TOKENS), DIMENSIONS)
        kernel, bias = draw_weights(width, DIMENSIONS, FILTERS, std=0.3), draw_weights(FILTERS, std=0.2)
        if variant.activation == "relu":
            bias[0] = -50  # A dead filter.
        norms = draw_batch_norm("before", FILTERS), draw_batch_norm("after", FILTERS)
        branches.append(Branch(embedding, kernel, bias, variant.activation, variant.padding, *norms))
    sizes = [FILTERS * len(branches), *[8] * len(variant.hidden), variant.outputs]
    head = []
    for inputs, units, activation in zip(sizes, sizes[1:], [*variant.hidden, "linear"], strict=False):
        weights = draw_weights(inputs, units, std=0.7)
        # Centred, so that the text and not the size of the pooled values decides the class.
        head.append(Layer(weights - weights.mean(axis=0), draw_weights(units, std=0.1), activation))
    return Network(branches, head, variant.scores, draw_batch_norm("pooled", sizes[0]), variant.threshold)


def fit_length(tokens, length, pads, truncates):
    """(id, span) pairs to the ids that a model is fed and the span of each, None at padding."""
    tokens = tokens[:length] if truncates == "post" else tokens[-length:]
    padding = [(0, None)] * (length - len(tokens))
    ids, spans = zip(*(tokens + padding if pads == "post" else padding + tokens), strict=True)
    return list(ids), list(spans)


def tokenize_text(variant, text):
    if variant.reads == "tokenizer":
        words = [(match[0].lower(), match.span()) for match in OLD_TOKENIZER_WORD.finditer(text)]
    elif variant.reads == "vocabulary":
        words = [(match[0], match.span()) for match in re.finditer(r"\S+", text)]
    else:
        words = []
        for match in re.finditer(r"\S+", text, re.ASCII):
            offsets = [offset for offset in range(*match.span()) if text[offset] not in string.punctuation]
            if offsets:
                word = "".join(text[offset] for offset in offsets).encode().lower().decode()
                words.append((word, (offsets[0], offsets[-1] + 1)))
    tokens = [(TOKENS.index(word) if word in WORDS else 1, span) for word, span in words]
    return fit_length(tokens, LENGTH, variant.pads, variant.truncates)


def export_model(variant, model_directory):
    """Writes `folder/1` and its whyserve.toml."""
    model_directory.mkdir(parents=True)
    if variant.export == "tf1":
        _export_tf1(variant, model_directory / "1")
    else:
        _save_model(variant, build_keras_model(variant), model_directory / "1")
    _write_config(variant, model_directory)


def _import_keras(variant):
    if variant.export == "keras2":
        import tf_keras

        return tf_keras
    import keras

    return keras


def _save_model(variant, model, path):
    if variant.export == "keras2":
        model.save(str(path), save_format="tf")
    else:
        model.export(str(path), verbose=False)


def _write_config(variant, model_directory):
    lines = [f"classes = {json.dumps([f'class{i}' for i in range(max(variant.outputs, 2))])}"]
    if variant.threshold != 0.5:
        lines.append(f"threshold = {variant.threshold}")
    if variant.reads != "strings":
        lines += ["[text]", f'padding = "{variant.pads}"', f'truncating = "{variant.truncates}"']
    if variant.reads == "vocabulary":
        (model_directory / "vocab.txt").write_text("\n".join(TOKENS) + "\n", encoding="utf-8")
        lines += ['vocabulary = "vocab.txt"', 'split = "whitespace"', 'unknown = "<unk>"']
    if variant.reads == "tokenizer":
        from tf_keras.preprocessing.text import Tokenizer

        tokenizer = Tokenizer(oov_token="<unk>")
        tokenizer.word_index = {token: index for index, token in enumerate(TOKENS) if index}
        tokenizer.index_word = {index: token for token, index in tokenizer.word_index.items()}
        (model_directory / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
        lines.append('tokenizer = "tokenizer.json"')
    (model_directory / "whyserve.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _apply_with_weights(layer, inputs, *weights):
    outputs = layer(inputs)
    layer.set_weights(weights)
    return outputs


def _create_id_inputs(keras, variant):
    count = len(variant.widths) if variant.separate_inputs else 1
    return [keras.Input((LENGTH,), dtype="int32", name=f"ids{i}") for i in range(count)]


def _add_vectorizer(keras, classify):
    text = keras.Input((1,), dtype="string", name="text")
    vectorize = keras.layers.TextVectorization(vocabulary=WORDS, output_sequence_length=LENGTH)
    return keras.Model(text, classify(vectorize(text)))


def build_keras_model(variant):
    keras, reference = _import_keras(variant), build_network(variant)
    layers = keras.layers

    def apply_batch_norm(norm, values):
        if norm is None:
            return values
        weights = norm.gamma, norm.beta, norm.mean, norm.variance
        return _apply_with_weights(layers.BatchNormalization(), values, *weights)

    def convolve_branch(branch, embedded):
        width = len(branch.kernel)
        inline = None if branch.norm_before else branch.activation
        if variant.conv2d:
            image = layers.Reshape((LENGTH, DIMENSIONS, 1))(embedded)
            layer = layers.Conv2D(FILTERS, (width, DIMENSIONS), activation=inline)
            maps = _apply_with_weights(layer, image, branch.kernel[:, :, None], branch.bias)
        else:
            layer = layers.Conv1D(FILTERS, width, padding=branch.padding, activation=inline)
            maps = _apply_with_weights(layer, embedded, branch.kernel, branch.bias)
        if branch.norm_before:
            maps = layers.Activation(branch.activation)(apply_batch_norm(branch.norm_before, maps))
        maps = apply_batch_norm(branch.norm_after, maps)
        if variant.conv2d:
            return layers.Flatten()(layers.MaxPool2D((LENGTH - width + 1, 1))(maps))
        return layers.GlobalMaxPooling1D()(maps)

    def classify_ids(*ids):
        embedded = [
            _apply_with_weights(
                layers.Embedding(len(TOKENS), DIMENSIONS, mask_zero=variant.mask_zero),
                branch_ids,
                branch.embedding,
            )
            for branch_ids, branch in zip(ids, reference.branches, strict=False)
        ]
        pooled = [
            convolve_branch(branch, embedded[i % len(ids)]) for i, branch in enumerate(reference.branches)
        ]
        values = layers.Concatenate()(pooled) if len(pooled) > 1 else pooled[0]
        values = layers.Dropout(0.5)(apply_batch_norm(reference.pooled_norm, values))
        last = replace(
            reference.head[-1], activation="linear" if variant.scores == "logits" else variant.scores
        )
        for layer in [*reference.head[:-1], last]:
            dense = layers.Dense(len(layer.bias), activation=layer.activation)
            values = _apply_with_weights(dense, values, layer.weights, layer.bias)
        return values

    if variant.reads == "strings" and not variant.nested:
        return _add_vectorizer(keras, classify_ids)
    ids = _create_id_inputs(keras, variant)
    model = keras.Model(ids if len(ids) > 1 else ids[0], classify_ids(*ids))
    return _add_vectorizer(keras, model) if variant.reads == "strings" else model


def _export_tf1(variant, path):
    """Kim's network as it was usually written for TensorFlow 1."""
    import tensorflow.compat.v1 as tf

    def variable(values):
        return tf.Variable(values.astype(np.float32), use_resource=False)

    reference = build_network(variant)
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int32, (None, LENGTH), name="ids")
        image = tf.expand_dims(tf.nn.embedding_lookup(variable(reference.branches[0].embedding), ids), -1)
        pooled = []
        for branch in reference.branches:
            maps = tf.nn.conv2d(image, variable(branch.kernel[:, :, None]), [1] * 4, "VALID")
            maps = tf.nn.relu(tf.nn.bias_add(maps, variable(branch.bias)))
            pooled.append(tf.nn.max_pool(maps, [1, LENGTH - len(branch.kernel) + 1, 1, 1], [1] * 4, "VALID"))
        values = tf.reshape(tf.concat(pooled, 3), (-1, FILTERS * len(pooled)))
        for layer in reference.head:
            values = tf.nn.xw_plus_b(values, variable(layer.weights), variable(layer.bias))
            values = tf.nn.relu(values) if layer.activation == "relu" else values
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(path), {"ids": ids}, {"logits": values})


def export_stacked_cnn(model_directory):
    """Strings in, two convolutions in a row: not the paper's shape."""
    import keras

    keras.utils.set_random_seed(1)
    body = keras.Sequential(
        [
            keras.layers.Embedding(len(TOKENS), DIMENSIONS, embeddings_initializer="he_normal"),
            keras.layers.Conv1D(8, 3, activation="relu"),
            keras.layers.MaxPooling1D(2),
            keras.layers.Conv1D(8, 2, activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(3, activation="softmax", kernel_initializer=keras.initializers.Orthogonal(8)),
        ]
    )
    model_directory.mkdir(parents=True)
    _save_model(ModelVariant(), _add_vectorizer(keras, body), model_directory / "1")
    _write_config(ModelVariant(), model_directory)


def export_transformer(model_directory):
    """`input_ids` and `attention_mask` of any length in, logits out, with a WordPiece tokenizer.json."""
    import tensorflow as tf

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##s", "##ly", *WORDS]
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": i, "content": piece, **plain} for i, piece in enumerate(pieces[:4])],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
        },
    }

    random = np.random.default_rng(3)
    module = tf.Module()
    shapes = [(len(pieces), 8), (LENGTH, 8), (8, 8), (8, 8), (8, 8), (8, 3)]
    module.weights = [tf.Variable(random.normal(0, 0.6, shape).astype(np.float32)) for shape in shapes]

    @tf.function(input_signature=[tf.TensorSpec((None, None), tf.int32)] * 2)
    def compute_logits(input_ids, attention_mask):
        words, positions, query, key, value, output = module.weights
        mask = tf.cast(attention_mask, tf.float32)
        states = tf.gather(words, input_ids) + positions[: tf.shape(input_ids)[1]]
        scores = tf.matmul(states @ query, states @ key, transpose_b=True) - 1e9 * (1 - mask[:, None])
        states += tf.nn.softmax(scores / 3) @ (states @ value)
        mean = tf.reduce_sum(states * mask[..., None], 1) / tf.reduce_sum(mask, 1, keepdims=True)
        return {"logits": mean @ output}

    tf.saved_model.save(module, str(model_directory / "1"), signatures=compute_logits)
    (model_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model_directory / "whyserve.toml").write_text(
        'classes = ["class0", "class1", "class2"]\n[text]\ntokenizer = "tokenizer.json"\n'
        f'padding = "post"\ntruncating = "post"\nlength = {LENGTH}\n'
    )
