"""The provenance of a data set that was made from records."""

import hashlib
import json
from typing import NamedTuple

# The id alone tells that a data set, a job or a result needs the permission `records`, with no read that
# could fail or race with a deletion.
TRAFFIC_ID_PREFIX = "7aff1c00"


class TrafficSource(NamedTuple):
    """`request_ids` and `times` have one entry per row. `times` are ascending Unix times in seconds."""

    model: str
    request_ids: list[str]
    times: list[float]

    def compute_id(self, content_id: str, name: str) -> str:
        digest = hashlib.sha256(json.dumps([content_id, name, *self]).encode()).hexdigest()
        return (TRAFFIC_ID_PREFIX + digest)[: len(content_id)]


def is_traffic_id(dataset_id: str) -> bool:
    return dataset_id.startswith(TRAFFIC_ID_PREFIX)
