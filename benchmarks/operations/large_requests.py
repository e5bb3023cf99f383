"""Legal requests that would take gigabytes if they ran whole."""

import base64
import io
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grpc
from PIL import Image
from tensorflow_serving.apis import predict_pb2

from benchmarks.harness import PRETRAINED
from benchmarks.operations.isolation import PREDICT, measure_isolation, run_isolation_server
from benchmarks.operations.traffic import Check

MODELS = ("distilbert", "distilbert_hub", "flowers_jpeg")
REVIEW = "The plot was slow, but the acting was wonderful from start to end. " * 20


def run_large_requests(directory: Path, scale: float) -> Iterator[Check]:
    if not all((PRETRAINED / name).is_dir() for name in MODELS):
        yield Check("Large requests", "skipped: no pretrained models")
        return
    seconds = max(10 * scale, 3)
    Image.new("1", (16_000, 16_000)).save(file := io.BytesIO(), "PNG")

    def post_instances(route: str, instances: list) -> str:
        body, end_time, outcome = (
            json.dumps({"instances": instances}).encode(),
            time.monotonic() + seconds,
            "",
        )
        headers = {"X-Timeout-Seconds": str(seconds), "Content-Type": "application/json"}
        while time.monotonic() < end_time - 1:
            try:
                url = f"{server.url}/v1/models/{route}"
                urllib.request.urlopen(urllib.request.Request(url, body, headers)).close()
                outcome = "HTTP 200"
            except urllib.error.HTTPError as error:
                outcome = f"HTTP {error.code}: {error.read().decode()[:110]}"
            time.sleep(0.1)
        return outcome

    def predict_padded(shape: tuple[int, int]) -> str:
        tensor = {
            "dtype": "DT_INT32",
            "tensor_shape": {"dim": [{"size": size} for size in shape]},
            "int_val": [1],
        }
        inputs = dict.fromkeys(("input_ids", "attention_mask"), tensor)
        request = predict_pb2.PredictRequest(model_spec={"name": "distilbert"}, inputs=inputs)
        end_time, outcome = time.monotonic() + seconds, "OK"
        with grpc.insecure_channel(server.address) as channel:
            while time.monotonic() < end_time - 1:
                try:
                    channel.unary_unary(PREDICT)(request.SerializeToString(), timeout=seconds)
                except grpc.RpcError as error:
                    outcome = f"{error.code().name}: {error.details()[:110]}"
                time.sleep(0.1)
        return outcome

    image = {"b64": base64.b64encode(file.getvalue()).decode()}
    loads = {
        "`:explain` of 1,000 reviews": partial(post_instances, "distilbert_hub:explain", [REVIEW] * 1000),
        "a Predict padded to [4096, 512]": partial(predict_padded, (4096, 512)),
        "a sequence of a million tokens": partial(predict_padded, (1, 1_000_000)),
        "a PNG of 256 million pixels": partial(post_instances, "flowers_jpeg:predict", [image]),
    }
    with run_isolation_server(directory, *MODELS) as server:
        for subject, run_load in loads.items():
            yield measure_isolation(server, subject, run_load)
