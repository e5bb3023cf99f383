"""Compares the backward pass with a reference implementation of AttnLRP's relevance rules."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import erf, expit, softmax

from tests.support.graph_models import write_model
from whyserve_server.classifier.config import ModelConfig
from whyserve_server.classifier.signature_selection import select_signature
from whyserve_server.graph.backward import build_modified_gradients
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.graph.servable import Servable

TOKENS, SIZE = 5, 4
ACTIVATIONS = {
    "gelu": (tf.nn.gelu, lambda z: z * (1 + erf(z / 2**0.5)) / 2),
    "gelu_tanh": (
        lambda z: tf.nn.gelu(z, approximate=True),
        lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
    ),
    "swish": (tf.nn.silu, lambda z: z * expit(z)),
    "relu": (tf.nn.relu, lambda z: np.maximum(z, 0)),
}


def normalize_unfused(x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


def normalize_fused(x):
    ones = tf.ones([TOKENS])
    rows = tf.reshape(x, [1, TOKENS, SIZE, 1])
    return tf.compat.v1.nn.fused_batch_norm(rows, ones, 0 * ones, data_format="NCHW")[0][0, ..., 0]


def apply_linear_rule(inputs, weights, relevance, bias=0):
    """LRP-0: relevance is distributed in proportion to each input's contribution."""
    pre_activations = inputs @ weights + bias
    return np.einsum(
        "ti,io,to->ti", inputs, weights, relevance / np.where(pre_activations == 0, 1, pre_activations)
    )


def apply_product_rule(a, b, relevance):
    """For `a @ b`: each term's relevance is split equally between its factors."""
    terms = np.einsum("ik,kj,ij->ikj", a, b, relevance / (2 * a @ b))
    return terms.sum(axis=2), terms.sum(axis=0)


def compute_reference_relevance(x, query, key, value, wide, bias, head, activation):
    q, k, v = x @ query, x @ key, x @ value
    scores = q @ k.T
    attention = softmax(scores, axis=1)
    mixed = x + attention @ v
    centring = np.eye(SIZE) - 1 / SIZE
    normed = mixed @ centring / np.sqrt(mixed.var(axis=1, keepdims=True) + 1e-3)
    hidden = activation(normed @ wide + bias)
    r_hidden = apply_linear_rule(hidden, head, hidden @ head)
    # Activations and division by the standard deviation use the identity rule.
    r_mixed = apply_linear_rule(mixed, centring, apply_linear_rule(normed, wide, r_hidden, bias))
    r_attention, r_v = apply_product_rule(attention, v, r_mixed * (attention @ v) / mixed)
    r_scores = scores * (r_attention - attention * r_attention.sum(axis=1, keepdims=True))
    r_q, r_k = apply_product_rule(q, k.T, r_scores)
    parts = (
        apply_linear_rule(x, query, r_q) + apply_linear_rule(x, key, r_k.T) + apply_linear_rule(x, value, r_v)
    )
    return parts + r_mixed * x / mixed


@pytest.mark.parametrize("norm", [normalize_unfused, normalize_fused])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(ACTIVATIONS)))
def test_input_times_the_modified_gradient_is_the_papers_relevance(tmp_path, seed, name, norm):
    random = np.random.default_rng(seed)
    shapes = [(TOKENS, SIZE), *[(SIZE, SIZE)] * 3, (SIZE, 6), (6,), (6, 1)]
    x, *weights = (random.normal(0, 0.7, shape).astype(np.float32) for shape in shapes)

    def compute_logits(x):
        query, key, value, wide, bias, head = map(tf.Variable, weights)
        attention = tf.nn.softmax(tf.einsum("id,jd->ij", x @ query, x @ key))
        return ACTIVATIONS[name][0](norm(x + attention @ (x @ value)) @ wide + bias) @ head

    servable = Servable(write_model(tmp_path, compute_logits, {"x": (tf.float32, [TOKENS, SIZE])}))
    graph = InlinedGraph(servable, select_signature(servable.signatures, ModelConfig()))
    with servable.graph.as_default():
        (gradient,) = build_modified_gradients(
            graph, graph.output, tf.ones_like(graph.output), [graph.inputs["x"]]
        )
    expected = compute_reference_relevance(
        *(array.astype(float) for array in (x, *weights)), ACTIVATIONS[name][1]
    )
    assert x * graph.run(gradient, graph.build_feeds({"x": x})) == pytest.approx(expected, rel=1e-3, abs=1e-4)
