"""Validates a PruneModel request, and builds its job specification."""

from typing import Any

from whyserve.v1 import prune_pb2
from whyserve_explainers.network.merging import COMPLEMENT_THRESHOLD, DUPLICATE_THRESHOLD
from whyserve_explainers.pruning.accuracy_constraint import MAX_LOSS
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.modality.table import create_modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.data.labels import get_model_labels

MAX_EPOCHS = 1000  # Five times the maximum that `auto` chooses.
MAX_BUDGET_MINUTES = 100_000  # A day on 64 cores.
# From here up, `max_loss` is more likely a value in points than a fraction: 0.5 would allow 50 points.
_IMPLAUSIBLE_MAX_LOSS = 0.1
_DEFAULTS: dict[int, dict[str, Any]] = {
    prune_pb2.PRUNE_METHOD_AUTO: {"max_loss": MAX_LOSS},
    prune_pb2.PRUNE_METHOD_SIMILARITY: {
        "duplicate_threshold": DUPLICATE_THRESHOLD,
        "complement_threshold": COMPLEMENT_THRESHOLD,
    },
}


def build_prune_job(
    model: Classifier, dataset: StoredDataset, requested: prune_pb2.PruneOptions, settings: Settings
) -> JobSpec:
    options = resolve_options(requested)
    if model.servable is None:
        raise model.create_no_local_files_error()
    create_modality(model, dataset, requested.image, settings)
    get_model_labels(dataset, model)
    if requested.layer or options.method == prune_pb2.PRUNE_METHOD_SIMILARITY:
        options.layer = resolve_dense_layer(model, requested.layer).name
        if options.HasField("budget_minutes"):
            raise _build_option_error(
                "`budget_minutes` applies only to the whole network: auto, with no `layer`."
            )
    return JobSpec(
        kind="prune",
        target="whyserve_server.usecases.prune.job:run_pruning",
        models=[model],
        dataset_id=dataset.info.id,
        options=options,
        uses_tf_serving=bool(settings.tf_serving),
    )


def resolve_dense_layer(model: Classifier, name: str) -> FeatureLayer:
    """Return the dense layer `name` or, if `name` is empty, the one closest to the output."""
    dense_layers = [layer for layer in model.layers if layer.dense_layer]
    if not (name or dense_layers):
        raise _build_not_dense_error(model, f"`{model.name}` has none below its output")
    layer = model.get_layer(name or min(dense_layers, key=lambda layer: len(layer.head_layers)).name)
    if layer.dense_layer is None:
        raise _build_not_dense_error(model, f"`{layer.name}` of `{model.name}` is not one")
    return layer


def _build_not_dense_error(model: Classifier, cause: str) -> UnusableModel:
    message = (
        f"Only a dense layer can be pruned by itself, and {cause}. "
        "With no --layer, auto prunes the whole network."
    )
    return UnusableModel("NO_DENSE_FEATURE_LAYER", model.add_import_advice(message))


def resolve_options(requested: prune_pb2.PruneOptions) -> prune_pb2.PruneOptions:
    """Validate `requested` and fill in defaults, so that equivalent requests share a cached job."""
    method = requested.method or prune_pb2.PRUNE_METHOD_AUTO
    if method not in _DEFAULTS:
        raise _build_option_error(f"`method` must be auto or similarity; got {method}.")
    if requested.HasField("max_loss_points") and method != prune_pb2.PRUNE_METHOD_AUTO:
        raise _build_option_error("`max_loss_points` (--max-loss) applies only to the method auto.")
    set_fields = {field.name for field, _ in requested.ListFields()}
    for other, defaults in _DEFAULTS.items():
        if other != method and (inapplicable := set_fields & defaults.keys()):
            name = prune_pb2.PruneMethod.Name(other).removeprefix("PRUNE_METHOD_").lower()
            raise _build_option_error(f"`{min(inapplicable)}` applies only to the method {name}.")
    options = prune_pb2.PruneOptions(method=method, **_DEFAULTS[method])
    options.MergeFrom(requested)
    options.DiscardUnknownFields()
    options.image.SetInParent()
    if method == prune_pb2.PRUNE_METHOD_AUTO:
        options.max_loss = _resolve_max_loss(requested)
        options.ClearField("max_loss_points")
    if options.HasField("duplicate_threshold") and not 0 < options.duplicate_threshold <= 1:
        raise _build_option_error(
            f"`duplicate_threshold` must be above 0 and at most 1; got {options.duplicate_threshold:g}."
        )
    if not 0 <= options.complement_threshold < 1:
        raise _build_option_error(
            f"`complement_threshold` must be from 0 to below 1; got {options.complement_threshold:g}."
        )
    if not 0 <= options.epochs <= MAX_EPOCHS:
        raise _build_option_error(f"`epochs` must be from 0 to {MAX_EPOCHS:,}; got {options.epochs:,}.")
    if options.HasField("budget_minutes") and not 0 < options.budget_minutes <= MAX_BUDGET_MINUTES:
        raise _build_option_error(
            f"`budget_minutes` must be above 0 and at most {MAX_BUDGET_MINUTES:,}; "
            f"got {options.budget_minutes:g}."
        )
    return options


def _resolve_max_loss(options: prune_pb2.PruneOptions) -> float:
    """The loss limit as a fraction, from `max_loss`, `max_loss_points` or the default."""
    fraction, points = options.max_loss, options.max_loss_points
    if options.HasField("max_loss_points"):
        if options.HasField("max_loss"):
            raise _build_option_error(
                f"Set `max_loss` or `max_loss_points`, not both; got {fraction:g} and {points:g}."
            )
        if not 0 <= points <= 100:
            raise _build_option_error(f"`max_loss_points` must be from 0 to 100; got {points:g}.")
        return points / 100
    if 0 <= fraction < _IMPLAUSIBLE_MAX_LOSS:
        return fraction if options.HasField("max_loss") else MAX_LOSS
    message = (
        f"`max_loss` is a fraction from 0 to below {_IMPLAUSIBLE_MAX_LOSS:g} (0.005 is half a point of "
        f"accuracy); got {fraction:g}."
    )
    if 0 < fraction <= 100:
        message += f" For the limit of `--max-loss {fraction:g}`, pass max_loss_points={fraction:g}."
    if 0 < fraction <= 1:
        message += f" To allow a loss of {100 * fraction:g} points, pass max_loss_points={100 * fraction:g}."
    raise _build_option_error(message)


def _build_option_error(message: str) -> InvalidInput:
    return InvalidInput("BAD_OPTION", message)
