"""A fake naming model that sees only an image's mean colour."""

import numpy as np
from tokenizers import Tokenizer, models

from whyserve_explainers.findings.names.vocabulary import build_vocabulary
from whyserve_server.image.naming import manifest

SIDE = 8
_NEUTRAL, _RED, _GREEN = [0, 0, 0, 1], [1, 0, 0, 1], [0, 1, 0, 1]
_STORED_TERMS = {"a painting": _RED, "a photograph": _GREEN}
_TOKENS = {"<unknown>": _NEUTRAL, "<b>crimson</b>": [2, 0, 0, 1.5]}


def write_naming_model(version_directory, fingerprint="fake"):
    """Red images are "a painting", and green ones "a photograph". The text tower knows `<b>crimson</b>`."""
    import tensorflow as tf

    def save_tower(name, embed, spec):
        function = tf.function(lambda inputs: {"embeddings": embed(inputs)}, autograph=False)
        tf.saved_model.save(tf.Module(), str(version_directory / name), function.get_concrete_function(spec))

    def embed_images(images):
        colours = tf.reduce_mean(images, (1, 2))
        return tf.pad(15 * (colours - tf.reduce_mean(colours, 1, True)), [[0, 0], [0, 1]], constant_values=1)

    token_embeddings = np.array(list(_TOKENS.values()), np.float32)
    save_tower(manifest.IMAGE_TOWER, embed_images, tf.TensorSpec([None, SIDE, SIDE, 3]))
    save_tower(
        manifest.TEXT_TOWER,
        lambda ids: tf.gather(token_embeddings, ids[:, 0]),
        tf.TensorSpec([None, 1], tf.int64),
    )
    tokenizer = Tokenizer(
        models.WordLevel({token: index for index, token in enumerate(_TOKENS)}, "<unknown>")
    )
    tokenizer.save(str(version_directory / manifest.TOKENIZER_FILE))
    terms = build_vocabulary().terms
    embeddings = np.array([_STORED_TERMS.get(term, _NEUTRAL) for term in terms], np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    np.savez(version_directory / manifest.TERMS_FILE, terms=terms, embeddings=embeddings)
    write_manifest(version_directory, fingerprint)
    return version_directory


def write_manifest(version_directory, fingerprint):
    content = manifest.Manifest(
        source="fake/towers", fingerprint=fingerprint, image_height=SIDE, image_width=SIDE, logit_scale=100
    )
    version_directory.mkdir(parents=True, exist_ok=True)
    (version_directory / manifest.MANIFEST_FILE).write_text(content.model_dump_json())
