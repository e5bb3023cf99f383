"""The packed copy of a Transformer gives the exported graph's outputs and scores, or is not used."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.transformer_models import PIECES, build_wordpiece_tokenizer
from whyserve_explainers.network.dense import forward
from whyserve_server.graph.row_gradients import has_bfloat16
from whyserve_server.serving.loading import load_model
from whyserve_server.text.packed import create_packed_model
from whyserve_server.text.token_relevance import TokenRelevance

WIDTH, LENGTH = 8, 40
HEADS = {
    "first token": lambda states, mask: states[:, 0],
    "last token": lambda states, mask: tf.gather(states, tf.reduce_sum(mask, 1) - 1, batch_dims=1, axis=1),
    "mean": lambda states, mask: tf.reduce_sum(states * tf.cast(mask, tf.float32)[..., None], 1) / 9,
}


def build_transformer(head, directory, *, scores_every_token=False):
    random = np.random.default_rng(0)

    def create_weights(*shape):
        return tf.constant(random.normal(0, 0.4, shape), tf.float32)

    def apply_dense(states, width=WIDTH):
        return tf.tensordot(states, create_weights(states.shape[-1], width), 1) + create_weights(width)

    def compute_logits(input_ids, attention_mask):
        states = tf.gather(create_weights(len(PIECES), WIDTH), input_ids)
        hidden = 1e9 * (1 - tf.cast(attention_mask, tf.float32))[:, None]
        attention = tf.nn.softmax(
            tf.matmul(apply_dense(states), apply_dense(states), transpose_b=True) - hidden
        )
        states += apply_dense(attention @ apply_dense(states))
        mean, variance = tf.nn.moments(states, [2], keepdims=True)
        states = (states - mean) * tf.math.rsqrt(variance + 1e-5) * create_weights(1, 1, WIDTH)
        states += apply_dense(tf.nn.gelu(apply_dense(states, 3 * WIDTH)))
        if scores_every_token:
            return {"logits": head(apply_dense(states, 3), attention_mask)}
        return {"logits": apply_dense(head(states, attention_mask), 3)}

    specs = [tf.TensorSpec([None, LENGTH if head is pool_with_padding else None], tf.int32)] * 2
    serve = tf.function(compute_logits, autograph=False).get_concrete_function(*specs)
    tf.saved_model.save(tf.Module(), str(directory / "1"), serve)
    build_wordpiece_tokenizer().save(str(directory / "tokenizer.json"))
    (directory / "whyserve.toml").write_text(f'scores = "logits"\n[text]\nlength = {LENGTH}')
    return load_model("model", 1, directory / "1")


def pool_with_padding(states, mask):
    return HEADS["mean"](states, mask) + 0.01 * states[:, -1]


@pytest.mark.parametrize("head", HEADS)
def test_outputs_and_scores_match_the_exported_graph(head, tmp_path):
    model = build_transformer(HEADS[head], tmp_path)
    runner, random = model.runner, np.random.default_rng(1)
    packed = create_packed_model(model.graph, runner, model.predict)
    texts = [" ".join(random.choice(PIECES[9:], count)) for count in random.integers(0, 60, 12)]
    alone = np.concatenate([model.predict(runner.preprocessor.create_inputs([text])) for text in texts])
    assert packed.predict(runner.preprocessor.create_inputs(texts)) == pytest.approx(alone, abs=1e-5)

    reference_relevance = TokenRelevance(model.graph, runner.preprocessor, model.scoring)
    packed_relevance = TokenRelevance(
        packed, runner.preprocessor, model.scoring, supports_bfloat16=has_bfloat16()
    )
    for text, target in zip(texts, [None, 0, 1, 2], strict=False):
        inputs, tokens = runner.preprocessor.create_inputs([text]), runner.tokenize_input(text)
        output, scores = reference_relevance(inputs, tokens, target)
        padded = runner.preprocessor.pad_inputs(inputs)
        assert packed_relevance(padded, tokens, target)[1] == pytest.approx(scores, abs=1e-5)
        same_output, rounded = packed_relevance(padded, tokens, target, use_bfloat16=True)
        assert same_output == pytest.approx(output, abs=1e-5)
        assert rounded == pytest.approx(scores, abs=0.05 * np.abs(scores).max())


def test_a_model_that_reads_its_padding_is_run_as_exported(tmp_path):
    model = build_transformer(pool_with_padding, tmp_path)
    assert create_packed_model(model.graph, model.runner, model.predict) is None


def test_the_token_that_a_decoder_selects_after_scoring_is_the_feature_layer(tmp_path):
    def select_last_token(scores, mask):
        return tf.gather_nd(scores, tf.stack([tf.range(tf.shape(mask)[0]), tf.reduce_sum(mask, 1) - 1], 1))

    model = build_transformer(select_last_token, tmp_path, scores_every_token=True)
    (layer,) = model.layers
    inputs = model.runner.preprocessor.create_inputs([" ".join(PIECES[9:count]) for count in (10, 12, 17)])
    activations = model.graph.run(layer.tensor, model.graph.build_feeds(inputs))
    assert activations.shape == (3, WIDTH)
    assert forward(layer.head, activations) == pytest.approx(model.predict(inputs), abs=1e-4)
