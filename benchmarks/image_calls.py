"""`ExplainImage` and small audits through gRPC, the Python client and the command line."""

import io
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from PIL import Image

import whyserve
from benchmarks.harness import PRETRAINED, Row, time_interleaved
from tests.support.servers import SHARED, link_models, run_server
from whyserve.v1 import audit_pb2, explainer_pb2_grpc
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model

SMALL_MODEL, PHOTO_MODEL = SHARED / "models/fashion_cnn", PRETRAINED / "flowers"


def run() -> list[Row]:
    stored = np.load(SHARED / "data/images/fashion-mnist.npz")
    images, labels = stored["x_test"][:1000], stored["y_test"][:1000]
    cases = [
        (
            SMALL_MODEL,
            "`fashion_cnn`, PNG of 28 × 28",
            [_encode_image(Image.fromarray(image), "PNG") for image in images[:200]],
        )
    ]
    if PHOTO_MODEL.is_dir():
        photos = sorted((SHARED / "data/photos/flowers").glob("test/*/*.jpg"))[::8]
        large = [_encode_image(Image.open(image).resize((4000, 3000)), "JPEG") for image in photos[:8]]
        cases.append((PHOTO_MODEL, "`flowers`, small JPEG", [image.read_bytes() for image in photos]))
        cases.append((PHOTO_MODEL, "`flowers`, JPEG of 12 megapixels", large))
    with tempfile.TemporaryDirectory() as scratch:
        root = link_models(Path(scratch, "models"), *{model_directory for model_directory, _, _ in cases})
        with run_server(root, job_nice=0) as server, whyserve.Client(server.address, timeout=300) as client:
            rows = [row for case in cases for row in _benchmark_explain_image(client, server.address, *case)]
            return [*rows, *_benchmark_commands(client, server.address, Path(scratch), images, labels)]


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(content := io.BytesIO(), image_format, quality=90)
    return content.getvalue()


def _measure_medians(contenders: dict[str, Callable], inputs: list, block: int) -> dict[str, float]:
    """Return each contender's median in milliseconds. The first input is a warm-up."""
    return {
        name: float(np.median(durations[1:]))
        for name, durations in time_interleaved(contenders, inputs, block).items()
    }


def _benchmark_explain_image(
    client: whyserve.Client, address: str, model_directory: Path, case: str, files: list[bytes]
) -> Iterator[Row]:
    model = require_image_model(load_model(model_directory.name, 1, model_directory / "1"))
    preprocessor = create_image_preprocessor(model).with_file_reader(10**8)
    *size, channels = preprocessor.shape

    def predict(content: bytes) -> object:
        pixels = tf.image.resize(tf.io.decode_image(content, channels), size)
        return model.predict(preprocessor.build_inputs(pixels.numpy()[None]))

    with grpc.insecure_channel(address) as channel:
        explain = explainer_pb2_grpc.ExplainerServiceStub(channel).ExplainImage
        contenders = {
            "floor": predict,
            "gRPC": lambda file: explain(
                audit_pb2.ExplainImageRequest(model={"name": model_directory.name}, image=file)
            ),
            "Python client": lambda file: client.explain_image(model_directory.name, file),
        }
        ms = _measure_medians(contenders, files, max(len(files) // 8, 1))
    for interface in ("gRPC", "Python client"):
        yield Row(
            "ExplainImage, against decoding and a pass in process",
            f"{case}, {interface}",
            ms[interface],
            ms["floor"],
            "ms",
        )


def _benchmark_commands(
    client: whyserve.Client, address: str, scratch: Path, images: np.ndarray, labels: np.ndarray
) -> Iterator[Row]:
    def run_python(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)

    def run_command(name: str, *arguments: object) -> None:
        run_python("-m", "whyserve.cli", name, SMALL_MODEL.name, *arguments, "--server", address)

    Image.fromarray(images[0]).save(file := scratch / "image.png")
    np.savez(data := scratch / "images.npz", x=images, y=labels)
    seeds = itertools.count()  # No audit comes from the cache.
    contenders = {
        "floor": lambda _: run_python("-c", "import grpc"),
        "image": lambda _: run_command("image", file),
        "client": lambda _: client.audit(SMALL_MODEL.name, data, seed=next(seeds)),
        "audit": lambda _: run_command(
            "audit", "--data", data, "--seed", next(seeds), "--report", scratch / "a.html"
        ),
    }
    ms = _measure_medians(contenders, [None] * 4, 1)
    yield Row(
        "Command line, against Python's `import grpc`", "`whyserve image`", ms["image"], ms["floor"], "ms"
    )
    case = "`fashion_cnn`, 1,000 images"
    yield Row(
        "`whyserve audit` with its report, against the client's call", case, ms["audit"], ms["client"], "ms"
    )
