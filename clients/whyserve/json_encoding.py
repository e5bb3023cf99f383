"""The JSON form of messages, shared by `--json` and the server's HTTP responses."""

from google.protobuf import json_format
from google.protobuf.message import Message


def to_dict(message: Message) -> dict:
    """Convert `message` to protobuf's JSON mapping, with proto field names and default values."""
    # The second parameter includes default values. It is positional because protobuf 5 renamed it.
    return json_format.MessageToDict(message, True, preserving_proto_field_name=True)
