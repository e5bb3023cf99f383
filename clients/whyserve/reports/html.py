"""Renders the Jinja templates. Values are escaped, and a report's CSP forbids scripts and requests."""

import functools
from typing import Any

from whyserve.reports.repair import format_repair_command


def render_template(template: str, **values: Any) -> str:
    return get_environment().get_template(template).render(**values)


@functools.cache
def get_environment() -> Any:
    """Return the Jinja environment. The server's page extends it to reuse the macros."""
    import jinja2  # Most commands write no page.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("whyserve.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["format_repair_command"] = format_repair_command
    return environment
