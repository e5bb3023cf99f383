"""Builds the `whyserve repair` command that continues an audit or a comparison."""

import inspect

import typer

from whyserve.reports.repair import format_repair_command
from whyserve.server_package import import_object
from whyserve.v1 import audit_pb2


def build_repair_command(context: typer.Context, audit: audit_pb2.Audit) -> str:
    """Repeat the options of this command line that `repair` has, so that it reuses the stored audit."""
    repair = import_object("whyserve.cli.repair:repair")  # It imports the audit's command.
    shared_names = inspect.signature(repair).parameters.keys() - {"model", "version", "as_json"}
    flags: list[str] = []
    for parameter in context.command.params:
        value = context.params.get(name := parameter.name or "")
        source = context.get_parameter_source(name)
        if name not in shared_names or not source or source.name != "COMMANDLINE":
            continue
        if isinstance(value, bool):
            flags += (parameter.opts if value else parameter.secondary_opts)[:1]
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                flags += [parameter.opts[0], str(item)]
    return format_repair_command(audit, flags)
