"""Start-up steps that run before the slow import of TensorFlow."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from whyserve_server.api.exposure import make_settings_error
from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.catalog import record_read_errors
from whyserve_server.serving.importable import (
    ImportableModel,
    format_import_advice,
    recognize_file,
    suggest_model_name,
)
from whyserve_server.serving.model_config import ModelConfigError
from whyserve_server.serving.root import open_root, parse_version
from whyserve_server.serving.sources import ConfiguredSource, open_model_source


@contextmanager
def compile_kernels_in_background() -> Iterator[None]:
    """If the kernel cache is empty, compile the LRP kernels in a subprocess while the block runs."""
    from whyserve_explainers.local.lrp import cnn, warm_up  # Lazy, so that bad settings fail quickly.

    if not cnn.TextCnn.is_kernel_cache_missing():
        yield
        return
    # Failures are harmless: a missing kernel is compiled on first use.
    devnull = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", warm_up.__name__]
    with subprocess.Popen(command, stdin=devnull, stdout=devnull, stderr=devnull) as compiler:
        try:
            yield
        finally:
            compiler.kill()


def check_model_root(settings: Settings) -> None:
    if bool(settings.models) == bool(settings.model_config_file or settings.model_base_path):
        raise make_settings_error(
            "Set either --models or WHYSERVE_MODELS, or else --model_config_file or --model_base_path; "
            f"got {'both' if settings.models else 'neither'}."
        )
    if settings.models:
        _check_root_layout(settings)
    else:
        _check_configured_models(settings)


def _check_root_layout(settings: Settings) -> None:
    if (model := recognize_file(settings.models)) and not os.path.isdir(settings.models):
        raise _create_importable_root_error(settings.models, settings.models, model)
    try:
        root = open_root(settings.models, settings.storage_options)
        names = root.list_names()
    except ImportError as error:
        raise make_settings_error(f"{error}. Install the extra `s3` or `gcs`.") from error
    except Exception as error:  # Each object store has its own exceptions.
        cause = getattr(error, "strerror", None) or error
        raise make_settings_error(f"Cannot read the model root {settings.models}: {cause}.") from error
    # A root that holds only ONNX or Keras files is a model root, whose models report the command.
    model = root.find_importable_model("")
    if model and (model.is_checkpoint or "/" in model.path) and not any(map(root.list_versions, names)):
        source = f"{settings.models.rstrip('/')}/{model.path}".removesuffix("/")
        raise _create_importable_root_error(settings.models, source, model)
    is_model_directory = any(parse_version(name) is not None or name == "variables" for name in names)
    if is_model_directory and not any(map(root.list_versions, names)):
        versions = [name for name in names if parse_version(name) is not None]
        if versions and (model := root.find_importable_model(max(versions, key=int))):
            source = f"{settings.models.rstrip('/')}/{model.path}"
            raise _create_importable_root_error(settings.models, source, model)
        raise make_settings_error(
            f"{settings.models} looks like one model. Pass its parent directory: ROOT/NAME/1/saved_model.pb."
        )


def _create_importable_root_error(root: str, source: str, model: ImportableModel) -> InvalidInput:
    name = suggest_model_name(os.path.abspath(root))
    advice = format_import_advice(model.kind, source, f"models/{name}")
    download = " Download it first." if "://" in root else ""
    return make_settings_error(f"{root} is not a model root.{download} {advice}\nThen pass --models models.")


def _check_configured_models(settings: Settings) -> None:
    setting = "model_config_file" if settings.model_config_file else "model_base_path"
    try:
        source = open_model_source(settings)
        assert isinstance(source, ConfiguredSource)
        for name, model in source.models.items():
            read_errors: dict[str, str] = {}
            versions: list[int] = []
            with record_read_errors(name, read_errors):
                versions = model.policy.list_candidates(source.list_versions(name))[: model.policy.max_count]
            if read_errors and not settings.model_config_file:  # Of several models, one may come later.
                raise ModelConfigError(read_errors[name])
            if settings.allow_version_labels_for_unavailable_models or settings.tf_serving:
                continue
            for label, version in model.policy.labels.items():
                if version not in versions:
                    raise ModelConfigError(
                        f"Label `{label}` of `{name}` names version {version}, but its policy selects "
                        f"{versions}. To accept that, pass --allow_version_labels_for_unavailable_models."
                    )
    except ModelConfigError as error:
        raise make_settings_error(f"Cannot use --{setting} {getattr(settings, setting)}. {error}") from error
