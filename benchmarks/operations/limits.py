"""Input past each default limit, sent to a server whose worker may grow by only so much."""

import io
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from PIL import Image

import whyserve
from benchmarks.operations.traffic import Check, is_correct
from tests.support import tiny_model
from tests.support.servers import run_server
from whyserve.errors import from_rpc_error
from whyserve.v1 import dataset_pb2, explainer_pb2_grpc

HEADROOM_BYTES = 512 * 2**20


def run_limits(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_version(directory / "tiny", 1)
    tiny_model.publish_image_model(directory / "squares")
    Image.new("1", (30_000, 30_000)).save(file := io.BytesIO(), "PNG")
    oversized_image = file.getvalue()  # 900 MB once decoded.

    def upload_chunks(header: dict, *chunks: dict) -> None:
        requests = [{"header": header}, *({"chunk": chunk} for chunk in chunks)]
        with grpc.insecure_channel(server.address) as channel:
            stub = explainer_pb2_grpc.ExplainerServiceStub(channel)
            try:
                stub.UploadDataset(dataset_pb2.UploadDatasetRequest(**request) for request in requests)
            except grpc.RpcError as error:
                raise from_rpc_error(error, server.address) from None

    with run_server(directory, job_nice=0) as server, whyserve.Client(server.address) as client:
        data = client.upload_dataset(tiny_model.generate_images(200)).id
        client.explain_image("squares", tiny_model.generate_images(1)[0], data)
        (worker,) = server.get_worker_pids()
        status = Path(f"/proc/{worker}/status").read_text()
        cap = 1024 * int(status.partition("VmData:")[2].split()[0]) + HEADROOM_BYTES
        resource.prlimit(worker, resource.RLIMIT_DATA, (cap, cap))
        layout = {"shape": [1000, 1000], "type": dataset_pb2.PIXEL_TYPE_UINT8}
        cases: dict[str, Callable[[], object]] = {
            "A text of 50 million characters": lambda: client.explain_text("tiny", "good " * 10_000_000),
            "A batch of a million texts": lambda: client.explain_texts("tiny", ["good"] * 1_000_000),
            "A message of 100 MB": lambda: client.explain_text("tiny", "good " * 20_000_000),
            "An image of 900 million pixels": lambda: client.explain_image("squares", oversized_image, data),
            "That image in an upload": lambda: upload_chunks(
                {"image_count": 1}, {"files": [{"content": oversized_image}]}
            ),
            "An upload of a terabyte": lambda: upload_chunks({"image_count": 1_000_000, "layout": layout}),
        }
        for case, send in cases.items():
            start_time, code, message = time.monotonic(), "OK", ""
            try:
                send()
            except whyserve.WhyserveError as error:
                code, message = error.code.name, error.message
            seconds = time.monotonic() - start_time
            refused = code == ("RESOURCE_EXHAUSTED" if "message" in case else "INVALID_ARGUMENT")
            unharmed = is_correct("good fun", client.explain_text("tiny", "good fun"), 1)
            measured = f"{code} in {seconds:.2f} s: {message[:80]}"
            yield Check(
                f"{case} is refused", measured, refused and unharmed and server.get_worker_pids() == [worker]
            )
