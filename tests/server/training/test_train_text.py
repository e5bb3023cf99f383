import numpy as np
import pytest
from typer.testing import CliRunner

from whyserve.text_files import TextFileError
from whyserve_server.classifier.config import get_config_path, read_config
from whyserve_server.commands.train import app
from whyserve_server.graph.servable import Servable
from whyserve_server.models.training.labelled_texts import read_labelled_texts

pytestmark = pytest.mark.slow


def write_table(tmp_path, rows):
    path = tmp_path / "rows.csv"
    path.write_text("text,label\n" + "\n".join(rows), encoding="utf-8")
    return path


def test_the_exported_model_has_learned_and_runs_in_graph_mode(tmp_path):
    data = write_table(tmp_path, [f"Café {n} was GOOD!,süß\nCafé {n} was bad,<b>" for n in range(600)])
    (tmp_path / "model" / "1").mkdir(parents=True)
    arguments = ["text", "--data", data, "--out", tmp_path / "model", "--kernels", "1,2", "--epochs", "3"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output

    version_directory = tmp_path / "model" / "2"
    assert list((tmp_path / "model" / "1").iterdir()) == []
    assert read_config(get_config_path(version_directory)).classes == ["<b>", "süß"]
    texts = np.array(["it was good", "it was bad"], dtype=object)
    scores = Servable(version_directory).predict("serving_default", "output_0", {"text": texts})
    assert scores.argmax(1).tolist() == [1, 0]


def test_spellings_of_one_label_are_one_class(tmp_path):
    data = read_labelled_texts(
        write_table(tmp_path, ["a,Spam", "b,spam ", "c,spam", "d,10", "e,10.0", "f,2", "g,2"])
    )
    assert (data.classes, data.labels) == (["2", "10", "spam"], [2, 2, 2, 1, 1, 0, 0])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["a,x", "b,"], "line 3: no label"),
        (["a,x", "b,x"], "at least two classes"),
        (["a,good", "b,good", "c,bad", "d,bad", "e,goood"], "line 6: no other row has the label 'goood'"),
    ],
)
def test_invalid_labels_are_named(tmp_path, rows, cause):
    with pytest.raises(TextFileError, match=cause):
        read_labelled_texts(write_table(tmp_path, rows))


def test_a_missing_file_is_an_error_line(tmp_path):
    result = CliRunner().invoke(app, ["text", "--data", "absent.csv", "--out", str(tmp_path)])
    assert (result.exit_code, "absent.csv" in result.stderr) == (1, True)
