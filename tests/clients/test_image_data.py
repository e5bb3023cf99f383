"""Reading image data as people really keep it."""

import io

import numpy as np
import pytest
from PIL import Image

from whyserve import InvalidArgument
from whyserve.images import from_arrays, read_images
from whyserve.images.decoding import InvalidImageError, open_image

X = np.random.default_rng(0).integers(0, 256, (6, 4, 5), np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2])


def encode_as(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[0]).save(directory / name)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y},
        {"X": X, "Y": Y, "notes": np.array(["kept apart"])},
        {"x": X.astype(np.int64), "y": Y[:, None].astype(float)},
        {"x": np.asfortranarray(X), "y": np.eye(3)[Y]},
        {"x_test": X, "y_test": Y},
        {"x": X, "labels": Y},
        {"train_images": X, "train_labels": Y},
        {"trainX": X, "trainY": Y},
    ],
)
def test_other_spellings_of_the_same_arrays_have_the_same_id(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert read_images(tmp_path / "data.npz").compute_id() == from_arrays(X, Y).compute_id()


def test_the_id_follows_pixels_labels_shape_and_split():
    variants = [(X, Y), (X,), (X, Y[::-1]), (X ^ 1, Y), (X.reshape(6, 5, 4), Y), (X[:4], Y[:4], X[4:], Y[4:])]
    assert len({from_arrays(*arrays).compute_id() for arrays in variants}) == len(variants)


def test_named_labels_and_a_hold_out_without_labels():
    data = from_arrays(X[:3], ["dog", "cat", "dog"], X[3:])
    assert (data.class_names, data.labels.tolist(), data.holdout_count) == (
        ("cat", "dog"),
        [1, 0, 1, -1, -1, -1],
        3,
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"photos": X}, "Expected `x` or `x_train`"),
        ({"x": X, "y": Y, "y_val": Y}, "holds the arrays .*y_val"),
        ({"x": X, "labels": Y, "targets": Y}, "holds the arrays .*targets"),
        ({"x": X, "y_train": Y}, "Expected `x` or `x_train`"),
        ({"x": X, "y": Y[:5]}, "6 images"),
        ({"x": X, "y": Y + 0.5}, r"integers from 0 .* from 0\.5 to 2\.5"),
        ({"x": X, "y": np.ones((6, 3))}, "not one-hot"),
        ({"x": X.astype(int) * 9}, "0 to 255"),
        ({"x": X[:0]}, "has shape"),
        ({"x": X, "x_test": X[:, :2]}, "`x_test` is"),
        ({"x": np.array([{}, {}])}, "never read"),
    ],
)
def test_wrong_arrays_name_their_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InvalidArgument, match=message):
        read_images(tmp_path / "data.npz")


@pytest.mark.parametrize("fraction", [0, 0.1, 0.9])
@pytest.mark.parametrize("save", [np.save, lambda file, x: np.savez_compressed(file, x=x)])
def test_truncated_file_is_rejected(tmp_path, save, fraction):
    save(buffer := io.BytesIO(), X)
    (tmp_path / "data").write_bytes(buffer.getvalue()[: int(buffer.tell() * fraction)])
    with pytest.raises(InvalidArgument, match="is truncated"):
        read_images(tmp_path / "data")


def test_directory_skips_hidden_corrupt_and_non_image_files(tmp_path):
    write_images(
        tmp_path, "dog/a.JPG", "dog/more/b.png", "cat/c.bmp", "cat/.hidden.png", "__MACOSX/cat/c.png", "d.png"
    )
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    (tmp_path / "notes.txt").write_text("two pets")
    (tmp_path / "cat/cut.png").write_bytes(encode_as(Image.fromarray(X[0]))[:-30])
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    data = read_images(tmp_path)
    assert dict(zip(data.files, data.labels, strict=True)) == {
        "cat/c.bmp": 0,
        "d.png": -1,
        "dog/a.JPG": 1,
        "dog/more/b.png": 1,
    }
    assert data.class_names == ("cat", "dog")
    assert [line.split()[0] for line in data.skipped] == ["cat/cut.png", "notes.txt"]


def test_train_and_test_directories_are_splits(tmp_path):
    write_images(tmp_path, "pets/Test/dog/a.png", "pets/Train/cat/b.png", "pets/Train/dog/c.png")
    data = read_images(tmp_path)
    assert (data.class_names, data.labels.tolist(), data.holdout_count) == (("cat", "dog"), [0, 1, 1], 1)
    assert list(data.files)[-1] == "pets/Test/dog/a.png"


@pytest.mark.parametrize("keys", [("x_val", "y_val"), ("X_valid", "Y_valid"), ("val_images", "val_labels")])
def test_validation_arrays_are_the_hold_out_where_there_is_no_test_part(tmp_path, keys):
    np.savez(tmp_path / "data.npz", x_train=X[:4], y_train=Y[:4], **{keys[0]: X[4:], keys[1]: Y[4:]})
    data = read_images(tmp_path / "data.npz")
    assert (data.compute_id(), data.skipped) == (from_arrays(X[:4], Y[:4], X[4:], Y[4:]).compute_id(), ())


def test_every_array_that_is_not_used_is_named(tmp_path):
    unused = {"x_val": X, "y_val": Y, "labels": ["a", "b", "c"], "notes": np.array([{}])}
    np.savez(tmp_path / "data.npz", x=X[:4], y=Y[:4], x_test=X[4:], y_test=Y[4:], **unused)
    data = read_images(tmp_path / "data.npz")
    assert data.compute_id() == from_arrays(X[:4], Y[:4], X[4:], Y[4:]).compute_id()
    assert [line.split("`")[1] for line in data.skipped] == list(unused)


@pytest.mark.parametrize("stray", ["preview.png", "pets/preview.png", "pets/samples/a.png", "pets/test.png"])
@pytest.mark.parametrize(
    ("train", "holdout"), [("train", "test"), ("training_set", "Val"), ("valid", "seg_test")]
)
def test_a_stray_image_does_not_make_the_split_classes(tmp_path, stray, train, holdout):
    write_images(
        tmp_path, f"pets/{holdout}/dog/a.png", f"pets/{train}/cat/b.png", f"pets/{train}/dog/c.png", stray
    )
    data = read_images(tmp_path)
    assert (data.class_names, data.labels.tolist(), data.holdout_count) == (("cat", "dog"), [0, 1, 1], 1)
    assert [line.split()[0] for line in data.skipped] == [stray]


def test_train_can_be_a_class(tmp_path):
    write_images(tmp_path, "car/a.png", "train/b.png", "test tube/c.png")
    assert read_images(tmp_path).class_names == ("car", "test tube", "train")
    write_images(tmp_path, "test/d.png")
    with pytest.raises(InvalidArgument, match="classes or a split"):
        read_images(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True}),
        ("TIFF", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
    ],
)
def test_kinds_that_take_more_memory_to_decode_have_a_lower_limit(kind, options):
    image = Image.new("RGB", (400, 400))
    assert open_image(encode_as(image, kind), max_pixels=160_000).size == (400, 400)
    with pytest.raises(InvalidImageError, match=f"(?i)the limit for .*{kind}"):
        open_image(encode_as(image, kind, **options), max_pixels=160_000)


def test_a_huge_image_is_refused_from_its_header():
    with pytest.raises(InvalidImageError, match="limit is 1,000"):
        open_image(encode_as(Image.new("1", (40, 40)))[:60], max_pixels=1000)
