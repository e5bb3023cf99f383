import asyncio
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

from benchmarks.pruning.reference import compute_reference_accuracy, get_reported_rows
from tests.support.servers import link_models, serve_in_process
from whyserve import AsyncClient, Cancelled, Client, FailedPrecondition, InvalidArgument
from whyserve.cli import main
from whyserve_server.models.training.image import ImageNetOptions, train_image

pytestmark = pytest.mark.slow

_DIGITS = load_digits()
IMAGES, LABELS = (_DIGITS.images * 15).astype(np.uint8), _DIGITS.target
DATA = IMAGES[:1400], LABELS[:1400], IMAGES[1400:], LABELS[1400:]
REPORTED = tuple(part[get_reported_rows(DATA[3])] for part in DATA[2:])
QUICK = {"epochs": 30, "max_loss": 0.02, "layer": "features"}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    train_image(*DATA[:2], list("0123456789"), root / "digits", ImageNetOptions(layers=(64, 32), epochs=15))
    return root


@pytest.fixture(scope="module")
def address(root):
    with serve_in_process(root, job_nice=0) as server:
        yield server.address


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client


def test_the_reported_accuracy_is_plain_tensorflows_and_the_original_is_untouched(client, root, tmp_path):
    before, stages = read_files(root), set()
    pruned = client.prune_model(
        "digits", DATA, tmp_path, on_progress=lambda job: stages.add(job.stage), **QUICK
    )
    first, *_, last = pruned.result.stages
    assert pruned.folder == tmp_path / "1"
    assert (first.name, first.units, len(last.origins)) == ("original", 32, last.units)
    assert last.units <= 16
    assert first.parameters - last.parameters == (32 - last.units) * (64 + 1 + 10)
    assert first.holdout_accuracy == compute_reference_accuracy(root / "digits/1", *REPORTED)
    assert last.holdout_accuracy == compute_reference_accuracy(pruned.folder, *REPORTED)
    assert first.holdout_accuracy - last.holdout_accuracy <= QUICK["max_loss"]
    assert last.accuracy == compute_reference_accuracy(pruned.folder, *DATA[:2])
    assert any(stage.startswith("Trying") for stage in stages)
    assert read_files(root) == before

    extras = pruned.folder / "assets.extra"
    assert (extras / "whyserve.toml").read_bytes() == before[root / "digits/1/assets.extra/whyserve.toml"]
    assert json.loads((extras / "whyserve_pruning.json").read_text())["source"]["name"] == "digits"


def test_a_repeated_call_is_cached_and_never_writes_over_a_version(client, address, tmp_path):
    async def prune_async():
        async with AsyncClient(address) as client:
            return await client.prune_model("digits", DATA, tmp_path, method="auto", **QUICK)

    client.prune_model("digits", DATA, tmp_path, **QUICK)
    second = asyncio.run(prune_async())
    assert (second.result.cached, second.folder.name) == (True, "2")
    assert sorted(read_files(tmp_path / "1").values()) == sorted(read_files(tmp_path / "2").values())


def test_holdout_examples_do_not_affect_the_selected_model(client, tmp_path):
    changed = DATA[2].copy()
    changed[get_reported_rows(DATA[3])] ^= 16
    for data in DATA, (*DATA[:2], changed, DATA[3]):
        result = client.prune_model("digits", data, tmp_path, **QUICK).result
    first, second = (read_files(tmp_path / version / "variables").values() for version in "12")
    assert sorted(first) == sorted(second)
    assert result.selection_from_holdout + result.holdout_images == len(changed)


def test_whole_network_result_matches_the_exported_model(client, address, root, tmp_path, capsys):
    before = read_files(root)
    pruned = client.prune_model("digits", DATA, tmp_path / "out", epochs=10, max_loss=0.02)
    result, (first, last) = pruned.result, pruned.result.stages
    assert [(layer.name, layer.before) for layer in result.layers] == [("hidden1", 64), ("features", 32)]
    lower, upper = (layer.after for layer in result.layers)
    assert last.parameters == 65 * lower + (lower + 1) * upper + (upper + 1) * 10 < first.parameters / 2
    assert (last.units, len(last.origins), result.layer, result.budget_minutes) == (upper, upper, "", 10)
    assert last.holdout_accuracy == compute_reference_accuracy(pruned.folder, *REPORTED)
    assert first.holdout_accuracy - last.holdout_accuracy <= 0.02
    assert last.accuracy == compute_reference_accuracy(pruned.folder, *DATA[:2])
    sixes = [part[REPORTED[1] == 6] for part in REPORTED]
    six, recalls = (
        result.recall[6],
        [compute_reference_accuracy(directory, *sixes) for directory in (root / "digits/1", pruned.folder)],
    )
    assert [six.label, six.count, six.before, six.after] == ["6", len(sixes[0]), *recalls]
    assert min(trial.parameters for trial in result.trials if trial.passed) == last.parameters
    assert all(trial.loss <= trial.loss_bound <= 0.02 for trial in result.trials if trial.passed)
    model_files = [pruned.folder / "saved_model.pb", *pruned.folder.glob("variables/*")]
    assert result.bytes_after == sum(path.stat().st_size for path in model_files) < result.bytes_before / 2
    has_speed_warning = any(f"speed-up is only {result.speedup:.2f}x" in note for note in result.notes)
    assert result.speedup != 0 and has_speed_warning == (result.speedup < 1.1)
    assert read_files(root) == before

    np.savez(
        tmp_path / "digits.npz", **dict(zip(["x_train", "y_train", "x_test", "y_test"], DATA, strict=True))
    )
    command = ["prune", "digits", "--server", address, "--data", str(tmp_path / "digits.npz")]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--out", str(tmp_path / "out"), "--epochs", "10", "--max-loss", "2"])
    output = " ".join(capsys.readouterr().out.split())
    assert (
        f"hidden1 64 {lower}" in output and "times fewer parameters" in output and "Recall before" in output
    )
    assert f"95% upper bound {100 * result.holdout_loss_bound:.2f} (limit 2)" in output


def predict_classes(version_directory, images):
    model = tf.saved_model.load(str(version_directory))
    (scores,) = model.signatures["serving_default"](image=np.float32(images[..., None] / 255)).values()
    return np.argmax(scores, axis=1)


def test_no_version_is_written_when_the_holdout_exceeds_the_limit(client, address, root, tmp_path, capsys):
    pruned_directory = client.prune_model("digits", DATA, tmp_path / "accepted", **QUICK).folder
    # The selection rows are unchanged, so the same model is selected. Its regressions replace reported rows.
    images, rows = DATA[2].copy(), np.repeat(get_reported_rows(DATA[3])[::6], 100)
    noise = np.random.default_rng(0).normal(0, 60, images[rows].shape)
    noisy_images = np.clip(images[rows] + noise, 0, 255).astype(np.uint8)
    was_correct, is_correct = (
        predict_classes(directory, noisy_images) == DATA[3][rows]
        for directory in (root / "digits/1", pruned_directory)
    )
    images[rows[was_correct & ~is_correct]] = noisy_images[was_correct & ~is_correct]
    data_path = tmp_path / "digits.npz"
    np.savez(data_path, x_train=DATA[0], y_train=DATA[1], x_test=images, y_test=DATA[3])
    served_directory = shutil.copytree(root / "digits", tmp_path / "served/digits")
    expected_files = read_files(served_directory)

    rejected = client.prune_model("digits", data_path, served_directory, **QUICK)
    result = rejected.result
    assert (rejected.folder, result.pruned, result.limit_exceeded) == (None, False, True)
    assert not result.files and result.holdout_loss_bound > 0.1
    command = [
        "prune",
        "digits",
        "--server",
        address,
        "--data",
        str(data_path),
        "--out",
        str(served_directory),
    ]
    for flags in [], ["--json"]:
        with pytest.raises(SystemExit, match=r"^3$"):
            main([*command, "--epochs", "30", "--max-loss", "2", "--layer", "features", *flags])
        output = " ".join("".join(capsys.readouterr()).split())
        assert "Limit exceeded" in output and "No model was written" in output
    assert read_files(served_directory) == expected_files


def test_too_few_selection_examples_confirm_no_limit(client, tmp_path):
    pruned = client.prune_model("digits", IMAGES[:150], tmp_path, epochs=0, layer="features")
    assert (pruned.folder, list(tmp_path.iterdir())) == (None, [])
    assert "24 validation images are too few" in pruned.result.notes[-1]
    assert "at least 598" in pruned.result.notes[-1]


def test_a_small_budget_stops_the_search_with_a_note(client, tmp_path):
    result = client.prune_model("digits", DATA, tmp_path, max_loss_points=20, budget_minutes=1e-4).result
    assert len(result.trials) == 1
    assert any("larger --budget" in note for note in result.notes)
    assert any("of the 1,797 images were sampled" in note for note in result.notes)


def test_without_labels_the_original_is_imitated(client, tmp_path):
    first, *_, last = client.prune_model("digits", IMAGES, tmp_path, **QUICK | {"epochs": 3}).result.stages
    assert not last.HasField("accuracy") and last.units < first.units
    assert last.holdout_agreement >= 1 - QUICK["max_loss"]


def test_a_lower_layer_can_be_pruned(client, tmp_path):
    pruned = client.prune_model("digits", DATA, tmp_path, **QUICK | {"layer": "hidden1", "epochs": 3})
    first, *_, last = pruned.result.stages
    assert (first.units, last.units < 64) == (64, True)
    assert last.holdout_accuracy == compute_reference_accuracy(pruned.folder, *REPORTED)


def test_similarity_on_the_command_line_accounts_for_every_unit(address, tmp_path, capsys):
    np.savez(tmp_path / "digits.npz", x=IMAGES, y=LABELS)
    command = ["prune", "digits", "--server", address, "--data", str(tmp_path / "digits.npz")]
    command += ["--out", str(tmp_path / "out"), "--method", "similarity", "--duplicate-threshold", "0.7"]
    for more in ["--json"], []:
        with pytest.raises(SystemExit, match="0"):
            main(command + more)
    line, _, table = capsys.readouterr().out.partition("\n")
    stages = json.loads(line)["stages"]
    assert [stage["name"] for stage in stages] == ["original", "duplicates", "complements", "retrained"]
    origins = stages[-1]["origins"]
    assert sorted(unit for o in origins for unit in (o["unit"], *o["duplicates"], *o["complements"])) == list(
        range(32)
    )
    assert f"{len(origins)} of 32 units kept" in table


def test_no_model_is_written_when_no_unit_is_prunable(client, tmp_path):
    options = {"method": "similarity", "duplicate_threshold": 1, "complement_threshold": 0}
    pruned = client.prune_model("digits", DATA, tmp_path / "out", **options)
    assert (pruned.folder, pruned.result.pruned, list(tmp_path.iterdir())) == (None, False, [])
    assert "No two units" in pruned.result.notes[0]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (DATA, {"max_loss": 2}, "max_loss_points=2"),
        (DATA, {"layer": "nowhere"}, "It has: features, hidden1"),
        (DATA, {"budget_minutes": 1, "layer": "features"}, "only to the whole network"),
        (IMAGES[:, :4], {}, "expects"),
        (IMAGES[:20], {}, "needs 100 images"),
    ],
)
def test_bad_requests_name_the_cause(client, tmp_path, data, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        client.prune_model("digits", data, tmp_path, **options)


def test_mismatched_test_labels_are_not_attributed_to_the_pixel_range(client, tmp_path):
    data = *DATA[:3], np.random.default_rng(0).permutation(DATA[3])
    with pytest.raises(InvalidArgument, match="training labels fit") as error:
        client.prune_model("digits", data, tmp_path, **QUICK)
    assert error.value.reason == "LABELS_DO_NOT_FIT" and "pixel" not in str(error.value)


def test_a_cancelled_job_leaves_nothing(client, tmp_path):
    def cancel_job(job):
        if job.stage.startswith("Trying"):
            client.cancel_job(job.id)

    with pytest.raises(Cancelled):
        client.prune_model("digits", DATA, tmp_path / "out", epochs=1000, on_progress=cancel_job)
    assert list(tmp_path.iterdir()) == []


def test_a_published_model_is_pruned_then_served_and_audited(shared, tmp_path):
    root = link_models(
        tmp_path / "root", *(shared / "models" / name for name in ("mnist_relu_mlp", "mnist_cnn"))
    )
    with np.load(shared / "data/images/mnist.npz") as arrays:
        data = arrays["x_test"][:4000], arrays["y_test"][:4000]
    with serve_in_process(root, job_nice=0) as server, Client(server.address) as client:
        quick = {"epochs": 3, "max_loss": 0.02}
        last = client.prune_model("mnist_relu_mlp", data, tmp_path / "new/small", **quick).result.stages[-1]
        (filters,) = client.prune_model("mnist_cnn", data, tmp_path / "new/cnn", **quick).result.layers
        with pytest.raises(FailedPrecondition, match="Only a dense layer"):
            client.prune_model("mnist_cnn", data, tmp_path / "new/cnn", method="similarity")
    with serve_in_process(tmp_path / "new", job_nice=0) as server, Client(server.address) as client:
        cnn, small = client.list_models()
        assert small.layers[0].units == last.units <= 128
        assert cnn.layers[0].units % filters.after == 0 and filters.after < filters.before
        assert client.audit("small", data, method="cred").quality.holdout_fidelity > 0.6


def test_duplicates_are_excluded_from_every_split(client, tmp_path):
    padded = *(np.concatenate([part] * 2) for part in DATA[:2]), IMAGES[1000:], LABELS[1000:]
    clean, other = (client.prune_model("digits", data, tmp_path, **QUICK).result for data in (DATA, padded))
    assert other.stages == clean.stages
    assert (other.holdout_images, other.holdout_copies, clean.holdout_copies) == (len(REPORTED[0]), 400, 0)


def test_disagreement_and_unchecked_classes_are_reported(client, tmp_path):
    data = *DATA[:2], DATA[2][DATA[3] == 6], DATA[3][DATA[3] == 6]
    result = client.prune_model(
        "digits", data, tmp_path, **QUICK | {"max_loss": None, "max_loss_points": 30, "epochs": 3}
    ).result
    assert result.answers_differ and "disagrees with the original" in result.notes[0]
    assert "0" in result.classes_not_held_out and "6" not in result.classes_not_held_out
    assert result.holdout_loss_bound > result.stages[0].holdout_accuracy - result.stages[-1].holdout_accuracy
    unchanged_result = client.prune_model(
        "digits", IMAGES, tmp_path, epochs=0, max_loss=0.02, layer="features"
    ).result
    assert unchanged_result.pruned and not unchanged_result.answers_differ


def test_out_rejects_directories_of_other_models(client, root, tmp_path):
    model_directory = shutil.copytree(root / "digits", tmp_path / "own/digits")
    assert client.prune_model("digits", DATA, model_directory, **QUICK).folder == model_directory / "2"
    for name in "reviews", "digits":
        (tmp_path / "other" / name / "1").mkdir(parents=True)
        (tmp_path / "other" / name / "1/saved_model.pb").write_text("a text model")
    before = read_files(tmp_path)
    for out in "other", "other/reviews", "other/digits", "own/digits/3":
        with pytest.raises(InvalidArgument, match=r"model root|another model|a version"):
            client.prune_model("digits", DATA, tmp_path / out, **QUICK)
    assert read_files(tmp_path) == before
