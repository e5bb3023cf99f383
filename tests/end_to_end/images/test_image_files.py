"""The `[image]` keys for files, through a real server."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support.image_models import NAMES, compute_logits, load_digit_images
from whyserve import InvalidArgument

IMAGES, LABELS = load_digit_images()


def encode_png(values):
    Image.fromarray(values).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_a_file_gets_the_probabilities_of_the_unrounded_pixels_of_keras(client, dataset):
    large = np.random.default_rng(0).integers(0, 256, (45, 61), np.uint8)
    for antialias in (None, True):
        resized = tf.image.resize(large[None, ..., None], (16, 16), antialias=bool(antialias)).numpy()
        response = client.explain_image(
            "digits", encode_png(large), dataset, method="cred", antialias=antialias
        )
        expected = tf.nn.softmax(compute_logits(resized[..., 0]))[0]
        assert np.allclose(response.prediction.probabilities, expected, atol=1e-5)
        assert (response.image_handling.shrunk, response.image_handling.settings.antialias) == (
            1,
            bool(antialias),
        )


def test_white_on_transparent_is_refused_by_name_and_then_read_on_black(client, tmp_path):
    for row in range(200):
        (directory := tmp_path / NAMES[LABELS[row]]).mkdir(exist_ok=True)
        (directory / f"{row}.png").write_bytes(
            encode_png(np.dstack([np.full((16, 16, 3), 255, np.uint8), IMAGES[row]]))
        )
    with pytest.raises(InvalidArgument, match=r'`eight/\d+.png`.*transparency = "black"'):
        client.audit("digits", tmp_path, method="cred")
    audit = client.audit("digits", tmp_path, method="cred", transparency="black")
    assert audit.quality.model_accuracy > 0.95
    assert (audit.image_handling.files, audit.image_handling.transparent) == (200, 200)

    # An array of floats is fed as it is, although the data set's floats are levels.
    response = client.explain_image("digits", IMAGES[3] / 255, tmp_path, method="cred", transparency="black")
    assert np.allclose(
        response.prediction.probabilities, tf.nn.softmax(compute_logits(IMAGES[3:4]))[0], atol=1e-5
    )


def test_the_command_line_takes_the_keys_and_says_what_they_touched(whyserve, dataset, tmp_path):
    (file := tmp_path / "wide.png").write_bytes(encode_png(np.tile(IMAGES[0], (2, 3))))
    flags = [
        "--center-crop",
        "1",
        "--antialias",
        "--exif-turn",
        "--transparency",
        "white",
        "--bit-depth",
        "12",
    ]
    status, out, _ = whyserve("image", "digits", file, "--data", dataset.id, "--method", "cred", *flags)
    assert status == 0
    assert "Shrunk with antialiasing: 1 of 1" in out and "Cropped to the centre: 1 of 1" in out


@pytest.mark.parametrize("keys", [{"center_crop": 2}, {"transparency": "red"}, {"bit_depth": 4}])
def test_a_wrong_key_is_named(client, dataset, keys):
    with pytest.raises(InvalidArgument, match=next(iter(keys))):
        client.audit("digits", dataset, **keys)


MEASURE = """
import sys
from pathlib import Path
from whyserve.images import read_images
from whyserve.v1.dataset_pb2 import ImageHandling
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.image.files import FileReader

def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

idle = megabytes("VmRSS:")
for path in read_images(sys.argv[1]).files.values():
    for channels, keys in [(3, {}), (1, {"antialias": True, "exif_turn": True, "transparency": "white"})]:
        FileReader((224, 224, channels), ImageConfig(**keys)).read(path.read_bytes(), ImageHandling())
print(megabytes("VmHWM:") - idle)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_of_64_megapixels_take_under_400_mb_to_check_and_read(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    small = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 50, 4), np.uint8))
    large = small.resize((8000, 8000), Image.Resampling.NEAREST)
    large.convert("RGB").save(tmp_path / "a.jpg", exif=exif)
    large.save(tmp_path / "b.png", exif=exif, compress_level=1)
    large.save(tmp_path / "c.tiff", compression="tiff_adobe_deflate")
    run = subprocess.run([sys.executable, "-c", MEASURE, tmp_path], capture_output=True, check=True)
    assert float(run.stdout) < 400
