"""Compares a written version, loaded as the server loads it, with its source."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from whyserve.images.decoding import MAX_PIXELS
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.scoring import are_probabilities
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.servable import Servable
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.importing.image_fit import PIXEL_TOLERANCE
from whyserve_server.importing.probes import (
    MAX_RUN_LENGTH,
    check_data_kind,
    create_image_probes,
    create_text_probes,
)
from whyserve_server.importing.sources.base import Conversion, ImportContext, ReferenceBatch
from whyserve_server.serving.loading import load_any_model
from whyserve_server.serving.version_cache import PredictOnlyModel
from whyserve_server.text.model import TextModel, require_text_model

_TEXT_PROBABILITY_TOLERANCE, _IMAGE_PROBABILITY_TOLERANCE = 0.001, 0.01
# Logits may differ by this fraction of their range across the inputs, plus rounding error.
_LOGIT_RANGE_TOLERANCE, _LOGIT_ROUNDING_STEPS = 1e-3, 200
_MIN_PROBABILITY = 1e-30


@dataclass
class Verification:
    """A difference is the largest absolute one, or None if the source gave nothing to compare."""

    input_count: int = 0
    max_logit_difference: float | None = None
    max_probability_difference: float | None = None
    notes: list[str] = field(default_factory=list)


def verify_version(context: ImportContext, conversion: Conversion) -> Verification:
    """Raise IMPORT_MISMATCH unless the version's inputs, logits and probabilities match the source's.

    Logits are compared on the source's own tensors, since a saturated softmax hides large differences.
    """
    context.report_progress("Loading the SavedModel")
    verification, batches = Verification(), list(conversion.batches)
    model = load_any_model(context.version_directory.parent.name, 0, context.version_directory)
    if isinstance(model, PredictOnlyModel):
        assert model.error
        if any(batch.texts or batch.image_paths for batch in batches):
            raise model.error
        verification.notes.append(_describe_incomplete_config(model.error, context))
    elif conversion.predict_outputs:
        try:
            batches += [
                ReferenceBatch(description, tensors, conversion.predict_outputs(tensors))
                for description, tensors in _generate_probe_tensors(model, context)
            ]
        except UnusableModel as error:
            verification.notes.append(_describe_incomplete_config(error, context))
    assert model.servable
    logit_pairs: dict[str, list[tuple[str, np.ndarray, np.ndarray]]] = {}
    probability_differences = []
    for index, batch in enumerate(batches):
        context.report_progress("Comparing with the source", index, len(batches))
        outputs = _run_signature(model.servable, batch) if batch.outputs else {}
        for alias, actual in outputs.items():
            logit_pairs.setdefault(alias, []).append((batch.description, batch.outputs[alias], actual))
        if batch.texts or batch.image_paths:
            assert isinstance(model, Classifier)
            inputs = _preprocess_texts(model, batch) if batch.texts else _preprocess_images(model, batch)
            if batch.probabilities is not None:
                is_computed = batch.texts and model.signature.output in outputs  # The ids are equal.
                raw = outputs[model.signature.output] if is_computed else model.predict(inputs)
                probability_differences.append((batch, model.scoring.to_probabilities(raw)))
        if outputs or batch.probabilities is not None:
            verification.input_count += len(batch.texts or batch.image_paths or next(iter(outputs.values())))
    if not verification.input_count:
        raise _create_mismatch_error("No prediction of the source was available to compare")
    has_logits = isinstance(model, Classifier) and model.scoring.activation == "logits"
    verification.max_logit_difference = max(
        (
            _compare_logits(alias, pairs, has_logits, verification.notes)
            for alias, pairs in logit_pairs.items()
        ),
        default=None,
    )
    verification.max_probability_difference = max(
        (_compare_probabilities(*pair) for pair in probability_differences), default=None
    )
    return verification


def _describe_incomplete_config(error: Exception, context: ImportContext) -> str:
    """Re-raise `error`, unless the user can add the missing keys later and has no data to verify now."""
    has_data = context.options.texts or context.options.image_paths
    if getattr(error, "reason", None) != "INCOMPLETE_CONFIG" or has_data:
        raise error
    return f"The model predicts, but cannot be explained yet. {error}"


def _generate_probe_tensors(
    model: Classifier, context: ImportContext
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield (description, the signature's inputs) for each probe batch, as whyserve preprocesses it."""
    options, max_batch_size = context.options, model.signature.fixed_batch_size
    check_data_kind(options, takes_texts=isinstance(model, TextModel))
    if isinstance(model, TextModel):
        preprocessor, tokenizer = model.runner.preprocessor, model.runner.tokenizer
        max_length = min((tokenizer and tokenizer.padding.length) or MAX_RUN_LENGTH, MAX_RUN_LENGTH)
        for probe in create_text_probes(
            max_length, options.texts, with_pairs=bool(preprocessor.pair_tokenizer)
        ):
            yield probe.description, preprocessor.create_inputs(probe.texts[:max_batch_size])
        return
    for probe in create_image_probes(context.scratch_directory, options.image_paths):
        paths = list(islice(cycle(probe.image_paths), max_batch_size or len(probe.image_paths)))
        inputs = _preprocess_images(model, ReferenceBatch(probe.description, image_paths=paths))
        yield probe.description, model.signature.fill_inputs(inputs)


def _run_signature(servable: Servable, batch: ReferenceBatch) -> dict[str, np.ndarray]:
    try:
        outputs = {
            alias: servable.predict("serving_default", alias, batch.tensors) for alias in batch.outputs
        }
    except UnusableModel as error:
        cause = str(error.__cause__).strip().splitlines()[-1:]
        raise _create_mismatch_error(
            f"For {batch.description}, the converted graph fails. {error.message} {''.join(cause)[:300]}"
        ) from error
    for alias, actual in outputs.items():
        if actual.shape != (expected_shape := batch.outputs[alias].shape):
            raise _create_mismatch_error(
                f"For {batch.description}, `{alias}` has shape {actual.shape}, not {expected_shape}"
            )
    return outputs


def _preprocess_texts(model: Classifier, batch: ReferenceBatch) -> dict[str, np.ndarray]:
    inputs = require_text_model(model).runner.preprocessor.create_inputs(batch.texts)
    for alias, expected in batch.tensors.items():
        if not np.array_equal(inputs[alias], expected):
            raise _create_mismatch_error(
                f"For {batch.description}, whyserve's `{alias}` (shape {inputs[alias].shape}) differs from "
                f"the source tokenizer's (shape {expected.shape})"
            )
    return inputs


def _preprocess_images(model: Classifier, batch: ReferenceBatch) -> dict[str, np.ndarray]:
    preprocessor = create_image_preprocessor(require_image_model(model)).with_file_reader(MAX_PIXELS)
    pixels = preprocessor.to_pixels([path.read_bytes() for path in batch.image_paths])
    inputs = preprocessor.build_inputs(pixels)
    if (expected := batch.tensors.get(preprocessor.alias)) is not None:
        level_size = np.abs(preprocessor.white - preprocessor.black).mean() / 255
        errors = np.abs(inputs[preprocessor.alias] - expected).reshape(len(expected), -1).mean(1) / level_size
        if not errors.max() <= PIXEL_TOLERANCE:
            raise _create_mismatch_error(
                f"For {batch.description} ({batch.image_paths[errors.argmax()].name}), the pixels differ "
                f"from the source's by {errors.max():.2g} of 255 on average; the maximum is {PIXEL_TOLERANCE}"
            )
    return inputs


def _compare_logits(
    alias: str, pairs: list[tuple[str, np.ndarray, np.ndarray]], has_logits: bool, notes: list[str]
) -> float:
    """Compare (description, expected, actual) of one output. Probabilities are compared as logarithms."""
    dtype = pairs[0][1].dtype
    is_probability = not has_logits and all(are_probabilities(expected) for _, expected, _ in pairs)

    def to_logits(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return np.log(np.maximum(values, _MIN_PROBABILITY)) if is_probability else values

    rows = [np.atleast_1d(to_logits(expected)) for _, expected, _ in pairs]
    has_fixed_shape = len({batch_rows.shape[1:] for batch_rows in rows}) == 1
    reference = np.concatenate(rows if has_fixed_shape else [batch_rows.ravel() for batch_rows in rows])
    if not np.isfinite(reference).all():
        raise _create_mismatch_error(f"The source's own `{alias}` is not finite for some inputs")
    logit_range = float(np.ptp(reference, axis=0).max())
    # A probability near 1 has a logarithm near 0, but the rounding error of a number near 1.
    magnitude = max(float(np.abs(reference).max()), float(is_probability), _MIN_PROBABILITY)
    rounding_error = magnitude * (
        10 * float(np.finfo(dtype).eps)
        if dtype == np.float16
        else _LOGIT_ROUNDING_STEPS * float(np.finfo(np.float32).eps)
    )
    tolerance = _LOGIT_RANGE_TOLERANCE * logit_range + rounding_error
    differences = [np.abs(to_logits(actual) - to_logits(expected)).max() for _, expected, actual in pairs]
    for (description, _, _), difference in zip(pairs, differences, strict=True):
        if not difference <= tolerance:
            raise _create_mismatch_error(
                f"For {description}, {'the logarithm of ' * is_probability}`{alias}` differs from the "
                f"source's by {difference:.3g}; the maximum is {tolerance:.3g}"
            )
    if logit_range <= rounding_error:
        notes.append(
            f"The source's `{alias}` is almost the same for every input, so the comparison shows little."
        )
    return float(max(differences))


def _compare_probabilities(batch: ReferenceBatch, actual: np.ndarray) -> float:
    tolerance = _TEXT_PROBABILITY_TOLERANCE if batch.texts else _IMAGE_PROBABILITY_TOLERANCE
    difference = float(np.abs(actual - batch.probabilities).max())
    if not difference <= tolerance:
        raise _create_mismatch_error(
            f"For {batch.description}, the probabilities differ from the source's by {difference:.3g}; the "
            f"maximum is {tolerance}"
        )
    return difference


def _create_mismatch_error(cause: str) -> UnusableModel:
    return UnusableModel("IMPORT_MISMATCH", f"{cause}. No model was written.")
