"""Every server setting. Each is also read from the variable WHYSERVE_<NAME>."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, FilePath, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 1024 * 1024
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="WHYSERVE_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    models: str = ""
    """The model root: a directory, or an fsspec URL such as `s3://bucket/models`."""
    model_config_file: str | None = None
    """TF-Serving's `ModelServerConfig` in text format, as a path or a URL. An alternative to `models`."""
    model_config_file_poll_wait_seconds: NonNegativeFloat = 0.0
    """The polling interval for `model_config_file`. 0 reads it once."""
    model_base_path: str | None = None
    """The version directories of a single model, as a path or a URL. An alternative to `models`."""
    model_name: str = "default"
    """The name of the model in `model_base_path`."""
    allow_version_labels_for_unavailable_models: bool = False
    """Accept a new label in `model_config_file` for a version that is not loaded."""
    state: str = "~/.local/state/whyserve"
    """Where data sets and results are stored: a directory or an fsspec URL."""
    naming_model: str = "~/.local/share/whyserve/naming"
    """The local directory that `whyserve setup-names` writes. It enables names in image audits."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Options for the fsspec file system of both URLs, as JSON."""
    poll_seconds: PositiveFloat = 1.0
    """The polling interval for the model root, the access file and the TLS files."""
    max_warm_models: NonNegativeInt = 64
    """Maximum models whose latest version is always loaded. Others are loaded on demand."""
    max_cached_versions: PositiveInt = 8
    """Maximum other model versions in the LRU cache."""
    gpu: bool = False
    """Run TensorFlow on a GPU, with memory growth; exit if there is none. Applies to every command."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Port = 8600
    """The gRPC port. 0 picks a free one."""
    http_port: Port | None = None
    """The HTTP port of the REST routes and the page. Disabled by default. 0 picks a free one."""
    http_hosts: str = ""
    """Names allowed in `Host` besides `localhost` and IP addresses, separated by commas; `*` is a wildcard.
    Unset, `Host` is not checked beyond loopback if callers need a credential."""
    http_timeout_seconds: PositiveFloat = 30.0
    """The deadline of an HTTP call, once its body has arrived. The header `X-Timeout-Seconds` shortens it."""
    kserve_routes: bool = False
    """Serve KServe's V1 liveness, readiness and model list routes. `--predictor_host` implies it."""
    metrics_port: Port = 8601
    """The HTTP port of `/metrics`. 0 picks a free one."""
    metrics_class_names: bool = False
    """Label metrics with class names even if callers need a credential, which `/metrics` does not."""
    health_port: Port | None = None
    """An additional gRPC port with only the health service and no TLS, for Kubernetes probes."""
    workers: PositiveInt = 1
    """The number of worker processes that share the port."""
    drain_seconds: NonNegativeFloat = 20.0
    """How long calls in flight may take to finish after SIGTERM."""
    max_connection_seconds: PositiveFloat = 300.0
    """The connection age at which clients reconnect, to find new replicas. Calls in flight continue."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` adds a line for every successful call."""

    tf_serving: str | None = None
    """TF-Serving's gRPC address, HOST:PORT, or the URL of its REST port. Unset, models run in process."""
    tf_serving_tls: bool = False
    """Use TLS to TF-Serving. Any of the next three settings implies it."""
    tf_serving_ca: FilePath | None = None
    """The CA that signed TF-Serving's certificate, as PEM. Default: gRPC's public roots."""
    tf_serving_cert: FilePath | None = None
    """The client certificate for TF-Serving, as PEM."""
    tf_serving_key: FilePath | None = None
    """The private key of `tf_serving_cert`."""
    tf_serving_timeout_seconds: PositiveFloat = 30.0
    """The timeout of one request to TF-Serving."""

    tls_cert: Path | None = None
    """The server's certificate chain, as PEM. Enables TLS."""
    tls_key: Path | None = None
    """The private key of the server's certificate."""
    tls_client_ca: Path | None = None
    """Accept only clients with a certificate from this CA (mutual TLS)."""
    access_file: Path | None = None
    """A TOML file of callers, with their tokens or certificate names and their rights (permissions)."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback without authentication: anyone who reaches the port has full access."""
    allow_plaintext_tokens: bool = False
    """Accept tokens beyond loopback without TLS, as behind a proxy or mesh that encrypts."""

    max_open_calls: PositiveInt = 256
    """Maximum queued and running predictions per worker. Other calls have a separate limit of this size."""
    max_running_calls: PositiveInt | None = None
    """Maximum concurrent calls per RPC, model and worker. Default: 2; 32 for short calls or with TF-Serving;
    16 for Transformer requests under 400 bytes, which are batched."""
    max_wait_seconds: PositiveFloat = 5.0
    """A call is rejected if its expected wait exceeds this, or half the time to its deadline."""
    max_streams: PositiveInt = 32
    """Maximum open uploads and job streams per worker."""
    transfer_timeout_seconds: PositiveFloat = 30.0
    """How long a request or a response may stall in transit. Each gRPC message must arrive in this time."""
    max_message_bytes: PositiveInt = 64 * MIB
    """Maximum size of a request message or HTTP body, before and after decompression."""
    max_json_values: PositiveInt = 8_000_000
    """Maximum values and lists in a JSON body, by commas and brackets. A 224 by 224 photo has 200,000."""
    max_text_chars: PositiveInt = 100_000
    """Maximum length of a text, in code points."""
    max_batch_texts: PositiveInt = 10_000
    """Maximum texts in a batch."""
    max_image_pixels: PositiveInt = 64_000_000
    """Maximum width times height of a decoded image."""
    max_run_bytes: PositiveInt = 768 * MIB
    """Maximum estimated memory of a worker's large predictions and explanations, which are sliced to fit."""
    max_upload_bytes: PositiveInt = 8192 * MIB
    """Maximum size of a data set, before and after decoding."""
    max_jobs: PositiveInt = 1
    """Maximum concurrent jobs per worker."""
    max_waiting_jobs: NonNegativeInt = 16
    """Maximum queued jobs per worker."""
    job_seconds: PositiveFloat = 3600.0
    """The time limit of one job."""
    job_idle_seconds: NonNegativeFloat = 60.0
    """The idle time after which a job process exits to free its memory. The next job starts a new one."""
    job_nice: Annotated[int, Field(ge=0, le=19)] = 19
    """The nice increment of job processes, which keeps jobs from slowing calls."""
    data_quota_bytes: PositiveInt = 20480 * MIB
    """Maximum total size of stored data sets. Uploads beyond it are rejected."""
    result_cache_bytes: PositiveInt = 4096 * MIB
    """Maximum total size of stored results. Beyond it, the oldest are deleted."""

    record_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The fraction of prediction calls whose inputs and outputs are stored in `state`. 0 disables it."""
    record_retention_days: Annotated[float, Field(gt=0, le=36_500)] = 30.0
    """The age at which records and their labels are deleted."""
    record_quota_bytes: PositiveInt = 4096 * MIB
    """Maximum total size of stored records. Beyond it, the oldest are deleted."""
    record_buffer_bytes: PositiveInt = 128 * MIB
    """Maximum size of a worker's unwritten records. Beyond it, new ones are dropped."""
    traffic_max_rows: Annotated[int, Field(ge=1, le=1_000_000)] = 10_000
    """Maximum rows of a data set of traffic. More records are sampled at random, as are more than 512 MiB."""
    drift_references: dict[str, str] | None = None
    """Enables the scheduled drift check. JSON from model name to a data set id or `traffic:START..END`."""
    drift_window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,3}[smhdw]$")] = "1d"
    """The recent traffic that each drift check compares with the reference, such as `6h`."""
    drift_interval_seconds: PositiveFloat = 3600.0
    """The time between a model's drift checks."""

    @property
    def requires_credential(self) -> bool:
        return bool(self.access_file or self.tls_client_ca)

    @property
    def ports(self) -> dict[str, int]:
        """The enabled ports, by setting name."""
        names = ("port", "http_port", "metrics_port", "health_port")
        return {name: port for name in names if (port := getattr(self, name)) is not None}
