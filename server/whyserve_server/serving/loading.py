"""Loads and validates a model version, and detects whether it takes texts or images."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import (
    ModelConfig,
    get_config_path,
    list_referenced_files,
    load_with_complete_config,
    read_config,
)
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.output_probes import OPAQUE_OP_TYPES
from whyserve_server.classifier.scoring_inference import infer_scoring
from whyserve_server.classifier.signature_selection import select_signature
from whyserve_server.classifier.transformers_files import find_transformers_files, read_transformers_files
from whyserve_server.classifier.validation import (
    require_batch_independence,
    require_deterministic_output,
    require_finite_weights,
)
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.graph.precision import get_dtype_precision
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.signature import Signature
from whyserve_server.image.decoding import find_graph_decoder
from whyserve_server.image.model import read_image_model
from whyserve_server.image.probes import generate_probe_images, split_probe_batch
from whyserve_server.image.processor import read_image_processor
from whyserve_server.serving.remote_images import is_remote_image_model, load_remote_image_model
from whyserve_server.serving.version_cache import PredictOnlyModel
from whyserve_server.text.input_detection import configure_padding, create_preprocessor, is_text_model
from whyserve_server.text.model import read_text_model
from whyserve_server.text.preprocessing import POLARIZED_TEXTS, PROBE_TEXTS


def load_model(name: str, version: int, version_directory: Path, *, warm: bool = True) -> Classifier:
    """Load the SavedModel in `version_directory` as a classifier, or raise `UnusableModel`.

    Unless `warm`, the default text method and the image geometry are left to their first use.
    """
    return _load_classifier(name, version, Servable(version_directory), warm)


def load_any_model(name: str, version: int, version_directory: Path) -> Classifier | PredictOnlyModel:
    """Like `load_model`, but fall back to a `PredictOnlyModel` if the model runs and cannot be explained."""
    servable = Servable(version_directory)
    try:
        return _load_classifier(name, version, servable)
    except Exception as error:
        if getattr(error, "reason", None) == "NOT_SERVABLE":
            raise
        return PredictOnlyModel(version, servable, error)


def _load_classifier(name: str, version: int, servable: Servable, warm: bool = True) -> Classifier:
    config_file = get_config_path(servable.directory)
    return load_with_complete_config(
        read_config(config_file), partial(_build_classifier, name, version, servable, config_file, warm)
    )


def _build_classifier(
    name: str, version: int, servable: Servable, config_file: Path, warm: bool, config: ModelConfig
) -> Classifier:
    transformers_files = read_transformers_files(config_file, config, servable.directory)
    config = transformers_files.apply_problem_type(config)
    signature = select_signature(servable.signatures, config)
    graph = InlinedGraph(servable, signature)
    if passthrough_values := _get_passthrough_values(signature, config, graph):
        signature = signature.with_values(passthrough_values)
        graph = InlinedGraph(servable, signature)
    require_finite_weights(graph)

    def predict_scores(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return servable.predict(signature.name, signature.output, signature.fill_inputs(inputs))

    preprocessor = None
    if decoder := find_graph_decoder(graph, signature):
        files = decoder.generate_probe_files()
        batch = decoder.build_inputs(files)
        probes = [decoder.build_inputs([files[row % len(files)]]) for row in range(2)]
        graph.example = graph.build_feeds(probes[0])
    elif is_text_model(signature, config, graph):
        preprocessor = create_preprocessor(signature, config, config_file, transformers_files, graph)
        if preprocessor.signature.unfed:
            signature, graph = preprocessor.signature, InlinedGraph(servable, preprocessor.signature)
        preprocessor = configure_padding(preprocessor, predict_scores, graph.precision)
        probes = [preprocessor.create_inputs([text]) for text in PROBE_TEXTS]
        batch = probes[0] if signature.fixed_batch_size else preprocessor.create_inputs(PROBE_TEXTS)
        if any(op.type in OPAQUE_OP_TYPES for op in graph.ops):  # Infer the activation from outputs.
            words = (
                preprocessor.tokenizers[0].sample_words(np.random.default_rng(0), 8)
                if preprocessor.tokenizers
                else []
            )
            probes += [
                preprocessor.create_inputs([text])
                for text in (*POLARIZED_TEXTS, *(f"{word} " * 16 for word in words))
            ]
        graph.example = graph.build_feeds(probes[0])
    else:
        batch = generate_probe_images(signature)
        probes = split_probe_batch(signature, batch)
        graph.example = graph.build_feeds(
            {alias: np.zeros_like(tensor) for alias, tensor in probes[0].items()}
        )
    require_deterministic_output(predict_scores, batch, graph)
    outputs = [predict_scores(inputs) for inputs in probes]
    if (signature.fixed_batch_size or 1) > 1:
        outputs = [output[:1] for output in outputs]
    class_names = [transformers_files.classes, *_find_constant_class_names(graph, signature)]
    scoring = infer_scoring(config, signature, outputs, graph, class_names)
    fingerprint = _compute_fingerprint(servable.directory, config_file, config)
    model = Classifier(name, version, fingerprint, config, config_file, signature, scoring, servable, graph)
    if preprocessor:
        return read_text_model(model, preprocessor, predict_scores, warm=warm)
    require_batch_independence(scoring, outputs, predict_scores(batch))
    image_model, processor = (
        read_image_model(model, decoder, warm=warm),
        read_image_processor(transformers_files),
    )
    return replace(image_model, processor=processor, input_warning="") if processor else image_model


def load_remote_model(
    name: str,
    version: int,
    signatures: Mapping[str, Any],
    config_file: Path | None,
    predict: Callable[[str, str, Mapping[str, np.ndarray]], np.ndarray],
) -> Classifier:
    """Load a model from its SignatureDefs alone. `predict` takes (signature, output alias, inputs)."""

    def build_classifier(config: ModelConfig) -> Classifier:
        transformers_files = read_transformers_files(config_file, config, None)
        config = transformers_files.apply_problem_type(config)
        signature = select_signature(signatures, config)
        predict_output = partial(predict, signature.name, signature.output)
        if is_remote_image_model(signature, config, transformers_files, predict_output):
            return load_remote_image_model(
                name, version, signature, config, config_file, transformers_files, predict_output
            )
        if not (transformers_files.tokenizer or is_text_model(signature, config, None)):
            raise UnusableModel(
                "NO_LOCAL_FILES",
                f"Explaining `{name}` needs version {version} in the model root, or one of these in its "
                "directory: a tokenizer.json or a whyserve.toml with [text] if it takes token ids, or a "
                "whyserve.toml with `pixels` under [image] if it takes pixels.",
            )
        preprocessor = configure_padding(
            create_preprocessor(signature, config, config_file, transformers_files, None),
            predict_output,
            get_dtype_precision([tf.as_dtype(signatures[signature.name].outputs[signature.output].dtype)]),
        )
        outputs = [
            predict_output(preprocessor.create_inputs([text])) for text in (*PROBE_TEXTS, *POLARIZED_TEXTS)
        ]
        scoring = infer_scoring(config, signature, outputs, None, [transformers_files.classes])
        require_deterministic_output(predict_output, preprocessor.create_inputs(POLARIZED_TEXTS[-1:]), None)
        model = Classifier(
            name, version, "", config, config_file, preprocessor.signature, scoring, None, None
        )
        return read_text_model(model, preprocessor, predict_output)

    return load_with_complete_config(
        read_config(config_file) if config_file else ModelConfig(), build_classifier
    )


def _get_passthrough_values(signature: Signature, config: ModelConfig, graph: InlinedGraph) -> dict[str, Any]:
    """Return a constant for each one-value-per-row input that the scores do not depend on, such as a key."""
    required_ops = set(graph.ops)
    values = {
        alias: "" if spec.dtype == object else 0
        for alias, spec in signature.inputs.items()
        if graph.inputs[alias].op not in required_ops
        and alias not in config.inputs
        and (spec.shape or ())[1:] in ((), (1,))
    }
    return values if len(values) < len(signature.inputs) else {}


def _find_constant_class_names(graph: InlinedGraph, signature: Signature) -> list[list[str]]:
    """Return the values of constant string outputs, which are candidates for class names."""
    candidates = []
    for output, dtype in signature.other_outputs.items():
        if dtype.kind == "O":
            names = InlinedGraph(graph.servable, replace(signature, output=output))
            if not names.is_data_dependent(names.output):
                first_row = np.atleast_2d(graph.run(names.output))[0]
                candidates.append([name.decode(errors="replace") for name in first_row.ravel()])
    return candidates


def _compute_fingerprint(version_directory: Path, config_file: Path, config: ModelConfig) -> str:
    """Hash everything that determines the outputs. `variables.index` has a checksum of every weight."""
    digest = hashlib.sha256(config.model_dump_json(exclude_defaults=True, exclude={"served_name"}).encode())
    # A key that is set to its default still overrides preprocessor_config.json.
    default_valued_keys = (
        config.image.model_fields_set - config.image.model_dump(exclude_defaults=True).keys()
    )
    if "preprocessor_config.json" in find_transformers_files(config_file, config, version_directory):
        digest.update(" ".join(sorted(default_valued_keys)).encode())
    model_files = [
        version_directory / "saved_model.pb",
        version_directory / "variables/variables.index",
        *sorted(version_directory.glob("assets/**/*")),
        *sorted(version_directory.glob("*.json")),
    ]
    for path in model_files + list_referenced_files(config_file, config):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
