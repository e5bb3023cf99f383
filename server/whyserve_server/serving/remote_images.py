"""Loads an image model that only TF-Serving has, from its signature and its responses to probe images."""

import re
from pathlib import Path

import numpy as np

from whyserve_server.classifier.config import ImageConfig, ModelConfig, TextConfig
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.classifier.scoring_inference import infer_scoring
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.classifier.validation import require_batch_independence, require_deterministic_output
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.signature import Signature
from whyserve_server.image.decoding import build_file_batch, create_extra_inputs_error, generate_noise_files
from whyserve_server.image.model import ImageModel
from whyserve_server.image.probes import generate_probe_images, split_probe_batch
from whyserve_server.image.processor import read_image_processor

_DECODER_ERROR = re.compile(r"image file format|JPEG|PNG")


def is_remote_image_model(
    signature: Signature, config: ModelConfig, files: TransformersFiles, predict: PredictFunction
) -> bool:
    """Return whether the config, an input's shape or a probe shows that the signature takes images."""
    if config.text != TextConfig() or (files.tokenizer and not files.preprocessor):
        return False
    shapes = [spec.shape for spec in signature.inputs.values() if spec.shape and len(spec.shape) == 4]
    # One channel that is not square may be a matrix of word vectors, as in Kim's CNN.
    has_image_shape = any(
        {shape[1], shape[3]} & {3, 4} or (1, shape[2]) in ((shape[3], shape[1]), (shape[1], shape[3]))
        for shape in shapes
    )
    if config.image != ImageConfig() or files.preprocessor or has_image_shape:
        return True
    # A signature does not show whether its strings are texts or files, but a decoder's error does.
    if [spec.dtype.kind for spec in signature.inputs.values()] == ["O"]:
        try:
            predict(signature.fill_inputs(build_file_batch(signature, [b"a b c d e f g h"])))
        except UnusableModel as error:
            return error.reason == "TF_SERVING_REFUSED" and bool(_DECODER_ERROR.search(error.message))
    return False


def load_remote_image_model(
    name: str,
    version: int,
    signature: Signature,
    config: ModelConfig,
    config_file: Path | None,
    files: TransformersFiles,
    predict: PredictFunction,
) -> ImageModel:
    """`predict` calls the version in TF-Serving with every input of the signature."""

    def predict_scores(inputs: dict[str, np.ndarray]) -> np.ndarray:
        return predict(signature.fill_inputs(inputs))

    alias, spec = max(signature.inputs.items(), key=lambda item: len(item[1].shape or ()))
    if len(signature.inputs) > 1:
        raise create_extra_inputs_error(signature, alias)
    processor = None
    if spec.dtype == object:
        count = 1 if spec.shape == () else signature.fixed_batch_size or 2
        contents = generate_noise_files(count, *(config.image.size or ()))
        batch = build_file_batch(signature, contents)
        probes = [build_file_batch(signature, [contents[row % count]]) for row in range(2)]
    else:
        processor = read_image_processor(files)
        batch = generate_probe_images(signature, config.image.size)
        probes = split_probe_batch(signature, batch)
    require_deterministic_output(predict_scores, batch, None)
    outputs = [predict_scores(inputs) for inputs in probes]
    if (signature.fixed_batch_size or 1) > 1:
        outputs = [output[:1] for output in outputs]
    scoring = infer_scoring(config, signature, outputs, None, [files.classes])
    require_batch_independence(scoring, outputs, predict_scores(batch))
    return ImageModel(
        *(name, version, "", config, config_file, signature, scoring, None, None),
        decoder=None,
        processor=processor,
        layers=[],
        layer_error="Only TF-Serving has its files, so it has heat maps by occlusion, and no audits.",
        input_warning="",
        relevance_builder=None,
    )
