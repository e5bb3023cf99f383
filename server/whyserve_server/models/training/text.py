"""The text paper's CNN: an embedding, one convolution per kernel size, global max pooling, dense layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from whyserve_server.models.training.export import export_version
from whyserve_server.models.training.labelled_texts import LabelledTexts
from whyserve_server.models.training.validation import OnEpoch, report_epochs, select_validation_mask

DEFAULT_LENGTH_RANGE = (32, 400)  # The minimum allows for longer texts at serving; the maximum bounds time.
EARLY_STOPPING_STEPS = 200  # In steps, as an epoch of a small data set is too short to show a gain.


@dataclass(frozen=True, kw_only=True)
class TextCnnOptions:
    kernels: tuple[int, ...] = (1, 2, 3)
    filters: int = 40
    dimensions: int = 50
    hidden: int = 32
    vocabulary: int = 20_000
    length: int | None = None
    """Sequence length in words. Default: the longest text's, clipped to DEFAULT_LENGTH_RANGE."""
    epochs: int = 30
    """The maximum. The epoch with the best validation accuracy is kept."""
    seed: int = 0


def train_text(
    data: LabelledTexts,
    model_directory: Path,
    options: TextCnnOptions,
    on_epoch: OnEpoch = lambda epoch, accuracy: None,
) -> tuple[Path, float]:
    """Add a version to `model_directory`. Return its path and its validation accuracy."""
    keras.utils.set_random_seed(options.seed)
    labels = np.array(data.labels)
    is_validation = select_validation_mask(labels, options.seed)
    shortest, longest = DEFAULT_LENGTH_RANGE
    length = options.length or min(max(shortest, *(len(text.split()) for text in data.texts)), longest)
    if length < max(options.kernels):
        raise ValueError(f"The largest kernel size, {max(options.kernels)}, exceeds the length, {length}.")

    texts = np.array(data.texts, dtype=object)
    vectorizer = layers.TextVectorization(
        vocabulary=_build_vocabulary(texts[~is_validation], options.vocabulary), output_sequence_length=length
    )
    ids = np.concatenate([vectorizer(texts[start : start + 1024]) for start in range(0, len(texts), 1024)])
    network = _build_network(options, vectorizer.vocabulary_size(), len(data.classes))

    tokens, text = keras.Input((length,), dtype="int64"), keras.Input((), dtype="string", name="text")
    training_model = keras.Model(tokens, network(tokens))
    training_model.compile(
        "adam", "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=16
    )
    batch_size = 32 if len(ids) < 20_000 else 64
    stopping_epochs = min(-(-EARLY_STOPPING_STEPS * batch_size // len(ids)), 10)
    stopping = keras.callbacks.EarlyStopping(
        "val_accuracy", patience=stopping_epochs + 1, restore_best_weights=True
    )
    history = training_model.fit(
        ids[~is_validation],
        labels[~is_validation],
        validation_data=(ids[is_validation], labels[is_validation]),
        batch_size=batch_size,
        epochs=options.epochs,
        verbose=0,
        callbacks=[stopping, report_epochs(on_epoch)],
    )
    served = keras.Model(text, network(vectorizer(text)))
    return export_version(served, model_directory, data.classes), max(history.history["val_accuracy"])


def _build_vocabulary(texts: np.ndarray, size: int) -> list[str]:
    """Return the most frequent words, split as TextVectorization does. Two ids are for padding and OOV."""
    plain = tf.strings.regex_replace(tf.strings.lower(texts), r"[[:punct:]]", "")
    counts = Counter(word for text in plain.numpy() for word in text.split())
    if not counts:
        raise ValueError("The texts hold no words, only punctuation.")
    return [word.decode() for word, _ in counts.most_common(size - 2)]


def _build_network(options: TextCnnOptions, vocabulary_size: int, classes: int) -> Callable:
    """Return a function from token ids to probabilities. All its calls share weights."""
    embedding = layers.Embedding(vocabulary_size, options.dimensions, name="embedding")
    convolutions = [
        layers.Conv1D(options.filters, kernel, activation="relu", name=f"ngrams_{kernel}")
        for kernel in options.kernels
    ]
    dropout = layers.Dropout(0.5)
    hidden = layers.Dense(options.hidden, activation="relu", name="hidden")
    output = layers.Dense(classes, activation="softmax", name="probabilities")

    def apply_layers(ids: keras.KerasTensor) -> keras.KerasTensor:
        embedded = embedding(ids)
        pooled = [layers.GlobalMaxPooling1D()(convolution(embedded)) for convolution in convolutions]
        return output(hidden(dropout(layers.Concatenate()(pooled) if len(pooled) > 1 else pooled[0])))

    return apply_layers
