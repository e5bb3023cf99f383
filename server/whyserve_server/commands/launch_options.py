"""Combines whyserve's flags with the flags, variables and defaults of TF-Serving and KServe."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from whyserve_server.api.exposure import make_settings_error
from whyserve_server.runtime.settings import Settings

IMAGE_MODEL_ROOT = "/models"
"""The default model root of whyserve's and TF-Serving's images. Any other model source overrides it."""
KSERVE_BASE_PATH = "/mnt/models"
_SOURCES = ("models", "model_base_path", "model_config_file")
_TF_SERVING_GRPC_PORT, _TF_SERVING_REST_PORT, _KSERVE_HTTP_PORT = 8500, 8501, 8080


@dataclass
class LaunchOptions:
    """`settings` override the WHYSERVE_* `environment`. `variables` are exported, and `notices` logged."""

    environment: Mapping[str, str]
    settings: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def get_value(self, name: str) -> Any:
        return self.settings.get(name, self.environment.get(f"WHYSERVE_{name.upper()}"))

    def set_default(self, name: str, value: Any) -> None:
        if not self.environment.get(f"WHYSERVE_{name.upper()}"):
            self.settings.setdefault(name, value)

    @property
    def has_source(self) -> bool:
        return any(map(self.get_value, _SOURCES))


def resolve_launch_options(
    native: Mapping[str, Any], compatible: Mapping[str, Any], environment: Mapping[str, str]
) -> LaunchOptions:
    """`native` holds the values of whyserve's own flags, and `compatible` the result of `parse_flags`."""
    for name in native.keys() & compatible.keys():
        if str(native[name]) != str(compatible[name]):
            raise make_settings_error(f"Two flags set `{name}`, to {native[name]} and {compatible[name]}.")
    options = LaunchOptions(environment, {**native, **compatible})
    _extract_thread_counts(options)
    if options.settings.keys() & _SOURCES:  # A source flag overrides every source variable.
        options.settings = dict(zip(_SOURCES, ("", None, None), strict=True)) | options.settings
    elif options.get_value("models") == IMAGE_MODEL_ROOT and _overrides_image_root(options):
        options.settings["models"] = ""
    if "predictor_host" in options.settings:
        _apply_kserve_conventions(options)
    elif options.settings.pop("predictor_use_ssl", False):
        raise make_settings_error("--predictor_use_ssl requires --predictor_host.")
    elif not options.get_value("models"):
        _apply_tf_serving_conventions(options)
    elif "model_name" in compatible:
        raise make_settings_error(
            "--model_name requires --model_base_path. In a model root, each directory names its model."
        )
    if options.get_value("model_config_file") and compatible.keys() & {"model_name", "model_base_path"}:
        options.notices.append("--model_config_file overrides --model_name and --model_base_path")
    return options


def _overrides_image_root(options: LaunchOptions) -> bool:
    return bool(
        options.settings.keys() & {"model_name", "predictor_host"}
        or any(map(options.get_value, _SOURCES[1:]))
        or options.environment.get("MODEL_NAME")
        or options.environment.get("MODEL_BASE_PATH", IMAGE_MODEL_ROOT) != IMAGE_MODEL_ROOT
    )


def _extract_thread_counts(options: LaunchOptions) -> None:
    session_count = options.settings.pop("session_parallelism", 0)
    for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        if thread_count := options.settings.pop(name, 0) or session_count:
            options.variables[name] = str(thread_count)


def _apply_tf_serving_conventions(options: LaunchOptions) -> None:
    name, parent = options.environment.get("MODEL_NAME"), options.environment.get("MODEL_BASE_PATH")
    if name or parent:  # The arguments that the entry point of TF-Serving's image passes first.
        name = name or "model"
        if not options.has_source:
            options.settings["model_base_path"] = f"{(parent or IMAGE_MODEL_ROOT).rstrip('/')}/{name}"
        options.set_default("model_name", name)
    if not options.get_value("tf_serving"):  # Otherwise TF-Serving itself may need its ports.
        options.set_default("port", _TF_SERVING_GRPC_PORT)
        if name:
            options.set_default("http_port", _TF_SERVING_REST_PORT)


def _apply_kserve_conventions(options: LaunchOptions) -> None:
    settings = options.settings
    host = settings.pop("predictor_host")
    if not re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?", host):
        raise make_settings_error(f"--predictor_host must be HOST or HOST:PORT; got {host!r}.")
    scheme = "https" if settings.pop("predictor_use_ssl", False) else "http"
    if options.get_value("tf_serving"):  # KServe always passes the host, so this cannot be an error.
        options.notices.append("--tf-serving overrides --predictor_host")
    else:
        settings["tf_serving"] = f"{scheme}://{host}"
    if not options.has_source:
        settings["model_base_path"] = KSERVE_BASE_PATH
        if not os.path.isdir(KSERVE_BASE_PATH):
            options.notices.append(
                f"{KSERVE_BASE_PATH} is missing; set STORAGE_URI on the explainer container"
            )
    for name, value in {"model_name": "model", "http_port": _KSERVE_HTTP_PORT, "kserve_routes": True}.items():
        options.set_default(name, value)
    # KServe passes `containerConcurrency` as --workers: a number of requests, where 0 is unlimited.
    if (concurrency := settings.pop("workers", None)) is not None:
        if concurrency > Settings.model_fields["max_open_calls"].default:
            options.set_default("max_open_calls", concurrency)
        options.notices.append(
            f"with --predictor_host, --workers={concurrency} is a number of concurrent requests; "
            "WHYSERVE_WORKERS sets the number of processes"
        )
