"""A private server inside the calling process, for commands run with `--models`."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from whyserve.errors import InvalidArgument
from whyserve.terminal import print_line
from whyserve_server.errors import ServiceError
from whyserve_server.processes.startup import check_model_root, compile_kernels_in_background
from whyserve_server.runtime.settings import Settings
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

# The shell may have a production server's WHYSERVE_* variables, which must not apply here.
_IGNORED_SETTINGS = dict.fromkeys(
    ("tls_cert", "tls_key", "tls_client_ca", "access_file", "health_port", "tf_serving")
) | dict.fromkeys(("model_config_file", "model_base_path", "drift_references"))


@contextmanager
def run_local_server(root: str, state: str | None = None, *, record_rate: float = 0) -> Iterator[str]:
    """Serve the model root `root` on a private Unix socket, and yield its address. Models load on demand."""
    overrides = (
        _IGNORED_SETTINGS
        | {"models": root, "workers": 1, "max_warm_models": 0, "job_nice": 0, "record_rate": record_rate}
        | ({"state": state} if state else {})
    )
    settings = Settings(**overrides)  # type: ignore[arg-type]
    try:
        check_model_root(settings)
    except ServiceError as error:
        raise InvalidArgument(error.message, error.reason) from None
    with compile_kernels_in_background(), tempfile.TemporaryDirectory(prefix="whyserve-") as directory:
        with import_tensorflow_quietly():
            from whyserve_server.api.app import App
            from whyserve_server.api.grpc.server import GrpcServer

        server = GrpcServer(app := App(settings))
        # Load failures reach the user as the command's error, or as the warning below.
        (log := logging.getLogger("whyserve_server.serving")).setLevel(logging.ERROR)
        try:
            yield server.start(f"unix:{os.path.join(directory, 'socket')}")
            for name in filter(app.registry.get_problem, app.registry.list_names()):
                with suppress(ServiceError):
                    version = app.registry.get_classifier(name).version
                    problem = app.registry.get_problem(name)
                    print_line(f"Warning: {problem} Using version {version} instead.", stderr=True)
        finally:
            server.stop(0)
            log.setLevel(logging.NOTSET)
