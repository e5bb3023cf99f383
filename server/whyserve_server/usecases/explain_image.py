"""Explains one image with a heat map and, optionally, the rules of a stored audit."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np

from whyserve.images.identity import DTYPES
from whyserve.v1 import audit_pb2, dataset_pb2
from whyserve_explainers.features.concepts import compute_concept_values
from whyserve_explainers.rules.ruleset import Ruleset
from whyserve_server.classifier.agreement import get_served_probabilities, measure_disagreement
from whyserve_server.classifier.class_lookup import resolve_class_index
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.classifier.runner import ModelOutputs, ModelRunner, Outputs
from whyserve_server.errors import DeadlineExceeded, InvalidInput, UnusableModel, make_call_ended_error
from whyserve_server.image.concept_maps import compute_concept_maps
from whyserve_server.image.decoding import build_file_batch
from whyserve_server.image.methods.table import HeatMap, explain_pixels
from whyserve_server.image.model import ImageModel, ImageRunner, require_image_model
from whyserve_server.image.preprocessing import ImagePreprocessor, create_image_preprocessor
from whyserve_server.image.remote_files import create_jpeg_preprocessor
from whyserve_server.image.thumbnails import build_pixel_map, encode_thumbnails
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.predicting.capacity import get_worker_capacity
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore
from whyserve_server.store.upload import compute_image_bytes
from whyserve_server.usecases.audit.exclusive_classes import ClassView
from whyserve_server.usecases.audit.messages import read_ruleset
from whyserve_server.usecases.audit.specs import build_audit_spec, get_target_output
from whyserve_server.usecases.drift import DriftMetrics
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.large_images import reserve_image_memory
from whyserve_server.usecases.pass_limiter import PassLimiter

_MAX_CACHED_AUDITS = 64  # They are small without their thumbnails.
_MAX_REENCODING_CHANGE = 0.2  # In probability. Beyond it, a map of the JPEG copy does not explain the file.
_THUMBNAIL_SIZE = 512  # Keeps the input of common backbones at full resolution.


@dataclass(frozen=True)
class _StoredRules:
    """The rules and features of an audit, without thumbnails. `weights` maps a concept id to [units]."""

    ruleset: Ruleset
    audit: audit_pb2.Audit
    weights: dict[int, np.ndarray]

    def compute_features(self, activations: np.ndarray) -> np.ndarray:
        """Convert activations [units] to feature values, indexed by `Premise.unit`."""
        if not self.weights:
            return activations
        values = np.zeros(max(self.weights) + 1, np.float32)
        values[list(self.weights)] = compute_concept_values(
            activations[None], np.array(list(self.weights.values()))
        )[0]
        return values


class ImageService:
    def __init__(
        self, backend: Backend, files: FileStore, settings: Settings, drift: DriftMetrics | None = None
    ) -> None:
        self._backend, self._settings, self._drift = backend, settings, drift
        self._datasets, self._results = DatasetStore(files), ResultStore(files)
        self._get_rules = functools.lru_cache(_MAX_CACHED_AUDITS)(self._read_rules)

    def explain(
        self,
        request: audit_pb2.ExplainImageRequest,
        deadline: float | None,
        is_active: IsActive = lambda: True,
        *,
        record_drift: bool = True,
        served_probabilities: np.ndarray | None = None,
        on_response: Callable[[audit_pb2.ExplainImageResponse, Classifier], object] | None = None,
    ) -> audit_pb2.ExplainImageResponse:
        """`record_drift` is False if the request is not traffic, or its prediction was already recorded.

        `served_probabilities` [classes] is a prediction already made for this image. It is the one that is
        returned and explained, unless it differs by more than rounding.
        `on_response` gets each attempt's response with the version that made it. The last one is returned.
        """

        def require_active() -> None:
            if deadline is not None and time.monotonic() >= deadline:
                raise DeadlineExceeded(
                    "DEADLINE_EXCEEDED", "The heat map did not finish before the deadline."
                )
            if not is_active():
                raise make_call_ended_error()

        def explain_with_model(
            classifier: Classifier, predict: PredictFunction
        ) -> audit_pb2.ExplainImageResponse:
            limiter = PassLimiter(
                get_worker_capacity(self._settings.max_run_bytes), classifier, deadline, is_active
            )
            with ExitStack() as stack:
                reserve_memory = functools.partial(
                    reserve_image_memory, limiter, stack, request.heat_map_method
                )
                response = self._explain(
                    request, classifier, predict, served_probabilities, require_active, reserve_memory
                )
            if record_drift and self._drift:
                self._drift.record_prediction(
                    classifier, np.array(response.prediction.probabilities, np.float32)
                )
            if on_response:
                on_response(response, classifier)
            return response

        return self._backend.with_model(request.model, deadline, explain_with_model)

    def render_input(
        self, request: audit_pb2.ExplainImageRequest, classifier: Classifier
    ) -> audit_pb2.Picture:
        """Return the response's `picture` without running the model."""
        preprocessor = self._create_preprocessor(request, require_image_model(classifier))
        preprocessor, pixels = self._read_pixels(request, preprocessor, dataset_pb2.ImageHandling())
        return encode_thumbnails(preprocessor, pixels, _THUMBNAIL_SIZE)[0]

    def _explain(
        self,
        request: audit_pb2.ExplainImageRequest,
        classifier: Classifier,
        predict: PredictFunction,
        served: np.ndarray | None,
        require_active: Callable[[], None],
        reserve_memory: Callable[[ImagePreprocessor], None],
    ) -> audit_pb2.ExplainImageResponse:
        model, options = require_image_model(classifier), request.options
        response = audit_pb2.ExplainImageResponse(model=model.spec, classes=model.scoring.classes)
        target, rules, layer, label = _resolve_target(request, model), None, None, None
        if request.dataset_id:
            dataset = self._datasets.get_dataset(request.dataset_id)
            spec = build_audit_spec(model, dataset, options, self._settings)
            preprocessor = model.create_preprocessor(dataset, options.image, self._settings)
            rules, layer = self._get_rules(spec.dataset_id, spec.id), model.get_layer(options.layer)
            label = get_target_output(model, options)
        else:
            preprocessor = self._create_preprocessor(request, model)
        reserve_memory(preprocessor)
        preprocessor, pixels = self._read_pixels(request, preprocessor, response.image_handling)
        target = label if target is None else target

        runner = ModelRunner(model, preprocessor, None if model.servable else predict)
        explain = functools.partial(
            explain_pixels, runner, pixels, method=request.heat_map_method, require_active=require_active
        )
        outputs = Outputs(layer=layer.name, cells=True) if layer else Outputs()
        heat_map, result = explain(target, outputs)
        probabilities = result.probabilities
        if model.has_remote_decoder and not request.HasField("layout"):
            inputs = build_file_batch(model.signature, [request.image])
            probabilities = model.scoring.to_probabilities(predict(inputs))[:1]
        elif self._backend.is_remote and model.servable:
            is_file = model.decoder and not request.HasField("layout")
            files = model.decoder.build_inputs([request.image]) if model.decoder and is_file else None
            files = files or preprocessor.build_file_inputs(pixels)
            inputs = runner.build_inputs(pixels)
            probabilities = get_served_probabilities(model, predict, inputs, files, probabilities)
        if (
            served is not None
            and measure_disagreement(served, probabilities[0], model.scoring.precision) <= 1
        ):
            probabilities = served[None]
        decision = model.scoring.get_decision(probabilities[0], target if label is None else label)
        response.prediction.CopyFrom(decision.to_message(probabilities[0].tolist()))
        if target is None:
            target, local = int(model.scoring.predict_classes(probabilities[0])), result.probabilities[0]
            # A gradient is of the largest local logit, which at a near tie may not be the returned class.
            is_gradient = heat_map.method == audit_pb2.HEAT_MAP_METHOD_GRADIENT
            if target != model.scoring.predict_classes(local) or (
                is_gradient and model.scoring.is_near_tie(local)
            ):
                heat_map, _ = explain(target)
        if model.has_remote_decoder:
            heat_map = _check_reencoding(heat_map, probabilities, result.probabilities)
        response.target_class, response.heat_map_method = target, heat_map.method
        response.notes.extend(heat_map.notes)
        if pixel_map := build_pixel_map(heat_map.values):
            response.heat_map.CopyFrom(pixel_map)
        if request.with_picture:
            response.picture.CopyFrom(encode_thumbnails(preprocessor, pixels, _THUMBNAIL_SIZE)[0])
        if rules and layer:
            _add_rule(response, rules, result.activations[0], ClassView(model.scoring, label), probabilities)
            with suppress(UnusableModel):  # The concept maps need a gradient that the graph does not have.
                _add_concept_maps(response, rules, runner, layer, pixels, result)
        return response

    def _create_preprocessor(
        self, request: audit_pb2.ExplainImageRequest, model: ImageModel
    ) -> ImagePreprocessor:
        """Without a data set, an array's shape determines any free input size."""
        if model.input_warning and not request.options.image.ListFields():
            raise UnusableModel("NOT_AN_IMAGE_MODEL", f"`{model.name}`: {model.input_warning}")
        if request.HasField("layout"):
            compute_image_bytes(request.layout, self._settings.max_image_pixels)
        if model.has_remote_decoder:
            image = request.layout.shape if request.HasField("layout") else request.image
            return create_jpeg_preprocessor(
                model.signature, request.options.image, image, self._settings.max_image_pixels
            )
        return create_image_preprocessor(model, request.options.image, tuple(request.layout.shape) or None)

    def _read_pixels(
        self,
        request: audit_pb2.ExplainImageRequest,
        preprocessor: ImagePreprocessor,
        handling: dataset_pb2.ImageHandling,
    ) -> tuple[ImagePreprocessor, np.ndarray]:
        if request.HasField("layout"):
            preprocessor = replace(preprocessor, file_reader=None)
            return preprocessor, preprocessor.to_pixels(self._parse_array(request, preprocessor))
        preprocessor = preprocessor.with_file_reader(self._settings.max_image_pixels)
        return preprocessor, preprocessor.to_pixels([request.image], handling)

    def _parse_array(
        self, request: audit_pb2.ExplainImageRequest, preprocessor: ImagePreprocessor
    ) -> np.ndarray:
        content, limit = request.image, self._settings.max_image_pixels
        if len(content) != (expected := compute_image_bytes(request.layout, limit)):
            raise InvalidInput(
                "BAD_DATA", f"The image has {len(content)} bytes, but its layout needs {expected}."
            )
        array = np.frombuffer(content, DTYPES[request.layout.type]).reshape(1, *request.layout.shape)
        if not np.isfinite(array).all():
            raise InvalidInput("BAD_DATA", "The image holds values that are not finite (NaN or infinity).")
        preprocessor.check_shape(array.shape[1:], array.dtype)
        preprocessor.check_range(array.dtype, float(array.min()), float(array.max()), is_single_image=True)
        return array

    def _read_rules(self, dataset_id: str, job_id: str) -> _StoredRules:
        stored = self._results.read_result(dataset_id, job_id)
        if stored is None:
            raise UnusableModel(
                "NOT_AUDITED",
                "This version has no stored audit with that data and options. Call ExplainGlobal first.",
            )
        audit = audit_pb2.Audit.FromString(stored.message)
        for rule in audit.rules:
            for field in ("map", "samples", "examples"):
                rule.ClearField(field)
        features = [
            audit_pb2.Feature(unit=feature.unit, threshold=feature.threshold, name=feature.name)
            for feature in audit.features
        ]
        # A new message, since a reference to a submessage keeps the whole audit in memory.
        summary = audit_pb2.Audit(rules=audit.rules, features=features, method=audit.method)
        weights = {
            feature.unit: np.array(feature.weights, np.float32)
            for feature in audit.features
            if feature.weights
        }
        return _StoredRules(read_ruleset(audit), summary, weights)


def _resolve_target(request: audit_pb2.ExplainImageRequest, model: ImageModel) -> int | None:
    classes = model.scoring.classes
    if request.HasField("target_class"):
        if not 0 <= request.target_class < len(classes):
            raise InvalidInput(
                "BAD_CLASS",
                f"`target_class` must be from 0 to {len(classes) - 1}; got {request.target_class}.",
            )
        return request.target_class
    # Without an audit, `options.target_label` can only mean the heat map's target.
    name = request.target_label or ("" if request.dataset_id else request.options.target_label)
    return resolve_class_index(name, classes) if name else None


def _check_reencoding(heat_map: HeatMap, original: np.ndarray, reencoded: np.ndarray) -> HeatMap:
    """Withhold a map that was computed on JPEG copies if the copy's probabilities are not the original's."""
    if (change := np.abs(original - reencoded).max()) <= _MAX_REENCODING_CHANGE:
        return heat_map
    note = (
        f"There is no heat map: occlusion sends JPEG copies, and re-encoding this image changes a "
        f"probability by {change:.2f}; the limit is {_MAX_REENCODING_CHANGE}. Put the version in the "
        "model root."
    )
    return HeatMap(None, audit_pb2.HEAT_MAP_METHOD_UNSPECIFIED, [note])


def _add_rule(
    response: audit_pb2.ExplainImageResponse,
    rules: _StoredRules,
    activations: np.ndarray,
    classes: ClassView,
    probabilities: np.ndarray,
) -> None:
    audit, values = rules.audit, rules.compute_features(activations)
    response.method = audit.method
    for feature in audit.features:
        value = float(values[feature.unit])
        name = feature.name or f"F{feature.unit}"
        response.features.add(unit=feature.unit, value=value, on=value > feature.threshold, name=name)
    if (index := int(rules.ruleset.match_rules(values[None])[0])) >= 0:
        rule = rules.ruleset.rules[index]
        response.rule.CopyFrom(audit.rules[index])
        response.rule_index, response.rule_label = index, classes.classes[rule.class_index]
        response.agrees = rule.class_index == int(classes.predict_classes(probabilities)[0])
        response.premises_held.extend(
            bool(premise.is_satisfied(values[premise.unit])) for premise in rule.premises
        )


def _add_concept_maps(
    response: audit_pb2.ExplainImageResponse,
    rules: _StoredRules,
    runner: ImageRunner,
    layer: FeatureLayer,
    pixels: np.ndarray,
    result: ModelOutputs,
) -> None:
    concept_ids = {premise.unit for premise in response.rule.premises} & rules.weights.keys()
    if not (features := [feature for feature in response.features if feature.unit in concept_ids]):
        return
    weights = np.array([rules.weights[feature.unit] for feature in features])
    maps = compute_concept_maps(runner, layer, pixels, weights, result.cells)
    for feature, values in zip(features, maps[0], strict=True):
        if pixel_map := build_pixel_map(values):
            feature.map.CopyFrom(pixel_map)
