"""ExplainImage's heat maps, for common heads and input types, through a real server."""

import html
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.support.image_models import load_digit_images
from tests.support.photo_models import create_patched_image, encode_image, locate_peak, write_photo_model
from tests.support.servers import serve_in_process
from tests.support.tf_serving import start_tf_serving
from whyserve import Client, FailedPrecondition, InvalidArgument

NETWORKS = (
    "pooled",
    "conv_head",
    "pooling_last",
    "prelu",
    "class_token",
    "wide_window",
    "cropped",
    "mlp",
    "linear",
)
RED = create_patched_image(
    4, 20
)  # Its patch is centred at a quarter of the height and three quarters of the width.
COLOURS = np.eye(3, dtype=int) * 255
PHOTOS = np.array([create_patched_image(row % 23, row % 19, COLOURS[row % 3]) for row in range(300)])


@pytest.fixture(scope="module")
def photo_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photo_root")
    for network in NETWORKS:
        write_photo_model(root / network, network)
    for takes in ("files", "one_file"):
        write_photo_model(root / takes, takes=takes)
    write_photo_model(root / "repeated", config='classes = ["crane", "tench, Tinca tinca", "crane"]\n')
    return root


@pytest.fixture(scope="module")
def photos(photo_root):
    with serve_in_process(photo_root, job_nice=0) as server, Client(server.address) as client:
        yield client


@pytest.mark.parametrize("model", [*NETWORKS, "files", "one_file"])
def test_the_heat_map_peaks_on_the_deciding_patch(photos, model):
    response = photos.explain_image(model, encode_image(RED))
    assert (response.prediction.label, response.target_class, response.notes) == ("red", 0, [])
    assert locate_peak(response.heat_map) == pytest.approx([0.25, 0.75], abs=0.06)
    assert not response.HasField("rule") and not response.HasField("picture")


@pytest.mark.parametrize("target", [2, "blue", "Blue"])
def test_any_class_can_be_the_target(photos, target):
    image = RED.copy()
    image[20:26, 4:10] = COLOURS[2]
    response = photos.explain_image("pooled", image, target=target)
    assert (response.prediction.label, response.target_class) == ("red", 2)
    assert locate_peak(response.heat_map) == pytest.approx([23 / 32, 7 / 32], abs=0.06)
    assert np.reshape(response.heat_map.values, (8, 8))[1, 5] < 0


@pytest.mark.parametrize("target", [3, -1, "mauve"])
def test_an_unknown_class_is_refused(photos, target):
    with pytest.raises(InvalidArgument) as raised:
        photos.explain_image("pooled", RED, target=target)
    assert raised.value.reason == "BAD_CLASS"


def test_a_map_adds_up_to_the_log_odds_where_the_head_is_linear(photos):
    response = photos.explain_image("linear", RED // 4)
    red, *others = np.log(response.prediction.probabilities)
    other_logit = np.average(others, weights=np.exp(others))
    assert sum(response.heat_map.values) == pytest.approx(red - other_logit, rel=1e-3)


def test_the_two_classes_of_one_sigmoid_have_opposite_maps(client):
    no, yes = (client.explain_image("binary", load_digit_images()[0][8], target=target) for target in (0, 1))
    assert any(yes.heat_map.values) and np.allclose(no.heat_map.values, np.negative(yes.heat_map.values))


def test_a_multi_label_model_predicts_the_target_label(client):
    response = client.explain_image("labels", load_digit_images()[0][8], target="three")
    assert (response.prediction.label, response.prediction.label_is_on, response.target_class) == (
        "three",
        False,
        3,
    )


@pytest.mark.parametrize("model", ["conv_head", "pooling_last", "prelu", "class_token"])
def test_these_heads_have_a_feature_layer(photos, model):
    (info,) = (entry for entry in photos.list_models() if entry.model.name == model)
    assert info.layers[0].units == 6


@pytest.mark.parametrize("model", ["pooling_last", "class_token", "files"])
@pytest.mark.slow
def test_an_audit_adds_the_rule_and_its_concept_maps(photos, model):
    data = photos.upload_dataset((PHOTOS, np.arange(len(PHOTOS)) % 3))
    options = {"features": "concepts", "reliance": False}
    audit = photos.audit(model, data, **options)
    assert audit.quality.holdout_fidelity > 0.9
    mapped = 0
    for colour, label in zip(COLOURS, ("red", "green", "blue"), strict=True):
        response = photos.explain_image(
            model, encode_image(create_patched_image(4, 20, colour)), data, **options
        )
        assert (response.rule_label, response.agrees) == (label, True)
        assert [entry.name for entry in response.features] == [entry.name for entry in audit.features]
        with_maps = [entry for entry in response.features if entry.HasField("map")]
        assert {entry.unit for entry in with_maps} == {premise.unit for premise in response.rule.premises}
        for feature in (entry for entry in with_maps if entry.on):
            assert locate_peak(feature.map) == pytest.approx([0.25, 0.75], abs=0.06)
            mapped += 1
    assert mapped


@pytest.mark.parametrize("model", ["files", "one_file"])
def test_a_model_that_takes_files_reads_them_itself(photos, photo_root, model):
    import tensorflow as tf

    file = encode_image(create_patched_image(9, 60, (200, 90, 0), side=100), "JPEG")
    signature = tf.saved_model.load(str(photo_root / model / "1")).signatures["serving_default"]
    expected = signature(tf.constant([file] if model == "files" else file))["scores"][0]
    response = photos.explain_image(model, file, with_picture=True)
    np.testing.assert_allclose(response.prediction.probabilities, expected, atol=1e-5)
    assert Image.open(io.BytesIO(response.picture.png)).getpixel((23, 7)) == pytest.approx(
        (200, 90, 0), abs=12
    )
    with pytest.raises(InvalidArgument, match="own decoder"):
        photos.explain_image(model, encode_image(RED, "TIFF"))
    with pytest.raises(InvalidArgument, match="center_crop"):
        photos.explain_image(model, file, center_crop=1)


def test_a_repeated_class_name_gets_its_index(photos):
    response = photos.explain_image("repeated", RED, target="tench")
    assert response.classes == ["crane (0)", "tench, Tinca tinca", "crane (2)"] and response.target_class == 1
    with pytest.raises(InvalidArgument, match=r"crane \(0\), crane \(2\)"):
        photos.explain_image("repeated", RED, target="crane")
    with pytest.raises(InvalidArgument, match=r"`crane \(0\)` or `crane \(2\)`"):
        photos.audit("repeated", (PHOTOS, ["crane", "tench"] * 150))


def test_a_model_that_may_not_take_images_says_what_it_needs(client):
    with pytest.raises(FailedPrecondition, match="pixels"):
        client.explain_image("undescribed", load_digit_images()[0][8])
    assert client.explain_image("undescribed", load_digit_images()[0][8], pixels=(0, 1)).target_class == 8


def test_a_response_renders_in_a_notebook(photos):
    page = html.unescape(photos.explain_image("pooled", RED, with_picture=True)._repr_html_())
    assert page.count("data:image/jpeg") == 2 and "highest at the top right" in page


def test_the_command_needs_no_data_and_writes_a_page(whyserve, tmp_path, hostile_name):
    file, page = tmp_path / "<b>.png", tmp_path / "out.html"
    file.write_bytes(encode_image(load_digit_images()[0][0]))
    status, out, _ = whyserve("image", "hostile", file, "--html", page)
    assert status == 0 and "is highest" in out and "\x1b" not in out and "rule" not in out
    assert "<script" not in page.read_text() and "&lt;b&gt;.png" in page.read_text()
    assert hostile_name in html.unescape(page.read_text())
    _, out, _ = whyserve("image", "direct", file, "--json", "--target-class", "3")
    assert len(next(value for key, value in json.loads(out).items() if "heat" in key)["values"]) == 256


@pytest.mark.slow
def test_tf_serving_is_sent_files_where_it_takes_them(photo_root):
    with (
        start_tf_serving(photo_root, process=False) as served,
        serve_in_process(photo_root, tf_serving=served.address, job_nice=0) as server,
        Client(server.address) as client,
    ):
        calls = []
        served.double.on_predict = lambda *call: calls.append(call)
        for image in (encode_image(RED), RED):
            calls.clear()
            assert client.explain_image("files", image).prediction.label == "red" and calls
        assert client.audit("files", PHOTOS, method="cred", features="units").quality.fidelity > 0.9
