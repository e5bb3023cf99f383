"""An entry of the HTTP routing table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.pipeline import Endpoint

JSON = "application/json"


@dataclass(frozen=True)
class Route:
    """`path` is a regular expression for the whole raw path, without the query.

    `handle` takes the decoded body and the call. `content_type` and `headers` apply to its response.
    """

    method: str
    path: str
    handle: Callable[[bytes, HttpCall], bytes]
    endpoint: Endpoint | None
    content_type: str = JSON
    headers: Mapping[str, str] = field(default_factory=dict)
    path_has_query: bool = False
    """TF-Serving reads a query as part of the path."""
    excludes_browsers: bool = False
    """Do not match a request that accepts `text/html`."""
    handle_inline: Callable[[bytes, HttpCall], bytes | None] | None = None
    """Tried first for a short call, on the event loop. Returns None to fall back to `handle`."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.path, re.ASCII)
