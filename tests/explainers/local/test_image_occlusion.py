"""Occlusion maps against a slow reference that edits one window at a time."""

import itertools

import numpy as np
import pytest

from whyserve_explainers.local.image_occlusion import (
    build_masks,
    compute_occlusion_map,
    generate_occluded_images,
)


def compute_map(image, compute_score):
    masks = build_masks(*image.shape[:2])
    batches = generate_occluded_images(image, np.array_split(masks, 7))
    scores = [compute_score(occluded) for batch in batches for occluded in batch]
    return compute_occlusion_map(masks, np.array(scores, float))


def compute_reference_map(image, compute_score):
    cell_height, cell_width = image.shape[0] // 8, image.shape[1] // 8
    blank, effects = np.zeros_like(image) + image.mean((0, 1)), {}
    for row, column in itertools.product(range(7), repeat=2):
        rows = slice(row * cell_height, (row + 2) * cell_height)
        window = rows, slice(column * cell_width, (column + 2) * cell_width)
        occluded, restored = image.copy(), blank.copy()
        occluded[window], restored[window] = blank[window], image[window]
        drop = compute_score(image) - compute_score(occluded)
        gain = compute_score(restored) - compute_score(blank)
        for cell in itertools.product((row, row + 1), (column, column + 1)):
            effects.setdefault(cell, []).append((drop + gain) / 2)
    return [[np.mean(effects[row, column]) for column in range(8)] for row in range(8)]


@pytest.mark.parametrize("seed", range(8))
def test_the_map_equals_the_reference(seed):
    generator = np.random.default_rng(seed)
    image = generator.normal(size=(*generator.integers(1, 4, 2) * 8, generator.choice([1, 3])))
    weights = generator.normal(size=(5, image.size))

    def compute_score(occluded):
        return np.tanh(weights @ occluded.ravel() / 8).prod()

    expected = compute_reference_map(image, compute_score)
    np.testing.assert_allclose(compute_map(image, compute_score), expected, atol=1e-6)


def test_redundant_evidence_is_found_and_other_regions_get_zero():
    image, cells = np.zeros((8, 8, 1)), [(1, 1), (2, 6), (6, 3)]
    image[*np.transpose(cells)] = 1
    values = compute_map(image, lambda occluded: occluded.max() > 0.5)
    assert [values[cell] for cell in cells] == [0.5] * 3
    distances = np.abs(np.indices((8, 8)).T[..., None, :] - cells).max(axis=-1).min(axis=-1).T
    assert not values[distances > 1].any()


@pytest.mark.parametrize("shape", [(1, 2, 3), (3, 50, 1), (30, 9, 3), (224, 224, 3)])
def test_any_size_takes_at_most_100_masks(shape):
    image = np.zeros(shape, np.uint8)
    image[-1, -1] = 255
    values = compute_map(image, lambda occluded: occluded[-1, -1, 0])
    assert values.shape == tuple(np.minimum(shape[:2], 8)) and values.argmax() == values.size - 1
    assert len(build_masks(*shape[:2])) <= 100
