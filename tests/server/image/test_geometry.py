"""Maps lie on the evidence, whatever the graph does to the positions of its pixels and tokens."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tests.support.photo_models import encode_image
from whyserve.v1.audit_pb2 import HEAT_MAP_METHOD_GRADIENT, HEAT_MAP_METHOD_OCCLUSION
from whyserve.v1.dataset_pb2 import Dataset, ImageSettings
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.graph.feature_maps import FeatureMapCandidates, find_bottlenecks
from whyserve_server.image.concept_maps import compute_concept_maps
from whyserve_server.image.feature_map_search import FeatureMapSearch
from whyserve_server.image.geometry import AxisGeometry
from whyserve_server.image.methods.table import explain_pixels
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.modality.image import ImageModality
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.audit.subjects.images import locate_concept

HEIGHT, WIDTH, MARKER_SIZE = 48, 64, 8
MARKER_CORNERS = ((8, 40), (32, 16))
COLOR_KERNEL = np.float32([[1, -1], [0, 0], [-1, 1]])  # RGB to (red - blue, blue - red).
PERMUTATION = np.random.default_rng(0).permutation(HEIGHT * WIDTH)


def convolve(images, size=4, stride=4):
    kernel = np.tile(COLOR_KERNEL, (size, size, images.shape[-1] // 3, 1))
    return tf.nn.relu(tf.nn.conv2d(images, kernel / (kernel.size // 6), stride, "VALID"))


def pool(images, **window):
    return tf.reduce_mean(convolve(images, **window), (1, 2))


def apply_attention(images, prefix_count, suffix_count, reorder=lambda tokens: tokens, outlier_gain=0):
    """Uniform attention, read at the first extra token."""
    tokens = reorder(tf.reshape(convolve(images), [tf.shape(images)[0], -1, 2]))
    extra = tf.zeros([tf.shape(images)[0], 32, 2])
    tokens = tf.concat([extra[:, :prefix_count], tokens, extra[:, :suffix_count]], 1)
    if outlier_gain:
        tokens += tf.one_hot(100, 193, float(outlier_gain))[:, None] * tf.reduce_mean(tokens, 1, True)
    for _ in range(3):
        tokens += tf.nn.softmax(tf.matmul(tokens, tokens * 0, transpose_b=True)) @ tokens
    return tokens[:, 0 if prefix_count else -1]


def shuffle_pixels(images):
    return tf.reshape(
        tf.gather(tf.reshape(images, [-1, HEIGHT * WIDTH, 3]), PERMUTATION, axis=1), tf.shape(images)
    )


def pad(images, mode="CONSTANT"):
    return tf.pad(images, [[0, 0], [22, 2], [0, 16], [0, 0]], mode)


NETWORKS = {
    "padded": lambda x: pool(pad(x)),
    "reflected": lambda x: pool(tf.pad(x, [[0, 0], [8, 0], [0, 12], [0, 0]], "REFLECT")),
    "padded_resize": lambda x: pool(tf.image.resize_with_pad(x, 96, 48)),
    "cropped_resize": lambda x: pool(tf.image.resize(x[:, 6:42, 14:], (64, 64))),
    "strided": lambda x: pool(x[:, 1::2, ::2]),
    "space_to_depth": lambda x: pool(tf.concat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1)),
    "flipped": lambda x: pool(x[:, ::-1, ::-1]),
    "rotated": lambda x: pool(tf.image.rot90(x)),
    "rolled": lambda x: pool(tf.roll(x, (24, -10), (1, 2))),
    "flipped_features": lambda x: tf.reduce_mean(convolve(x)[:, :, ::-1], (1, 2)),
    "channels_first_features": lambda x: tf.reduce_mean(tf.transpose(convolve(x), (0, 3, 2, 1)), (2, 3)),
    "overlapping_windows": lambda x: pool(tf.pad(x, [[0, 0], [8, 0], [8, 0], [0, 0]]), size=9),
    "shuffled_pixels": lambda x: pool(shuffle_pixels(x)),
    "stacked_halves": lambda x: pool(tf.concat(tf.split(x, 2, axis=2), -1)),
    "stacked_mirror": lambda x: pool(tf.concat([x, x[:, :, ::-1]], -1)),
    "register_tokens": lambda x: apply_attention(x, 1, 4),
    "class_token_last": lambda x: apply_attention(x, 0, 1),
    "many_prefix_tokens": lambda x: apply_attention(x, 32, 0),
    "padded_tokens": lambda x: apply_attention(pad(x), 2, 3),
    "transposed_tokens": lambda x: apply_attention(tf.transpose(x, (0, 2, 1, 3)), 1, 0),
    "shuffled_tokens": lambda x: apply_attention(
        x, 1, 0, lambda t: tf.gather(t, PERMUTATION[PERMUTATION < 192], axis=1)
    ),
}
PIXEL_FALLBACKS = {"shuffled_pixels", "stacked_halves", "stacked_mirror"}


def load_network(directory, network, shape=(None, HEIGHT, WIDTH, 3), dtype=tf.float32):
    def serve(images):
        return {"scores": tf.nn.softmax(network(images) @ (np.eye(2, dtype=np.float32) / 10))}

    function = tf.function(serve, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype))
    tf.saved_model.save(tf.Module(), str(directory / "1"), function)
    config = "" if dtype == tf.string else "[image]\npixels = [0, 255]\n"
    (directory / "whyserve.toml").write_text('classes = ["red", "blue"]\n' + config)
    return require_image_model(load_model("model", 1, directory / "1"))


def create_image(corner, size=(HEIGHT, WIDTH)):
    image = np.full((1, *size, 3), 100, np.uint8)
    image[0, corner[0] : corner[0] + MARKER_SIZE, corner[1] : corner[1] + MARKER_SIZE] = (255, 0, 0)
    return image


def compute_heat_map(model, preprocessor, pixels):
    return explain_pixels(ModelRunner(model, preprocessor), pixels, 0, method=HEAT_MAP_METHOD_GRADIENT)[
        0
    ].values


def assert_on_marker(values, corner, size=(HEIGHT, WIDTH)):
    """The centroid is within 1.5 pixels of the marker's center, and the map is not spread around it."""
    weights = (values - values.max() / 4).clip(min=0).ravel()
    positions = (np.indices(values.shape).reshape(2, -1).T + 0.5) / values.shape * size
    offsets = positions - np.add(corner, MARKER_SIZE / 2)
    assert np.average(offsets, axis=0, weights=weights) == pytest.approx([0, 0], abs=1.5)
    assert np.average(np.abs(offsets).max(axis=1), weights=weights) < MARKER_SIZE


@pytest.mark.parametrize("name", NETWORKS)
def test_heat_maps_and_concept_maps_lie_on_the_marker(tmp_path, name):
    model = load_network(tmp_path, NETWORKS[name])
    preprocessor = create_image_preprocessor(model)
    assert (model.relevance.get_class_pass(preprocessor).geometry is None) == (name in PIXEL_FALLBACKS)
    runner = ModelRunner(model, preprocessor)
    for corner in MARKER_CORNERS:
        image = create_image(corner)
        assert_on_marker(compute_heat_map(model, preprocessor, image), corner)
        assert_on_marker(
            compute_concept_maps(runner, model.get_layer(), image, np.float32([[1, -1]]))[0, 0], corner
        )


@pytest.mark.parametrize("name", ["padded", "rotated", "rolled", "shuffled_pixels"])
def test_a_concept_crop_is_centered_on_the_marker(tmp_path, name):
    model, image = load_network(tmp_path, NETWORKS[name]), create_image((8, 40))
    dataset = SimpleNamespace(
        info=Dataset(), shape=image.shape[1:], dtype=image.dtype, manifest={"value_range": (0, 255)}
    )
    modality, layer = ImageModality(model, dataset, ImageSettings(), None), model.get_layer()
    modality.rows = image
    cells = modality.runner.run(image, Outputs(layer=layer.name, cells=True)).cells
    activations = modality.arrange_cells(layer, cells)[0, ..., 0]
    position = (np.argwhere(activations > activations.max() / 4).mean(axis=0) + 0.5) / activations.shape
    concept = SimpleNamespace(rows=(0,), positions=position[None], weights=np.float32([1, -1]))
    (center,) = locate_concept(modality, layer, concept)
    assert center * (HEIGHT, WIDTH) == pytest.approx([12, 44], abs=2)


def test_a_high_norm_token_does_not_move_the_map_to_the_embeddings(tmp_path):
    model = load_network(tmp_path, lambda x: apply_attention(x, 1, 0, outlier_gain=10_000))
    search = FeatureMapSearch(model.graph, FeatureMapCandidates(model.graph))
    preprocessor = create_image_preprocessor(model)
    tensor, geometry = search.select_layer(find_bottlenecks(model.graph, model.graph.output), preprocessor)
    assert tensor.op.type == "AddV2" and search.get_geometry(tensor, preprocessor) is None
    assert np.array_equal(geometry.cell_indices, np.arange(1, 193).reshape(12, 16))


def test_each_image_size_has_its_own_geometry(tmp_path):
    model = load_network(tmp_path, lambda x: pool(tf.image.resize_with_pad(x, 64, 64)), (None, None, None, 3))
    for size in ((32, 96), (80, 40), (32, 96)):
        preprocessor = create_image_preprocessor(model, None, (*size, 3))
        assert_on_marker(compute_heat_map(model, preprocessor, create_image((16, 24), size)), (16, 24), size)


@pytest.mark.parametrize(
    ("network", "shape", "dtype"),
    [
        (lambda x: pool(pad(tf.transpose(x[..., ::-1], (0, 2, 3, 1)))), (None, 3, HEIGHT, WIDTH), tf.float32),
        (lambda x: pool(tf.cast(x[:, ::-1], tf.float32)), (3, HEIGHT, WIDTH, 3), tf.uint8),
        (
            lambda x: tf.reduce_mean(tf.cast(x[:, ::-1], tf.float32), (1, 2)) @ COLOR_KERNEL,
            (None, HEIGHT, WIDTH, 3),
            tf.uint8,
        ),
    ],
    ids=["channels_first", "fixed_batch_of_integers", "integers_without_feature_map"],
)
def test_other_input_types_are_measured(tmp_path, network, shape, dtype):
    model = load_network(tmp_path, network, shape, dtype)
    assert_on_marker(
        compute_heat_map(model, create_image_preprocessor(model), create_image((8, 40))), (8, 40)
    )


def test_a_model_that_decodes_files_is_measured(tmp_path):
    def classify_resized_file(content):
        images = tf.image.resize(tf.io.decode_png(content, 3)[None], (HEIGHT, WIDTH))
        return pool(pad(images[:, :, ::-1]))

    model = load_network(tmp_path, classify_resized_file, (), tf.string)
    preprocessor = create_image_preprocessor(model).with_file_reader(10**6)
    pixels = preprocessor.to_pixels([encode_image(create_image((8, 40))[0])])
    assert_on_marker(compute_heat_map(model, preprocessor, pixels), (8, 40))


def test_occlusion_is_used_where_no_geometry_passes_the_check(tmp_path):
    model = load_network(tmp_path, lambda x: pool(tf.cast(shuffle_pixels(x), tf.float32)), dtype=tf.uint8)
    heat_map, result = explain_pixels(
        ModelRunner(model, create_image_preprocessor(model)), create_image((8, 40)), 0
    )
    assert "passed the check of which pixels" in heat_map.notes[0]
    assert heat_map.method == HEAT_MAP_METHOD_OCCLUSION
    peak = np.unravel_index(heat_map.values.argmax(), heat_map.values.shape)
    assert np.add(peak, 0.5) / heat_map.values.shape * (HEIGHT, WIDTH) == pytest.approx([12, 44], abs=4)
    assert result.probabilities.argmax() == 0


@pytest.mark.parametrize("seed", range(20))
def test_resampling_keeps_the_total_and_the_centers(seed):
    generator = np.random.default_rng(seed)
    spacing = generator.uniform(0.005, 0.2)
    centers = np.arange(generator.uniform(spacing, 2 * spacing), 1 - spacing, spacing)
    matrix = AxisGeometry(centers, spacing).resampling_matrix
    np.testing.assert_allclose(matrix.sum(axis=0), 1, atol=1e-5)
    np.testing.assert_allclose(
        (np.arange(len(matrix)) + 0.5) / len(matrix) @ matrix, centers, atol=spacing / 6
    )
