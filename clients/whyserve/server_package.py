"""Imports from the server package, which an installation of the client alone does not have."""

import importlib
from typing import Any

from whyserve.errors import WhyserveError


def import_object(target: str) -> Any:
    """Import `target`, written `module:attribute`, which may belong to the optional server package."""
    module, attribute = target.split(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ModuleNotFoundError as error:
        if error.name != "whyserve_server":
            raise
        raise WhyserveError("This needs the whyserve package; whyserve-client alone is installed.") from None
