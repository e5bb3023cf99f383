"""Binary attributes of rows: thresholds on named properties, clusters of activations, and phrases."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.sparse import csc_array

from whyserve_explainers.features.phrases import Corpus

Locate = Callable[[int], Sequence[Sequence[int]]]
"""Maps a row of texts to the (start, end) spans that show an attribute."""

_MIN_FREQUENCY = 4  # A rarer attribute is hardly ever significant, and only costs time.
_MAX_PHRASES = 10_000  # The most frequent ones. Bounds the time on long texts.
_TAIL_FRACTIONS = np.array([0.03, 0.08, 0.15, 0.25, 0.5])
_CLUSTER_COUNTS = (4, 8, 16)
_MIN_ROWS_PER_CLUSTER = 10
_MIN_EFFECT_SIZE = 0.6  # In standard deviations, for a property to describe a set of rows.


@dataclass(frozen=True)
class Property:
    """A named measurement. `values` [rows] are booleans, counts or fractions."""

    name: str
    values: np.ndarray
    locate: Locate | None = None


@dataclass(frozen=True)
class Attribute:
    """Of the attributes with one `topic`, one is reported. The best examples have the highest `scores`."""

    name: str
    kind: str
    mask: np.ndarray
    topic: str = ""
    scores: np.ndarray | None = None
    locate: Locate | None = None


@dataclass(frozen=True)
class AttributeFamily:
    """`indicators` is binary [rows, attributes]. `get_attribute` takes a column index."""

    indicators: csc_array
    get_attribute: Callable[[int], Attribute]

    @classmethod
    def from_attributes(cls, attributes: Sequence[Attribute], row_count: int) -> AttributeFamily:
        frequent = [attribute for attribute in attributes if attribute.mask.sum() >= _MIN_FREQUENCY]
        masks = np.array([attribute.mask for attribute in frequent], np.float32).reshape(-1, row_count)
        return cls(csc_array(masks.T), frequent.__getitem__)

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> AttributeFamily:
        terms = np.argsort(-corpus.document_frequencies, kind="stable")[:_MAX_PHRASES]
        terms = np.sort(terms[corpus.document_frequencies[terms] >= _MIN_FREQUENCY])

        def get_attribute(index: int) -> Attribute:
            words = corpus.get_term(int(terms[index]))
            offsets = corpus.find_offsets(words)
            rows = corpus.document_indices[offsets]
            return Attribute(
                corpus.get_surface_form(words),
                "phrase",
                np.bincount(rows, minlength=len(corpus)) > 0,
                locate=lambda row: [corpus.get_span(offset, len(words)) for offset in offsets[rows == row]],
            )

        return cls(corpus.term_matrix[:, terms], get_attribute)


def threshold_property(measure: Property, kind: str = "property") -> Iterator[Attribute]:
    """Yield both tails at several quantiles. Fractions are rounded to percent, so that names are exact."""
    name, values, locate = measure.name, measure.values, measure.locate
    if values.dtype == bool:
        yield Attribute(name, kind, values, name, None, locate)
        return
    unit = "%" * (values.dtype.kind == "f")
    rounded = np.round(100 * values).astype(int) if unit else values
    for sign, operator in (1, "≥"), (-1, "≤"):
        signed = sign * rounded
        for quantile in np.unique(np.quantile(signed, 1 - _TAIL_FRACTIONS, method="lower")):
            if (mask := signed > quantile).any():
                threshold = sign * signed[mask].min()
                yield Attribute(
                    f"{name} {operator} {threshold}{unit}", kind, mask, name, sign * values, locate
                )


def find_clusters(
    components: np.ndarray, describe: Callable[[np.ndarray], str], random: np.random.Generator
) -> Iterator[Attribute]:
    """Yield k-means clusters of `components` [rows, dimensions] for several k. `describe` names a mask."""
    max_count = len(np.unique(components, axis=0)) // _MIN_ROWS_PER_CLUSTER if components.size else 0
    for count in (count for count in _CLUSTER_COUNTS if count <= max_count):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # For an empty cluster.
            centres, labels = kmeans2(components, count, iter=20, minit="++", seed=random)
        for label in np.unique(labels):
            distances = np.linalg.norm(components - centres[label], axis=1)
            yield Attribute(describe(mask := labels == label), "concept", mask, scores=-distances)


def describe_rows(mask: np.ndarray, properties: Sequence[Property]) -> list[str]:
    """Return up to two phrases, such as "low contrast", for the properties that most distinguish `mask`."""
    if mask.all() or not mask.any():
        return []
    effects = [
        ((values[mask].mean() - values[~mask].mean()) / (values.std() or 1), measure.name)
        for measure in properties
        if (values := measure.values).dtype != bool
    ]
    return [
        f"{'high' if effect > 0 else 'low'} {name}"
        for effect, name in sorted(effects, key=lambda entry: -abs(entry[0]))[:2]
        if abs(effect) >= _MIN_EFFECT_SIZE
    ]
