"""Groups near-duplicate texts, in time linear in their total length."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, pairwise
from zlib import crc32

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from whyserve_explainers.findings.texts.templates import remove_names, remove_salutations, split_segments

_MIN_SHARED_WORDS = 6  # Unrelated sentences share fewer by chance: "what is the capital of".
_MIN_SHARED_FRACTION = 0.7  # Of the word pairs of the longer text.
_MIN_SHORT_TEMPLATE_WORDS, _MIN_SHORT_TEMPLATE_ROWS, _MIN_SHORT_TEMPLATE_FRACTION = 2, 8, 0.02
_MIN_BOILERPLATE_ROWS, _MIN_BOILERPLATE_FRACTION, _MIN_LABEL_PURITY = 10, 0.4, 0.8
_MAX_SLOT_WORDS, _MAX_SLOT_WORD_ROWS = 3, 2  # A lower-case name or code is short, and in few texts.
_MIN_FREQUENT_WORDS = 4  # "what is a" is frequent in real questions.
_BAND_COUNT, _HASHES_PER_BAND = 12, 2  # Finds 99% of the pairs with a Jaccard similarity of 0.57.
_MAX_BUCKET_SIZE = 2  # Bounds the comparisons per text.


def group_near_duplicates(
    texts: list[str], labels: np.ndarray, model_inputs: Iterable[Hashable] | None = None
) -> np.ndarray:
    """For each text, the first row of its group.

    Texts are grouped if they have equal `model_inputs`, the same template, or mostly the same word sequence.
    `labels`, with -1 for none, only serves to distinguish boilerplate from a repeated message.
    """
    exact_keys, name_free_keys, segment_lists = [], [], []
    for text in texts:
        segments = split_segments(remove_salutations(text)) or split_segments(text)
        segment_lists.append([" ".join(words).casefold() for words in segments])
        exact_keys.append(" ".join(segment_lists[-1]) or text.strip().casefold())
        name_free_keys.append(" ".join(remove_names(list(chain.from_iterable(segments)))).casefold())
    first_rows = _find_first_rows(exact_keys)
    distinct_rows = np.unique(first_rows).tolist()
    boilerplate = _find_boilerplate([segment_lists[row] for row in distinct_rows], labels[distinct_rows])
    bodies = {
        row: " ".join(segment for segment in segment_lists[row] if segment not in boilerplate)
        for row in distinct_rows
    }
    links = [
        first_rows,
        _link_templates(name_free_keys, _MIN_SHORT_TEMPLATE_WORDS),
        _link_similar_texts(bodies, len(texts)),
    ]
    links += (
        _link_templates(keys, _MIN_FREQUENT_WORDS, _MIN_BOILERPLATE_FRACTION)
        for keys in _remove_slots(segment_lists, boilerplate)
    )
    if model_inputs is not None:
        links.append(_find_first_rows(model_inputs))
    sources = np.tile(np.arange(len(texts)), len(links))
    graph = coo_array((np.ones(len(sources)), (sources, np.concatenate(links))), shape=(len(texts),) * 2)
    return _find_first_rows(connected_components(graph, directed=False)[1].tolist())


def mark_duplicates(first_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """True for all but the first row of each label in a group, so that no conflicting label is discarded."""
    is_repeated = _find_first_rows(zip(first_rows.tolist(), labels.tolist(), strict=True)) != np.arange(
        len(labels)
    )
    return is_repeated | ((labels < 0) & np.isin(first_rows, first_rows[labels >= 0]))


def _find_first_rows(keys: Iterable[Hashable]) -> np.ndarray:
    first_row_by_key: dict[Hashable, int] = {}
    return np.array([first_row_by_key.setdefault(key, row) for row, key in enumerate(keys)], np.intp)


def _remove_slots(segment_lists: list[list[str]], boilerplate: set[str]) -> Iterator[list[str]]:
    """Yields the texts without a short last segment, without a short first one, and without rare words."""
    texts = [" ".join(segments) for segments in segment_lists]
    row_counts = Counter(word for text in texts for word in set(text.split()))

    def select_template(text: str, remainder: str) -> str:
        word_count = remainder.count(" ") + 1
        is_slot = text.count(" ") + 1 - word_count <= min(_MAX_SLOT_WORDS, word_count)
        return remainder if remainder and is_slot and remainder not in boilerplate else text

    for remaining in slice(-1), slice(1, None):
        yield [
            select_template(text, " ".join(segments[remaining]))
            for text, segments in zip(texts, segment_lists, strict=True)
        ]
    yield [
        select_template(
            text, " ".join(word for word in text.split() if row_counts[word] > _MAX_SLOT_WORD_ROWS)
        )
        for text in texts
    ]


def _link_templates(keys: list[str], min_frequent_words: int, max_fraction: float = 1) -> np.ndarray:
    """Links texts with equal `keys`. A short key counts only if it is frequent, or most keys repeat."""
    first_rows = _find_first_rows(keys)
    word_counts = np.array([key.count(" ") + 1 for key in keys])
    row_counts = np.bincount(first_rows)[first_rows]
    is_repeated = (row_counts >= _MIN_SHORT_TEMPLATE_ROWS) & (word_counts >= _MIN_SHORT_TEMPLATE_WORDS)
    is_frequent = (row_counts >= _MIN_SHORT_TEMPLATE_FRACTION * len(keys)) & (
        word_counts >= min_frequent_words
    )
    is_template = (word_counts >= _MIN_SHARED_WORDS) | (
        is_repeated & (is_frequent | (is_repeated.mean() > 0.5))
    )
    is_boilerplate = row_counts > max(max_fraction * len(keys), _MIN_BOILERPLATE_ROWS)
    return np.where(is_template & ~is_boilerplate, first_rows, np.arange(len(keys)))


def _find_boilerplate(segment_lists: list[list[str]], labels: np.ndarray) -> set[str]:
    """Segments such as a disclaimer: in much of the data, or repeated under different labels."""
    row_counts = Counter(chain.from_iterable(map(set, segment_lists)))
    label_counts: dict[str, Counter[int]] = defaultdict(Counter)
    for segments, label in zip(segment_lists, labels.tolist(), strict=True):
        for segment in set(segments):
            if row_counts[segment] >= _MIN_BOILERPLATE_ROWS:
                label_counts[segment][label] += 1
    return {
        segment
        for segment, counts in label_counts.items()
        if row_counts[segment] > _MIN_BOILERPLATE_FRACTION * len(labels)
        or max(counts.values()) + (counts[-1] if len(counts) > 1 else 0) < _MIN_LABEL_PURITY * counts.total()
    }


def _link_similar_texts(bodies: dict[int, str], row_count: int) -> np.ndarray:
    """Links each text to an earlier unlinked one that it resembles, so that small edits form no chains.

    Candidates come from MinHash bands over word pairs, and each is verified.
    """
    links = _find_first_rows(bodies.get(row) or row for row in range(row_count))
    rows = [
        row for row, body in bodies.items() if links[row] == row and body.count(" ") >= _MIN_SHARED_WORDS - 1
    ]
    shingles = [_hash_word_pairs(bodies[row]) for row in rows]
    if not rows:
        return links
    bucket_ids = np.stack(list(_assign_buckets(shingles)), axis=1)
    buckets: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero((bucket_ids >= 0).any(axis=1)).tolist():
        text_buckets = [buckets[bucket_id] for bucket_id in bucket_ids[index].tolist() if bucket_id >= 0]
        pairs = set(shingles[index].tolist())
        for candidate, _ in Counter(chain.from_iterable(text_buckets)).most_common(_BAND_COUNT // 2):
            shared_count = len(pairs.intersection(shingles[candidate].tolist()))
            min_count = _MIN_SHARED_FRACTION * max(len(pairs), len(shingles[candidate]))
            if shared_count >= max(min_count, _MIN_SHARED_WORDS - 1):
                links[rows[index]] = rows[candidate]
                break
        else:
            for bucket in text_buckets:
                bucket[:] = [*bucket, index][-_MAX_BUCKET_SIZE:]
    return links


def _hash_word_pairs(text: str) -> np.ndarray:
    hashes = {crc32(first + b" " + second) for first, second in pairwise(text.encode().split())}
    return np.fromiter(hashes, np.uint32, len(hashes))


def _assign_buckets(shingles: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each text's bucket for each band, or -1 where no other text has that bucket."""
    hashes = np.concatenate(shingles)
    offsets = np.cumsum([0, *map(len, shingles[:-1])])
    multipliers = np.random.default_rng(0).integers(
        1 << 32, size=(_BAND_COUNT, _HASHES_PER_BAND), dtype=np.uint32
    )
    for band, band_multipliers in enumerate(multipliers | 1):
        keys = np.zeros(len(shingles), np.uint64)
        for multiplier in band_multipliers:
            keys = keys << 32 | np.minimum.reduceat(hashes * multiplier, offsets)
        _, bucket_ids, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        yield np.where(sizes[bucket_ids] > 1, bucket_ids + band * len(shingles), -1)
