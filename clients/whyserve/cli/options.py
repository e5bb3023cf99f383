"""The options that all client commands share."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from whyserve.calls.jobs import ImageSettings
from whyserve.cli.output_guard import check_output_paths
from whyserve.client import Client
from whyserve.columns import ColumnOptions
from whyserve.connection import DEFAULT_ADDRESS
from whyserve.server_package import import_object

Json = Annotated[bool, typer.Option("--json", help="Print each result as one line of JSON.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]
Version = Annotated[
    str | None, typer.Option(metavar="V", help="A version number or TF-Serving label. Default: the newest.")
]


def _build_env_option(name: str, help_text: str) -> Any:
    return typer.Option(f"--{name.replace('_', '-')}", envvar=f"WHYSERVE_{name.upper()}", help=help_text)


@contextmanager
def open_client(
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", envvar="WHYSERVE_SERVER", help="The server's gRPC address.")
    ] = DEFAULT_ADDRESS,
    models: Annotated[
        str | None, typer.Option(metavar="ROOT", help="Use this model root directly, with no server.")
    ] = None,
    state: Annotated[
        str | None, typer.Option(metavar="DIR", help="With --models: where data sets and results are stored.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The deadline of each call. Jobs and uploads have none.")
    ] = 300.0,
    token_file: Annotated[
        Path | None,
        _build_env_option("token_file", "A file with the bearer token. Or put it in WHYSERVE_TOKEN."),
    ] = None,
    tls: Annotated[
        bool, _build_env_option("tls", "Use TLS. Any of the next three options implies it.")
    ] = False,
    ca_cert: Annotated[
        Path | None, _build_env_option("ca_cert", "The CA certificate (PEM) to trust.")
    ] = None,
    client_cert: Annotated[
        Path | None, _build_env_option("client_cert", "A certificate for mutual TLS.")
    ] = None,
    client_key: Annotated[Path | None, _build_env_option("client_key", "The key of --client-cert.")] = None,
    allow_plaintext_token: Annotated[
        bool, _build_env_option("allow_plaintext_token", "Send the token to another host without TLS.")
    ] = False,
) -> Iterator[Client]:
    """Yield a client for `server`, or for an in-process server on the model root `models`."""
    if models is None and state is not None:
        raise typer.BadParameter("it applies only with --models.", param_hint="--state")
    if models is not None and server not in (DEFAULT_ADDRESS, os.getenv("WHYSERVE_SERVER")):
        raise typer.BadParameter("give --server or --models, not both.")
    with ExitStack() as stack:
        if models is not None:
            server = stack.enter_context(
                import_object("whyserve_server.processes.local:run_local_server")(models, state)
            )
            client = Client(server, timeout=timeout)
        else:
            client = Client(
                server,
                timeout=timeout,
                # No flag takes the token itself, since other users can read a command line.
                token=token_file.read_text("utf-8-sig", "replace")
                if token_file
                else os.getenv("WHYSERVE_TOKEN"),
                tls=tls,
                ca_cert=ca_cert,
                client_cert=client_cert,
                client_key=client_key,
                allow_plaintext_token=allow_plaintext_token,
            )
        yield stack.enter_context(client)


def parse_column_flags(
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME|N", help="The column of a table that holds the texts.")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME|N", help="The column of labels. `none` reads no labels.")
    ] = None,
    split_column: Annotated[
        str | None,
        typer.Option(metavar="NAME|N", help="The column of train, val or test. `none` reads none."),
    ] = None,
) -> ColumnOptions:
    """The column options of every command that reads a data set."""
    return ColumnOptions(text_column=text_column, label_column=label_column, split_column=split_column)


def parse_image_flags(
    pixels: Annotated[
        str | None, typer.Option(metavar="BLACK,WHITE", help="The model's input range, such as 0,1.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Per-channel mean, subtracted after scaling.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Per-channel standard deviation to divide by.")
    ] = None,
    channels: Annotated[
        str | None, typer.Option(metavar="rgb|bgr", help="The model's channel order.")
    ] = None,
    resize: Annotated[
        str | None, typer.Option(metavar="METHOD", help="How image files are resized. Default: bilinear.")
    ] = None,
    antialias: Annotated[
        bool | None,
        typer.Option(help="Antialias when downsampling, as Pillow does. Default: no, as in Keras."),
    ] = None,
    center_crop: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="1 crops to the model's aspect ratio, 0.875 further. Default: 0, no crop.",
        ),
    ] = None,
    transparency: Annotated[
        str | None,
        typer.Option(metavar="drop|white|black", help="Alpha channel handling. Default: drop, as in Keras."),
    ] = None,
    exif_turn: Annotated[
        bool | None, typer.Option(help="Apply the EXIF orientation. Default: no, as in Keras.")
    ] = None,
    bit_depth: Annotated[
        int | None, typer.Option(metavar="BITS", help="How many bits of a 16-bit file hold data, such as 12.")
    ] = None,
) -> ImageSettings:
    """Return the `[image]` keys that the flags override."""
    return ImageSettings(
        pixels=_parse_numbers("--pixels", pixels),
        mean=_parse_numbers("--mean", mean),
        std=_parse_numbers("--std", std),
        channels=channels,
        resize=resize,
        antialias=antialias,
        center_crop=center_crop,
        transparency=transparency,
        exif_turn=exif_turn,
        bit_depth=bit_depth,
    )


def _parse_numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))] if text else None
    except ValueError:
        raise typer.BadParameter(
            f"expected comma-separated numbers; got {text!r}.", param_hint=option
        ) from None


def with_flags[R](
    name: str, parse_flags: Callable[..., Any]
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Replace a command's parameter `name` with those of `parse_flags`, whose result it receives."""
    flags = inspect.signature(parse_flags).parameters

    def add_flags(command: Callable[..., R]) -> Callable[..., R]:
        command_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != name
        ]

        @functools.wraps(command)
        def run_command(*arguments: Any, **keywords: Any) -> R:
            parsed = parse_flags(**{flag: keywords.pop(flag) for flag in flags})
            return command(*arguments, **keywords, **{name: parsed})

        run_command.__signature__ = inspect.Signature([*command_parameters, *flags.values()])  # type: ignore[attr-defined]
        return run_command

    return add_flags


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, the client, with the options of `open_client`."""
    shared = inspect.signature(open_client).parameters
    command_parameters = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run_command(**options: Any) -> None:
        check_output_paths(options)
        with open_client(**{name: options.pop(name) for name in shared}) as client:
            command(client, **options)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in (*command_parameters, *shared.values())
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command
