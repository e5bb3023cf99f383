"""Imports of .onnx files, with the files beside them."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.cpp_loader import predict_in_cpp
from tests.support.file_imports import assert_refused, import_file, load_version
from whyserve_server.errors import UnusableModel
from whyserve_server.image.preprocessing import create_image_preprocessor

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "the", "great", "awful"]
TEXT_GRAPH = """
text (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, 2] OUTPUT) {
    vectors = Gather(embedding, input_ids)
    mask = Cast<to = 1>(attention_mask)
    axis = Constant<value_ints = [1]>()
    row = Unsqueeze(mask, axis)
    sums = MatMul(row, vectors)
    pooled = Squeeze(sums, axis)
    hidden = Tanh(pooled)
    OUTPUT = Gemm(hidden, head)
}"""
IMAGE_GRAPH = """
image (float[SHAPE] pixel_values) => (float[BATCH, 2] logits) {
    convolved = Conv<strides = [2, 2]>(pixel_values, kernel)
    features = Relu(convolved)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    logits = Gemm(flat, head)
}"""
WEIGHT_SHAPES = {"embedding": (len(WORDS), 4), "kernel": (4, 3, 3, 3), "head": (4, 2)}


def write_graph(path, text, metadata=None):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 20]>' + text)
    generator = np.random.default_rng(0)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(generator.normal(size=shape).astype(np.float32), name)
        for name, shape in WEIGHT_SHAPES.items()
        if name in text
    )
    onnx.helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_image_graph(path, shape, metadata=None):
    return write_graph(
        path, IMAGE_GRAPH.replace("SHAPE", shape).replace("BATCH", shape.split(",")[0]), metadata
    )


def write_json_files(directory, **contents):
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.slow
def test_an_optimum_text_export_needs_no_config_and_runs_in_the_cpp_loader(tmp_path):
    path = write_graph(tmp_path / "onnx/model.onnx", TEXT_GRAPH.replace("OUTPUT", "logits"))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "yes", "0": "no"}}
    write_json_files(tmp_path, config=config, tokenizer_config={"model_max_length": 12})
    result = import_file(path, tmp_path / "root/model")
    assert result.notes == ["Copied into the version: config.json, tokenizer.json, tokenizer_config.json."]
    model = load_version(result)
    inputs = model.runner.preprocessor.create_inputs(["the film", "good " * 20, "bad"])
    assert model.scoring.classes == ("no", "yes") and inputs["input_ids"][0].tolist() == [5, 4] + [0] * 10
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(predict_in_cpp(result.path, inputs), expected, atol=1e-5)


@pytest.mark.slow
def test_free_image_axes_get_the_channels_and_the_size_of_the_processor(tmp_path):
    path = write_image_graph(tmp_path / "model.onnx", "batch, channels, height, width")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 24}}
    write_json_files(tmp_path, preprocessor_config=processor)
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    result = import_file(path, tmp_path / "root/model")
    model = load_version(result)
    assert model.signature.inputs["pixel_values"].shape == (None, 3, 16, 24)
    assert model.scoring.classes == ("cat", "dog")
    assert create_image_preprocessor(model).black.tolist() == [-1, -1, -1]
    pixels = np.random.default_rng(0).normal(size=(5, 3, 16, 24)).astype(np.float32)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"pixel_values": pixels})
    np.testing.assert_allclose(predict_in_cpp(result.path, pixels), expected, atol=1e-5)


@pytest.mark.slow
def test_metadata_gives_the_classes_and_the_pixel_format(tmp_path):
    metadata = {
        "names": "{1: 'dog', 0: 'cat'}",
        "Image.NominalPixelRange": "Normalized_1_1",
        "Image.BitmapPixelFormat": "Bgr8",
    }
    path = write_image_graph(tmp_path / "model.onnx", "1, 3, 16, 16", metadata)
    model = load_version(import_file(path, tmp_path / "root/model"))
    assert model.scoring.classes == ("cat", "dog") and model.signature.fixed_batch_size is None
    assert (model.config.image.pixels, model.config.image.channels) == ((-1, 1), "bgr")


@pytest.mark.slow
def test_an_unknown_pixel_range_is_not_guessed_and_can_be_added_later(tmp_path):
    path = write_image_graph(
        tmp_path / "export/model.onnx", "batch, 3, 16, 16", {"labels": '["a", "b", "c"]'}
    )
    write_json_files(tmp_path, config={"id2label": {"0": "another", "1": "model"}})
    result = import_file(path, tmp_path / "root/model")
    notes = "\n".join(result.notes)
    assert "[image]\npixels = " in notes and "has 3 class names, but the model has 2" in notes
    with pytest.raises(UnusableModel, match="does not show its input range"):
        create_image_preprocessor(model := load_version(result))
    assert model.scoring.classes == ("0", "1")
    (tmp_path / "root/model/whyserve.toml").write_text("[image]\npixels = [0, 2]")
    assert create_image_preprocessor(load_version(result)).white.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("output", "architecture", "message"),
    [
        ("sentence_embedding", None, "encoder without a classification head.*sentence_embedding"),
        ("pooler_output", None, "encoder without a classification head"),
        ("logits", "BertForMaskedLM", "architecture BertForMaskedLM"),
    ],
)
def test_a_model_without_a_classification_head_is_refused(tmp_path, output, architecture, message):
    write_json_files(tmp_path, config={"architectures": architecture and [architecture]})
    path = write_graph(tmp_path / "model.onnx", TEXT_GRAPH.replace("OUTPUT", output))
    assert_refused(path, "NOT_A_CLASSIFIER", message)


def test_a_file_that_is_not_onnx_is_refused(tmp_path):
    (path := tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert_refused(path, "UNSUPPORTED_SOURCE", "ONNX Runtime cannot load")
