"""Small images of a patch, the object, in one of two varied settings."""

import numpy as np

from tests.support.photo_models import SIDE


def create_scenes(objects, settings, seed=0):
    """Both arguments are [images] of 0 for red or 1 for green. A setting of None is a white backdrop."""
    random = np.random.default_rng(seed)
    images = np.full((len(objects), SIDE, SIDE, 3), 255, np.uint8)
    for image, channel, setting in zip(images, objects, settings, strict=True):
        if setting is not None:
            blocks = random.integers(0, 256, (SIDE // 4, SIDE // 4, 3))
            is_typical = random.random(blocks.shape[:2]) < random.uniform(0.5, 0.8)
            low, high = np.sort(blocks[is_typical, :2]).T
            blocks[is_typical, setting], blocks[is_typical, 1 - setting] = high, low
            blocks[2:6:3, 2:6] = 255 * np.indices((2, 2, 2)).reshape(3, 2, 4).transpose(1, 2, 0)  # No tint.
            image[:] = blocks.repeat(4, axis=0).repeat(4, axis=1)
        top, left = random.integers(5, SIDE - 11, 2)
        image[top : top + 6, left : left + 6] = 255 * np.eye(3)[channel]
    return images


def assign_settings(labels, counterexample_step):
    """Return each label as its setting, but the other setting for every `counterexample_step`th row."""
    return labels ^ (np.arange(len(labels)) % counterexample_step == 0)
