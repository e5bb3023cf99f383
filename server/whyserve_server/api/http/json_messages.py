"""Messages as JSON."""

import orjson
from google.protobuf.message import Message

from whyserve.json_encoding import to_dict


def serialize_message(message: Message) -> bytes:
    """Serialize `message` in the JSON form that both `--json` and TF-Serving use."""
    return orjson.dumps(to_dict(message))
