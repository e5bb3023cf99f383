"""The artifact search, on synthetic images and models with a known dependence on the artifact."""

import functools
import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

from tests.support.array_models import generate_photo_crops
from whyserve_explainers.findings.artifacts.global_effects import propose_level_shift
from whyserve_explainers.findings.artifacts.proposal import ClassVsRest
from whyserve_explainers.findings.artifacts.search import find_artifacts

SIDE, CLASS_COUNT, IMAGES_PER_CLASS, ARTIFACT_CLASS = 40, 4, 40, 2
LABELS = np.arange(CLASS_COUNT).repeat(IMAGES_PER_CLASS)
OBJECT = np.s_[:, 17:23, 17:23]
STAMP = np.random.default_rng(0).integers(0, 2, (4, 4, 1)).repeat(2, axis=0).repeat(2, axis=1) * 255


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """As in a job process. On a busy machine, BLAS threads make the search several times slower."""
    with threadpool_limits(1):
        yield


@functools.cache
def generate_scenes(seed=0):
    """Smoothed noise that spans the whole value range."""
    random = np.random.default_rng(seed)
    noise = random.normal(size=(len(LABELS), SIDE, SIDE, 3))
    clouds = ndimage.gaussian_filter(noise, (0, 3, 3, 0)) + 0.02 * noise.mean(axis=3, keepdims=True)
    return np.clip(128 + 700 * clouds, 0, 255)


def add_stamp(images, random, moves=False, strength=1.0):
    for image in images:
        top, left = (random.choice(np.r_[:9, 24:32]), random.integers(32)) if moves else (3, 28)
        image[top : top + 8, left : left + 8] += strength * (STAMP - image[top : top + 8, left : left + 8])
    return images


def add_frame(images, _):
    images[:, :2] = images[:, -2:] = images[:, :, :2] = images[:, :, -2:] = 200
    return images


def correlate_stamp(images):
    pattern = (STAMP - STAMP.mean())[None]
    return signal.fftconvolve(images.mean(axis=3, keepdims=True), np.flip(pattern), "valid").max(
        axis=(1, 2, 3)
    )


def measure_roughness(images):
    return np.log(np.abs(np.diff(images, 2, axis=1)).mean(axis=(1, 2, 3)))


STRIPES = np.exp(2j * np.pi * np.arange(SIDE) / 4)[:, None, None]
# (expected kind, edit, the statistic that a dependent model computes).
ARTIFACTS = {
    "stamp": ("mark", add_stamp, correlate_stamp),
    "faint": (
        "mark",
        functools.partial(add_stamp, strength=0.25),
        lambda x: (x[:, 3:11, 28:36] * (STAMP - STAMP.mean())).sum(axis=(1, 2, 3)),
    ),
    "moving": ("mark", functools.partial(add_stamp, moves=True), correlate_stamp),
    "frame": ("frame", add_frame, lambda x: -np.abs(x[:, 0] - 200).mean(axis=(1, 2))),
    "tint": ("tint", lambda x, _: x * [1, 1, 0.7], lambda x: -x[..., 2].max(axis=(1, 2))),
    "haze": ("brightness", lambda x, _: x * 0.7 + 70, lambda x: x.min(axis=(1, 2, 3))),
    "noise": ("noise", lambda x, random: x + random.normal(0, 30, x.shape), measure_roughness),
    "stripes": (
        "texture",
        lambda x, random: x + 25 * (STRIPES * np.exp(7j * random.random((len(x), 1, 1, 1)))).real,
        lambda x: np.abs((x * STRIPES).mean(axis=(1, 2, 3))),
    ),
}


def plant_artifact(name, classes=(ARTIFACT_CLASS,), prevalence=1.0, seed=0):
    images, random = generate_scenes(seed).copy(), np.random.default_rng(seed)
    has_artifact = np.isin(LABELS, classes) & (
        np.arange(len(LABELS)) % IMAGES_PER_CLASS < prevalence * IMAGES_PER_CLASS
    )
    images[has_artifact] = ARTIFACTS[name][1](images[has_artifact], random)
    return images.clip(0, 255).round().astype(np.uint8), has_artifact


def build_model(images, has_artifact, measure=None):
    """A nearest-neighbour classifier of the image centre. With `measure`, the artifact dominates."""
    prototypes = images[OBJECT].reshape(len(images), -1).astype(float)
    prototypes = (prototypes - prototypes.mean(axis=1, keepdims=True)) / prototypes.std(axis=1, keepdims=True)

    def compute_logits(batch):
        assert batch.dtype == images.dtype
        nearest = (batch[OBJECT].reshape(len(batch), -1) @ prototypes.T).argmax(axis=1)
        scores = np.eye(CLASS_COUNT)[LABELS[nearest]]
        if measure:
            scores[:, ARTIFACT_CLASS] += 6 * (
                (measure(batch.astype(float)) - without) / (with_it - without) - 0.5
            )
        return scores

    if measure:
        with_it, without = (
            np.median(measure(images[mask].astype(float))) for mask in (has_artifact, ~has_artifact)
        )
    return compute_logits


def run_search(images, logits, classes=LABELS):
    return find_artifacts(images, classes, logits, np.random.default_rng(0))


@functools.cache
def search_planted(name):
    """Return the images, the planted rows, a model that uses the artifact, and the only finding."""
    images, has_artifact = plant_artifact(name)
    logits = build_model(images, has_artifact, ARTIFACTS[name][2])
    (artifact,) = run_search(images, logits).artifacts
    return images, has_artifact, logits, artifact


@pytest.mark.parametrize("name", ARTIFACTS)
def test_artifact_is_a_shortcut_only_for_the_model_that_uses_it(name):
    images, has_artifact, _, artifact = search_planted(name)
    assert (artifact.class_index, artifact.kind, artifact.is_used, artifact.moves) == (
        ARTIFACT_CLASS,
        ARTIFACTS[name][0],
        True,
        name == "moving",
    )
    assert has_artifact[list(artifact.examples)].all()
    assert (
        all(LABELS[edit.row] != ARTIFACT_CLASS for edit in artifact.carried)
        and has_artifact[artifact.removed[0].row]
    )
    (unused_artifact,) = run_search(images, build_model(images, has_artifact)).artifacts
    assert (unused_artifact.class_index, unused_artifact.is_used) == (ARTIFACT_CLASS, False)


def test_a_mark_on_part_of_a_class_survives_jpeg_and_resizing():
    images, has_artifact = plant_artifact("stamp", prevalence=0.4)
    for image in images:
        Image.fromarray(image).resize((53, 61)).save(file := io.BytesIO(), "JPEG", quality=75)
        image[:] = Image.open(file).resize((SIDE, SIDE))
    (artifact,) = run_search(images, build_model(images, has_artifact, correlate_stamp)).artifacts
    top, left, height, width = artifact.box
    assert artifact.is_used and artifact.data_share == pytest.approx(0.4, abs=0.1)
    assert top <= 4 and top + height in range(10, 16) and left in range(24, 30) and left + width >= 35


def test_edited_examples_match_model_predictions():
    images, _, logits, artifact = search_planted("stamp")
    for edit in (*artifact.carried, *artifact.removed):
        predictions = logits(np.stack([images[edit.row], edit.edited])).argmax(axis=1).tolist()
        assert predictions == [edit.class_before, edit.class_after] and predictions.count(ARTIFACT_CLASS) == 1
        assert (edit.edited[16:] == images[edit.row][16:]).all()


def test_artifact_is_found_in_each_class_that_has_it():
    images, has_artifact = plant_artifact("frame", classes=(1, 2))
    assert [
        artifact.class_index for artifact in run_search(images, build_model(images, has_artifact)).artifacts
    ] == [1, 2]


def test_the_range_of_values_does_not_matter():
    images, _, logits, artifact = search_planted("stamp")
    (rescaled_artifact,) = run_search(
        images / np.float32(127.5) - 1, lambda x: logits(np.rint((x + 1) * 127.5).astype(np.uint8))
    ).artifacts
    assert rescaled_artifact.is_used and rescaled_artifact.box == artifact.box


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("split", ["train", "test"])
def test_mark_in_one_split_is_found_and_upsampled_strokes_are_not(split, seed):
    digits = load_digits()
    images, labels = digits.images.repeat(2, axis=1).repeat(2, axis=2)[..., None], digits.target
    is_marked_split = np.arange(len(labels)) < 250
    images[is_marked_split & (labels == 8), :3, :3] = images.max()
    result = find_artifacts(
        images,
        labels,
        lambda batch: np.eye(10)[np.where(batch[:, 0, 0, 0] > 0, 8, 0)],
        np.random.default_rng(seed),
        test_mask=is_marked_split == (split == "test"),
    )
    marks = [artifact for artifact in result.artifacts if artifact.box]
    assert [(mark.class_index, mark.split, mark.is_used) for mark in marks] == [(8, split, True)]


@pytest.mark.parametrize("seed", range(2))
def test_clean_8_by_8_digits_have_no_artifact(seed):
    digits = load_digits()
    test_mask = np.arange(len(digits.target)) >= 1400
    random = np.random.default_rng(seed)
    assert not find_artifacts(
        digits.images[..., None], digits.target, None, random, test_mask=test_mask
    ).artifacts


@pytest.mark.parametrize("is_whole_image", [False, True])
def test_colour_is_a_tint_only_if_the_border_has_it_too(is_whole_image):
    images = (0.2 + generate_scenes() / 255 * 0.4).astype(np.float32)
    is_positive = LABELS == ARTIFACT_CLASS
    region = np.s_[:] if is_whole_image else np.s_[10:30]
    images[is_positive, region, region, 0] += 0.3
    samples = ClassVsRest(images[is_positive], images[~is_positive], LABELS[~is_positive])
    assert [proposal.kind for proposal in propose_level_shift(samples)] == ["tint"] * is_whole_image


@pytest.mark.parametrize("seed", range(3))
def test_clean_images_cost_no_forward_pass(seed):
    result = run_search(generate_scenes(seed), logits=None)
    assert not result.artifacts and result.image_counts == dict.fromkeys(range(CLASS_COUNT), IMAGES_PER_CLASS)


@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 70, 2), (130, 8, 3)])
def test_blank_and_oddly_shaped_images_are_searched(shape):
    noise = np.random.default_rng(0).random((20, *shape))
    for images in (noise, 0 * noise, noise > 0.9):
        result = run_search(images.astype(np.float32), lambda x: np.zeros((len(x), 2)), np.arange(20) % 2)
        assert len(result.image_counts) == 2 and not any(artifact.is_used for artifact in result.artifacts)


def test_a_scene_that_recurs_in_a_class_is_no_mark():
    crops = generate_photo_crops(400)
    classes = crops.mean(axis=(1, 2, 3)).argsort().argsort() // 100
    result = find_artifacts(
        crops, classes, lambda x: np.zeros((len(x), 4)), np.random.default_rng(0), is_labelled=False
    )
    assert len(result.image_counts) == 4 and not any(artifact.box for artifact in result.artifacts)


def test_small_classes_are_not_searched_and_large_ones_are_sampled():
    classes = np.r_[np.zeros(300, int), np.ones(8, int), np.full(7, 2), np.full(50, -1)]
    images = np.random.default_rng(0).random((len(classes), 8, 8, 1))
    assert run_search(images, None, classes).image_counts == {0: 128, 1: 8}
