"""The back end in which TF-Serving selects the version and runs the forward passes."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whyserve.v1.model_pb2 import ModelInfo, ModelSpec
from whyserve_server.classifier.agreement import require_agreement
from whyserve_server.classifier.config import FILE_NAME, ModelConfig, read_config
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import InvalidInput, NotFound, Unavailable, UnusableModel
from whyserve_server.image.model import ImageModel
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.loading import load_remote_model
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.root import FileSnapshot
from whyserve_server.serving.tf_serving import shared_batches
from whyserve_server.serving.tf_serving.client import TfServingClient, VersionMismatchError
from whyserve_server.serving.tf_serving.relay import Relay
from whyserve_server.text.model import TextModel

MAX_ATTEMPTS = 5
"""Attempts of one operation while TF-Serving keeps changing the served version."""


@dataclass
class _RemoteModelEntry:
    model: Classifier
    sources: tuple[FileSnapshot, Mapping[str, Any]]
    checked_at: float


class _PinnedRequestSender:
    """Sends the first request with `spec`, and pins later ones to the version that served it."""

    def __init__(self, client: TfServingClient, model: Classifier, spec: ModelSpec, deadline: float | None):
        self.confirmed = False
        self._client, self._model, self._spec, self._deadline = client, model, spec, deadline

    def __call__(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        signature = self._model.signature
        pinned = ModelSpec(name=self._model.name, version=self._model.version)
        output = self._client.predict_output(
            pinned if self.confirmed else self._spec,
            self._model.version,
            self._deadline,
            signature.name,
            signature.output,
            signature.fill_inputs(inputs),
            signature.constants,
        )
        self.confirmed = True
        return output


class RemotePredictor:
    """Runs the forward passes of one operation, with precautions if TF-Serving batches requests."""

    def __init__(self, client: TfServingClient, model: Classifier, spec: ModelSpec, deadline: float | None):
        self._client, self._model, self._spec, self._deadline = client, model, spec, deadline
        self._send = _PinnedRequestSender(client, model, spec, deadline)
        self._predict: PredictFunction | None = None

    @property
    def confirmed(self) -> bool:
        """Whether TF-Serving has confirmed that the spec resolves to this version."""
        return self._send.confirmed

    def __call__(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        # Unlike a local session, TF-Serving does not cast inputs.
        specs = self._model.signature.specs
        typed = {alias: np.asarray(value, specs[alias].dtype) for alias, value in inputs.items()}
        self._predict = self._predict or self._select_strategy(typed)
        return self._predict(typed)

    def _select_strategy(self, inputs: dict[str, np.ndarray]) -> PredictFunction:
        model, signature = self._model, self._model.signature
        pinned = ModelSpec(name=model.name, version=model.version)
        if not self._client.is_batching_enabled(
            pinned, self._deadline, signature.name, signature.output, signature.fill_inputs(inputs)
        ):
            return self._send
        # Confirm the version first: inputs built for another version could fail a production batch.
        version, definitions = self._client.fetch_metadata(self._spec, self._deadline)
        if version != model.version:
            raise VersionMismatchError(version)
        self._send.confirmed = True
        served = definitions.get(signature.name)
        if model.servable:
            shared_batches.require_same_inputs(served, model.servable.signatures[signature.name])
        if isinstance(model, TextModel):
            inputs = model.runner.preprocessor.pad_inputs(inputs)
        data = {alias: inputs[alias] for alias in signature.inputs}
        shared_batches.require_production_shapes(
            served, model.config, data, has_files=model.servable is not None
        )
        if isinstance(model, TextModel):
            return shared_batches.BatchSafeTextPredictor(model, self._send)
        return self._send


class TfServingBackend(Backend):
    is_remote = True

    def __init__(self, registry: ModelRegistry, settings: Settings) -> None:
        self._client = TfServingClient(settings, registry.__contains__)
        self._relayed_names: set[str] = set()
        super().__init__(registry, Relay(self._client.connections, self._relayed_names.add))
        self._recheck_seconds = settings.poll_seconds
        self._max_remote = settings.max_warm_models + settings.max_cached_versions
        # Only names that TF-Serving has confirmed, so callers cannot grow this set.
        self._served_names: set[str] = set()
        self._remote: dict[tuple[str, int], _RemoteModelEntry] = {}

    def with_model[T](
        self, spec: ModelSpec, deadline: float | None, operation: Callable[[Classifier, PredictFunction], T]
    ) -> T:
        """Optimistically use the cached version of `spec`. The first forward pass confirms it."""
        requested_spec, client = spec, self._client.clone_for_request()
        version = None if spec.HasField("version") else client.get_cached_version(spec)
        if spec.HasField("version") and spec.name in self._served_names:
            version = spec.version
        for _ in range(MAX_ATTEMPTS):
            guessed, predictor = version is not None, None
            if version is None:
                version = self._resolve_version(client, spec, deadline)
                requested_spec = ModelSpec(name=spec.name, version=version)
            try:
                model = self._get_model(client, spec.name, version, deadline)
                predictor = RemotePredictor(client, model, requested_spec, deadline)
                result = operation(model, predictor)
                if predictor.confirmed or not guessed:
                    return result
                if self._resolve_version(client, spec, deadline) == version:
                    return result
            except VersionMismatchError:
                pass
            except (InvalidInput, NotFound, UnusableModel) as error:
                # The cause may be a stale cached version, or a version that has been unloaded since.
                certain = not guessed or (predictor is not None and predictor.confirmed)
                if error.reason != "NOT_SERVED" and (
                    certain or self._resolve_version(client, spec, deadline) == version
                ):
                    raise
            version = None
        raise Unavailable("VERSION_CHANGING", f"TF-Serving keeps changing the version of `{spec.name}`.")

    def resolve_model(self, spec: ModelSpec, deadline: float | None) -> Classifier:
        """For an image model, also verify that the local copy agrees with the served model."""

        def verify_agreement(model: Classifier, predict: PredictFunction) -> Classifier:
            if isinstance(model, ImageModel):
                inputs = (
                    model.decoder.build_inputs(model.decoder.generate_probe_files())
                    if model.decoder
                    else _make_noise_images(model)
                )
                local = model.scoring.to_probabilities(model.predict(inputs))
                require_agreement(
                    model.scoring.to_probabilities(predict(inputs)), local, model.scoring.precision
                )
            return model

        return self.with_model(spec, deadline, verify_agreement)

    def list_models(self, deadline: float | None = None) -> list[ModelInfo]:
        """TF-Serving cannot list models, so those outside the model root appear after their first request."""
        infos, client = [], self._client.clone_for_request()
        for name in sorted({*self.registry.list_names(), *self._served_names}):
            info = ModelInfo(model=ModelSpec(name=name))
            try:
                version = self._resolve_version(client, info.model, deadline)
                info.CopyFrom(self._get_model(client, name, version, deadline).get_info())
            except (NotFound, UnusableModel) as error:
                not_served = isinstance(error, NotFound)
                info.problem = "TF-Serving has no version of it loaded." if not_served else error.message
                if not_served and (import_error := self.registry.catalog.import_errors.get(name)):
                    info.problem = import_error
            info.versions[:] = self.registry.list_versions(name)
            infos.append(info)
        return infos

    def has_model(self, name: str) -> bool:
        return name in self._served_names or name in self._relayed_names or super().has_model(name)

    def get_served_name(self, directory_name: str) -> str:
        with suppress(UnusableModel):  # Reported when the model is explained.
            return self._client.served_names.get_served_name(directory_name)
        return directory_name

    def get_directory_name(self, served_name: str) -> str:
        is_directory = served_name in self.registry
        for directory_name in [served_name] * is_directory + self.registry.list_names():
            if self.get_served_name(directory_name) == served_name:
                return directory_name
        if is_directory:
            raise UnusableModel(
                "BAD_CONFIG", f"The directory `{served_name}` sets `served_name` to a different model."
            )
        return served_name

    def close(self) -> None:
        self._client.close()

    def _resolve_version(self, client: TfServingClient, spec: ModelSpec, deadline: float | None) -> int:
        try:
            if not spec.name:
                raise NotFound("NOT_SERVED", "The request names no model.")
            version, _ = client.fetch_metadata(spec, deadline)
        except NotFound:
            name = spec.name[:100]
            if spec.WhichOneof("version_choice") and self.has_model(spec.name):
                message = f"TF-Serving has not loaded that version of `{name}`."
                raise NotFound("UNKNOWN_VERSION", message) from None
            self._served_names.discard(spec.name)
            known = ", ".join(sorted(set(self.registry.list_names()) - {spec.name})) or "none"
            message = f"TF-Serving has no model `{client.served_names.get_served_name(spec.name)[:100]}`."
            if import_error := self.registry.catalog.import_errors.get(spec.name):
                raise NotFound("UNKNOWN_MODEL", f"{message} {import_error}") from None
            if spec.name in self.registry:
                message += (
                    f" If it serves this one under another name, set `served_name` in {name}/{FILE_NAME}."
                )
            raise NotFound("UNKNOWN_MODEL", f"{message} Known models: {known}.") from None
        self._served_names.add(spec.name)
        return version

    def _get_model(
        self, client: TfServingClient, name: str, version: int, deadline: float | None
    ) -> Classifier:
        """Return the local copy of `version`, or else a model built from TF-Serving's metadata."""
        remote = self._remote.get((name, version))
        if remote and time.monotonic() < remote.checked_at + self._recheck_seconds:
            return remote.model
        try:
            model = self.registry.get_classifier(name, version, deadline)
        except NotFound:
            return self._get_remote_model(client, name, version, deadline)
        if remote:
            self._remote.pop((name, version), None)
        return model

    def _get_remote_model(
        self, client: TfServingClient, name: str, version: int, deadline: float | None
    ) -> Classifier:
        key, root = (name, version), self.registry.catalog.root
        spec = ModelSpec(name=name, version=version)
        _, signatures = client.fetch_metadata(spec, deadline)
        snapshot = root.get_snapshot(name, None) if name in self.registry else {}

        def load_model(config_file: Path | None) -> Classifier:
            config = read_config(config_file) if config_file else ModelConfig()

            def predict_scores(signature: str, output: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
                if client.is_batching_enabled(spec, deadline, signature, output, inputs):
                    shared_batches.require_production_shapes(
                        signatures[signature], config, inputs, has_files=False
                    )
                return client.predict_output(spec, version, deadline, signature, output, inputs)

            return load_remote_model(name, version, signatures, config_file, predict_scores)

        remote = self._remote.get(key)
        if remote is None or remote.sources != (snapshot, signatures):
            model = (
                root.read_model_files(name, snapshot, lambda directory: load_model(directory / FILE_NAME))
                if snapshot
                else load_model(None)
            )
            remote = self._remote[key] = _RemoteModelEntry(model, (snapshot, signatures), time.monotonic())
            by_age = sorted(self._remote.copy().items(), key=lambda item: item[1].checked_at)
            for old, _ in by_age[: -self._max_remote]:
                self._remote.pop(old, None)
        remote.checked_at = time.monotonic()
        return remote.model


def _make_noise_images(model: Classifier) -> dict[str, np.ndarray]:
    """Return a batch of low-intensity noise, which does not saturate the scores in any pixel range."""
    generator = np.random.default_rng(0)
    inputs = {}
    for alias, spec in model.signature.inputs.items():
        rows, *sizes = spec.shape or (None,)
        free = list(model.config.image.size or ())[-sizes.count(None) :]
        shape = [rows or 4, *(size or (free.pop(0) if free else 96) for size in sizes)]
        inputs[alias] = generator.uniform(0, 0.5 if spec.dtype.kind == "f" else 128, shape).astype(spec.dtype)
    return inputs
