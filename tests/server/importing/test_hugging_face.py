"""Imports small random checkpoints, and compares the loaded versions with `transformers.pipeline`."""

import json
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import whyserve
from tests.support import checkpoints
from tests.support.cpp_loader import predict_in_cpp
from whyserve.images.decoding import MAX_PIXELS
from whyserve_server.errors import ERROR_CLASSES
from whyserve_server.image import torchvision_resize
from whyserve_server.image.naming.model import NamingModel
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.importing import pipeline
from whyserve_server.importing.naming import conversion as naming_conversion
from whyserve_server.importing.sources.hugging_face import source
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.audit.naming_options import resolve_naming_model

CLASSES = ("cat", 'a "dog"', "héron")
CLASSIFIER_CONFIG = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.fixture(autouse=True)
def convert_in_this_process(monkeypatch):
    def run_target(target, arguments, report_progress):
        return pkgutil.resolve_name(target)(report_progress, **arguments)

    monkeypatch.setattr(pipeline, "run_in_subprocess", run_target)


@pytest.fixture(scope="module")
def run_with_torch():
    """Run every PyTorch step in one process, which imports PyTorch once."""
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.MonkeyPatch.context() as patch,
    ):

        def run_function(function, *arguments, **options):
            return pool.submit(function, *arguments, **options).result()

        def run_target(target, arguments, report_progress):
            result, error = run_function(checkpoints.call_target, target, arguments)
            if error:
                raise ERROR_CLASSES[error[0]](*error[1:])
            return result

        patch.setattr(source, "run_in_subprocess", run_target)
        yield run_function


def assert_refused(checkpoint, reason, message, **options):
    root = checkpoint.with_name(f"{checkpoint.name}_root")
    with pytest.raises(whyserve.WhyserveError, match=message) as raised:
        whyserve.import_model(checkpoint, root / "name", **options)
    assert raised.value.reason == reason and not root.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "save_options", "max_length", "kind", "classes"),
    [
        ("Roberta", {"dtype": "bfloat16", "max_shard_size": "4KB"}, 41, "softmax", CLASSES),
        ("ModernBert", {}, 2048, "multi_label", CLASSES),
        ("DebertaV2", {"dtype": "float16"}, 48, "binary", ("not relevant", "relevant")),
    ],
)
def test_a_text_model_predicts_as_its_pipeline_does(
    run_with_torch, tmp_path, name, save_options, max_length, kind, classes
):
    run_with_torch(checkpoints.save_text_checkpoint, tmp_path / "source", name, **save_options)
    result = whyserve.import_model(tmp_path / "source", tmp_path / "model", data=checkpoints.CORPUS)
    assert not result.notes and result.max_probability_difference < 1e-4
    model = load_model("model", 1, result.path, warm=False)
    assert (model.scoring.kind, model.scoring.classes) == (kind, classes)
    assert model.runner.tokenizer.padding.length == max_length

    texts = ["a good game", "Boring people " * 30 + "won", ("the film", "was terrible last year")]
    expected = run_with_torch(
        checkpoints.predict_with_pipeline,
        tmp_path / "source",
        "text-classification",
        [text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts],
        truncation=True,
        max_length=max_length,
    )
    actual = model.runner.predict_probabilities(texts, model.predict)[:, -len(expected[0]) :]
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    inputs = model.runner.preprocessor.create_inputs(texts)
    np.testing.assert_allclose(predict_in_cpp(result.path, inputs), model.predict(inputs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ConvNext", "Swin", "MobileNetV2", "timm"])
def test_an_image_model_predicts_as_its_pipeline_does(run_with_torch, tmp_path, name):
    run_with_torch(checkpoints.save_image_checkpoint, tmp_path / "source", name)
    result = whyserve.import_model(tmp_path / "source", tmp_path / "model")
    assert not result.notes and result.max_probability_difference < 1e-4
    model = load_model("model", 1, result.path, warm=False)
    assert model.scoring.classes == CLASSES and model.layers

    photo, paths = Image.fromarray(load_sample_image("china.jpg")), [tmp_path / "a.png", tmp_path / "b.jpg"]
    photo.crop((100, 0, 331, 400)).save(paths[0])
    photo.crop((0, 280, 500, 427)).save(paths[1])
    expected = run_with_torch(
        checkpoints.predict_with_pipeline, tmp_path / "source", "image-classification", list(map(str, paths))
    )
    preprocessor = create_image_preprocessor(model).with_file_reader(MAX_PIXELS)
    inputs = preprocessor.build_inputs(preprocessor.to_pixels([path.read_bytes() for path in paths]))
    actual = model.scoring.to_probabilities(predict_in_cpp(result.path, inputs))
    assert np.abs(actual - expected).max() < np.ptp(expected, axis=0).max() / 20


@pytest.mark.slow
def test_the_resize_equals_torchvision(run_with_torch):
    random = np.random.default_rng(0)
    cases = [
        (
            random.integers(256, size=(*random.integers(1, 300, 2), channels), dtype=np.uint8),
            *random.integers(1, 100, 2).tolist(),
            resample,
        )
        for resample in torchvision_resize.FILTERS
        for channels in (1, 3) * 10
    ]
    for case, expected in zip(cases, run_with_torch(checkpoints.resize_with_torchvision, cases), strict=True):
        np.testing.assert_array_equal(torchvision_resize.resize_levels(*case), expected)


@pytest.mark.slow
def test_a_tokenizer_mismatch_writes_nothing(run_with_torch, tmp_path, monkeypatch):
    run_with_torch(checkpoints.save_text_checkpoint, tmp_path, "Roberta")
    write_file = source.write_extra_file

    def write_with_left_truncation(directory, name, content):
        write_file(
            directory, name, content.replace('"truncation_side": "right"', '"truncation_side": "left"')
        )

    monkeypatch.setattr(source, "write_extra_file", write_with_left_truncation)
    assert_refused(tmp_path, "IMPORT_MISMATCH", "`input_ids`.* differs from the source tokenizer's")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "removed_files", "reason", "message"),
    [
        ("missing", "", "UNTRAINED_HEAD", "lacks 4 weights of RobertaForSequenceClassification"),
        ("initial", "", "UNTRAINED_HEAD", "head has its initial values"),
        ("trained", "tokenizer*", "UNSUPPORTED_SOURCE", "no tokenizer files"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(run_with_torch, tmp_path, head, removed_files, reason, message):
    run_with_torch(checkpoints.save_text_checkpoint, tmp_path, "Roberta", head=head)
    for path in tmp_path.glob(removed_files) if removed_files else ():
        os.remove(path)
    assert_refused(tmp_path, reason, message)


@pytest.mark.parametrize(
    ("config", "files", "reason", "message"),
    [
        (None, {}, "UNSUPPORTED_SOURCE", "no config.json. Pass the directory that `save_pretrained` wrote"),
        (None, {"saved_model.pb": ""}, "UNSUPPORTED_SOURCE", "is a SavedModel.*model.keras"),
        (None, {"checkpoint-500/config.json": "{}"}, "UNSUPPORTED_SOURCE", "such as .*checkpoint-500"),
        (None, {"config.json": "{"}, "UNSUPPORTED_SOURCE", "not valid JSON"),
        ({}, {"adapter_config.json": "{}"}, "UNSUPPORTED_SOURCE", "PEFT adapter.*merge_and_unload"),
        ({}, {"pytorch_model.bin": ""}, "UNSAFE_SOURCE", "Pickled weights.*save_pretrained"),
        ({"transformers_weights": "adapter_model.bin"}, {}, "UNSAFE_SOURCE", "got 'adapter_model.bin'"),
        ({}, {"model.safetensors.index.json": '{"weight_map": {"w": "a.bin"}}'}, "UNSAFE_SOURCE", "a.bin"),
        (
            {},
            {"model.safetensors.index.json": '{"weight_map": {"w": "a.safetensors"}}'},
            "UNSUPPORTED_SOURCE",
            "lacks the weight file a.safetensors",
        ),
        ({"auto_map": {"AutoModelForSequenceClassification": "a.B"}}, {}, "UNSAFE_SOURCE", "never runs"),
        ({"architectures": ["BertForMaskedLM"]}, {}, "NOT_A_CLASSIFIER", "is a BertForMaskedLM"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "NOT_A_CLASSIFIER", "a whole text"),
        ({"problem_type": "regression"}, {}, "NOT_A_CLASSIFIER", "is a regression model"),
        ({"quantization_config": {"bits": 4}}, {}, "UNSUPPORTED_SOURCE", "is quantized"),
    ],
)
def test_a_checkpoint_is_refused_by_its_files(tmp_path, config, files, reason, message):
    if config is not None:
        files = files | {"config.json": json.dumps(CLASSIFIER_CONFIG | config)}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert_refused(tmp_path, reason, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_length": 65}, "at most the model's 64; got 65"), ({"revision": "v1"}, "applies to a hub id")],
)
def test_an_option_that_does_not_fit_the_checkpoint_is_refused(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps(CLASSIFIER_CONFIG | {"max_position_embeddings": 64}))
    (tmp_path / "model.safetensors").touch()
    assert_refused(tmp_path, "BAD_OPTION", message, **options)


@pytest.mark.slow
def test_a_naming_model_is_set_up_where_the_server_finds_it(run_with_torch, tmp_path, monkeypatch):
    run_with_torch(checkpoints.save_siglip_checkpoint, tmp_path / "source")
    monkeypatch.setattr(naming_conversion, "run_in_subprocess", source.run_in_subprocess)
    monkeypatch.setenv("WHYSERVE_NAMING_MODEL", str(tmp_path / "naming"))
    result = whyserve.set_up_names(tmp_path / "source")
    directory, manifest = resolve_naming_model(Settings())
    assert (directory, manifest.source) == (result.path, "source") and result.max_logit_difference < 0.01
    model = NamingModel(directory, manifest)
    stored, computed = model.embed_terms(["a painting", "A PAINTING"])
    np.testing.assert_allclose(stored, computed, atol=1e-5)
    assert model.embed_images(np.zeros((3, 20, 50, 1))).shape == (3, len(stored))


def test_a_classifier_is_no_naming_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CLASSIFIER_CONFIG))
    with pytest.raises(whyserve.FailedPrecondition, match=r"siglip.*has 'bert'"):
        whyserve.set_up_names(tmp_path, tmp_path / "naming")
    assert not (tmp_path / "naming").exists()
