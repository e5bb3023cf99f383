"""Each rule's map and synthetic images, with the image paper's two metrics of them (Eq. 6 and Table 5)."""

import math
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import Progress, iter_batches
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.features.maps import compute_rule_map, normalize_range, sample_images
from whyserve_explainers.features.statistics import Feature
from whyserve_explainers.network.decision import get_top_class
from whyserve_explainers.network.dense import forward
from whyserve_explainers.rules.ruleset import Ruleset
from whyserve_explainers.rules.sample import FeatureSample

REPORTED_SAMPLE_COUNT = 4
_DISTANCE_VALUES = 1 << 19  # Bounds the pixel values that each rule's map is compared with.


@dataclass(frozen=True)
class RuleImages:
    map: np.ndarray
    samples: np.ndarray
    sample_fidelity: float
    map_distance: float


def generate_rule_images(
    model: SplitModel,
    data: Data,
    sample: FeatureSample,
    ruleset: Ruleset,
    features: tuple[Feature, ...],
    random: np.random.Generator,
    progress: Progress,
) -> dict[int, RuleImages]:
    """Return the images by rule index. The default rule has none, nor has any rule if maps are missing."""
    if not features or any(feature.correlation is None for feature in features):
        return {}
    units, maps = ruleset.units, np.array([feature.correlation for feature in features])
    real_count = max(_DISTANCE_VALUES // math.prod(data.inputs.shape[1:]), 16)
    real_images = data.inputs[np.sort(sample.rows[:real_count])]
    is_8_bit = real_images.dtype == np.uint8
    black, white = (0, 255) if is_8_bit else (float(real_images.min()), float(real_images.max()))
    scaled = (real_images.astype(np.float32) - black) / (white - black or 1)
    # Each synthetic image costs a forward pass, so their number scales with the sample.
    per_rule = int(np.clip(len(sample.rows) // 6 // len(ruleset.rules), 16, 200))

    results = {}
    for index, rule in enumerate(ruleset.rules):
        progress("Rendering the rules", index / len(ruleset.rules))
        if rule.is_default:
            continue
        samples, agreement_count = real_images[:0], 0
        for batch in iter_batches(np.arange(per_rule), model.get_row_size(data)):
            generated = black + (white - black) * sample_images(rule, units, maps, len(batch), random)
            images = (np.rint(generated) if is_8_bit else generated).astype(real_images.dtype)
            classes = get_top_class(forward(model.head, model.features(images)))
            agreement_count += int(np.sum(classes == rule.class_index))
            samples = np.concatenate([samples, images[: REPORTED_SAMPLE_COUNT - len(samples)]])
        rule_map = compute_rule_map(rule, dict(zip(units, maps, strict=True)))
        distance = float(np.abs(scaled - normalize_range(rule_map[None])).mean())
        results[index] = RuleImages(rule_map, samples, agreement_count / per_rule, distance)
    return results
