"""`whyserve serve`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic_settings import SettingsError

from whyserve.cli import main
from whyserve_server.commands.compatibility_flags import parse_flags
from whyserve_server.commands.launch_options import resolve_launch_options
from whyserve_server.errors import ServiceError
from whyserve_server.runtime.logs import configure_logging
from whyserve_server.runtime.settings import Settings

log = logging.getLogger("whyserve_server.commands.serve")  # `__name__` may be `__main__`.


def _make_option(name: str, metavar: str | None = None) -> Any:
    field = Settings.model_fields[name]
    default = False if field.is_required() or not field.default else str(field.default)
    flag = f"--{name.replace('_', '-')}"
    return typer.Option(flag, help=field.description, metavar=metavar, show_default=default)


def serve(
    context: typer.Context,
    models: Annotated[str | None, _make_option("models", "ROOT")] = None,
    host: Annotated[str | None, _make_option("host")] = None,
    port: Annotated[int | None, _make_option("port")] = None,
    http_port: Annotated[int | None, _make_option("http_port")] = None,
    metrics_port: Annotated[int | None, _make_option("metrics_port")] = None,
    state: Annotated[str | None, _make_option("state", "DIR")] = None,
    tf_serving: Annotated[str | None, _make_option("tf_serving", "HOST:PORT")] = None,
    workers: Annotated[int | None, _make_option("workers")] = None,
    record_rate: Annotated[float | None, _make_option("record_rate", "FRACTION")] = None,
    tls_cert: Annotated[Path | None, _make_option("tls_cert")] = None,
    tls_key: Annotated[Path | None, _make_option("tls_key")] = None,
    tls_client_ca: Annotated[Path | None, _make_option("tls_client_ca")] = None,
    access_file: Annotated[Path | None, _make_option("access_file")] = None,
    allow_unauthenticated: Annotated[bool | None, _make_option("allow_unauthenticated")] = None,
    allow_plaintext_tokens: Annotated[bool | None, _make_option("allow_plaintext_tokens")] = None,
) -> None:
    """Serve predictions and explanations for a model root. WHYSERVE_* variables hold further settings.

    TF-Serving's flags (--model_name, --model_base_path, --model_config_file, --rest_api_port, ...) and
    KServe's (--predictor_host, --http_port, ...) are also accepted. docs/flags.md lists them.
    """
    native = {name: value for name, value in locals().items() if value is not None and name != "context"}
    from whyserve_server.processes.supervisor import run_server

    try:
        compatible = parse_flags(context.args, (name.replace("_", "-") for name in context.params))
        options = resolve_launch_options(native, compatible, os.environ)
        settings = Settings(**options.settings)
        for notice in options.notices:
            configure_logging(settings.log_level)
            log.warning(notice)
        os.environ.update(options.variables)
        raise typer.Exit(run_server(settings))
    except ValidationError as error:
        problem = "; ".join(
            _format_setting_error(str(error_detail["loc"][0]), error_detail["msg"])
            for error_detail in error.errors()
        )
    except (ServiceError, SettingsError, OSError) as error:
        problem = str(error)
    typer.echo(f"Error: {problem}", err=True)
    raise typer.Exit(2)


def _format_setting_error(name: str, message: str) -> str:
    flag = f"--{name.replace('_', '-')} or " if name in serve.__annotations__ else ""
    return f"{flag}WHYSERVE_{name.upper()}: {message}"


if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
