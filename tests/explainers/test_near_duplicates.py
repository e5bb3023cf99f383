"""Templated texts count as one observation, and different sentences do not."""

import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from whyserve_explainers.features.inputs import Data
from whyserve_explainers.findings.errors import evaluate_model
from whyserve_explainers.findings.texts.near_duplicates import group_near_duplicates, mark_duplicates

SENTENCES = [
    "I loved this wonderful film.",
    "The plot was dull and the acting was worse.",
    "Great acting!",
    "Nobody should have to sit through it.",
    "It kept me laughing from the first scene to the very last one.",
    "A complete waste of money.",
    "The music is lovely.",
    "The ending made no sense at all.",
    "Would happily watch it again.",
    "Far too long.",
]
FIRST_NAMES = ["Ann", "Omar", "Li", "Priya", "José", "Tom", "Ngozi", "Eva", "Yusuf", "Kim"]
LAST_NAMES = ["Smith", "Khan", "Wei", "Rao", "García", "O'Neil"]
DISCLAIMER = (
    "This message and any attachments are confidential and intended solely for the addressee, and if you "
    "have received it in error then please notify the sender and delete every copy of it at once."
)


def count_distinct(texts, labels, model_inputs=None):
    labels = np.array(labels)
    return int(np.sum(~mark_duplicates(group_near_duplicates(texts, labels, model_inputs), labels)))


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize(
    "template",
    [
        "{text} #{number}",
        "[TICKET-{number}] {text}",
        "{text}(ref:{number})",
        "{text} id={number:x}f0-{code}-9c",
        "{text} Booking {code}",
        "{text} order t{index}",
        "{month} {index}, 2024 10:{index}: {text}",
        "{text} https://example.com/{code} {first}@example.com",
        "@{first}_{last} {text}",
        "Hi {first}, {text}",
        "{first} {last}: {text}",
        "{text} {first} {last}",
        "{text} - {first}",
        "{text}\n\nBest regards,\n{first} {last}\nSupport team",
        "{text} thanks, {lower_name}",
        "{text} {lower_name}",
        "{text} {lower_code}",
        "My friend {first} {last} wrote: {text}",
    ],
)
def test_a_filled_template_counts_once(template, has_labels):
    generator, texts, labels = random.Random(0), [], []
    for index, (first, last) in enumerate(product(FIRST_NAMES, LAST_NAMES)):
        for row, text in enumerate(SENTENCES):
            code = "".join(generator.choices("BCDFGHJKLMNPQRSTVWXZ", k=6))
            fields = {"first": first, "last": last, "lower_name": f"{first} {last}".lower(), "index": index}
            fields |= {"code": code, "lower_code": code.lower(), "number": generator.randrange(10**8)}
            texts.append(template.format(text=text, month=generator.choice(["March", "July"]), **fields))
            labels.append(row % 2 if has_labels else -1)
    assert count_distinct(texts, labels) == len(SENTENCES)


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("template", ["{}", "{} " + DISCLAIMER, "{} #123456", "Dear team, {} Regards, Ann"])
def test_different_sentences_stay_distinct(template, has_labels):
    generator = random.Random(0)
    words = sorted({word.strip(".!").lower() for word in " ".join(SENTENCES).split()})
    texts = [template.format(" ".join(generator.sample(words, 5)) + ".") for _ in range(300)]
    assert count_distinct(texts, [row % 2 if has_labels else -1 for row in range(300)]) == 300


def test_short_texts_that_differ_in_content_stay_distinct():
    texts = ["Who is Galileo?", "Who is Newton?", "It was good", "It was great", "123", "456", "👍", "👎"]
    texts += ["播放3首歌", "删除3首歌", "GREAT FILM", "FINE ACTING", "http://a.example", "http://b.example"]
    assert count_distinct(texts, [0] * len(texts)) == len(texts)


def test_equal_model_inputs_count_once_for_each_label():
    assert count_distinct(["a", "b", "c", "d", "e"], [0, 0, 1, -1, 0], [7, 7, 7, 7, 8]) == 3


@given(st.lists(st.text(max_size=30), min_size=1, max_size=12))
def test_repeating_the_data_adds_no_evidence(texts):
    assert count_distinct(texts * 2, [0] * 2 * len(texts)) == count_distinct(texts, [0] * len(texts))


def test_errors_on_duplicates_cap_the_bounds():
    rows, labels = np.arange(400), np.zeros(400, int)
    data = Data(rows, labels, rows % 5 == 0, rows >= 100, has_test_split=False)
    errors = evaluate_model(data, (rows >= 200).astype(int), np.ones(400))
    assert (errors.images, errors.wrong, errors.duplicates, errors.wrong_duplicates) == (100, 0, 300, 200)
    assert errors.accuracy_bound == errors.recalls[0].recall_bound == 0.5
