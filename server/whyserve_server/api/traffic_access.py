"""Data sets of traffic, and their jobs and results, need the permission `records`."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from whyserve_server.api.access import AccessController, Permission
from whyserve_server.api.call import Call
from whyserve_server.errors import PermissionDenied
from whyserve_server.store.traffic import is_traffic_id


def check_traffic_access(access: AccessController, call: Call, *dataset_ids: str) -> None:
    if any(map(is_traffic_id, dataset_ids)):
        access.check_permissions(call, (Permission.RECORDS,))


def can_read_records(access: AccessController, call: Call) -> bool:
    try:
        access.check_permissions(call, (Permission.RECORDS,))
    except PermissionDenied:
        return False
    return True


def iter_strings(message: Message) -> Iterator[str]:
    """Yield every string in `message`, so that no new field for a data set id escapes the check."""
    for field, value in message.ListFields():
        items: Any = value if field.is_repeated else [value]
        for item in items:
            if isinstance(item, Message):
                yield from iter_strings(item)
            elif isinstance(item, str):
                yield item
