"""Image files become the pixels that Keras's loader gives, unless an `[image]` key overrides it."""

import io
import struct

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from whyserve.reports.wording import describe_image_handling
from whyserve.v1.dataset_pb2 import ImageHandling
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.errors import InvalidInput
from whyserve_server.image.files import FileReader

METHODS = ["bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
RANDOM = np.random.default_rng(0)
RGBA = RANDOM.integers(0, 256, (37, 50, 4), np.uint8)
COLOUR, CLEAR = Image.fromarray(RGBA[..., :3]), Image.fromarray(RGBA)
DEEP = RANDOM.integers(0, 65536, (37, 50, 4), np.uint16)
SHAPE = np.pad(np.full((4, 4), 255, np.uint8), 2)


def encode_image(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def encode_16_bit_png(values):
    return tf.io.encode_png(values).numpy()


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def with_gamma():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 45455))
    return chunks


def read(content, shape, handling=None, **keys):
    counts = ImageHandling() if handling is None else handling
    return FileReader(shape, ImageConfig(**keys)).read(content, counts)


def load_with_keras(directory, files, shape, **options):
    for index, content in enumerate(files):  # The loader picks files by name, and decodes them by content.
        (directory / f"{index:02}.png").write_bytes(content)
    mode = {1: "grayscale", 3: "rgb", 4: "rgba"}[shape[2]]
    loader = keras.utils.image_dataset_from_directory(
        directory, None, color_mode=mode, image_size=shape[:2], batch_size=None, shuffle=False, **options
    )
    return list(loader.as_numpy_iterator())


PNGS = {
    "colour": encode_image(COLOUR),
    "grey": encode_image(COLOUR.convert("L")),
    "alpha": encode_image(CLEAR),
    "alpha and gamma": encode_image(CLEAR, pnginfo=with_gamma()),
    "grey and alpha": encode_image(CLEAR.convert("LA")),
    "palette": encode_image(COLOUR.quantize(16)),
    "palette and alpha": encode_image(CLEAR.quantize(16)),
    "colour key": encode_image(COLOUR, transparency=COLOUR.getpixel((0, 0))),
    "deep alpha": encode_16_bit_png(DEEP),
    "turned": encode_image(COLOUR, exif=create_exif(8)),
}
GREY_TOO = {
    "one bit": encode_image(COLOUR.convert("1")),
    "deep grey": encode_16_bit_png(DEEP[..., :1]),
    "deep colour": encode_16_bit_png(DEEP[..., :3]),
    "JPEG": encode_image(COLOUR, "JPEG"),
    "progressive": encode_image(COLOUR, "JPEG", progressive=True, subsampling=0),
    "grey JPEG": encode_image(COLOUR.convert("L"), "JPEG"),
    "turned JPEG": encode_image(COLOUR, "JPEG", exif=create_exif(6)),
    "broken EXIF": encode_image(COLOUR, "JPEG", exif=b"Exif\0\0broken"),
}
COLOUR_ONLY = {
    "CMYK": encode_image(COLOUR.convert("CMYK"), "JPEG"),
    "BMP": encode_image(COLOUR, "BMP"),
    "GIF": encode_image(COLOUR, "GIF", save_all=True, append_images=[COLOUR.rotate(90)]),
    "clear GIF": encode_image(COLOUR.quantize(16), "GIF", transparency=3),
    "WebP": encode_image(COLOUR, "WEBP"),
}


@pytest.mark.parametrize(
    ("channels", "files"), [(1, PNGS | GREY_TOO), (3, PNGS | GREY_TOO | COLOUR_ONLY), (4, PNGS)]
)
def test_every_kind_of_file_gives_the_pixels_of_the_keras_loader(tmp_path, channels, files):
    shape = (16, 20, channels)
    for name, expected in zip(files, load_with_keras(tmp_path, files.values(), shape), strict=True):
        assert np.allclose(read(files[name], shape), expected, atol=1e-3), name


@pytest.mark.parametrize(
    ("method", "crop"),  # Keras crops with the first six only.
    [(method, False) for method in METHODS] + [(method, True) for method in METHODS[:6]],
)
def test_every_method_resizes_as_the_keras_loader_does(tmp_path, method, crop):
    sizes = [(9, 7), (24, 30), (101, 55), (451, 700), (700, 451)]
    files = [encode_image(RANDOM.integers(0, 256, (*size, 3), np.uint8), "BMP") for size in sizes]
    expected = load_with_keras(tmp_path, files, (24, 30, 3), interpolation=method, crop_to_aspect_ratio=crop)
    actual = [read(content, (24, 30, 3), resize=method, center_crop=crop) for content in files]
    assert np.allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_a_large_jpeg_has_the_values_of_one_decoded_whole(options):
    content = encode_image(np.tile(RGBA[..., :3], (60, 41, 1)), "JPEG", **options)
    assert np.array_equal(read(content, (2220, 2050, 3)), tf.io.decode_image(content))


@pytest.mark.parametrize("size", [(60, 90), (600, 900)])
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos3"])
def test_antialias_is_that_of_tensorflow(method, size):
    values = RANDOM.integers(0, 256, (*size, 3), np.uint8)
    actual = read(encode_image(values, "BMP"), (16, 16, 3), resize=method, antialias=True)
    assert np.allclose(actual, tf.image.resize(values, (16, 16), method, antialias=True), atol=0.01)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 8), st.integers(1, 37), st.integers(1, 50), st.booleans())
def test_exif_orientation_matches_pillow(orientation, height, width, crop):
    content = encode_image(RGBA[:height, :width, :3], exif=create_exif(orientation))
    upright = encode_image(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    actual = read(content, (5, 8, 3), exif_turn=True, center_crop=crop)
    assert np.array_equal(actual, read(upright, (5, 8, 3), center_crop=crop))


def test_a_fraction_crops_inside_the_largest_window():
    assert np.array_equal(
        read(encode_image(RGBA[:32, :48, :3]), (16, 16, 3), center_crop=0.5), RGBA[8:24, 16:32, :3]
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("background", ["white", "black"])
def test_transparency_is_composited_on_the_background(kind, background):
    expected = Image.alpha_composite(Image.new("RGBA", CLEAR.size, background), CLEAR).convert("RGB")
    assert np.allclose(
        read(encode_image(CLEAR, kind), (37, 50, 3), transparency=background), expected, atol=1
    )


@pytest.mark.parametrize(
    "content",
    [
        encode_image(COLOUR, "TIFF", compression="tiff_lzw"),
        encode_image(COLOUR.convert("CMYK"), "TIFF"),
        encode_image(COLOUR, "PPM"),
        encode_image(CLEAR, "WEBP", lossless=True, exact=True),
        encode_image(COLOUR, "WEBP", lossless=True, save_all=True, append_images=[COLOUR.rotate(90)]),
    ],
    ids=["TIFF", "CMYK TIFF", "PPM", "WebP", "animated WebP"],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_files_that_keras_does_not_read_give_what_a_png_gives(content, channels):
    assert np.array_equal(read(content, (9, 9, channels)), read(PNGS["colour"], (9, 9, channels)))


def create_drawing(ink, form):
    image = Image.fromarray(np.dstack([np.full((8, 8, 3), ink, np.uint8), SHAPE]))
    if form == "palette":
        image = Image.fromarray(SHAPE // 255).convert("P")
        image.putpalette([ink] * 6)
        return encode_image(image, transparency=0)
    if form == "WEBP":
        return encode_image(image, form, lossless=True, exact=True)
    return encode_image(image.convert("LA")) if form == "LA" else encode_image(image, form)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", ["PNG", "LA", "palette", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("ink", "background", "expected"), [(255, "black", SHAPE), (0, "white", 255 - SHAPE)]
)
def test_a_drawing_that_would_go_blank_is_refused_with_the_key_that_shows_it(
    ink, background, expected, form, channels
):
    content, shape = create_drawing(ink, form), (8, 8, channels)
    with pytest.raises(InvalidInput, match=f'goes blank.*transparency = "{background}"'):
        read(content, shape)
    assert np.allclose(read(content, shape, transparency=background)[..., 0], expected, atol=1e-3)
    assert np.ptp(read(content, shape, handling := ImageHandling(), transparency="drop")) == 0
    assert "Left blank by that: 1 of 1 image (`transparency`)." in describe_image_handling(handling)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("form", ["grey", "colour", "TIFF", "32-bit TIFF"])
def test_fewer_bits_in_a_16_bit_file_are_refused_until_the_key_counts_them(form, bits):
    values = DEEP[..., : 3 if form == "colour" else 1] >> (16 - bits)
    plane = values[..., 0].astype(np.int32 if form == "32-bit TIFF" else np.uint16)
    content = encode_image(plane, "TIFF") if "TIFF" in form else encode_16_bit_png(values)
    with pytest.raises(InvalidInput, match=f"at most {bits} of them.*bit_depth"):
        read(content, values.shape)
    assert np.allclose(read(content, values.shape, bit_depth=bits), values / (2**bits - 1) * 255, atol=1e-3)
    assert np.array_equal(read(content, values.shape, bit_depth=16), values >> 8)


def test_a_pgm_file_uses_its_header_maximum():
    content = b"P5 2 1 4095 " + struct.pack(">2H", 0, 4095)
    assert read(content, (1, 2, 1), bit_depth=12).ravel().tolist() == [0, 255]


@pytest.mark.parametrize(
    ("content", "keys", "cause"),
    [
        (encode_image(SHAPE.astype(np.float32), "TIFF"), {}, "holds floats"),
        (encode_image(SHAPE.astype(np.int32) - 100, "TIFF"), {}, "outside 0 to 65,535"),
        (GREY_TOO["deep grey"], {"bit_depth": 12}, "outside 0 to 4,095"),
        (PNGS["colour"][:-200], {}, "truncated"),
        (GREY_TOO["JPEG"][:-200], {}, "truncated"),
        (COLOUR_ONLY["BMP"][:-200], {}, "truncated"),
        (encode_image(Image.new("1", (70_000, 1))), {}, "limit for a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_reports_the_cause(content, keys, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(content, (8, 8, 3), **keys)


def test_each_choice_counts_the_images_that_it_touched():
    handling = ImageHandling()
    opaque = encode_image(COLOUR.convert("RGBA").crop((0, 0, 8, 8)))
    for content in (
        PNGS["alpha"],
        GREY_TOO["turned JPEG"],
        GREY_TOO["deep grey"],
        opaque,
        encode_image(SHAPE[:4, :4]),
    ):
        read(content, (8, 8, 3), handling, center_crop=1)
    assert describe_image_handling(handling) == [
        "Resized (bilinear): 4 of 5 images (`resize`).",
        "Shrunk without antialiasing: 3 of 5 images (`antialias`).",
        "Cropped to the centre: 3 of 5 images (`center_crop`).",
        "Transparency ignored: 1 of 5 images (`transparency`).",
        "EXIF orientation ignored: 1 of 5 images (`exif_turn`).",
        "16-bit values read as 16-bit data: 1 of 5 images (`bit_depth`).",
    ]
    assert describe_image_handling(ImageHandling()) == []
