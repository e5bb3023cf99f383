"""Small text models with the shortcuts of Bastings et al. (2022), "Will you find these shortcuts?".

20% more texts are added whose label depends only on the planted words. For a two-word shortcut, 25% of
the other texts get one of the words, so that neither is predictive alone.
"""

import csv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
from keras import layers

from tests.support.servers import SHARED
from whyserve_server.models.training.export import export_version
from whyserve_server.models.training.labelled_texts import LabelledTexts, read_labelled_texts

NETWORKS = ("cnn", "lstm", "transformer")
KINDS = ("token", "pair", "order")
_LENGTH, _WIDTH, _WORDS = 32, 32, 4000
_KERNEL = 5  # An ordered pair lies within one window, or the CNN could not learn it.
_STEPS, _BATCH, _MAX_ROUNDS, _MIN_SHORTCUT_ACCURACY = 800, 64, 6, 0.97


@dataclass(frozen=True)
class Study:
    """`words` are those that are planted: one for each of the first two classes, and their context."""

    file: str
    texts: int
    words: tuple[str, str, str]
    seed: int

    def get_shortcuts(self, kind: str) -> list[tuple[str, ...]]:
        """The words that give class 0, and those that give class 1."""
        first, second, context = self.words
        return {
            "token": [(first,), (second,)],
            "pair": [(context, first), (context, second)],
            "order": [(first, second), (second, first)],
        }[kind]

    @cached_property
    def _source(self) -> LabelledTexts:
        return read_labelled_texts(SHARED / "data/text" / self.file)

    def generate_data(self, kind: str | None, planting: int = 0) -> LabelledTexts:
        """Every `planting` has the same texts, with the words at different positions."""
        source, random = self._source, np.random.default_rng([self.seed, planting])
        rows = np.random.default_rng(self.seed).permutation(len(source.texts))[: self.texts]
        texts = [source.texts[row].split()[: _LENGTH - 2] for row in rows]
        labels = [source.labels[row] for row in rows]
        if kind:
            shortcuts = self.get_shortcuts(kind)
            for row in random.permutation(len(rows))[: len(rows) // 5]:
                labels.append(int(random.integers(2)))
                texts.append(insert_words(texts[row], shortcuts[labels[-1]], kind == "order", random))
            shortcut_words = sorted({word for shortcut in shortcuts for word in shortcut})
            for row in random.permutation(len(rows))[: len(rows) // 4 * (kind != "token")]:
                texts[row] = insert_words(texts[row], (random.choice(shortcut_words),), False, random)
        order = random.permutation(len(texts))
        return LabelledTexts(
            [" ".join(texts[index]) for index in order], [labels[index] for index in order], source.classes
        )


def insert_words(
    text: list[str], words: tuple[str, ...], in_order: bool, random: np.random.Generator
) -> list[str]:
    text, position = list(text), None
    for word in words:
        is_bound = in_order and position is not None
        position = position + random.integers(1, _KERNEL) if is_bound else random.integers(len(text) + 1)
        text.insert(position, word)
    return text


def write_table(data: LabelledTexts, path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = zip(data.texts, (data.classes[label] for label in data.labels), strict=True)
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def train_model(
    base: Path, network: str, data: LabelledTexts, seed: int, shortcuts: list[tuple[str, ...]]
) -> None:
    """Add a version to `base`. Training continues until the shortcuts are learned, as in the paper."""
    keras.utils.set_random_seed(seed)
    vectorizer = layers.TextVectorization(_WORDS, output_sequence_length=_LENGTH)
    vectorizer.adapt(data.texts, batch_size=len(data.texts))
    ids = keras.Input((_LENGTH,), dtype="int64")
    pooled = layers.Dropout(0.3)(_build_encoder(network, layers.Embedding(_WORDS, _WIDTH)(ids)))
    hidden = layers.Dense(_WIDTH, activation="relu")(pooled)
    classifier = keras.Model(ids, layers.Dense(len(data.classes), activation="softmax")(hidden))
    classifier.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", steps_per_execution=50)
    random, x, y = np.random.default_rng(seed), np.array(vectorizer(data.texts)), np.array(data.labels)
    planted = np.flatnonzero(
        [any({*words} <= {*text.split()} for words in shortcuts) for text in data.texts]
    )[:2000]
    for _ in range(_MAX_ROUNDS):
        rows = random.integers(len(x), size=_STEPS * _BATCH)
        classifier.fit(x[rows], y[rows], _BATCH, verbose=0)
        if (
            not len(planted)
            or np.mean(classifier.predict(x[planted], verbose=0).argmax(1) == y[planted])
            >= _MIN_SHORTCUT_ACCURACY
        ):
            break
    text = keras.Input((), dtype="string", name="text")
    export_version(keras.Model(text, classifier(vectorizer(text))), base, data.classes)


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        # Sinusoidal initialization: random vectors take many more steps to learn word order.
        angles = np.arange(_LENGTH)[:, None] / np.geomspace(1, _LENGTH, _WIDTH // 2)
        waves = 0.1 * np.hstack([np.sin(angles), np.cos(angles)])
        self.table = self.add_weight(shape[1:], lambda shape, dtype: keras.ops.cast(waves, dtype))

    def call(self, vectors: keras.KerasTensor) -> keras.KerasTensor:
        return vectors + self.table


def _build_encoder(network: str, vectors: keras.KerasTensor) -> keras.KerasTensor:
    if network == "cnn":
        return layers.GlobalMaxPooling1D()(
            layers.Conv1D(48, _KERNEL, padding="same", activation="relu")(vectors)
        )
    if network == "lstm":
        return layers.GlobalMaxPooling1D()(layers.LSTM(_WIDTH, return_sequences=True)(vectors))
    vectors = layers.LayerNormalization()(Positions()(vectors))
    vectors = layers.LayerNormalization()(vectors + layers.MultiHeadAttention(2, 16)(vectors, vectors))
    vectors += layers.Dense(_WIDTH)(layers.Dense(_WIDTH, activation="relu")(vectors))
    return layers.GlobalMaxPooling1D()(vectors)


def add_models(root: Path, study: Study, clean_seeds: int) -> None:
    """For each network, versions 1 to 3 have the three kinds, and the later ones are clean."""
    versions = [*KINDS, *[None] * clean_seeds]
    for number, kind in enumerate(versions, start=1):
        # With a single planting, a model this small memorizes the texts instead of the shortcut.
        parts = [
            study.generate_data(kind, planting) for planting in range(1, 1 + _STEPS * _BATCH // study.texts)
        ]
        texts = [text for part in parts for text in part.texts]
        data = LabelledTexts(texts, [label for part in parts for label in part.labels], parts[0].classes)
        for network in NETWORKS:
            if not (root / network / str(number)).exists():
                train_model(
                    root / network,
                    network,
                    data,
                    study.seed + number,
                    study.get_shortcuts(kind) if kind else [],
                )
