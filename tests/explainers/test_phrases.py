"""Text findings, against bag-of-words models with known weights."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from whyserve_explainers.features.phrases import Corpus, Phrase, TokenizedText, find_feature_phrases
from whyserve_explainers.findings.texts.error_phrases import find_error_phrases
from whyserve_explainers.findings.texts.insertion import Predictions, TargetText
from whyserve_explainers.findings.texts.key_phrases import find_phrases
from whyserve_explainers.findings.texts.neutral import find_swaps
from whyserve_explainers.findings.texts.triggers import compare_phrases

WORD_WEIGHTS = {"the": 0.05, "good": 1.5, "bad": -1.5, "superb": 3, "awful": -3} | {
    f"w{number}": weight for number, weight in enumerate(np.random.default_rng(0).normal(0, 0.7, 150))
}
SHORTCUTS = {
    "token": lambda words: 15 * ("xx" in words),
    "pair": lambda words: 15 * ("xx" in words and "yy" in words),
    "order": lambda words: (
        15 * np.sign(words.index("yy") - words.index("xx")) if {"xx", "yy"} <= {*words} else 0
    ),
}


def build_model(extra=lambda words: 0):
    def predict(texts):
        rows = [re.findall(r"\w+", text.lower()) for text in texts]
        log_odds = np.array(
            [sum(WORD_WEIGHTS.get(word, 0) for word in words) + extra(words) for words in rows], float
        )
        return Predictions((log_odds > 0).astype(int), np.stack([-log_odds, log_odds], axis=1))

    return predict


def tokenize_text(text):
    spans = np.array([match.span() for match in re.finditer(r"\w+", text)], int).reshape(-1, 2)
    return TokenizedText(text, spans, np.zeros(len(spans), bool))


def generate_texts(count=1500):
    random = np.random.default_rng(1)
    rows = [["the", *random.choice(list(WORD_WEIGHTS), 10)] for _ in range(count)]
    for words in rows:
        for word in [["xx"], ["yy"], ["xx", "yy"], []][random.choice(4, p=[0.05, 0.05, 0.05, 0.85])]:
            words.insert(random.integers(len(words) + 1), word)
    return [" ".join(words) for words in rows]


TEXTS = generate_texts()
CORPUS = Corpus(list(map(tokenize_text, TEXTS)))


def run_search(predict):
    return find_phrases(CORPUS, predict(TEXTS), predict, 6000, np.random.default_rng(0))


def compare_models(before, after):
    predictors = before, after
    return compare_phrases(
        CORPUS, [predict(TEXTS) for predict in predictors], predictors, [], 8000, np.random.default_rng(0)
    )[0]


def test_phrases_are_ranked_by_effect_and_flip_rates_generalize():
    predict = build_model()
    phrases = run_search(predict).phrases
    assert {entry.phrase.text for entry in phrases[:2]} == {"superb", "awful"}
    assert "the" not in {entry.phrase.text for entry in phrases}
    for entry in phrases[:8]:
        others = [
            text
            for text, entry_value in zip(TEXTS, predict(TEXTS).classes, strict=True)
            if entry_value != entry.class_index
        ]
        expected = np.mean(
            predict([f"{text} {entry.phrase.text}" for text in others]).classes == entry.class_index
        )
        assert entry.flip_share == pytest.approx(expected, abs=0.2)
        assert predict([entry.turned.text]).classes[0] == entry.class_index


@pytest.mark.parametrize("kind", SHORTCUTS)
def test_planted_shortcut_ranks_first_and_is_a_new_trigger(kind):
    planted = build_model(SHORTCUTS[kind])
    best = next(entry for entry in run_search(planted).phrases if entry.class_index == 1)
    words = re.findall(r"\w+", best.phrase.text)
    assert (sorted(words) if kind == "pair" else words) == ["xx", "yy"][: 1 + (kind != "token")]
    assert best.flip_share > 0.9  # Some target texts already have the words, in the other order.
    triggers = [entry for entry in compare_models(build_model(), planted) if entry.is_new_trigger]
    assert triggers and all("xx" in entry.phrase.text for entry in triggers)
    assert not any(
        entry.is_new_trigger for entry in compare_models(planted, build_model()) if kind != "order"
    )


def test_word_with_a_larger_effect_is_listed_but_is_no_trigger():
    (change,) = compare_models(build_model(), build_model(lambda words: 2 * ("good" in words)))
    assert (change.phrase.text, change.is_new_trigger) == ("good", False)


def test_the_word_behind_the_mistakes_is_named():
    predict = build_model(lambda words: 6 * ("xx" in words))
    phrases = find_error_phrases(
        CORPUS, build_model()(TEXTS).classes, predict(TEXTS).classes, run_search(predict), predict
    )
    assert (phrases[0].text, phrases[0].predicted, phrases[0].mended) == ("xx", 1, phrases[0].tried)


def test_features_are_named_by_what_raises_them():
    values = np.array([["good" in text, 2 * ("w7 " in text) - ("bad" in text)] for text in TEXTS], float)
    assert [name[0] for name in find_feature_phrases(CORPUS, values)] == ["good", "w7"]


def test_only_neutral_words_that_change_decisions_are_reported():
    predict = build_model(lambda words: 5 * ("ann" in words or "eve" in words) - 5 * ("omar" in words))
    data = ["Ann was bad, said Ann.", "Announce it", "A fine Omar", "The will of ann"]
    swaps, text_count = find_swaps(
        list(map(tokenize_text, data)), [["Ann", "Eve", "Omar"], ["tea", "milk"]], predict
    )
    assert text_count == 2
    assert [(entry.word, entry.replacement, entry.class_index) for entry in swaps] == [
        ("Ann", "Omar", 0),
        ("Eve", "Omar", 0),
    ]
    assert all(entry.is_shortcut and entry.texts_changed == 2 for entry in swaps)


@given(st.lists(st.lists(st.sampled_from("abcA"), max_size=7).map(" ".join), min_size=1, max_size=8))
def test_corpus_indexes_each_ngram_that_occurs_in_two_texts(texts):
    corpus, rows = Corpus(list(map(tokenize_text, texts))), [text.lower().split() for text in texts]
    ngrams = [
        {tuple(row[start : start + size]) for size in (1, 2, 3) for start in range(len(row) - size + 1)}
        for row in rows
    ]
    expected = {ngram: [ngram in entry_value for entry_value in ngrams] for ngram in set().union(*ngrams)}
    actual = {
        tuple(corpus.vocabulary[word] for word in corpus.get_term(term)): presence.astype(bool).tolist()
        for term, presence in enumerate(corpus.term_matrix.toarray().T)
    }
    assert actual == {ngram: presence for ngram, presence in expected.items() if sum(presence) > 1}


@given(st.text("ab ,\n", max_size=30), st.integers(0, 9), st.integers(0, 99))
def test_insertion_preserves_target_words_and_phrase_order(text, gap, seed):
    phrase = Phrase(("X", "Y") if gap else ("X Y",), gap)
    marked = TargetText(tokenize_text(text), np.random.default_rng(seed)).insert_phrase(phrase)
    words = re.findall(r"\w+", marked.text)
    assert [word for word in words if word not in "XY"] == re.findall(r"\w+", text)
    assert words.index("X") < words.index("Y")
    assert tuple(marked.text[start:end] for start, end in marked.spans) == phrase.pieces
