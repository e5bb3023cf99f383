"""Decodes request bodies, with limits against decompression bombs and oversized JSON."""

import json
import zlib
from typing import Any

from whyserve_server.errors import Exhausted, InvalidInput
from whyserve_server.runtime.settings import Settings

_DECODER = json.JSONDecoder()  # Like TF-Serving, and unlike faster parsers, it reads NaN and Infinity.


def make_body_size_error(max_bytes: int) -> Exhausted:
    return Exhausted("BODY_TOO_LARGE", f"The body exceeds `max_message_bytes` ({max_bytes:,}).")


def decode_body(body: bytes, encoding: str | None, max_bytes: int) -> bytes:
    """Decode the Content-Encoding `encoding`, decompressing at most `max_bytes`."""
    if not (body and encoding) or encoding.lower() == "identity":
        return body
    if encoding.lower() not in ("gzip", "x-gzip"):
        raise InvalidInput("BAD_MESSAGE", f"Content-Encoding must be gzip; got {encoding[:100]!r}.")
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        decompressed = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise InvalidInput("BAD_MESSAGE", f"The body is not valid gzip: {error}.") from None
    if len(decompressed) > max_bytes:
        raise make_body_size_error(max_bytes)
    if not stream.eof or stream.unused_data:
        raise InvalidInput("BAD_MESSAGE", "The body must be exactly one complete gzip stream.")
    return decompressed


def read_json(body: bytes, settings: Settings) -> dict[str, Any]:
    """Parse the JSON object at the start of `body`. Trailing data is ignored, as in TF-Serving."""
    # Parsing holds the GIL, and allocates up to 30 times the body's size.
    limit = settings.max_json_values
    if len(body) > limit and sum(map(body.count, (b",", b"[", b"{"))) > limit:
        raise Exhausted("BODY_TOO_LARGE", f"The JSON has more values than `max_json_values` ({limit:,}).")
    try:
        document, _ = _DECODER.raw_decode(body.decode().lstrip("\ufeff \t\r\n"))
    except RecursionError:
        raise InvalidInput("BAD_JSON", "The JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        cause = error.msg.replace("Expecting value", "Invalid value")  # TF-Serving's wording.
        cause = (
            f"{cause.removesuffix(' at')} at offset: {error.pos}" if error.doc else "The document is empty"
        )
        raise InvalidInput("BAD_JSON", f"JSON Parse error: {cause}") from None
    except ValueError as error:
        raise InvalidInput("BAD_JSON", f"JSON Parse error: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInput("BAD_JSON", f"The body must be a JSON object; got {type(document).__name__}.")
    return document
