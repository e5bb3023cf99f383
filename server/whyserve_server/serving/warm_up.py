"""Verifies and warms up a loaded version before it is served."""

import logging
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import ServiceError, UnusableModel
from whyserve_server.graph.servable import Servable
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.predicting.local import LocalPredictor
from whyserve_server.serving.predicting.predictor import DEFAULT_SIGNATURE, Arrays, Caller, ModelHandle
from whyserve_server.serving.predicting.tensors import write_tensor
from whyserve_server.serving.probing import ProbeResult, probe_signature
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.version_cache import PredictOnlyModel

log = logging.getLogger(__name__)

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_RECORDS = 1000  # TF-Serving's limit.
_WARM_UP_RUNS = 3  # Allocators and thread pools need more than one run.
_METHODS = {
    "predict_log": "Predict",
    "classify_log": "Classify",
    "regress_log": "Regress",
    "multi_inference_log": "MultiInference",
}


class VersionWarmer:
    """Call `warm_up_version` with the loader's lock held."""

    def __init__(self, registry: ModelRegistry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings
        # The input specs of the signatures that passed their probe.
        self._passed_specs = weakref.WeakKeyDictionary[Servable, set[Hashable]]()

    def warm_up_version(self, name: str, model: Classifier | PredictOnlyModel) -> None:
        """Probe the model and replay its warm-up file. Raise `UnusableModel` if it must not be served."""
        servable = model.servable
        assert servable
        predictor = _SingleVersionPredictor(self._registry, self._settings, name, model)
        is_lazy = not (self._settings.max_warm_models or name in self._registry.catalog.policies)
        # A classifier has already run, so its probe only serves as a warm-up.
        results = {} if is_lazy and isinstance(model, Classifier) else _probe_model(model)
        record_count = _replay_warm_up_file(servable.directory / WARM_UP_FILE, predictor)
        passed = {
            signature: result.inputs for signature, result in results.items() if result.inputs is not None
        }
        self._passed_specs[servable] = {_get_input_specs(servable, signature) for signature in passed}
        if isinstance(model, PredictOnlyModel) and not (passed or record_count):
            self._reject_regression(name, model, results)
            log.warning("model not probed", extra={"fields": {"model": name, "version": model.version}})
        for signature, inputs in passed.items():
            _send_predict_requests(predictor, name, signature, inputs)

    def _reject_regression(self, name: str, model: PredictOnlyModel, results: dict[str, ProbeResult]) -> None:
        """A rejected synthetic input proves nothing, unless a version that `model` replaces accepted it."""
        for (other_name, version), entry in self._registry.cache.entries.items():
            if other_name != name or version > model.version or entry.model.servable is None:
                continue
            passed_specs = self._passed_specs.get(entry.model.servable, set())
            for signature, result in results.items():
                if result.problem and _get_input_specs(model.servable, signature) in passed_specs:
                    raise UnusableModel(
                        "PROBE_FAILED",
                        f"Signature `{signature}` fails on synthetic inputs, and version {version} does not: "
                        f"{result.problem} If that is intended, add a valid request to {WARM_UP_FILE}.",
                    )


class _SingleVersionPredictor(LocalPredictor):
    """Sends every request to `model`, whichever model it names, as TF-Serving's warm-up does."""

    def __init__(
        self, registry: ModelRegistry, settings: Settings, name: str, model: Classifier | PredictOnlyModel
    ) -> None:
        super().__init__(registry, settings)
        self._name, self._model = name, model

    def open_model(self, spec: Any, caller: Caller) -> ModelHandle:
        return self.create_handle(self._name, self._model)

    def send_request(self, method: str, request: Any) -> None:
        for spec in (
            [task.model_spec for task in request.tasks]
            if method == "MultiInference"
            else [request.model_spec]
        ):
            spec.name = self._name
        self.handle_rpc(method, request, request.SerializeToString(), _InternalCaller())


class _InternalCaller:
    deadline: float | None = None
    reserves_explanation_time = False
    request_id = "warm-up"

    def is_active(self) -> bool:
        return True

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        """A warm-up request is never cancelled."""


def _probe_model(model: Classifier | PredictOnlyModel) -> dict[str, ProbeResult]:
    """Probe the explained and the default signature. Without either, any one signature must run."""
    servable = model.servable
    assert servable
    examples: dict[str, Arrays | None] = dict.fromkeys(servable.signatures.keys() & {DEFAULT_SIGNATURE})
    if isinstance(model, Classifier):
        examples[model.signature.name] = _get_example_inputs(model)
    if examples:
        return {name: probe_signature(servable, name, example) for name, example in examples.items()}
    results, errors = {}, []
    for name in sorted(servable.signatures):
        try:
            results[name] = probe_signature(servable, name)
        except UnusableModel as error:
            errors.append(error)
    if results:
        return results
    assert isinstance(model, PredictOnlyModel)
    raise errors[0] if errors else model.error or UnusableModel("NOT_SERVABLE", "It has no signature.")


def _get_example_inputs(model: Classifier) -> Arrays | None:
    """Return the inputs with which the classifier was validated, in the signature's dtypes."""
    assert model.graph
    example, signature = model.graph.example, model.signature
    data = {alias: example.get(model.graph.inputs.get(alias)) for alias in signature.inputs}
    if any(value is None for value in data.values()):
        return None
    inputs = signature.fill_inputs({alias: np.asarray(value) for alias, value in data.items()})
    return {alias: np.asarray(inputs[alias], spec.dtype) for alias, spec in signature.specs.items()}


def _get_input_specs(servable: Servable, signature: str) -> Hashable:
    return signature, frozenset(
        (alias, info.dtype, tuple(dim.size for dim in info.tensor_shape.dim))
        for alias, info in servable.signatures[signature].inputs.items()
    )


def _send_predict_requests(
    predictor: _SingleVersionPredictor, name: str, signature: str, inputs: Arrays
) -> None:
    request = predict_pb2.PredictRequest(model_spec={"name": name, "signature_name": signature})
    for alias, array in inputs.items():
        write_tensor(array, request.inputs[alias])
    with suppress(ServiceError):  # The probe has passed, so only a request limit can fail.
        for _ in range(_WARM_UP_RUNS):
            predictor.send_request("Predict", request)


def _replay_warm_up_file(path: Path, predictor: _SingleVersionPredictor) -> int:
    """Return the number of records replayed: 0 if there is no file."""
    if not path.is_file():
        return 0
    record_count = 0
    try:
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            if record_count == _MAX_RECORDS:
                raise ValueError(f"The maximum is {_MAX_RECORDS} records.")
            prediction_log = prediction_log_pb2.PredictionLog.FromString(record)
            if (log_type := prediction_log.WhichOneof("log_type")) not in _METHODS:
                raise ValueError(f"The log type must be one of {', '.join(_METHODS)}; got {log_type}.")
            predictor.send_request(_METHODS[log_type], getattr(prediction_log, log_type).request)
            record_count += 1
    except ServiceError as error:
        cause = error.message.strip().partition("\n")[0][:300]
    except tf.errors.OpError, DecodeError:
        cause = "It is not an uncompressed TFRecord of PredictionLog messages."
    except ValueError as error:
        cause = str(error)
    else:
        return record_count
    raise UnusableModel("WARM_UP_FAILED", f"Record {record_count + 1} of {WARM_UP_FILE} failed: {cause}")
