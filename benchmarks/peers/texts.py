"""PyTorch's backward pass and Captum's Integrated Gradients, on DistilBERT with a SavedModel's weights.

The arguments are its config.json, and an .npz file of its variables by name.
"""

import sys

import numpy as np
import torch
import transformers
from captum.attr import LayerIntegratedGradients

from benchmarks.peers import serve_calls

_PARAMETER_NAMES = {"kernel": "weight", "gamma": "weight", "embeddings": "weight", "beta": "bias"}


def build_distilbert(config: str, variables: str) -> torch.nn.Module:
    """Return a frozen model, so that a backward pass computes no weight gradients."""
    model = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig.from_json_file(config)
    )
    state = {}
    for name, value in np.load(variables).items():
        _, *path, suffix = name.replace("_._", "/").split("/")
        if path[-1] == "embeddings":
            path.append("word_embeddings" if suffix == "weight" else "position_embeddings")
        state[".".join([*path, _PARAMETER_NAMES.get(suffix, suffix)])] = torch.tensor(
            value.T if suffix == "kernel" else value
        )
    model.load_state_dict(state)
    return model.eval().requires_grad_(False)


MODEL = build_distilbert(*sys.argv[1:])
WORD_EMBEDDINGS = MODEL.get_input_embeddings()
CAPTUM = LayerIntegratedGradients(lambda ids: MODEL(ids).logits, WORD_EMBEDDINGS)


def backward(ids: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits and embedding times gradient: the minimum work of any gradient method."""
    vectors = WORD_EMBEDDINGS(torch.tensor(ids)).requires_grad_()
    logits = MODEL(inputs_embeds=vectors).logits
    (gradient,) = torch.autograd.grad(logits.max() - logits.min(), vectors)
    return logits.detach(), (vectors.detach() * gradient).sum(-1)


def integrated_gradients(ids: list[list[int]], target: int) -> torch.Tensor:
    """With Captum's defaults: 50 steps from padding, in one batch."""
    return CAPTUM.attribute(torch.tensor(ids), target=target).sum(-1).detach()


serve_calls(backward, integrated_gradients)
