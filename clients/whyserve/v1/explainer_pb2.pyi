from whyserve.v1 import audit_pb2 as _audit_pb2
from whyserve.v1 import compare_pb2 as _compare_pb2
from whyserve.v1 import dataset_pb2 as _dataset_pb2
from whyserve.v1 import drift_pb2 as _drift_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from whyserve.v1 import prune_pb2 as _prune_pb2
from whyserve.v1 import records_pb2 as _records_pb2
from whyserve.v1 import repair_pb2 as _repair_pb2
from whyserve.v1 import text_pb2 as _text_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
