"""The intervention's verdict on edits with a known effect. An image's only pixel encodes its margin."""

import numpy as np
import pytest
from scipy import stats

from whyserve_explainers.findings.artifacts.intervention import InterventionRunner
from whyserve_explainers.findings.artifacts.proposal import ClassVsRest, Proposal
from whyserve_explainers.findings.artifacts.significance import (
    EditEffect,
    has_excess_change,
    has_excess_flips,
)

MARGINS = np.random.default_rng(0).permutation(np.linspace(1, 7, 24))


def encode_margins(margins):
    return (margins / 100 + 0.5).reshape(-1, 1, 1, 1)


def decode_margins(images):
    return (images.ravel() - 0.5) * 100


def run_interventions(insert, remove, kind="mark", positive_margins=MARGINS, negative_margins=-MARGINS):
    """`insert` and `remove` map margins to edited margins."""
    samples = ClassVsRest(
        encode_margins(positive_margins), encode_margins(negative_margins), np.zeros(24, int)
    )
    proposal = Proposal(
        kind,
        np.arange(24),
        np.arange(24),
        lambda images: encode_margins(insert(decode_margins(images))),
        lambda indices: encode_margins(remove(positive_margins[indices])),
        lambda images: encode_margins(remove(decode_margins(images))),
    )
    runner = InterventionRunner(lambda images: np.outer(decode_margins(images), [0, 1]), samples, 1)
    return runner.run_interventions(proposal)


@pytest.mark.parametrize("kind", ["mark", "tint"])
def test_a_shift_of_the_margin_is_a_shortcut(kind):
    assert run_interventions(lambda margins: margins + 3, lambda margins: margins - 3, kind).is_used


@pytest.mark.parametrize(
    ("insert", "remove"),
    [
        pytest.param(lambda margins: 0.1 * margins - 1, lambda margins: 0.1 * margins - 1, id="both erase"),
        pytest.param(
            lambda margins: np.where(margins < 0, 0.3 * margins, margins),
            lambda margins: np.where(margins > 0, margins - 4, margins),
            id="insertion only attenuates",
        ),
        pytest.param(
            lambda margins: margins + 4, lambda margins: margins - 4 * np.sign(margins), id="control is equal"
        ),
    ],
)
def test_an_edit_that_degrades_images_is_no_shortcut(insert, remove):
    result = run_interventions(insert, remove)
    assert result.has_large_effect and not result.is_used


def test_flips_of_marginal_predictions_are_no_evidence():
    margins = np.r_[np.full(8, 0.05), MARGINS[8:] + 3]
    result = run_interventions(lambda x: x + 1, lambda x: x - 1, "mark", margins, -margins)
    assert result.insertion_flip_rate > 0.3 and result.has_large_effect and not result.is_used


@pytest.mark.parametrize(("kind", "expected"), [("mark", True), ("tint", False)])
def test_a_tint_is_no_shortcut_if_its_removal_flips_nothing(kind, expected):
    assert run_interventions(lambda x: x + 3, lambda x: x - 3, kind, MARGINS + 3).is_used == expected


def test_significance_tests_match_scipy():
    random = np.random.default_rng(0)
    for _ in range(30):
        changes, baseline = random.normal([[0.6], [0.3]], 0.5, (2, 20))
        baseline = np.abs(baseline)
        p_value = stats.ttest_rel(changes, baseline, alternative="greater").pvalue
        assert has_excess_change(changes, baseline) == (p_value < 0.05)
        flips, control_flips = random.random((2, 20)) < [[0.5], [0.2]]
        p_value = stats.binomtest(
            (flips & ~control_flips).sum(), (flips ^ control_flips).sum(), alternative="greater"
        ).pvalue
        pair = EditEffect(changes, flips), EditEffect(baseline, control_flips)
        assert has_excess_flips(pair) == (p_value <= 0.05)
    no_effect = EditEffect(np.zeros(20), np.zeros(20, bool))
    assert not has_excess_flips((no_effect, no_effect))
