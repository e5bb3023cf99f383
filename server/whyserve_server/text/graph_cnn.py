"""Extracts a text CNN from a graph: embeddings, convolutions, global max pooling and dense layers."""

from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_explainers.local.lrp.cnn import TextCnn
from whyserve_explainers.local.lrp.convolution import Branch
from whyserve_explainers.local.lrp.post_pooling import PostPoolingStep
from whyserve_explainers.network.activations import Activation
from whyserve_server.graph.dense_head import read_dense_head
from whyserve_server.graph.elementwise import (
    Elementwise,
    find_elementwise_chain,
    read_elementwise,
    skip_reshapes,
)
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, describe_op
from whyserve_server.graph.precision import upcast_to_float32
from whyserve_server.text.embeddings import find_embedding_lookups, read_embedding_table


def extract_cnn(
    graph: InlinedGraph, output_activation: Literal["softmax", "sigmoid"], pad_id: int
) -> TextCnn:
    """Raises UnsupportedGraph for any other architecture. The caller validates the result on probe texts."""
    if not any(op.type == "Conv2D" for op in graph.ops):
        raise UnsupportedGraph("it has no convolution")
    head = read_dense_head(graph)
    entry = head[0].below
    branches, chains = [], []
    for end in _find_concat_inputs(graph, entry.source):
        branches.append(_read_branch(graph, find_elementwise_chain(graph, end)[0].op))
        chains.append(read_elementwise(graph, end, len(branches[-1].bias)))
    if sum(len(branch.bias) for branch in branches) != len(entry.scale):
        raise UnsupportedGraph("its pooling keeps more than one value per filter")

    # Fold the ops between the pooling and the first dense layer: each branch's, then the shared ones.
    post_pooling: list[PostPoolingStep] = []
    scales, shifts = [], []
    for chain in chains:
        filters = slice(len(post_pooling), len(post_pooling) + len(chain.scale))
        steps, scale, shift = _fold_post_pooling(
            chain, entry.scale[filters], entry.shift[filters], entry.activation
        )
        post_pooling += steps
        scales.append(scale)
        shifts.append(shift)
    first = head[0].dense.fold_input_affine(np.concatenate(scales), np.concatenate(shifts))
    is_linear = all(step.activation.is_linear for step in post_pooling)
    return TextCnn(
        branches,
        [first, *(layer.dense for layer in head[1:])],
        output_activation,
        [] if is_linear else post_pooling,
        pad_id,
    )


def _fold_post_pooling(
    chain: Elementwise, scale: np.ndarray, shift: np.ndarray, activation: Activation
) -> tuple[list[PostPoolingStep], np.ndarray, np.ndarray]:
    """Rewrite `chain`, an affine map and `activation` as one step per filter followed by an affine map."""
    ones, zeros = np.ones_like(scale), np.zeros_like(scale)
    if chain.activation.is_linear:
        folded = chain.scale * scale, chain.shift * scale + shift
        before, following = ((ones, zeros), folded) if activation.is_linear else (folded, (ones, zeros))
    elif activation.is_linear:
        activation, before = chain.activation, (chain.scale, chain.shift)
        following = chain.post_scale * scale, chain.post_shift * scale + shift
    else:
        raise UnsupportedGraph("two activations follow its pooling")
    return (
        [PostPoolingStep(activation, *pair) for pair in zip(*before, strict=True)],
        following[0],
        following[1],
    )


def _find_concat_inputs(graph: InlinedGraph, tensor: tf.Tensor) -> list[tf.Tensor]:
    op = skip_reshapes(graph, tensor).op
    if op.type != "ConcatV2":
        return [tensor]
    return [part for joined in op.inputs[:-1] for part in _find_concat_inputs(graph, joined)]


def _read_branch(graph: InlinedGraph, pooling: tf.Operation) -> Branch:
    if pooling.type not in ("Max", "MaxPool"):
        raise UnsupportedGraph(f"its dense layers read {describe_op(pooling)}, not a global maximum")
    convolution = find_elementwise_chain(graph, pooling.inputs[0])[0].op
    if convolution.type != "Conv2D":
        raise UnsupportedGraph(f"its pooling reads {describe_op(convolution)}, not a plain convolution")
    if max(convolution.get_attr("strides")) > 1 or max(convolution.get_attr("dilations")) > 1:
        raise UnsupportedGraph(f"{describe_op(convolution)} is strided or dilated")
    kernel = upcast_to_float32(graph.run(convolution.inputs[1]))
    filters = kernel.shape[-1]
    if pooling.type == "MaxPool":
        windows = graph.run(pooling.inputs[0]).size // (filters * len(graph.run(pooling.outputs[0])))
        if max(pooling.get_attr("ksize")) < windows:
            raise UnsupportedGraph(f"{describe_op(pooling)} does not cover the whole text")

    words, left, right = convolution.inputs[0], 0, 0
    if (padding := skip_reshapes(graph, words).op).type == "Pad":
        words, (left, right) = padding.inputs[0], graph.run(padding.inputs[1]).sum(axis=0)
    embedding = _read_embedding(graph, words)
    if 1 not in kernel.shape[:3] or embedding.shape[1] not in kernel.shape[1:3]:
        raise UnsupportedGraph(f"{describe_op(convolution)} does not span whole word vectors")
    kernel = kernel.reshape(-1, embedding.shape[1], filters)
    if convolution.get_attr("padding") == b"SAME":
        left, right = left + (len(kernel) - 1) // 2, right + len(kernel) // 2
    chain = read_elementwise(graph, pooling.inputs[0], filters)
    return Branch(
        *(embedding, kernel * chain.scale, chain.shift, chain.activation, chain.post_scale, chain.post_shift),
        *(int(left), int(right)),
    )


def _read_embedding(graph: InlinedGraph, words: tf.Tensor) -> np.ndarray:
    lookup = find_elementwise_chain(graph, words)[0].op
    if lookup not in find_embedding_lookups(graph) or lookup.type == "OneHot":
        raise UnsupportedGraph(f"a convolution reads {describe_op(lookup)}, not an embedding")
    vectors = upcast_to_float32(read_embedding_table(graph, lookup))
    chain = read_elementwise(graph, words, vectors.shape[1])
    return chain.activation(vectors * chain.scale + chain.shift) * chain.post_scale + chain.post_shift
