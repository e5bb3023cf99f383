"""A loaded text classifier and its explanation methods."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from whyserve.v1 import model_pb2
from whyserve_server.classifier.config import IncompleteConfigError
from whyserve_server.classifier.feature_layer import FeatureLayer, read_feature_layers, select_feature_layer
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph
from whyserve_server.graph.signature import Signature
from whyserve_server.text.embeddings import find_embedding_lookups
from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.methods.deletion import Deletion
from whyserve_server.text.methods.table import METHODS
from whyserve_server.text.preprocessing import TextPreprocessor
from whyserve_server.text.runner import TextRunner, create_runner

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TextModel(Classifier):
    """The default method is built at load. The others are built and validated on first use."""

    runner: TextRunner
    get_method: Callable[[type[TextMethod]], TextMethod | str]
    """Returns the method for this model, or the reason why it is unsupported."""

    @property
    def methods(self) -> dict[str, TextMethod]:
        """The supported methods by name, the default first."""
        built = (method for method in map(self.get_method, METHODS) if not isinstance(method, str))
        return {method.name: method for method in sorted(built, key=lambda method: not method.is_preferred)}

    @property
    def unsupported_reasons(self) -> dict[str, str]:
        return {
            method_class.name: reason
            for method_class in METHODS
            if isinstance(reason := self.get_method(method_class), str)
        }

    @property
    def input_description(self) -> str:
        return "It takes text, not images."

    @cached_property
    def layers(self) -> list[FeatureLayer]:
        """Feature layers for audits, the default first: a CNN's filters, or else the last hidden layer."""
        if self.graph is None:
            return []
        try:
            layers = read_feature_layers(
                self.graph,
                self.scoring,
                on_noise=False,
                has_embedding=bool(find_embedding_lookups(self.graph)),
            )
        except UnusableModel:
            return []
        except Exception:
            log.exception("reading feature layers failed")
            return []
        return layers[::-1] if self.get_default_method().name == "lrp" else layers

    def get_layer(self, name: str = "") -> FeatureLayer:
        return select_feature_layer(name, self.layers, self.name)

    def get_default_method(self, *, is_single_text: bool = True) -> TextMethod:
        for method_class in METHODS:
            if is_single_text or method_class.supports_extra_inputs:
                method = self.get_method(method_class)
                if not isinstance(method, str) and method.is_preferred:
                    return method
        raise AssertionError("`Deletion` supports every model.")

    def get_info(self) -> model_pb2.ModelInfo:
        info = super().get_info()
        reasons = " ".join(self.unsupported_reasons[name] for name in self._list_skipped_methods())
        info.kind, info.note = model_pb2.MODEL_KIND_TEXT, self.add_import_advice(reasons)
        info.methods.extend(self.methods)
        if self.signature.unfed:
            info.problem = self.create_missing_inputs_error(self.signature).message
        return info

    def _list_skipped_methods(self) -> list[str]:
        """Return the unsupported methods, unless the default is `lrp` or `guided`, which need no reason."""
        return [] if self.get_default_method().predicts_locally else list(self.unsupported_reasons)

    def create_missing_inputs_error(self, signature: Signature) -> IncompleteConfigError:
        aliases = sorted(signature.unfed)
        return IncompleteConfigError(
            f"The non-text inputs {aliases} have no value. Pass values with each request "
            f"(--input {aliases[0]}=VALUE), or set constants.",
            "[feeds]",
            *(
                f"{alias} = <value>  # for one row of shape {signature.specs[alias].shape}"
                for alias in aliases
            ),
        )


def read_text_model(
    model: Classifier, preprocessor: TextPreprocessor, predict: PredictFunction, *, warm: bool = True
) -> TextModel:
    runner = create_runner(preprocessor, model.scoring, predict, model.graph)
    outcomes: dict[type[TextMethod], TextMethod | str] = {}
    build_lock = threading.Lock()

    def get_method(method_class: type[TextMethod]) -> TextMethod | str:
        # Checked before locking, so that requests for a built method never wait for another build.
        if method_class not in outcomes:
            with build_lock:
                if method_class not in outcomes:
                    outcomes[method_class] = _build_method(method_class, runner, model.graph, predict)
        return outcomes[method_class]

    text_model = TextModel(**vars(model), runner=runner, get_method=get_method)
    if warm:
        text_model.get_default_method()
    return text_model


def _build_method(
    method_class: type[TextMethod], runner: TextRunner, graph: InlinedGraph | None, predict: PredictFunction
) -> TextMethod | str:
    try:
        return method_class(runner, graph, predict)
    except UnsupportedGraph as error:
        return f"{method_class.unsupported_error.message}: {error}."
    except Exception as error:
        if method_class is Deletion:  # It reads no graph, and is the fallback for the other methods.
            raise
        log.exception("building a method failed", extra={"fields": {"method": method_class.name}})
        return f"{method_class.unsupported_error.message}: building it failed with {type(error).__name__}."


def require_text_model(model: Classifier) -> TextModel:
    if not isinstance(model, TextModel):
        raise UnusableModel("NOT_A_TEXT_MODEL", f"`{model.name}`: {model.input_description}")
    return model
