"""Models that take tf.Examples, and requests for them."""

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
v1 = tf.compat.v1


def _save_signatures(session, version_directory, signatures):
    """Like a TF2 export, it gives every signature Predict's `method_name`."""
    definitions = {name: v1.saved_model.predict_signature_def(*parts) for name, parts in signatures.items()}
    builder = v1.saved_model.Builder(str(version_directory))
    builder.add_meta_graph_and_variables(session, ["serve"], definitions)
    builder.save()


def write_example_calculator(version_directory, offset):
    """Regresses the feature `x` to x + `offset`, and scores `low` as -x and `high` as x.

    The other signatures break one of TF-Serving's rules each, or echo the serialized examples.
    """
    with v1.Session(graph=tf.Graph()) as session:
        examples, other_examples = v1.placeholder(tf.string, [None]), v1.placeholder(tf.string, [None])
        features = {"x": tf.io.FixedLenFeature([], tf.float32)}
        x, other_x = (tf.io.parse_example(tensor, features)["x"] for tensor in (examples, other_examples))
        scores, classes = tf.stack([-x, x], 1), tf.tile([["low", "high"]], [tf.size(x), 1])
        outputs_by_signature = {
            "serving_default": {"classes": classes, "scores": scores},
            "classes_only": {"classes": classes},
            "scores_only": {"scores": scores},
            "ignored_output": {"scores": scores, "x": x},
            "regress": {"outputs": x + offset},
            "regress_column": {"outputs": x[:, None]},
            "regress_constant": {"outputs": tf.zeros(tf.shape(examples))},
            "echo": {"classes": tf.io.encode_base64(examples, pad=True)[:, None]},
            "binary_label": {"classes": tf.constant([[b"\xff"]])},
            "many_classes": {"scores": tf.zeros([tf.size(x), 1000])},
            "three_outputs": {"classes": classes, "scores": scores, "x": x},
            "flat_scores": {"scores": x},
            "double_scores": {"scores": tf.cast(scores, tf.float64)},
            "float_classes": {"classes": scores},
            "one_score_row": {"classes": classes, "scores": scores[:1]},
            "one_class_row": {"classes": classes[:1], "scores": scores},
            "one_class": {"classes": classes[:, :1], "scores": scores},
            "regress_matrix": {"outputs": scores},
            "regress_scalar": {"outputs": tf.reduce_sum(x)},
            "regress_one_row": {"outputs": x[:1]},
            "regress_double": {"outputs": tf.cast(x, tf.float64)},
        }
        signatures = {name: ({"inputs": examples}, outputs) for name, outputs in outputs_by_signature.items()}
        signatures["other_input"] = {"inputs": other_examples}, {"outputs": 2 * other_x}
        signatures["float_input"] = {"inputs": x}, {"outputs": x + 1}
        signatures["misnamed_input"] = {"examples": examples}, {"scores": scores}
        signatures["two_inputs"] = {"inputs": examples, "more": other_examples}, {"scores": scores}
        _save_signatures(session, version_directory, signatures)


def write_example_text_model(model_directory, *, is_regression=False):
    """A text is `positive` if its feature `text` contains "good". A regression outputs one probability."""
    with v1.Session(graph=tf.Graph()) as session:
        examples = v1.placeholder(tf.string, [None])
        texts = tf.io.parse_example(examples, {"text": tf.io.FixedLenFeature([], tf.string, "")})["text"]
        logits = 4 * tf.cast(tf.strings.regex_full_match(texts, "(?s).*good.*"), tf.float32)[:, None] - 2
        if is_regression:
            outputs = {"outputs": tf.sigmoid(logits)}
        else:
            outputs = {"scores": tf.nn.softmax(logits * np.float32([0, 1]))}
        _save_signatures(session, model_directory / "1", {"serving_default": ({"inputs": examples}, outputs)})
    config = 'classes = ["negative", "positive"]\n[text]\nexample_feature = "text"\n'
    (model_directory / "whyserve.toml").write_text(config)


def build_example(**features):
    """Each value is one float, or one string."""
    example = tf.train.Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        if isinstance(value, str):
            feature.bytes_list.value.append(value.encode())
        else:
            feature.float_list.value.append(value)
    return example


def build_input(examples, context=None):
    """`examples` and `context` are keyword arguments of `build_example`."""
    messages = [build_example(**features) for features in examples]
    if context is None:
        return {"example_list": {"examples": messages}}
    return {"example_list_with_context": {"examples": messages, "context": build_example(**context)}}


def build_example_request(method, name, signature, examples, context=None, **spec):
    """Return the request of `method`, which is "Classify" or "Regress"."""
    request_type = {
        "Classify": classification_pb2.ClassificationRequest,
        "Regress": regression_pb2.RegressionRequest,
    }[method]
    spec |= {"name": name, "signature_name": signature}
    return request_type(model_spec=spec, input=build_input(examples, context))


def build_multi_request(tasks, examples):
    """Each task is (model name, signature name, method name)."""
    messages = [
        {"model_spec": {"name": name, "signature_name": signature}, "method_name": method_name}
        for name, signature, method_name in tasks
    ]
    return inference_pb2.MultiInferenceRequest(tasks=messages, input=build_input(examples))
