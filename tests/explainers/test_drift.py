"""The two-sample test and its attributes, on arrays."""

import re
from itertools import combinations

import numpy as np
import pytest
from scipy.sparse import csc_array
from scipy.stats import chi2_contingency

from whyserve_explainers.drift.attributes import Attribute, AttributeFamily, Property, threshold_property
from whyserve_explainers.drift.changes import detect_drift
from whyserve_explainers.drift.embeddings import embed_activations
from whyserve_explainers.drift.evidence import summarize_evidence
from whyserve_explainers.drift.image_properties import measure_images
from whyserve_explainers.drift.permutation import compute_g_statistics, run_permutation_test
from whyserve_explainers.drift.sampling import get_sample_sizes, select_distinct_rows
from whyserve_explainers.drift.text_properties import measure_texts
from whyserve_explainers.features.phrases import Corpus, TokenizedText


def build_corpus(texts):
    spans = [
        np.array([word.span() for word in re.finditer(r"\w+", text)], int).reshape(-1, 2) for text in texts
    ]
    return Corpus(
        [TokenizedText(*pair, np.zeros(len(pair[1]), bool)) for pair in zip(texts, spans, strict=True)]
    )


def test_g_statistics_equal_scipys():
    random, is_current = np.random.default_rng(0), np.arange(60) < 22
    indicators = random.random((60, 5)) < 0.3
    expected = [
        chi2_contingency(np.histogram2d(column, is_current, 2)[0], False, "log-likelihood").statistic
        for column in indicators.T
    ]
    statistics = compute_g_statistics(csc_array(indicators * 1.0), is_current[:, None] * 1.0)
    assert statistics[:, 0] == pytest.approx(expected)


def test_the_p_value_matches_an_enumeration_of_all_assignments():
    values = np.array([0, 1, 2, 2, 5, 6, 9, 11]) - 4.5
    is_current = np.isin(np.arange(8), [2, 6, 7])
    expected = np.mean(
        [abs(sum(subset)) >= abs(values[is_current].sum()) for subset in combinations(values, 3)]
    )
    result = run_permutation_test(is_current, [], [values[:, None]], 0.001, np.random.default_rng(0))
    assert result.p_value == pytest.approx(expected, abs=0.015)


def test_p_values_are_uniform_without_drift():
    random, is_current, p_values = np.random.default_rng(0), np.arange(50) < 12, []
    for _ in range(80):
        activations = random.exponential(size=(50, 6)) ** 3
        family = csc_array((activations > 2) * np.float32(1))
        embedding = embed_activations(activations, random)
        p_values.append(run_permutation_test(is_current, [family], [embedding], 0.01, random).p_value)
    assert np.mean(np.less_equal(p_values, 0.05)) <= 0.1 and 0.4 < np.mean(p_values) < 0.6


def test_only_the_changed_attribute_is_reported_among_many():
    random, is_current = np.random.default_rng(0), np.arange(400) >= 200
    changed = random.random(400) < np.where(is_current, 0.25, 0.02)
    masks = {"changed": changed, "copy": changed} | {
        f"noise {index}": random.random(400) < 0.1 for index in range(200)
    }
    family = AttributeFamily.from_attributes(
        [Attribute(name, "phrase", mask) for name, mask in masks.items()], 400
    )
    p_value, (change,) = detect_drift(is_current, [family], [], 0.01, random)
    assert p_value <= 0.01 and change.attribute.name == "changed"
    assert (change.reference_rate, change.current_rate) == (changed[:200].mean(), changed[200:].mean())
    assert change.rows.tolist() == np.flatnonzero(changed & is_current).tolist()


def test_constant_rows_show_no_drift():
    random = np.random.default_rng(0)
    families = [
        AttributeFamily.from_attributes([], 20),
        AttributeFamily.from_corpus(build_corpus(["?"] * 20)),
    ]
    components = embed_activations(np.full((20, 3), 0.1), random)
    assert detect_drift(np.arange(20) < 5, families, [components], 0.01, random) == (1, [])


def test_popular_requests_do_not_make_a_larger_sample_differ():
    random = np.random.default_rng(0)
    requests = [random.zipf(1.2, size) for size in (300, 20_000)]
    rows = [select_distinct_rows(np.arange(len(values)), values) for values in requests]
    sizes = get_sample_sizes(list(map(len, rows)), [300, 20_000], 2000)
    popular_rates = [np.mean(requests[side][rows[side][: sizes[side]]] < 100) for side in (0, 1)]
    assert (
        abs(popular_rates[0] - popular_rates[1])
        < 0.1
        < popular_rates[0] - np.mean(requests[1][rows[1]] < 100)
    )
    assert get_sample_sizes([300, 5000], [301, 5000], 2000) == [300, 2000]


def test_a_threshold_name_states_its_mask():
    values = np.random.default_rng(0).random(200)
    attributes = list(threshold_property(Property("area", values)))
    assert len(attributes) == 10
    for attribute in attributes:
        _, operator, threshold = attribute.name.removesuffix("%").split()
        compare = np.greater_equal if operator == "≥" else np.less_equal
        assert (attribute.mask == compare(np.round(100 * values), int(threshold))).all()


def test_text_properties_locate_their_cause():
    texts = ["the battery died", "a battery", "this battrey", "@ann see www.example.org", "Привет", "cafÃ©"]
    properties = {measure.name: measure for measure in measure_texts(build_corpus([*texts, texts[2]]))}
    for name, row, expected in [
        ("likely typos (misspelled words)", 2, "battrey"),
        ("has an @mention", 3, "@ann"),
        ("has a URL", 3, "www.example.org"),
        ("has a non-Latin script", 4, "Привет"),
        ("has encoding errors", 5, "Ã©"),
    ]:
        assert np.flatnonzero(properties[name].values[:6]).tolist() == [row]
        assert [texts[row][start:end] for start, end in properties[name].locate(row)] == [expected]


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_image_properties_tell_a_drawing_from_noise(channel_count):
    images = np.ones((2, 150, 20, channel_count), np.float32)
    images[0, 40:50] = 0
    images[1] = np.random.default_rng(0).uniform(0.4, 0.6, images.shape[1:])
    values = measure_images(images)
    assert values["flat colour area"][0] > 0.9 > 0.1 > values["flat colour area"][1]
    assert values["fine texture or noise"][0] == 0 < 0.5 < values["fine texture or noise"][1]
    assert values["white area"] == pytest.approx([14 / 15, 0])


def test_evidence_is_a_mean_fraction_of_positive_attribution():
    decisions = [(0, 1, {"good": 2}), (1, 1, {"good": 1, "lol": 3, "not": -9}), (2, 0, {})]
    entries = summarize_evidence(decisions, np.array([False, True, True]))
    assert [(entry.name, entry.reference_fraction, entry.current_fraction) for entry in entries] == [
        ("lol", 0, 0.375),
        ("good", 1, 0.125),
    ]
