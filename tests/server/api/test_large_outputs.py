"""Outputs that are serialized in blocks equal those of the reference serializers."""

import base64
import json

import numpy as np
import pytest
from tensorflow_serving.apis import predict_pb2

from whyserve_server.api.http.tensor_json import write_outputs
from whyserve_server.serving.predicting.tensors import serialize_response, write_tensor

RANDOM = np.random.default_rng(0)
STRINGS = np.array([[RANDOM.bytes(400_001), b""], ["é😀\n".encode() * 60_000, b"a"]], object)
FLOATS = RANDOM.standard_normal((9000, 2), np.float32).T


@pytest.mark.parametrize("array", [STRINGS, STRINGS[0, :1].reshape(()), FLOATS, FLOATS[0].astype(float)])
def test_large_grpc_outputs_match_protobuf(array):
    outputs = {"large": array, "small": np.arange(3), "": array}
    expected = predict_pb2.PredictResponse(model_spec={"name": "model"})
    for alias, output in outputs.items():
        write_tensor(output, expected.outputs[alias])
    serialized = serialize_response(predict_pb2.PredictResponse(model_spec={"name": "model"}), outputs)
    assert predict_pb2.PredictResponse.FromString(serialized) == expected


@pytest.mark.parametrize("is_row_format", [True, False])
def test_large_json_outputs_round_trip(is_row_format):
    outputs = {"text": STRINGS, "file_bytes": STRINGS, "scores": FLOATS}
    member = write_outputs(is_row_format, outputs, named=True).decode(errors="surrogateescape")
    (content,) = json.loads(f"{{{member}}}").values()
    columns = {name: [row[name] for row in content] for name in outputs} if is_row_format else content
    texts = [[text.encode(errors="surrogateescape") for text in row] for row in columns["text"]]
    files = [[base64.b64decode(item["b64"], validate=True) for item in row] for row in columns["file_bytes"]]
    assert texts == files == STRINGS.tolist()
    np.testing.assert_array_equal(np.array(columns["scores"], np.float32), FLOATS)
