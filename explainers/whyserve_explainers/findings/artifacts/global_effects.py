"""Proposes whole-image artifacts, such as those of a camera, a scanner or a filter.

Each score is measured where the object has least influence: in the darkest, brightest or flattest part of an
image. A mean colour would measure the object itself. Each score is divided by a tuned scale, about twice the
widest gap between clean classes of digits, letters, clothes and flowers.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft, ndimage

from whyserve_explainers.findings.artifacts.arrays import apply_max_filter, compute_quantiles
from whyserve_explainers.findings.artifacts.proposal import (
    HIGH_PREVALENCE,
    MIN_PREVALENCE,
    TOLERANCE,
    ClassVsRest,
    Kind,
    Proposal,
    Separation,
    compute_gaps,
    is_near,
    separate_scores,
    to_grayscale,
)

Edit = Callable[[np.ndarray], np.ndarray]

_MIN_FILTERED_SIDE = 16  # In a smaller image, an object alone can leave no empty 3 by 3 window.
_MIN_BORDER_CAST = 0.3  # Relative to the cast that a tint predicts: near 1 for a tint, near 0 for an object.


def _select_best_separation(
    samples: ClassVsRest, positives: np.ndarray, negatives: np.ndarray, prevalence: float = MIN_PREVALENCE
) -> Separation:
    """Given scores [images, measures], return the separation by the strongest measure."""
    # An object that fills the image leaves no background or edge to measure.
    for foreground in samples.common_colours[1:]:
        is_filled = is_near(samples.positives, foreground).mean(axis=(1, 2)) >= HIGH_PREVALENCE
        positives = np.where(is_filled[:, None], np.median(negatives, axis=0), positives)
    if not samples.is_labelled:
        # A model groups images by appearance, so a predicted class may be the darkest or the bluest. The gap
        # must then also exceed the spread of the negatives.
        spread = 1 + np.ptp(np.quantile(negatives, [0.1, 0.9], axis=0), axis=0)
        positives, negatives = positives / spread, negatives / spread
    best = compute_gaps(samples, positives, negatives, prevalence)[0].argmax()
    return separate_scores(samples, positives[:, best], negatives[:, best], prevalence)


def _build_proposal(
    kind: Kind, samples: ClassVsRest, separation: Separation, insert_artifact: Edit, remove_artifact: Edit
) -> Proposal:
    return Proposal(
        kind,
        separation.artifact_indices,
        separation.clean_indices,
        insert_artifact,
        lambda images: remove_artifact(samples.positives[images]),
        remove_artifact,
    )


def _compute_image_quantiles(images: np.ndarray, level: float) -> np.ndarray:
    """Return the `level` quantile of each image's values, as [images, 1]."""
    return compute_quantiles(images.reshape(len(images), -1).T, [level]).T


def propose_level_shift(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose a shifted black level or white level in any channel."""
    positives, negatives = (
        _compute_channel_extremes(samples.positives),
        _compute_channel_extremes(samples.negatives),
    )

    baseline = np.median(negatives, axis=0)

    def compute_offsets(extremes: np.ndarray) -> np.ndarray:
        deviations = extremes - baseline
        casts = (deviations - deviations.mean(axis=2, keepdims=True)).reshape(len(extremes), -1)
        return np.maximum(np.hstack([deviations[:, 0], -deviations[:, 1], casts, -casts]), 0)

    separation = _select_best_separation(
        samples,
        compute_offsets(positives) / (0.7 * TOLERANCE),
        compute_offsets(negatives) / (0.7 * TOLERANCE),
        HIGH_PREVALENCE,
    )
    # A subset is scored on a log scale, as every class has a few outlier photos.
    if not separation.is_artifact:
        separation = _select_best_separation(
            samples,
            *(np.log(compute_offsets(extremes) + TOLERANCE) / 0.55 for extremes in (positives, negatives)),
        )
    if not separation.is_artifact:
        return
    with_artifact, clean = (
        np.median(positives[separation.artifact_indices], axis=0),
        np.median(negatives[separation.clean_indices], axis=0),
    )

    def build_linear_map(source: np.ndarray, target: np.ndarray) -> Edit:
        gain = (target[1] - target[0]) / np.maximum(source[1] - source[0], TOLERANCE)
        return lambda images: (images - source[0]) * gain + target[0]

    change = with_artifact - clean
    kind: Kind = "tint" if np.ptp(change, axis=1).max() > np.abs(change).max() / 2 else "brightness"
    insert_artifact = build_linear_map(clean, with_artifact)
    if kind != "tint" or not _is_object_colour(samples, separation, insert_artifact):
        yield _build_proposal(
            kind, samples, separation, insert_artifact, build_linear_map(with_artifact, clean)
        )


def _is_object_colour(samples: ClassVsRest, separation: Separation, insert_artifact: Edit) -> bool:
    """Whether the border lacks the colour cast that a tint of the whole image would give it."""
    is_border = np.ones(samples.positives.shape[1:3], bool)
    width = max(min(is_border.shape) // 8, 1)
    is_border[width:-width, width:-width] = False
    with_artifact, clean = (
        np.median(_compute_channel_extremes(images[:, is_border])[indices], axis=0)
        for images, indices in (
            (samples.positives, separation.artifact_indices),
            (samples.negatives, separation.clean_indices),
        )
    )
    expected, observed = (
        (change - change.mean(axis=1, keepdims=True)).ravel()
        for change in (insert_artifact(clean) - clean, with_artifact - clean)
    )
    # A gain leaves a black border unchanged, so that border is no evidence.
    is_cast_expected = np.abs(expected).max() > TOLERANCE
    return bool(is_cast_expected and observed @ expected < _MIN_BORDER_CAST * (expected @ expected))


def _compute_channel_extremes(images: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum as [images, 2, channels], ignoring 0.1% of JPEG outliers."""
    values = np.sort(np.moveaxis(images, -1, 1).reshape(len(images), images.shape[-1], -1))
    outlier_count = values.shape[-1] // 1000
    return np.stack([values[..., outlier_count], values[..., -1 - outlier_count]], axis=1)


def propose_desaturation(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose grey, sepia or faded images among colourful ones: their colours are nearly collinear."""
    if samples.positives.shape[-1] != 3:
        return
    (positives, positive_axes), (negatives, _) = (
        _compute_colour_spread(samples.positives),
        _compute_colour_spread(samples.negatives),
    )
    separation = _select_best_separation(
        samples, *(-np.log(spread[:, None] + TOLERANCE / 5) / 0.4 for spread in (positives, negatives))
    )
    if not separation.is_artifact:
        return
    saturation = np.median(positives[separation.artifact_indices]) / np.median(
        negatives[separation.clean_indices]
    )
    hue = np.abs(positive_axes[separation.artifact_indices]).mean(axis=0)

    def insert_artifact(images: np.ndarray) -> np.ndarray:
        return saturation * images + (1 - saturation) * to_grayscale(images)[..., None] * hue / hue.mean()

    def remove_artifact(images: np.ndarray) -> np.ndarray:
        grayscale = to_grayscale(images)[..., None]
        # A higher gain would only amplify noise.
        return grayscale + (images - grayscale * hue / hue.mean()) / max(saturation, 0.2)

    yield _build_proposal("tint", samples, separation, insert_artifact, remove_artifact)


def _compute_colour_spread(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's colour deviation from its first principal axis, and that axis."""
    variances, axes = np.linalg.eigh([np.cov(image[::2, ::2].reshape(-1, 3).T) for image in images])
    return np.sqrt(np.abs(variances[:, 1])), axes[:, :, 2]


def propose_background(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose a different background where the negatives have a uniform one."""
    if not samples.common_colours:
        return
    distance, (outside, occupancy) = (
        functools.partial(_compute_background_distance, samples),
        _find_border_region(samples),
    )
    # One or two negative classes may leave a region empty that a third would fill.
    is_outside_known = occupancy <= 0.05 and len(set(samples.negative_classes)) > 2

    def score_emptiest_region(images: np.ndarray) -> np.ndarray:
        distances = distance(images)
        if min(distances.shape[1:]) >= _MIN_FILTERED_SIDE:
            distances = apply_max_filter(distances)
        level = _compute_image_quantiles(distances, 0.02)
        # A distance above 0.5 means that the object fills the image.
        return np.where(level > 0.5, 0, level) / (0.6 * TOLERANCE)

    def score_border_region(images: np.ndarray) -> np.ndarray:
        return _compute_image_quantiles(distance(images)[:, outside], 0.75) / (0.6 * TOLERANCE)

    separation = _select_best_separation(
        samples, score_emptiest_region(samples.positives), score_emptiest_region(samples.negatives)
    )
    # Some positive objects may extend where no negative does, so require a high prevalence.
    if not separation.is_artifact and is_outside_known:
        separation = _select_best_separation(
            samples,
            score_border_region(samples.positives),
            score_border_region(samples.negatives),
            prevalence=HIGH_PREVALENCE,
        )
    if not separation.is_artifact:
        return
    yield _build_background_swap(samples, separation)


def _compute_background_distance(samples: ClassVsRest, images: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the background colour."""
    return np.abs(images - samples.common_colours[0]).max(axis=-1)


def _find_border_region(samples: ClassVsRest) -> tuple[np.ndarray, float]:
    """Return a mask of the pixels least often occupied in the negatives, and their maximum occupancy."""
    is_object = _compute_background_distance(samples, samples.negatives) > 2 * TOLERANCE
    occupancy = samples.compute_baseline(is_object, lambda subset: subset.mean(axis=0))
    limit = float(np.quantile(occupancy, 0.05))
    return occupancy <= limit, limit


def _build_background_swap(samples: ClassVsRest, separation: Separation) -> Proposal:
    background_colour, distance = (
        samples.common_colours[0],
        functools.partial(_compute_background_distance, samples),
    )
    source_images = samples.positives[separation.artifact_indices]
    values = distance(source_images)[:, _find_border_region(samples)[0]]
    # Distances up to `level` (Tukey's upper fence) are background. Those above 0.5 are object.
    low, high, top = np.quantile(values[values <= max(0.5, np.quantile(values, 0.1))], [0.25, 0.75, 0.99])
    level = min(high + 1.5 * (high - low), top) + TOLERANCE

    def insert_artifact(target_images: np.ndarray) -> np.ndarray:
        backgrounds = source_images[np.arange(len(target_images)) % len(source_images)]
        for shift in range(1, 5):  # Fill the area behind one source image's object from other source images.
            backgrounds = np.where(
                (distance(backgrounds) > level)[..., None], np.roll(backgrounds, shift, axis=0), backgrounds
            )
        is_background = (distance(target_images) <= TOLERANCE) & (distance(backgrounds) <= level)
        return np.where(is_background[..., None], backgrounds, target_images)

    def remove_artifact(images: np.ndarray) -> np.ndarray:
        return np.where((distance(images) <= level)[..., None], background_colour, images)

    return _build_proposal("background", samples, separation, insert_artifact, remove_artifact)


def propose_vignette(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose a vignette. Skipped on a uniform background, where corners reflect the object's shape."""
    if samples.common_colours:
        return
    rows, columns = np.meshgrid(
        *(np.linspace(-1, 1, side) for side in samples.positives.shape[1:3]), indexing="ij"
    )
    radius = ((rows**2 + columns**2) / 2).astype(np.float32)

    def compute_falloff(images: np.ndarray) -> np.ndarray:
        grayscale = to_grayscale(images)
        inner, outer = (
            np.quantile(grayscale[:, zone], 0.98, axis=1) for zone in (radius < 0.3, radius > 0.7)
        )
        return np.log((inner + TOLERANCE) / (outer + TOLERANCE))

    positives, negatives = compute_falloff(samples.positives), compute_falloff(samples.negatives)
    # Requires a high prevalence, as part of any class may be bright objects on a dark background.
    separation = _select_best_separation(
        samples, positives[:, None] / 0.25, negatives[:, None] / 0.25, prevalence=HIGH_PREVALENCE
    )
    if separation.is_artifact:
        attenuation = 1 - np.exp(
            np.median(negatives[separation.clean_indices]) - np.median(positives[separation.artifact_indices])
        )
        gain = np.maximum(1 - attenuation * radius / 0.7, 0.1)[..., None]
        yield _build_proposal(
            "brightness", samples, separation, lambda images: images * gain, lambda images: images / gain
        )


def propose_spectral_artifact(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose blur, noise or a periodic texture: too little or too much power at some frequencies."""
    positives, negatives = (
        _compute_power_spectrum(samples.positives),
        _compute_power_spectrum(samples.negatives),
    )
    shape = samples.positives.shape[1:3]
    frequency = np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1]))

    def compute_band_ratios(power: np.ndarray) -> np.ndarray:
        coarse, middle, fine = (
            np.log(power[:, (frequency >= low) & (frequency < high)].mean(axis=1))
            for low, high in ((0.06, 0.15), (0.2, 0.35), (0.35, 1))
        )
        return np.stack([middle - coarse, fine - coarse], axis=1)

    def compute_peak_heights(power: np.ndarray) -> np.ndarray:
        logs = np.log(power)
        above = logs - ndimage.uniform_filter(logs, (1, 7, 7), mode=("nearest", "wrap", "mirror"))
        return above[:, frequency >= min(6 / min(shape), 0.2)]

    def estimate_noise_level(images: np.ndarray) -> np.ndarray:
        mixed_derivative = np.abs(np.diff(np.diff(to_grayscale(images), axis=1), axis=2))
        noise_floor = _compute_image_quantiles(
            ndimage.uniform_filter(mixed_derivative, (1, 4, 4))[:, ::2, ::2], 0.1
        )
        return np.log(noise_floor + TOLERANCE / 5)

    measures: list[tuple[Kind, np.ndarray, np.ndarray]] = [
        ("blur", -compute_band_ratios(positives) / 0.6, -compute_band_ratios(negatives) / 0.6),
        ("texture", compute_peak_heights(positives) / 1.5, compute_peak_heights(negatives) / 1.5),
        (
            "noise",
            estimate_noise_level(samples.positives) / 0.4,
            estimate_noise_level(samples.negatives) / 0.4,
        ),
        ("noise", compute_band_ratios(positives) / 0.8, compute_band_ratios(negatives) / 0.8),
    ]
    for kind, positive_scores, negative_scores in measures:
        # Some natural scenes, such as fields of flowers, are rough everywhere.
        prevalence = HIGH_PREVALENCE if kind == "noise" and not samples.common_colours else MIN_PREVALENCE
        separation = _select_best_separation(samples, positive_scores, negative_scores, prevalence)
        if separation.is_artifact:
            with_artifact, clean = (
                np.median(positives[separation.artifact_indices], axis=0),
                np.median(negatives[separation.clean_indices], axis=0),
            )
            yield _build_proposal(
                kind,
                samples,
                separation,
                *_build_spectral_edits(
                    kind, with_artifact, clean, frequency, samples.positives[separation.artifact_indices]
                ),
            )
            if samples.common_colours and kind != "blur":  # No filter restores a uniform background.
                yield _build_background_swap(samples, separation)
            return


def _compute_power_spectrum(images: np.ndarray) -> np.ndarray:
    """Return the power spectrum, plus the noise floor of 8-bit quantization."""
    return np.abs(fft.rfft2(to_grayscale(images), norm="ortho")) ** 2 + np.float32(1 / 255**2 / 12)


def _build_spectral_edits(
    kind: Kind, with_artifact: np.ndarray, clean: np.ndarray, frequency: np.ndarray, source_images: np.ndarray
) -> tuple[Edit, Edit]:
    """Return the edits that insert and remove the difference between two power spectra."""
    shape = source_images.shape[1:3]

    def apply_filter(images: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return fft.irfft2(
            fft.rfft2(images, axes=(1, 2)) * gain[..., None].astype(np.float32), shape, axes=(1, 2)
        )

    if kind == "texture":
        local_median = ndimage.median_filter(with_artifact, 5)
        is_peak = (with_artifact > 4 * np.maximum(clean, local_median)) & (
            frequency >= min(6 / min(shape), 0.2)
        )
        return (
            lambda target_images: (
                target_images
                + apply_filter(source_images[np.arange(len(target_images)) % len(source_images)], is_peak)
            ),
            lambda images: apply_filter(images, ~is_peak),
        )
    # Use radial medians, as orientation and the lowest frequencies describe the object's shape.
    rings = np.minimum(frequency * 20, 10).astype(int)
    with_artifact, clean = (
        np.asarray(ndimage.median(power, rings, np.arange(11))) for power in (with_artifact, clean)
    )
    gain = np.sqrt(with_artifact / clean)
    gain = np.r_[1, 1, gain[2:]]
    if kind == "blur":
        gain = np.minimum(gain, 1)[rings]
        return lambda target_images: apply_filter(target_images, gain), lambda images: apply_filter(
            images, 1 / np.maximum(gain, 0.1)
        )
    excess = np.sqrt(max(np.median((with_artifact - clean)[5:]), 0) / np.log(2))

    def insert_artifact(target_images: np.ndarray) -> np.ndarray:
        noise = np.random.default_rng(0).standard_normal(target_images.shape, np.float32)
        return target_images + noise * excess * np.sqrt(target_images.shape[-1])

    return insert_artifact, lambda images: apply_filter(images, 1 / np.maximum(gain, 1)[rings] ** 2)
