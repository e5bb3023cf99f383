"""Image labels from a table."""

import numpy as np
import pytest
from PIL import Image

from whyserve import InvalidArgument
from whyserve.images import read_images

EXPECTED = {"a.png": "cat", "b.png": "dog", "c.png": "cat"}


def write_dataset(directory, images, **tables):
    for name in images:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((4, 4), np.uint8)).save(directory / name)
    for name, text in tables.items():
        (directory / f"{name}.csv").write_text(text, newline="")
    return directory


def get_labels_by_file(data):
    names = [*data.class_names, None]
    return {file: names[label] for file, label in zip(data.files, data.labels, strict=True)}


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na.png,cat\nb.png,dog\nc.png,cat\n",
        "a.png,cat\nb.png,dog\nc.png,cat",
        "\ufeffPets, 2024\r\n\r\nID;Width;Class Name\r\nA;4;cat\r\n;;\r\nb;4;dog\r\nc;4;cat\r\n",
        "label\tpath\ncat\tC:\\photos\\a.PNG\ndog\t./b.png\ncat\t/data/c.png\n",
        ",image,kind\n0,a.png,cat\n1,b.png,dog\n,image,kind\n2,c.png,cat\n2,c.png,cat\n",
        "filename, cat, dog\na.png, 1, 0\nb.png, 0, 1\nc.png, 1, 0\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    data = read_images(write_dataset(tmp_path, EXPECTED, labels=table))
    assert (get_labels_by_file(data), data.skipped) == (EXPECTED, ())


def test_table_is_found_in_the_parent_directory_or_by_path(tmp_path):
    write_dataset(tmp_path, [f"images/{name}" for name in EXPECTED], labels="id,label\na,cat\nb,dog\nc,cat")
    for path in (tmp_path, tmp_path / "images", tmp_path / "labels.csv"):
        assert list(get_labels_by_file(read_images(path)).values()) == list(EXPECTED.values())


def test_numbers_are_indices_and_row_numbers_are_no_file_names(tmp_path):
    table = ",id,label\n0,2,7.0\n1,0,\n2,1,3.0\n"
    data = read_images(write_dataset(tmp_path, ["0.png", "1.png", "2.png"], labels=table))
    assert (data.labels.tolist(), data.class_names) == ([-1, 3, 7], ())


def test_each_split_has_a_separate_table(tmp_path):
    images = ["train/1.png", "train/2.png", "test/1.png"]
    data = read_images(
        write_dataset(tmp_path, images, train="id,label\n1,cat\n2,cat", test="id,label\n1,dog")
    )
    assert (
        get_labels_by_file(data) == dict(zip(images, ["cat", "cat", "dog"], strict=True))
        and data.holdout_count == 1
    )


def test_a_competitions_test_images_have_no_labels_and_are_no_holdout(tmp_path):
    images = ["train/1.png", "test/1.png", "test/2.png"]
    write_dataset(
        tmp_path, images, train="id,label\n1,cat\n2,dog", sample_submission="id,label\n1,cat\n2,cat"
    )
    data = read_images(tmp_path)
    assert get_labels_by_file(data) == {"train/1.png": "cat", "test/1.png": None, "test/2.png": None}
    assert data.holdout_count == 0


def test_a_split_column_gives_the_holdout(tmp_path):
    table = "file,split,label\na.png,Test,cat\nb.png,train,dog\nc.png,train,cat"
    data = read_images(write_dataset(tmp_path, EXPECTED, labels=table))
    assert (list(data.files)[-1], data.holdout_count) == ("a.png", 1)


def test_what_finds_no_match_is_named(tmp_path):
    data = read_images(
        write_dataset(tmp_path, EXPECTED, labels="file,label\nz.png,cat\na.png,cat\nb.png,dog")
    )
    assert get_labels_by_file(data) == EXPECTED | {"c.png": None}
    assert "c.png" in data.skipped[0] and "line 2" in data.skipped[1]


def test_class_directories_take_precedence_over_tables(tmp_path):
    write_dataset(tmp_path / "x", ["cat/a.png", "dog/b.png"], labels="file,label\na.png,x\nb.png,y")
    assert read_images(tmp_path / "x").class_names == ("cat", "dog")
    data = read_images(write_dataset(tmp_path / "y", EXPECTED, credits="file,author,licence\na.png,Ann,CC0"))
    assert (data.labels == -1).all() and "Name it `label`" in data.skipped[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\na.png,cat\na.png,dog", "line 3.*another label"),
        ("file,cat,dog\na.png,1,1", "line 2.*2 labels"),
        ("file,label\nb.png,cat\na.png,tench, Tinca tinca", "line 3.*quotes"),
        ('file,label\na.png,"cat\nb.png,dog\nc.png,cat', "quote"),
        ("file,label\nz.png,cat", "names none"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, table, message):
    with pytest.raises(InvalidArgument, match=message):
        read_images(write_dataset(tmp_path, EXPECTED, labels=table) / "labels.csv")
