"""The back end interface, which resolves a model spec and runs forward passes."""

from collections.abc import Callable

from whyserve.v1 import model_pb2
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import InvalidInput
from whyserve_server.serving.predicting.predictor import Predictor
from whyserve_server.serving.registry import ModelRegistry


class Backend:
    """Runs models in this process. `TfServingBackend` is the remote variant."""

    is_remote = False

    def __init__(self, registry: ModelRegistry, predictor: Predictor) -> None:
        self.registry, self.predictor = registry, predictor

    def with_model[T](
        self,
        spec: model_pb2.ModelSpec,
        deadline: float | None,
        operation: Callable[[Classifier, PredictFunction], T],
    ) -> T:
        """Resolve `spec` to one version, and return `operation(model, predict)`.

        `deadline` is a `time.monotonic()` value. `operation` may be retried if the served version changes.
        """
        choice = spec.WhichOneof("version_choice")
        version = self._resolve_label(spec) if choice == "version_label" else spec.version
        model = self.registry.get_classifier(spec.name, version if choice else None, deadline)
        return operation(model, model.predict)

    def _resolve_label(self, spec: model_pb2.ModelSpec) -> int:
        catalog = self.registry.catalog
        if (policy := catalog.policies.get(spec.name)) is None:
            catalog.require_model(spec.name)
            raise InvalidInput(
                "LABELS_NEED_TF_SERVING",
                "Version labels require --tf-serving or --model_config_file. Request a version number.",
            )
        if spec.version_label not in policy.labels:
            raise InvalidInput(
                "UNKNOWN_LABEL",
                f"`{spec.name}` has no version label `{spec.version_label[:100]}`. "
                f"Its labels: {', '.join(sorted(policy.labels)) or 'none'}.",
            )
        return policy.labels[spec.version_label]

    def resolve_model(self, spec: model_pb2.ModelSpec, deadline: float | None) -> Classifier:
        """Return the version that `spec` resolves to, for work that only uses the local copy."""
        return self.with_model(spec, deadline, lambda model, _: model)

    def list_models(self, deadline: float | None = None) -> list[model_pb2.ModelInfo]:
        return [self.registry.describe_model(name, deadline) for name in self.registry.list_names()]

    def has_model(self, name: str) -> bool:
        return name in self.registry

    def is_served_from_model_root(self, served_name: str) -> bool:
        directories = [served_name] * (served_name in self.registry) + self.registry.list_names()
        return any(self.get_served_name(directory) == served_name for directory in directories)

    def get_served_name(self, directory_name: str) -> str:
        """Return TF-Serving's name for the model in `directory_name`."""
        return directory_name

    def get_directory_name(self, served_name: str) -> str:
        """Return the model directory for `served_name`: the inverse of `get_served_name`."""
        return served_name

    def close(self) -> None:
        """Close any connections."""
