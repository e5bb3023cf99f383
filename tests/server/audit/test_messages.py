"""Conversion of the explainers' dataclasses to protobuf messages."""

from dataclasses import make_dataclass

import numpy as np
import pytest

from whyserve.v1 import audit_pb2
from whyserve_server.usecases.audit.messages import to_message

RenamedRecall = make_dataclass("RenamedRecall", ["class_index", "row_count"])


def test_a_field_without_a_proto_field_raises():
    with pytest.raises(TypeError, match=r"Recall has no fields \['row_count'\] of RenamedRecall"):
        to_message(audit_pb2.Recall, RenamedRecall(1, 20))


def test_an_excluded_field_can_be_converted_explicitly():
    message = to_message(audit_pb2.Recall, RenamedRecall(np.int64(1), 20), exclude=["row_count"], images=20)
    assert message == audit_pb2.Recall(class_index=1, images=20)
