"""The artifact search's optimized array functions, against reference implementations."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from whyserve_explainers.findings.artifacts.arrays import apply_max_filter, compute_quantiles
from whyserve_explainers.findings.artifacts.patches import Patches


@settings(max_examples=25)
@given(st.integers(0, 1000), st.lists(st.integers(1, 9), min_size=3, max_size=3), st.floats(0, 1))
def test_quantiles_and_local_maxima_are_numpys_and_scipys(seed, shape, share):
    values = np.random.default_rng(seed).random(shape, np.float32)
    assert np.allclose(
        compute_quantiles(values, [0, share, 1]), np.quantile(values, [0, share, 1], axis=0), atol=1e-6
    )
    assert np.array_equal(apply_max_filter(values), ndimage.maximum_filter(values, (1, 3, 3)))


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.integers(8, 14), st.integers(8, 14), st.sampled_from([1, 3]))
def test_template_matching_is_invariant_to_brightness(seed, height, width, channels):
    random = np.random.default_rng(seed)
    images = random.random((3, height, width, channels), np.float32)
    row, column = random.integers(2, height - 2), random.integers(2, width - 2)
    patch = np.moveaxis(images[1, row - 2 : row + 3, column - 2 : column + 3], -1, 0).ravel()
    distances, positions = Patches(images + 0.3, 5, normalize_contrast=False).match_template(
        patch - patch.mean()
    )
    assert positions[1].tolist() == [row, column]
    assert distances[1] < 0.1 and min(distances[0], distances[2]) > 0.4
