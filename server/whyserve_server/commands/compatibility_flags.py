"""The flags of `tensorflow_model_server` and KServe's model server. Each is honoured or rejected by name."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from whyserve_server.api.exposure import make_settings_error

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("expected a non-negative integer")
    return int(text)


def _parse_poll_interval(text: str) -> float:
    if (seconds := float(text)) <= 0:
        raise ValueError("polling cannot be disabled; pin versions with a policy in --model_config_file")
    return seconds


@dataclass(frozen=True)
class HonouredFlag:
    """Sets `target`: a setting, an environment variable (upper case), or an input of `launch_options`."""

    target: str
    parse: Callable[[str], Any] = str


@dataclass(frozen=True)
class FixedFlag:
    """Rejected with `reason`, unless its value is `accepted`, which describes what whyserve does."""

    reason: str
    accepted: str | bool | None = None

    @property
    def parse(self) -> Callable[[str], Any]:
        return _parse_boolean if isinstance(self.accepted, bool) else str


_NO_BATCHING = "Predictions are not batched across callers. To batch, relay to TF-Serving with --tf-serving"
_NO_SESSION_CONFIG = "Only the thread counts of a session are configurable"
_NO_THREAD_COUNT = "Set WHYSERVE_MAX_OPEN_CALLS and WHYSERVE_MAX_RUNNING_CALLS instead"
_NO_LOAD_THREADS = "Loading and unloading have no configurable thread pool"
_NO_LOAD_RETRIES = "Load retries are not configurable. A failed version is loaded again when its files change"
_NO_TFLITE = "Only SavedModels are served"
_NO_MEMORY_OPTION = "This memory optimization is not configurable"
_NO_LOG_FORMAT = "Logs are JSON lines. WHYSERVE_LOG_LEVEL=debug logs every call with its latency"
_ONLY_V1 = "The predictor is called with the V1 protocol. For TF-Serving's gRPC port, pass --tf-serving"

FLAGS: dict[str, HonouredFlag | FixedFlag] = {
    # TF-Serving. `--port` is whyserve's own flag.
    "model_name": HonouredFlag("model_name"),
    "model_base_path": HonouredFlag("model_base_path"),
    "model_config_file": HonouredFlag("model_config_file"),
    "model_config_file_poll_wait_seconds": HonouredFlag("model_config_file_poll_wait_seconds", float),
    "allow_version_labels_for_unavailable_models": HonouredFlag(
        "allow_version_labels_for_unavailable_models", _parse_boolean
    ),
    "file_system_poll_wait_seconds": HonouredFlag("poll_seconds", _parse_poll_interval),
    "rest_api_port": HonouredFlag("http_port", lambda text: _parse_count(text) or None),
    "rest_api_timeout_in_ms": HonouredFlag("http_timeout_seconds", lambda text: _parse_count(text) / 1000),
    "tensorflow_intra_op_parallelism": HonouredFlag("TF_NUM_INTRAOP_THREADS", _parse_count),
    "tensorflow_inter_op_parallelism": HonouredFlag("TF_NUM_INTEROP_THREADS", _parse_count),
    "tensorflow_session_parallelism": HonouredFlag("session_parallelism", _parse_count),
    "enable_batching": FixedFlag(_NO_BATCHING, False),
    "enable_per_model_batching_parameters": FixedFlag(_NO_BATCHING, False),
    "batching_parameters_file": FixedFlag(_NO_BATCHING, ""),
    "tensorflow_session_config_file": FixedFlag(_NO_SESSION_CONFIG, ""),
    "platform_config_file": FixedFlag(_NO_SESSION_CONFIG, ""),
    "thread_pool_factory_config_file": FixedFlag(_NO_SESSION_CONFIG, ""),
    "mixed_precision": FixedFlag(_NO_SESSION_CONFIG, ""),
    "rest_api_num_threads": FixedFlag(_NO_THREAD_COUNT),
    "grpc_max_threads": FixedFlag(_NO_THREAD_COUNT),
    "num_load_threads": FixedFlag(_NO_LOAD_THREADS, "0"),
    "num_unload_threads": FixedFlag(_NO_LOAD_THREADS, "0"),
    "max_num_load_retries": FixedFlag(_NO_LOAD_RETRIES),
    "load_retry_interval_micros": FixedFlag(_NO_LOAD_RETRIES),
    "prefer_tflite_model": FixedFlag(_NO_TFLITE, False),
    "num_tflite_pools": FixedFlag(_NO_TFLITE),
    "num_tflite_interpreters_per_pool": FixedFlag(_NO_TFLITE),
    "flush_filesystem_caches": FixedFlag(_NO_MEMORY_OPTION),
    "remove_unused_fields_from_bundle_metagraph": FixedFlag(_NO_MEMORY_OPTION),
    "enable_model_warmup": FixedFlag("Warm-up files are always replayed", True),
    "num_request_iterations_for_warmup": FixedFlag("The number of replays is not configurable", "0"),
    "saved_model_tags": FixedFlag("Only the graph tagged `serve` is loaded", "serve"),
    "enable_signature_method_name_check": FixedFlag("Predict accepts a signature of any method", False),
    "enable_serialization_as_tensor_content": FixedFlag("Outputs use the typed value fields", False),
    "per_process_gpu_memory_fraction": FixedFlag("GPU memory is allocated on demand", "0"),
    "xla_cpu_compilation_enabled": FixedFlag("XLA is always available on the CPU", True),
    "xla_gpu_compilation_enabled": FixedFlag("XLA on a GPU is not configurable", False),
    "skip_initialize_tpu": FixedFlag("No TPU is initialized", True),
    "ssl_config_file": FixedFlag("Pass --tls-cert, --tls-key and --tls-client-ca instead", ""),
    "use_alts_credentials": FixedFlag("For mutual TLS, pass --tls-client-ca", False),
    "rest_api_enable_cors_support": FixedFlag("Cross-origin requests are rejected", False),
    "grpc_socket_path": FixedFlag("Only TCP ports are served", ""),
    "grpc_channel_arguments": FixedFlag(
        "Set WHYSERVE_MAX_CONNECTION_SECONDS and WHYSERVE_MAX_MESSAGE_BYTES instead", ""
    ),
    "enable_grpc_healthcheck_service": FixedFlag("The health service is always enabled", True),
    "monitoring_config_file": FixedFlag("Metrics are always served, at /metrics on --metrics-port", ""),
    "enable_profiler": FixedFlag("The profiler service is not served", False),
    "version": FixedFlag("Run `pip show whyserve tensorflow` instead", False),
    # KServe. `--workers` is whyserve's own flag, which `launch_options` reinterprets.
    "predictor_host": HonouredFlag("predictor_host"),
    "predictor_use_ssl": HonouredFlag("predictor_use_ssl", _parse_boolean),
    "predictor_request_timeout_seconds": HonouredFlag("tf_serving_timeout_seconds", float),
    "http_port": HonouredFlag("http_port", _parse_count),
    "grpc_port": HonouredFlag("port", _parse_count),
    "grpc_max_receive_message_length": HonouredFlag("max_message_bytes", _parse_count),
    "ssl_certfile": HonouredFlag("tls_cert"),
    "ssl_keyfile": HonouredFlag("tls_key"),
    "protocol": FixedFlag(_ONLY_V1, "v1"),
    "predictor_protocol": FixedFlag(_ONLY_V1, "v1"),
    "predictor_request_retries": FixedFlag("Relayed calls are not retried", "0"),
    "enable_predictor_health_check": FixedFlag("Probe /v1/models/NAME, which checks the predictor", False),
    "max_threads": FixedFlag(_NO_THREAD_COUNT),
    "max_asyncio_workers": FixedFlag(_NO_THREAD_COUNT),
    "enable_grpc": FixedFlag("The gRPC port is always open", True),
    "grpc_max_send_message_length": FixedFlag("Responses have no size limit"),
    "enable_docs_url": FixedFlag("There is no Swagger UI", False),
    "enable_latency_logging": FixedFlag(_NO_LOG_FORMAT, False),
    "configure_logging": FixedFlag(_NO_LOG_FORMAT, True),
    "log_config_file": FixedFlag(_NO_LOG_FORMAT),
    "access_log_format": FixedFlag(_NO_LOG_FORMAT),
    "event-loop": FixedFlag("The event loop is asyncio's", "asyncio"),
    "timeout-keep-alive": FixedFlag("Idle connections are closed after 75 s", "75"),
}


def parse_flags(arguments: Sequence[str], native_flags: Iterable[str] = ()) -> dict[str, Any]:
    """Return the values of `arguments` by target. One error reports every rejected flag.

    `native_flags` are the names of whyserve's own flags, for spelling suggestions.
    """
    values: dict[str, Any] = {}
    errors = []
    for name, text in _split_arguments(arguments).items():
        if (flag := FLAGS.get(name)) is None:
            matches = difflib.get_close_matches(name, [*FLAGS, *native_flags], n=1)
            errors.append(f"No such option: --{name}." + "".join(f" Did you mean --{m}?" for m in matches))
            continue
        try:
            _apply_flag(flag, text, values)
        except ValueError as error:
            errors.append(f"--{name}{'' if text is None else f'={text}'}: {error}.")
    if errors:
        raise make_settings_error("\n".join(errors))
    return values


def _apply_flag(flag: HonouredFlag | FixedFlag, text: str | None, values: dict[str, Any]) -> None:
    if text is None and flag.parse is _parse_boolean:
        text = "true"
    if isinstance(flag, FixedFlag):
        if text is None or flag.parse(text) != flag.accepted:
            raise ValueError(f"not supported; remove it. {flag.reason}")
    elif text is None:
        raise ValueError("expected a value")
    elif (value := flag.parse(text)) != "" and values.setdefault(flag.target, value) != value:
        raise ValueError(f"another flag sets `{flag.target}` to {values[flag.target]}")


def _split_arguments(arguments: Sequence[str]) -> dict[str, str | None]:
    """Parse `--name=value`, `--name value` and `--name`. The last occurrence of a name wins."""
    flags: dict[str, str | None] = {}
    pending_name = None
    for argument in arguments:
        if argument.startswith("--"):
            name, separator, text = argument[2:].partition("=")
            flags[name], pending_name = (text, None) if separator else (None, name)
        elif pending_name:
            flags[pending_name], pending_name = argument, None
        else:
            raise make_settings_error(f"Unexpected argument {argument!r}; expected --name=value.")
    return flags
