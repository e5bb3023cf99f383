"""Recovering an image processor's steps from its outputs."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import UnusableModel
from whyserve_server.image.processor import ResizeAndCrop, read_image_processor
from whyserve_server.importing.image_fit import (
    TEXTURE_HEIGHT,
    TEXTURE_WIDTHS,
    fit_processor,
    write_calibration_files,
)

MEAN, STD = [0.4, 0.5, 0.0], [0.25, 0.2, 1.0]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_calibration_files(tmp_path_factory.mktemp("calibration"))


def process_files(paths, transform):
    """Return standardized BGR values [files, channels, height, width]."""
    levels = np.array([transform(Image.open(path)) for path in paths])[..., ::-1]
    return ((levels / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize(
    "geometry",
    [
        ResizeAndCrop(20, (16, 16), Image.Resampling.BICUBIC, rounds_crop_offset=True),
        ResizeAndCrop(16, (16, 16), Image.Resampling.NEAREST),
        ResizeAndCrop((16, 24), (16, 24), Image.Resampling.BILINEAR, resizes_as_torchvision=True),
        ResizeAndCrop((21, 21), (16, 16), Image.Resampling.LANCZOS),
    ],
)
def test_the_steps_are_recovered_and_survive_the_processor_file(paths, geometry):
    def transform(image):
        return geometry.transform_pixels(np.asarray(image), 10**6)

    value_keys, fitted_geometry = fit_processor(paths, process_files(paths, transform))
    assert value_keys == {"pixels": [0, 1], "mean": MEAN, "std": STD, "channels": "bgr"}
    settings = fitted_geometry.to_settings()
    assert read_image_processor(TransformersFiles({}, None, preprocessor=settings)).geometry == geometry


def test_a_processor_that_pads_to_a_square_is_refused(paths):
    values = process_files(paths, lambda image: ImageOps.pad(image, (16, 16)))
    with pytest.raises(UnusableModel, match="no resize and centre crop reproduces it"):
        fit_processor(paths, values)


def test_the_textures_reveal_the_rounding_of_the_crop_offset():
    for edge in range(16, 601):
        geometry = ResizeAndCrop(edge, None, 0)
        widths = {geometry.get_resized_size(TEXTURE_HEIGHT, width)[1] % 4 for width in TEXTURE_WIDTHS}
        assert len(widths) == 4 or edge % TEXTURE_HEIGHT == 0, edge
