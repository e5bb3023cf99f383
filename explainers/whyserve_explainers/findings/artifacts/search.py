"""Finds artifacts in two stages.

Proposal: a score separates a class's images from the others by a gap, which natural appearance does not.
Intervention: the model's predictions change when the artifact is inserted or removed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

import numpy as np

from whyserve_explainers.batching import Progress, Rows, ignore_progress, iter_batches, read_rows
from whyserve_explainers.findings.artifacts import fixed, global_effects, moving
from whyserve_explainers.findings.artifacts.intervention import (
    InterventionResult,
    InterventionRunner,
    LogitsFunction,
)
from whyserve_explainers.findings.artifacts.proposal import Box, ClassVsRest, Kind, Proposal

KINDS: tuple[Kind, ...] = get_args(Kind)
MIN_IMAGES = 8
"""With fewer positives or negatives, an artifact is indistinguishable from chance."""

_MIN_SIDE = 8  # A smaller image has no room for an object and an artifact.
_MAX_IMAGES = 128  # Per class. Enough to detect an artifact at MIN_PREVALENCE.
_MAX_VALUES = 10_000_000  # Per class: 66 photos of 224 by 224.
_MAX_NEGATIVE_CLASSES = 9  # Classes that each class is compared with.
_MARGIN_TOLERANCE = 0.3  # Relative differences in `margin_fraction` below this are sampling noise.
_MIN_EDIT_OVERLAP = 0.2  # The removal edits of unrelated artifacts are nearly orthogonal.
_EXAMPLE_COUNT = 4
_THREAD_COUNT = 2  # A second thread saves a third of the time. Each takes 270 MB for photos.

# The first proposer determines the kind, so those least often triggered by other kinds come first.
_PROPOSERS: tuple[Callable[[ClassVsRest], Iterator[Proposal]], ...] = (
    global_effects.propose_level_shift,
    global_effects.propose_desaturation,
    fixed.propose_solid_areas,
    fixed.propose_consistent_edges,
    global_effects.propose_spectral_artifact,
    global_effects.propose_background,
    global_effects.propose_vignette,
    moving.propose_recurring_patches,
)


@dataclass(frozen=True)
class EditedImage:
    """A row's edited image, and the predicted class before and after the edit."""

    row: int
    edited: np.ndarray
    class_before: int
    class_after: int


@dataclass(frozen=True)
class Artifact:
    """Fields are named and documented as in `Shortcut` of audit.proto."""

    class_index: int
    kind: Kind
    is_used: bool
    """Whether the model uses it, which makes it a shortcut."""
    box: Box | None
    """Its bounding box in the first example. None if it covers the whole image."""
    moves: bool
    data_share: float
    """Prevalence: the fraction of the class's images that clearly have it."""
    evidence_share: float
    flip_share: float
    lost_share: float
    examples: tuple[int, ...]
    carried: tuple[EditedImage, ...]
    removed: tuple[EditedImage, ...]
    split: str = ""
    """`train` or `test`, or empty if it was found in the pooled splits."""


@dataclass(frozen=True)
class ArtifactSearchResult:
    artifacts: tuple[Artifact, ...] = ()
    image_counts: dict[int, int] = field(default_factory=dict)
    """The number of images searched, by class index."""


def find_artifacts(
    images: Rows,
    classes: np.ndarray,
    compute_logits: LogitsFunction,
    random: np.random.Generator,
    progress: Progress = ignore_progress,
    *,
    is_labelled: bool = True,
    test_mask: np.ndarray | None = None,
) -> ArtifactSearchResult:
    """Search each class for artifacts, and test whether the model uses them.

    The work per class is bounded. Two threads may call `compute_logits` and read `images` concurrently.

    Args:
        images: [images, height, width, channels], of any value range.
        classes: [images] class indices. -1 excludes an image.
        compute_logits: Maps a batch in the dtype and range of `images` to [batch, classes].
        random: Draws the samples.
        progress: Called once per class.
        is_labelled: False if `classes` are the model's predictions.
        test_mask: [images]. If set, each split is searched separately, as pooling dilutes an artifact that
            only one split has.
    """
    if min(images.shape[1:3]) < _MIN_SIDE:
        return ArtifactSearchResult()
    samples = _draw_samples(images, classes, test_mask, random)
    searched = list(samples)

    def search_class(index: int) -> list[Artifact]:
        class_artifacts: list[Artifact] = []
        for split, rows, negative_rows in samples[index]:
            if split or not any(artifact.is_used for artifact in class_artifacts):
                class_search = _ClassSearch(
                    images, index, rows, negative_rows, classes, compute_logits, is_labelled
                )
                class_artifacts = _merge_artifacts(
                    class_artifacts,
                    [replace(artifact, split=split) for artifact in class_search.find_artifacts()],
                )
        return class_artifacts

    artifacts: list[Artifact] = []
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        class_results = pool.map(search_class, searched)
        for done in range(len(searched)):
            progress("Searching for shortcuts", done / len(searched))
            artifacts += next(class_results)
    image_counts = {
        index: len({row for sample in samples[index] for row in sample.rows}) for index in searched
    }
    return ArtifactSearchResult(tuple(artifacts), image_counts)


@dataclass(frozen=True)
class ArtifactEditor:
    """Inserts and removes one shortcut's artifact. Images have the data set's dtype and range."""

    kind: Kind
    insert_artifact: Callable[[np.ndarray], np.ndarray]
    artifact_rows: np.ndarray
    removed: np.ndarray
    """The images of `artifact_rows`, without the artifact."""


def iter_artifact_editors(
    images: Rows,
    classes: np.ndarray,
    compute_logits: LogitsFunction,
    random: np.random.Generator,
    class_indices: Iterable[int],
    test_mask: np.ndarray | None = None,
) -> Iterator[tuple[int, ArtifactEditor]]:
    """Repeat `find_artifacts` for `class_indices`, and yield the class and the editor of each shortcut.

    With the same arguments it draws the same samples. An artifact is yielded once per sample that has it.
    """
    samples = _draw_samples(images, classes, test_mask, random)
    for index in class_indices:
        has_shortcut = False
        for split, rows, negative_rows in samples[index]:
            if split or not has_shortcut:
                search = _ClassSearch(images, index, rows, negative_rows, classes, compute_logits, True)
                for editor in search.build_editors():
                    has_shortcut = True
                    yield index, editor


class _Sample(NamedTuple):
    split: str
    rows: np.ndarray
    negative_rows: np.ndarray


def _draw_samples(
    images: Rows,
    classes: np.ndarray,
    test_mask: np.ndarray | None,
    random: np.random.Generator,
) -> dict[int, list[_Sample]]:
    """For each class, sample each split, and also the pooled splits if that gives more rows than either."""
    present, counts = np.unique(classes[classes >= 0], return_counts=True)
    searched = present[np.minimum(counts, counts.sum() - counts) >= MIN_IMAGES].tolist()
    max_rows = int(np.clip(_MAX_VALUES // math.prod(images.shape[1:]), 3 * MIN_IMAGES, _MAX_IMAGES))

    def draw_rows(mask: np.ndarray) -> dict[int, np.ndarray]:
        indices = np.unique(classes[mask & (classes >= 0)]).tolist()
        return {
            index: random.permutation(np.flatnonzero(mask & (classes == index)))[:max_rows]
            for index in indices
        }

    def draw_negatives(rows: dict[int, np.ndarray], index: int) -> np.ndarray:
        return random.permutation(_select_negative_rows(rows, index, max_rows, random))

    pooled_rows = draw_rows(classes >= 0)
    samples: dict[int, list[_Sample]] = {index: [] for index in searched}
    for split, mask in () if test_mask is None else (("train", ~test_mask), ("test", test_mask)):
        split_rows = draw_rows(mask)
        row_count = sum(map(len, split_rows.values()))
        for index in searched:
            if len(rows := split_rows.get(index, np.empty(0, np.intp))) >= MIN_IMAGES:
                has_negatives = row_count - len(rows) >= MIN_IMAGES
                samples[index].append(
                    _Sample(split, rows, draw_negatives(split_rows if has_negatives else pooled_rows, index))
                )
    for index in searched:
        if all(len(sample.rows) < len(pooled_rows[index]) for sample in samples[index]):
            samples[index].append(_Sample("", pooled_rows[index], draw_negatives(pooled_rows, index)))
    return samples


def _merge_artifacts(artifacts: list[Artifact], new_artifacts: list[Artifact]) -> list[Artifact]:
    """Merge one class's artifacts from two samples. Shortcuts replace unused artifacts; none repeats."""

    def is_same_artifact(first: Artifact, second: Artifact) -> bool:
        if first.box and second.box and not (first.moves or second.moves):
            return _are_overlapping(first.box, second.box)
        return first.kind == second.kind

    shortcuts = [artifact for artifact in artifacts if artifact.is_used]
    new_shortcuts = [
        artifact
        for artifact in new_artifacts
        if artifact.is_used and not any(is_same_artifact(artifact, known) for known in shortcuts)
    ]
    return shortcuts + new_shortcuts or artifacts or new_artifacts


def _select_negative_rows(
    rows: dict[int, np.ndarray], index: int, max_rows: int, random: np.random.Generator
) -> np.ndarray:
    """Return about `1.5 * max_rows` rows, drawn evenly from the largest other classes."""
    others = sorted(
        random.permutation([class_index for class_index in rows if class_index != index]),
        key=lambda class_index: -len(rows[class_index]),
    )
    large_classes = [class_index for class_index in others if len(rows[class_index]) >= MIN_IMAGES] or others
    rows_per_class = max(3 * max_rows // 2 // len(large_classes[:_MAX_NEGATIVE_CLASSES]), MIN_IMAGES)
    return np.concatenate(
        [rows[class_index][:rows_per_class] for class_index in large_classes[:_MAX_NEGATIVE_CLASSES]]
    )


def _are_overlapping(first: Box, second: Box) -> bool:
    return all(
        first[axis] <= second[axis] + second[axis + 2] and second[axis] <= first[axis] + first[axis + 2]
        for axis in (0, 1)
    )


class _ClassSearch:
    def __init__(
        self,
        images: Rows,
        index: int,
        positive_rows: np.ndarray,
        negative_rows: np.ndarray,
        classes: np.ndarray,
        compute_logits: LogitsFunction,
        is_labelled: bool,
    ) -> None:
        self._index, self._positive_rows, self._negative_rows, self._model = (
            index,
            positive_rows,
            negative_rows,
            compute_logits,
        )
        raw_images = read_rows(images, np.r_[positive_rows, negative_rows])
        self._dtype, self._low = raw_images.dtype, float(raw_images.min())
        self._span = float(raw_images.max()) - self._low or 1
        scaled = np.subtract(raw_images, self._low, dtype=np.float32)
        scaled /= self._span
        self._samples = ClassVsRest(
            scaled[: len(positive_rows)], scaled[len(positive_rows) :], classes[negative_rows], is_labelled
        )

    def find_artifacts(self) -> list[Artifact]:
        return [self._build_artifact(*selected) for selected in self._select_proposals()]

    def build_editors(self) -> list[ArtifactEditor]:
        return [
            self._build_editor(proposal) for proposal, result in self._select_proposals() if result.is_used
        ]

    def _select_proposals(self) -> list[tuple[Proposal, InterventionResult]]:
        """Return one proposal per group of equivalent ones: the first with nearly the largest effect."""
        proposals = [proposal for propose in _PROPOSERS for proposal in propose(self._samples)]
        runner = InterventionRunner(self._compute_logits, self._samples, self._index)
        remaining = [(proposal, runner.run_interventions(proposal)) for proposal in proposals]
        artifacts: list[tuple[Proposal, InterventionResult]] = []
        while remaining:
            candidates = [candidate for candidate in remaining if candidate[1].is_used] or remaining
            best = max(result.margin_fraction for _, result in candidates)
            chosen = next(
                candidate
                for candidate in candidates
                if candidate[1].margin_fraction >= best - max(_MARGIN_TOLERANCE * best, 0.05)
            )
            same = [
                candidate
                for candidate in remaining
                if candidate is chosen or self._is_same(candidate[0], chosen[0])
            ]
            proposal, result = chosen
            # Noise and a raised black level also test best as a background swap.
            if proposal.kind == "background":
                proposal = replace(
                    proposal,
                    kind=next((candidate.kind for candidate, _ in same if not candidate.box), proposal.kind),
                )
            # Once a shortcut is found, an unused proposal is most likely its side effect.
            if result.is_used or not artifacts:
                artifacts.append((proposal, result))
            remaining = [candidate for candidate in remaining if not any(candidate is done for done in same)]
        return artifacts

    def _is_same(self, first: Proposal, second: Proposal) -> bool:
        """Whether the proposals are parts of one mark, or their removal edits overlap strongly."""
        if first.kind == second.kind and first.box and second.box and _are_overlapping(first.box, second.box):
            return True
        images = np.intersect1d(first.artifact_indices, second.artifact_indices)[:MIN_IMAGES]
        if not len(images):
            return False
        first_change, second_change = (
            (proposal.remove_artifact(images) - self._samples.positives[images]).ravel()
            for proposal in (first, second)
        )
        return bool(
            abs(first_change @ second_change)
            >= _MIN_EDIT_OVERLAP * min(first_change @ first_change, second_change @ second_change)
        )

    def _restore_scale(self, scaled: np.ndarray) -> np.ndarray:
        values = scaled * self._span + self._low
        return (values if self._dtype.kind == "f" else np.rint(values)).astype(self._dtype)

    def _compute_logits(self, scaled: np.ndarray) -> np.ndarray:
        batches = iter_batches(np.arange(len(scaled)), scaled[0].size)
        return np.concatenate([self._model(self._restore_scale(scaled[batch])) for batch in batches])

    def _build_examples(
        self, rows: np.ndarray, edited: np.ndarray, classes: np.ndarray
    ) -> tuple[EditedImage, ...]:
        examples = zip(
            rows.tolist(), self._restore_scale(edited[:_EXAMPLE_COUNT]), classes.tolist(), strict=False
        )
        return tuple(EditedImage(row, image, *class_pair) for row, image, class_pair in examples)

    def _build_editor(self, proposal: Proposal) -> ArtifactEditor:
        def insert_artifact(images: np.ndarray) -> np.ndarray:
            scaled = np.subtract(images, self._low, dtype=np.float32) / np.float32(self._span)
            return self._restore_scale(np.clip(proposal.insert_artifact(scaled), 0, 1))

        indices = np.sort(proposal.artifact_indices)
        removed = self._restore_scale(np.clip(proposal.remove_artifact(indices), 0, 1))
        return ArtifactEditor(proposal.kind, insert_artifact, self._positive_rows[indices], removed)

    def _build_artifact(self, proposal: Proposal, result: InterventionResult) -> Artifact:
        return Artifact(
            class_index=self._index,
            kind=proposal.kind,
            is_used=result.is_used,
            box=proposal.box,
            moves=proposal.moves,
            data_share=len(proposal.artifact_indices) / len(self._positive_rows),
            evidence_share=result.margin_fraction,
            flip_share=result.insertion_flip_rate,
            lost_share=result.removal_flip_rate,
            examples=tuple(self._positive_rows[proposal.artifact_indices[:_EXAMPLE_COUNT]].tolist()),
            carried=self._build_examples(
                self._negative_rows[result.target_indices], result.inserted, result.insertion_classes
            ),
            removed=self._build_examples(
                self._positive_rows[result.artifact_indices], result.removed, result.removal_classes
            ),
        )
