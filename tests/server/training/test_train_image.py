import keras
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from whyserve.images import from_arrays, read_images
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.commands.train import app
from whyserve_server.models.training.clarification import Clarification
from whyserve_server.models.training.labelled_images import load_training_images
from whyserve_server.serving.loading import load_model

pytestmark = pytest.mark.slow

LABELS = np.arange(900) % 3
IMAGES = np.random.default_rng(0).integers(0, 60, (900, 4, 4), np.uint8)
IMAGES[np.arange(900), LABELS] = 255


def test_the_penalty_is_the_mean_over_images_and_units_and_survives_saving():
    layer = keras.layers.Activation("linear", activity_regularizer=Clarification(0.5))
    layer(np.array([[0.0, 0.5], [0.9, 0.2]], "f"))
    assert float(layer.losses[0]) == pytest.approx(0.5 * (0 + 0.5 + 0.1 + 0.2) / 4)
    assert keras.regularizers.deserialize(keras.regularizers.serialize(Clarification(2))).strength == 2


def test_a_model_of_some_classes_has_learned_them_and_can_be_audited(tmp_path):
    np.savez(tmp_path / "bars.npz", x=IMAGES.astype("f"), y=LABELS)
    options = ["--classes", "LOW, 0", "--class-names", "top,middle,low", "--layers", "32,8", "--epochs", "25"]
    result = CliRunner().invoke(
        app, ["image", "--data", str(tmp_path / "bars.npz"), "--out", str(tmp_path / "m"), *options]
    )
    assert result.exit_code == 0, result.output

    model = load_model("m", 1, tmp_path / "m/1")
    assert (model.scoring.classes, model.config.image.pixels) == (("top", "low"), (0, 255))
    assert (model.layers[0].unit_count, model.layers[0].activation.name) == (8, "sigmoid")
    assert model.predict({"image": IMAGES[[0, 2], ..., None].astype("f")}).argmax(1).tolist() == [0, 1]


def test_the_hold_out_and_unlabelled_images_are_not_trained_on():
    data = load_training_images(
        from_arrays(IMAGES[:5], [3, 7, -1, 3, 7], IMAGES[5:8], [3, 7, 7]), ImageConfig()
    )
    assert (data.classes, data.labels.tolist()) == (["3", "7"], [0, 1, 0, 1])
    assert np.array_equal(data.images, IMAGES[[0, 1, 3, 4]])


def test_files_of_mixed_sizes_and_modes_become_one_array(tmp_path):
    for name, mode, size in [
        ("a/1.png", "L", (128, 64)),
        ("a/2.png", "RGB", (128, 64)),
        ("b/1.png", "L", (9, 9)),
        ("b/2.png", "L", (5, 7)),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, size).save(tmp_path / name)
    assert load_training_images(read_images(tmp_path), ImageConfig()).images.shape == (4, 32, 64, 3)


@pytest.mark.parametrize(
    ("flag", "value", "pixels"),
    [
        ("--transparency", "white", np.eye(4, dtype=np.uint8)[..., None] * np.uint8([0, 0, 0, 255])),
        ("--bit-depth", 12, np.eye(4, dtype=np.uint16) * 4000),
    ],
)
def test_the_flag_named_in_the_error_works_and_is_saved_in_the_config(tmp_path, flag, value, pixels):
    for name in "a/1.png", "a/2.png", "b/1.png", "b/2.png":
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / name)
    command = ["image", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "m"), "--epochs", "1"]
    rejected = CliRunner().invoke(app, command)
    assert rejected.exit_code == 1 and flag in rejected.output
    assert CliRunner().invoke(app, [*command, flag, "99"]).exit_code != 0
    assert CliRunner().invoke(app, [*command, flag, str(value)]).exit_code == 0
    image_config = load_model("m", 1, tmp_path / "m/1").config.image
    assert getattr(image_config, flag[2:].replace("-", "_")) == value


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (None, {}, "no labels"),
        (LABELS, {"selected_classes": ["0", "5"]}, "no class '5'"),
        (LABELS, {"selected_classes": ["1"]}, "at least two classes"),
        (LABELS, {"names": ["a", "b"]}, "needs 3 different names"),
    ],
)
def test_unusable_labels_are_named(labels, options, cause):
    with pytest.raises(ValueError, match=cause):
        load_training_images(from_arrays(IMAGES, labels), ImageConfig(), **options)
