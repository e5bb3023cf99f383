"""Names in audits, with a fake naming model."""

import shutil
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.naming_models import write_manifest, write_naming_model
from tests.support.photo_models import SIDE, write_photo_model
from tests.support.servers import serve_in_process
from whyserve import Client, InvalidArgument
from whyserve.calls.audit import build_audit_options
from whyserve.cli.audit_view import print_audit
from whyserve.gates import GatePolicy
from whyserve_explainers.findings.names.vocabulary import build_vocabulary
from whyserve_server.errors import ServiceError
from whyserve_server.image.model import ImageModel
from whyserve_server.image.naming.manifest import read_manifest
from whyserve_server.image.naming.model import NamingModel
from whyserve_server.image.naming.namer import MAX_IMAGES_PER_SET, ImageNamer
from whyserve_server.runtime.settings import Settings
from whyserve_server.usecases.audit.naming_options import complete_naming_options

CUSTOM_TERM = "<b>crimson</b>"


@pytest.fixture(scope="module")
def naming_version(tmp_path_factory):
    return write_naming_model(tmp_path_factory.mktemp("naming") / "1")


def create_images(channels):
    """Noise, with a random texture in one channel. The border is alike in all, so pixels show no context."""
    random = np.random.default_rng(0)
    images = random.integers(0, 90, (len(channels), SIDE, SIDE, 3), np.uint8)
    for image, channel in zip(images, channels, strict=True):
        top, left = random.integers(4, 13, 2)
        image[top : top + 16, left : left + 16, channel] = random.integers(60, 256, (16, 16))
    return images


def complete_options(directory, model_type=ImageModel, **fields):
    options = build_audit_options(fields)
    complete_naming_options(options, Mock(model_type, name="model"), Settings(naming_model=str(directory)))
    return options


@pytest.mark.slow
def test_an_audit_finds_and_names_a_context(naming_version, tmp_path, capsys):
    write_photo_model(tmp_path / "models/colours")
    (tmp_path / "terms.txt").write_text(f"# Colours\n{CUSTOM_TERM}\n")
    labels = np.arange(200) % 2
    images = create_images(labels ^ (np.arange(200) < 70))  # Too many counterexamples for an artifact.
    settings = {"job_nice": 0, "naming_model": str(naming_version.parent)}
    with serve_in_process(tmp_path / "models", **settings) as server, Client(server.address) as client:
        run_audit = partial(client.audit, "colours", (images, labels), features="concepts", trust_labels=True)
        unnamed, audit = run_audit(names=False), run_audit(vocabulary=tmp_path / "terms.txt")
    assert not [shortcut.kind for shortcut in unnamed.shortcuts]
    assert not unnamed.message.HasField("naming")
    assert "No naming model was used" in unnamed.html() and not audit.message.cached
    assert [(shortcut.context.source, shortcut.text) for shortcut in audit.shortcuts] == [
        ("names", "a painting"),
        ("names", "a photograph"),
    ]
    assert audit.shortcuts[0].context.counterexamples.rows == list(range(0, 70, 2))
    assert not GatePolicy(fail_on_shortcut=True).evaluate_audit(audit.message).passed
    descriptions = {(feature.class_index, feature.description) for feature in audit.features}
    assert {(0, f"{CUSTOM_TERM}, a painting"), (1, "a photograph")} <= descriptions
    naming = audit.message.naming
    assert set(naming.checks) - {"error_slices"} == {"context_search", "concepts", "contexts"}
    assert naming.searched_classes == ["red", "green"] and naming.images <= 200 + 4 * len(audit.features)
    print_audit(audit.message)
    for text in (audit.html(), capsys.readouterr().out):
        assert "model-labelled" in text and "crimson" in text
    assert CUSTOM_TERM not in audit.html()


def test_a_difference_between_two_sets_is_named_from_a_bounded_sample(naming_version):
    namer = ImageNamer(NamingModel(naming_version, read_manifest(naming_version)), build_vocabulary())
    red, green = np.split(create_images([0] * 60 + [1] * 60) / 255, 2)
    random = np.random.default_rng(0)
    assert namer.name_difference(red, green, np.asarray, random) == ("a painting", "a photograph")
    assert namer.image_count == 2 * MAX_IMAGES_PER_SET
    assert namer.name_difference(red[:30], red[30:], np.asarray, random) == ("", "")


def test_a_missing_tower_is_a_clear_error(naming_version, tmp_path):
    shutil.copytree(naming_version, tmp_path / "1", ignore=shutil.ignore_patterns("text"))
    model = NamingModel(tmp_path / "1", read_manifest(tmp_path / "1"))
    assert model.embed_terms(["a painting"]).shape == (1, 4)
    with pytest.raises(ServiceError, match="setup-names") as raised:
        model.embed_terms([CUSTOM_TERM])
    assert raised.value.reason == "BAD_NAMING_MODEL"


def test_the_options_identify_the_naming_model_and_the_vocabulary(tmp_path):
    assert not complete_options(tmp_path).names
    write_manifest(tmp_path / "9", "first")
    first = complete_options(tmp_path, vocabulary=["b", " a  c"])
    assert first.names and first == complete_options(tmp_path, vocabulary=["a c", "b", "b"])
    assert first != complete_options(tmp_path, contexts=["a c", "b"])
    write_manifest(tmp_path / "10", "second")
    assert (first.naming_model, complete_options(tmp_path).naming_model) == ("first", "second")
    assert not complete_options(tmp_path, object).names


@pytest.mark.parametrize(
    ("directory", "fields", "reason", "message"),
    [
        ("absent", {"names": True}, "NO_NAMING_MODEL", "setup-names"),
        ("absent", {"vocabulary": ["a weld"]}, "NO_NAMING_MODEL", "setup-names"),
        ("", {"naming_model": "other"}, "NO_NAMING_MODEL", "first, not the expected 'other'"),
        ("", {"names": False, "contexts": ["at sea"]}, "BAD_OPTION", "require `names`"),
        ("", {"contexts": ["x" * 101]}, "BAD_OPTION", "at most 100 characters; got 101"),
        ("", {"vocabulary": list(map(str, range(1001)))}, "BAD_OPTION", "got 1,001"),
    ],
)
def test_invalid_naming_options_are_rejected(tmp_path, directory, fields, reason, message):
    write_manifest(tmp_path / "1", "first")
    with pytest.raises(ServiceError, match=message) as raised:
        complete_options(tmp_path / directory, **fields)
    assert raised.value.reason == reason


def test_a_vocabulary_file_must_hold_terms(tmp_path):
    (tmp_path / "terms.txt").write_text("# Nothing\n\n")
    with pytest.raises(InvalidArgument, match="holds no terms"):
        build_audit_options({"vocabulary": tmp_path / "terms.txt"})
