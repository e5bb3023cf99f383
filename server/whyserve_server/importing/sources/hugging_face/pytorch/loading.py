"""Loads a transformers classifier, and refuses one whose weights are incomplete or untrained."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.sources.hugging_face.checkpoint import read_json_object

LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}
_MAX_STANDARD_ERRORS = 4


def load_classifier(directory: Path) -> tuple[Any, list[str], bool, list[str]]:
    """Return the model in float32, its class names, whether it is multi-label, and notes for the user."""
    architecture = read_json_object(directory / "config.json")["architectures"][0]
    if (model_class := getattr(transformers, architecture, None)) is None:
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"transformers {transformers.__version__} has no {architecture}. Upgrade it or, for a class of "
            "your own, export the model with `torch.onnx.export` and import that file.",
        )
    model, loading_info = model_class.from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        ignore_mismatched_sizes=True,  # They are reported below, by name.
        output_loading_info=True,
        **LOAD_OPTIONS,
    )
    if mismatched := sorted(loading_info["mismatched_keys"]):
        name, stored_shape, expected_shape = mismatched[0]
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"`{name}` has shape {list(stored_shape)}, but config.json implies {list(expected_shape)}.",
        )
    if missing := sorted(loading_info["missing_keys"]):
        raise UnusableModel(
            "UNTRAINED_HEAD",
            f"The checkpoint lacks {len(missing)} weights of {architecture}, such as `{missing[0]}`, so they "
            "would be random. Import a checkpoint that was saved after fine-tuning.",
        )
    config = model.eval().config
    config.use_cache, config.return_dict = False, True
    config.output_attentions = config.output_hidden_states = False
    classes = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    return model, classes, is_multi_label, _check_head(model)


def _check_head(model: Any) -> list[str]:
    """Refuse a head that still has its initial values on top of a trained backbone.

    transformers initializes a linear layer with zero biases and normal weights, and any training step
    changes the biases. A model that is untrained throughout can only be a test fixture, and gets a note.
    """
    head = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1:]
    initial_std = getattr(model.config, "initializer_range", None)
    if not head or not initial_std or head[0].bias is None or head[0].bias.any():
        return []
    weights = head[0].weight
    if abs(weights.std().item() / initial_std - 1) > _MAX_STANDARD_ERRORS / math.sqrt(2 * weights.numel()):
        return []
    layers = [
        module
        for module in model.base_model.modules()
        if isinstance(module, torch.nn.Linear) and module.bias is not None
    ]
    if 2 * sum(bool(layer.bias.any()) for layer in layers) <= len(layers):
        return ["The classification head still has its initial values, so the predictions are random."]
    raise UnusableModel(
        "UNTRAINED_HEAD",
        f"The backbone is trained, but the classification head has its initial values: zero biases, and "
        f"weights with standard deviation {initial_std}. Import a checkpoint saved after fine-tuning.",
    )
